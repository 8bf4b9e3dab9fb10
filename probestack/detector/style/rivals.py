"""Tell whether a response gives a second answer beside some of its words."""

import re
from collections.abc import Iterator, Set

from probestack.detector.style.commitment import is_negated
from probestack.detector.style.wording import Wording, WordRun

_ARTICLE = r"(?:the |an? )?"
_CONJUNCTION = re.compile(rf" (?:and(?: also)?|[&/+]) {_ARTICLE}", re.IGNORECASE)
_COMMA = re.compile(rf"[,;](?: and)? {_ARTICLE}", re.IGNORECASE)
_COPULA = re.compile(rf"(?:\b(?:is|was|are|were|be)|['’]s) {_ARTICLE}$", re.IGNORECASE)


def has_rival(wording: Wording, run: WordRun, known: Set[str]) -> bool:
    """Return whether a response lists or asserts another phrase, with a key that is not known."""
    keys = set(wording.keys[run.start : run.end])
    for other in _phrases_beside(wording, run):
        other_keys = set(wording.keys[other.start : other.end])
        is_new = not (other_keys <= known or keys <= other_keys)
        if is_new and (_is_listed(wording, other, run) or _is_asserted(wording, other)):
            return True
    return False


def _phrases_beside(wording: Wording, run: WordRun) -> Iterator[WordRun]:
    """Yield the longest unbroken runs of new content words outside a run."""
    indices = wording.new_content(wording.whole) - run.indices()
    start = None
    for index in sorted(indices):
        start = index if start is None else start
        if index + 1 not in indices or wording.gap(index + 1) != " ":
            yield WordRun(start, index + 1)
            start = None


def _is_listed(wording: Wording, other: WordRun, run: WordRun) -> bool:
    """Detect a phrase of a run's kind that is joined to it: "Paris and Lyon", "Paris, Texas"."""
    if _kind(wording, other) != _kind(wording, run):
        return False
    first, second = sorted((other, run))
    joint = wording.text[wording.offsets(first)[1] : wording.offsets(second)[0]]
    if _COMMA.fullmatch(joint):
        is_alone = run < other or _clause_start(wording, other.start) == other.start
        return is_alone and _is_closing_name(wording, other)
    return bool(_CONJUNCTION.fullmatch(joint))


def _is_asserted(wording: Wording, run: WordRun) -> bool:
    """Detect a name that is all the news in its clause, as in "but it is Lyon"."""
    if not _is_closing_name(wording, run) or is_negated(wording, run.start):
        return False
    lead = WordRun(_clause_start(wording, run.start), run.start)
    return not wording.new_content(lead) and bool(_COPULA.search(f"{wording.text_of(lead)} "))


def _kind(wording: Wording, run: WordRun) -> list[str]:
    """Describe both ends of a run, since "Wikipedia says" is no name and "99% sure" no number."""
    return [
        "number" if wording.is_number(index) else "name" if wording.has_capital(index) else "word"
        for index in (wording.without_article(run).start, run.end - 1)
    ]


def _is_closing_name(wording: Wording, run: WordRun) -> bool:
    """Return whether a name or number ends a clause. A plain word there is often a remark."""
    runs_on = run.end < len(wording.words) and wording.gap(run.end) == " "
    ends_clause = not runs_on or wording.keys[run.end] in ("and", "or", "but")
    return ends_clause and wording.is_name_or_number(run.end - 1)


def _clause_start(wording: Wording, index: int) -> int:
    while index and wording.gap(index) == " " and wording.keys[index] != "but":
        index -= 1
    return index
