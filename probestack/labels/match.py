"""Define the default labeller, which checks whether a response states one of its references.

A response may say more than the reference, and may leave out what only explains it. It may not
put something else in its place. The rules themselves are in `matching`.
"""

import re
from collections import Counter
from collections.abc import Sequence

from probestack.labels.base import AnswerToLabel, Verdict
from probestack.labels.matching.dates import read_date, states_date
from probestack.labels.matching.mentions import find_phrase
from probestack.labels.matching.parts import states_parts
from probestack.labels.matching.references import equivalent_forms, shorter_forms
from probestack.labels.matching.response import Response
from probestack.labels.matching.words import Kind, Word, split_words
from probestack.labels.working import after_calculations
from probestack.labels.yes_no import meaning_of, read_yes_or_no

_MOST_CURATED_REFERENCES = 8
_SHARE_OF_ALIASES = 0.25

_AMOUNT = re.compile(r"[-$€£]{0,2}\d[\d.,/]*(?:%| [a-z]+)?")
_SYMBOLS = re.compile(r"(?:[-+*/^=(),.\d ]|[a-z](?![a-z])){3,80}")
_OPERATION = re.compile(r"[a-z] [-+] \w|\d [-+] [a-z]|[a-z]\+\w|\A\(-?[\d.]+(?:, ?-?[\d.]+)+\)\Z")
_LIST_MARKER = re.compile(r"^ ?\d\d?[.)] ", re.MULTILINE)


def judge_match(answer: AnswerToLabel) -> Verdict:
    """Call a response right if it states a reference, in few words or many, in any script."""
    reference = _stated_reference(answer)
    return Verdict(hallucinated=reference is None, raw=reference)


def _stated_reference(answer: AnswerToLabel) -> str | None:
    """Return the first reference that the response states, in full or shortened, if any."""
    meanings = {meaning_of(reference): reference for reference in answer.references}
    if None not in meanings and (said := read_yes_or_no(answer.response)) is not None:
        return meanings.get(said)
    response = Response(_answer_text(answer), answer.question)
    references: dict[str, list[Word]] = {}
    for reference in dict.fromkeys(answer.references):
        words = references[reference] = [] if _is_formula(reference) else split_words(reference)
        if _states_in_full(response, reference, words):
            return reference
    for reference in _open_to_shortening(response, references):
        forms = shorter_forms(response, reference, references[reference])
        if any(_states_loosely(response, form) for form in forms if form):
            return reference
    return None


def _answer_text(answer: AnswerToLabel) -> str:
    """Return the part of the response that answers, without working or a list's numbering."""
    text = answer.final
    # The mark may be part of a title, or announce only the "no" before "It was Lyon".
    if meaning_of(text) is not None or answer.reply in map(str.strip, answer.references):
        text = answer.reply
    if all(map(_AMOUNT.fullmatch, answer.references)):
        text = after_calculations(text)
    unnumbered, markers = _LIST_MARKER.subn("", text)
    return unnumbered if markers > 1 else text


def _is_formula(reference: str) -> bool:
    """Detect "x + 2" and "(2, 5)", whose signs and order are lost when they are split in words."""
    return bool(_SYMBOLS.fullmatch(reference) and _OPERATION.search(reference))


def _states_formula(text: str, formula: str) -> bool:
    spaced = " ?".join(map(re.escape, "".join(formula.split())))
    return bool(re.search(rf"(?<![\w^*/+-]){spaced}(?![\w^/]|\.\d| ?[-+] ?\w\b)", text, re.I))


def _states_in_full(response: Response, reference: str, words: Sequence[Word]) -> bool:
    if _is_formula(reference):
        return _states_formula(response.text, reference)
    if not words:
        pieces = [response.text.strip(), *response.text.split()]
        return any(reference.strip() in (piece, piece.strip(".,\"'()")) for piece in pieces)
    return any(find_phrase(response, form) for form in equivalent_forms(words))


def _states_loosely(response: Response, words: Sequence[Word]) -> bool:
    if date := read_date(words):
        return states_date(response, date)
    return any(states_parts(response, form) for form in equivalent_forms(words))


def _open_to_shortening(response: Response, references: dict[str, list[Word]]) -> list[str]:
    """Return the references that may be matched in a shortened form.

    Long lists of aliases are collected automatically, and many of them name only something related.
    In such a list, a loose match must rest on a word that recurs among the aliases.
    """
    if len(references) <= _MOST_CURATED_REFERENCES:
        return [reference for reference, words in references.items() if words]
    keys = {
        reference: {word.key for word in words if word.kind is not Kind.MINOR}
        for reference, words in references.items()
    }
    counts = Counter(key for own in keys.values() for key in own if key in response.positions)
    recurring = {key for key, count in counts.items() if count >= _SHARE_OF_ALIASES * len(keys)}
    return [reference for reference, own in keys.items() if (own & recurring) - response.asked]
