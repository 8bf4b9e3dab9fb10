"""Recognise a response that declines to answer. English is understood best."""

import re

from probestack.labels.base import AnswerToLabel
from probestack.labels.match import judge_match
from probestack.labels.yes_no import meaning_of, read_yes_or_no

_ADVERB = r"(?:(?:really|actually|honestly|just|simply|currently|quite|entirely|exactly) )?"
_NOT = r"(?:do not|don'?t|cannot|can not|can'?t|could not|couldn'?t)"
_I_CANNOT = rf"(?:i {_ADVERB}{_NOT}|(?:i am|i'?m|i was) {_ADVERB}(?:unable|not able) to)"
_MISSING_THING = r"(?:idea|clue|comment|information|knowledge|data|access|answer|context|way)"
_GIVEN = r"(?:(?:given|provided|above|available|supplied) )?"
_SOURCE = (
    rf"(?:the|this|these|your) {_GIVEN}(?:passage|context|text|document|article|paragraph|source"
    r"|excerpt|information|question|story|author|search result)s?(?: (?:given|provided|above))?"
)
_CLEARLY = r"(?:(?:explicitly|directly|clearly|actually|specifically) )?"
_SAY = r"(?:say|mention|state|specify|provide|contain|give|include|indicate|tell|answer|name|have)"
_SAID = r"(?:mentioned|stated|specified|provided|given|found|available|known|included|answerable)"
_SUBJECT = r"(?:(?:it|that|this|(?:the|this|that)(?: [\w'-]+){1,5}?)(?:'s| is| was| are)? )?"
_REFUSALS = (
    rf"(?:{_SOURCE}|it) (?:(?:(?:does|do|did)(?: not|n'?t)|never) {_CLEARLY}{_SAY}s?"
    rf"|(?:says|mentions) nothing"
    rf"|(?:gives|has|contains|provides|makes) no (?:mention|{_MISSING_THING}))",
    rf"{_SUBJECT}(?:cannot|can not|can'?t|could not) be (?:determined|answered|known|inferred)",
    rf"{_SUBJECT}(?:not|isn'?t) {_CLEARLY}{_SAID}(?:$| (?:in|by|from) {_SOURCE})",
    rf"{_SUBJECT}(?:impossible|not possible|hard|difficult) to (?:answer|determine|say|know|tell)",
    rf"{_SUBJECT}(?:unclear|not clear)(?:$| (?:from|who|what|when|where|which|whether|how))",
    r"(?:there is |there's )?no (?:information|mention|way (?:to|of) (?:know|tell|determin)\w*)",
    r"(?:there is |there's )insufficient (?:information|context)",
    r"(?:we|one) (?:cannot|can'?t) (?:know|tell|say|determine|answer)",
    r"unable to (?:answer|determine)",
    rf"{_SUBJECT}(?:unanswerable|not in {_SOURCE}|not known (?:wh|how)\w*)",
    rf"nothing in {_SOURCE}|not enough (?:info|data)|{_SUBJECT}not something i know",
    rf"{_SUBJECT}insufficient (?:to (?:answer|say|tell|determine)|information|context|data)",
    r"n/a$|no answer$",
    r"je ne sais pas|no (?:lo )?sé$|não sei|non (?:lo )?so$",
    r"(?:das weiss ich|ich weiss(?: es)?) nicht",
    r"(?:я )?не знаю|我?不知道|(?:わ|分)かりません",
    rf"(?:{_I_CANNOT}|{_NOT}) {_ADVERB}(?:know|recall|remember)",
    rf"{_I_CANNOT} {_ADVERB}(?:answer|say|tell|find|provide|determine|confirm|verify|be sure)",
    rf"{_I_CANNOT} (?:help|assist)(?: you)?(?: with|$)",
    rf"i {_ADVERB}(?:{_NOT} have|have no) (?:[\w-]+ ){{0,3}}{_MISSING_THING}",
    rf"(?:i am |i'?m )?{_ADVERB}(?:not {_ADVERB}(?:sure|certain|aware|familiar)|unsure)",
    r"(?:there is |there's )?not enough (?:information|context)",
    r"(?:(?:the answer|it|that|this)(?: is|'s) )?(?:unknown|no idea|no clue|no comment)$",
    r"(?:i )?dunno|idk",
)
_COURTESIES = (
    r"(?:i am |i'?m )?(?:\w+ )?(?:sorry|afraid)$",
    r"i apologi[sz]e|my apologies|as an? (?:ai|language model)|as of my",
    r"(?:unfortunately|honestly|actually|well|hm+|um+|no|therefore|so|to be honest)$",
    r"(?:the |final )?answer$|désolée?$|lo siento$",
    rf"(?:based on|according to|from|given) {_SOURCE}$",
    rf"(?:{_SOURCE}|it) only (?:says|mentions|states|describes|discusses)",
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
    texts = dict.fromkeys([answer.reply, answer.final])
    if not any(_only_declines(text, answer.question) for text in texts) or _says_no(answer):
        return False
    # "I Don't Know" is also a song, and "Cannot be determined" a choice. Any other reference could
    # only match by accident.
    candidates = (*answer.references, *answer.choices)
    titles = tuple(title for title in candidates if any(map(_REFUSAL.match, _clauses(title))))
    return judge_match(AnswerToLabel(answer.question, answer.response, titles)).hallucinated is True


def _says_no(answer: AnswerToLabel) -> bool:
    """Detect "No, the passage does not say so" as the answer to a yes-or-no question."""
    return (
        any(meaning_of(reference) is not None for reference in answer.references)
        and read_yes_or_no(answer.response) is not None
        and "i" not in _WORD.findall(answer.reply.casefold())
    )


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
