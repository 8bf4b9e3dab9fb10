"""Recognise a response that declines to answer."""

import re
import unicodedata

from probestack.extract.labellers.base import Answer
from probestack.extract.labellers.match import judge_match

_NOT = r"(?:do not|don'?t|cannot|can not|can'?t|could not|couldn'?t)"
_UNABLE = r"(?:i am|i'?m|i was) (?:unable|not able) to"
_ADVERB = r"(?:(?:really|actually|honestly|just|simply|currently|quite|entirely|completely) )?"
_LACKED = r"(?:idea|clue|comment|information|knowledge|data|access|answer|context|way)"
_REFUSAL = re.compile(
    rf"""(?:i\ {_ADVERB})?{_NOT}\ {_ADVERB}(?:know|recall|remember)\b
    |(?:i\ {_ADVERB}{_NOT}|{_UNABLE})\ {_ADVERB}
        (?:answer|say|tell|find|provide|determine|give|confirm|verify|be\ sure|help\ with)\b
    |i\ {_ADVERB}(?:{_NOT}\ have|have\ no)\ (?:\w+\ ){{0,3}}{_LACKED}\b
    |(?:(?:i\ am|i'?m)\ )?{_ADVERB}(?:not\ {_ADVERB}(?:sure|certain|aware|familiar)|unsure)\b
    |(?:there\ is\ )?(?:not\ enough|insufficient)\ (?:information|context)\b
    |(?:(?:the\ answer|it)\ is\ )?(?:unknown|unanswerable|no\ (?:idea|clue|comment))$
    |(?:i\ )?dunno\b|idk\b""".replace(") )?", r")\ )?")
    .replace(_NOT, _NOT.replace(" ", r"\ "))
    .replace(_UNABLE, _UNABLE.replace(" ", r"\ ")),
    re.VERBOSE,
)


def abstains(answer: Answer) -> bool:
    text = unicodedata.normalize("NFKC", answer.response).casefold().replace("’", "'")
    clauses = [clause.strip() for clause in re.split(r"[.,;!?\n]", text) if clause.strip()]
    declines = bool(clauses) and all(_REFUSAL.match(clause) for clause in clauses)
    return declines and judge_match(answer).hallucinated is True
