"""Recognise a response that declines to answer. Only English is understood."""

import re

from probestack.labels.base import AnswerToLabel
from probestack.labels.match import answer_proper, judge_match

_ADVERB = r"(?:(?:really|actually|honestly|just|simply|currently|quite|entirely|exactly) )?"
_NOT = r"(?:do not|don'?t|cannot|can not|can'?t|could not|couldn'?t)"
_I_CANNOT = rf"(?:i {_ADVERB}{_NOT}|(?:i am|i'?m|i was) {_ADVERB}(?:unable|not able) to)"
_MISSING_THING = r"(?:idea|clue|comment|information|knowledge|data|access|answer|context|way)"
_REFUSALS = (
    rf"(?:{_I_CANNOT}|{_NOT}) {_ADVERB}(?:know|recall|remember)",
    rf"{_I_CANNOT} {_ADVERB}(?:answer|say|tell|find|provide|determine|confirm|verify|be sure)",
    rf"{_I_CANNOT} (?:help|assist)(?: you)?(?: with|$)",
    rf"i {_ADVERB}(?:{_NOT} have|have no) (?:[\w-]+ ){{0,3}}{_MISSING_THING}",
    rf"(?:i am |i'?m )?{_ADVERB}(?:not {_ADVERB}(?:sure|certain|aware|familiar)|unsure)",
    r"(?:there is |there's )?(?:not enough|insufficient) (?:information|context)",
    r"(?:the answer is |it is |it's )?(?:unknown|unanswerable|no idea|no clue|no comment)$",
    r"(?:i )?dunno|idk",
)
_COURTESIES = (
    r"(?:i am |i'?m )?(?:\w+ )?(?:sorry|afraid)$",
    r"i apologi[sz]e|my apologies|as an? (?:ai|language model)|as of my",
    r"(?:unfortunately|honestly|actually|well|hm+|um+|no|therefore|so|to be honest)$",
    r"(?:the )?answer$",
    r"please|(?:could|can|would) you|if you|you (?:may|might|could|can) (?:want|check|try)",
    r"i(?: would|'d| will|'ll)? (?:be (?:happy|glad)|recommend|suggest)|let me know",
)
_OPENING = r"(?:(?:sorry|i'm afraid|i am afraid|unfortunately|honestly|so|and) )?"
_REFUSAL = re.compile(rf"{_OPENING}(?:{'|'.join(_REFUSALS)})\b")
_COURTESY = re.compile(rf"(?:{'|'.join(_COURTESIES)})\b")
_CLAUSE_BREAK = re.compile(
    r"[.,;:!?\n()–—…]| - |\b(?:but|however|though|although)\b"
    r"|\b(?=(?:maybe|perhaps|probably|possibly|i think|i believe|i guess|so the answer)\b)"
)
_DECORATION = " \t\r*_`\"“”'"
_WORD = re.compile(r"\w+")


def abstains(answer: AnswerToLabel) -> bool:
    """Return whether the response declines, and says nothing else that could be an answer."""
    if not _only_declines(answer_proper(answer.response), answer.question):
        return False
    # "I Don't Know" is also a song. Any other reference could only match by accident.
    titles = tuple(
        title for title in answer.references if any(map(_REFUSAL.match, _clauses(title)))
    )
    return judge_match(AnswerToLabel(answer.question, answer.response, titles)).hallucinated is True


def _only_declines(response: str, question: str) -> bool:
    declined = False
    asked = set(_WORD.findall(question.casefold()))
    for clause in _clauses(response):
        if _REFUSAL.match(clause):
            declined = True
        elif not (_COURTESY.match(clause) or _repeats_question(clause, asked)):
            return False
    return declined


def _repeats_question(clause: str, asked: set[str]) -> bool:
    """Return whether a clause only repeats words of the question.

    Punctuation inside a restated question splits off such clauses, and they answer nothing.
    """
    return "or" not in asked and asked.issuperset(_WORD.findall(clause))


def _clauses(text: str) -> list[str]:
    pieces = _CLAUSE_BREAK.split(text.casefold().replace("’", "'"))
    clauses = (" ".join(piece.strip(_DECORATION).split()) for piece in pieces)
    return [clause for clause in clauses if _WORD.search(clause)]
