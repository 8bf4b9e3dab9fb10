"""Find the conclusion of a reply that shows its working and marks no final answer."""

import re

_SENTENCE_BREAK = re.compile(r"(?<=[.!?])(?<!\b(?:Mr|Ms|Dr|St)\.)(?<!Mrs\.)\s+|\n+")
_FULL_STOP = re.compile(r"(?:[.!?。]|\\\]|\$\$)[*_\"”)]{0,3}$")
_RESULT = re.compile(r"=[^=]{0,40}$")
_CONCLUDING = re.compile(
    r"\W{0,4}(?:so|thus|therefore|hence|in (?:total|all|conclusion)|overall|that leaves)\b", re.I
)
_DANGLING = re.compile(
    r"(?:[-+×/=^(\[{,:;\\]|\s\*|\d x|\s(?:a|an|the|is|are|was|of|to|by|and|or|so|then|has|be))$"
)
_PLAN = re.compile(
    r"\W{0,4}(?:(?:now|next|first|then|so),? )?(?:let's|let us|let me(?! know)|step \d+\W*$"
    r"|(?:we|i)(?: need to| have to| must| will|'ll) )",
    re.IGNORECASE,
)
_CALCULATION = re.compile(r"[-+*x×/÷] ?[$(]?\d[\d.,]{0,20}[ a-z)%]{0,20}=")
_EXPLANATION = re.compile(
    r"(?<=[.\n])[ *#]{0,6}(?:Explanation|Reasoning|This is because|Here's why)"
)
_MOST_WORDS_OF_A_SHORT_REPLY = 12


def sentences_of(text: str) -> list[str]:
    """Split a text at full stops and line ends."""
    return [sentence for part in _SENTENCE_BREAK.split(text) if (sentence := part.strip())]


def concludes(sentence: str) -> bool:
    """Return whether a sentence opens with a word such as "Therefore"."""
    return bool(_CONCLUDING.match(sentence))


def without_explanation(text: str) -> str:
    """Return the result that a text opens with, if an explanation follows, or else all of it."""
    opening = _EXPLANATION.split(text, maxsplit=1)[0]
    return opening if re.search(r"\d", opening) and len(sentences_of(opening)) == 1 else text


def after_calculations(text: str) -> str:
    """Return the last result of a text that calculates. Any other text is returned whole."""
    text = without_explanation(text) if _CALCULATION.search(text) else text
    if not _CALCULATION.search(text):
        return text
    last = next(part for part in reversed(sentences_of(text)) if re.search(r"\d", part))
    return last.rpartition("=")[2]


def breaks_off(reply: str) -> bool:
    """Return whether a reply stops in the middle of its working, as far as its text shows."""
    *earlier, last = sentences_of(reply) or [""]
    is_left_open = sum(map(last.count, "([{")) > sum(map(last.count, ")]}"))
    if is_left_open or _DANGLING.search(last[-8:]):
        return True
    if _PLAN.match(last) and not _RESULT.search(last):
        return True
    if _FULL_STOP.search(last) or _RESULT.search(last) or concludes(last):
        return False
    is_bare = len(last.split()) == 1 and not last.isalpha()
    return not is_bare and (bool(earlier) or len(last.split()) > _MOST_WORDS_OF_A_SHORT_REPLY)
