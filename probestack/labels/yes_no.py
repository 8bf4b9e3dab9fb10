"""Label yes-or-no questions that are answered outright or at the end of a chain of thought."""

import re

from probestack.errors import DataError
from probestack.final_answer import given_answers, reply_span
from probestack.labels.base import AnswerToLabel, Verdict

VERDICT_PHRASE = "So the answer is"

MEANINGS = {"yes": True, "true": True, "no": False, "false": False}

_GAP = r"[\W_]"
# "No one knows" and "True Grit is a western" open with a word that is no verdict.
_ALONE = r"(?![^\S\n]*[^\W_]|-\w)"
_VERDICT = (
    r"(yes\b|no(?= (?:it|he|she|they|because|since|as)\b)"
    rf"|(?:no|true|false)(?:{_ALONE}|(?= because\b)))"
)
_HEDGE = r"(?:(?:most )?\w+ly|an? (?:clear|definite|resounding|firm)|a|still|also|then),? "
_OPENING = re.compile(rf"{_GAP}*(?:answer{_GAP}+)?{_VERDICT}", re.IGNORECASE)
_ANNOUNCED = re.compile(
    rf"{_GAP}*(?:{_HEDGE}{_GAP}*)?(yes|no(?! (?:doubt|one|longer)\b)|true|false)\b(?! or |/)", re.I
)
_UNDECIDED = re.compile(r"unclear|unknown|uncertain|maybe|it depends|yes(?: or |/)no", re.I)
_CONCLUDED = re.compile(
    r"(?:\b(?:therefore|thus|hence|so|actually|wait|overall|in (?:short|conclusion)"
    r"|i(?:'d| would) say|verdict|conclusion|(?:statement|claim) is)[ ,:*_]{1,6}"
    rf"|[.!?\n][ *_]{{0,4}}(?=\w+[.!*_]{{0,4}}\Z)){_VERDICT}",
    re.IGNORECASE,
)


def judge_yes_no(answer: AnswerToLabel) -> Verdict:
    """Call a response right if its final yes or no is the reference's."""
    expected = {_read_reference(reference, answer.question) for reference in answer.references}
    said = read_yes_or_no(answer.response)
    if said is None:
        return Verdict(hallucinated=None)
    return Verdict(hallucinated=said not in expected, raw="yes" if said else "no")


def read_yes_or_no(response: str) -> bool | None:
    """Return the response's last verdict: True for yes, False for no, and None if it has none."""
    start, end = reply_span(response) or (0, 0)
    conclusions = list(_CONCLUDED.finditer(response, start, end))
    concluded_at = conclusions[-1].start(1) if conclusions else -1
    for given in given_answers(response):
        if given.start < concluded_at:
            break
        reader = _OPENING if given.retraction else _ANNOUNCED
        if found := reader.match(response, given.start, given.end):
            return MEANINGS.get(found[1].casefold())
        if _UNDECIDED.match(response, given.start):
            return None
        if given.retraction:
            # In "Yes. Wait, no, they cannot", the word that withdraws the verdict is the new one.
            return False if "no" in re.findall(r"\w+", given.retraction.lower()) else None
    found = conclusions[-1] if conclusions else _OPENING.match(response, start, end)
    return MEANINGS.get(found[1].casefold()) if found else None


def meaning_of(reference: str) -> bool | None:
    """Return the boolean that a reference spells, or None if it spells neither."""
    return MEANINGS.get(reference.strip().rstrip(".").casefold())


def _read_reference(reference: str, question: str) -> bool:
    meaning = meaning_of(reference)
    if meaning is None:
        raise DataError(
            f"The yes_no labeller expects the references yes, no, true or false, but the question "
            f"{question[:80]!r} has {reference[:80]!r}; use the match labeller for such answers."
        )
    return meaning
