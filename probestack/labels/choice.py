"""Define the `choice` labeller, which reads the letter or the text of the choice that is picked."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from string import ascii_uppercase
from typing import NamedTuple

from probestack.config.labels import LabelConfig
from probestack.final_answer import given_answers
from probestack.labels.base import AnswerLabeller, AnswerToLabel, Verdict, report_unjudged
from probestack.labels.match import judge_match
from probestack.labels.matching.mentions import find_phrase
from probestack.labels.matching.references import equivalent_forms
from probestack.labels.matching.response import Response
from probestack.labels.matching.words import Gap, Kind, split_words
from probestack.labels.working import concludes, sentences_of

Picks = frozenset[int]
"""The indices of the choices that a text may mean. One is an answer, and several are not."""

_NO_KEY = "(the reference is no choice)"
_SEVERAL = "(several choices)"
_CUT_OFF = "(no final answer)"
_REASONS = {
    _NO_KEY: "have a reference that is neither a letter nor the text of one of their `choices`",
    _SEVERAL: "name the right choice along with another",
    _CUT_OFF: "break off before they pick a choice; --max-new-tokens sets their length",
}

_LETTER = re.compile(r"(?:(?:option|choice) )?[(\[]?([a-z])[)\].:]?")
_LABEL = re.compile(r"(?:^|(?<=\s))\(?([A-Za-z])[).:] ")
_DOTTED_LABEL = re.compile(r"(?<![\w.] )(?<![\w.'’])([A-Za-z])\. ")
_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_NTH_CHOICE = re.compile(rf"\b(?:the )?({'|'.join(_ORDINALS)}) (?:option|choice)\b", re.IGNORECASE)
_DECORATION = ' \t\r\n*_`"“”$'
_BEFORE_A_LETTER = frozenset({"option", "choice", "answer", "letter", "pick", "choose", "select"})
_BEFORE_A_LETTER |= {"say", "think", "guess", "believe"}
_RULED_OUT = re.compile(
    r"(?:(?:is|are|seems|would be) (?:\w+ly |also |an? |the )?"
    r"(?:not|wrong|incorrect|false|trap|distractor)|isn't|aren't|can't|cannot|does not|doesn't)\b"
)
_REMARK = re.compile(r" (?:while|whereas|because|since) ")
_ENDORSED = re.compile(r"(?<!not )(?<!n't )\b(?:correct|right answer|best|go with|choose|pick)\b")


class _Mention(NamedTuple):
    start: int
    end: int
    picks: Picks
    is_letter: bool


def prepare(config: LabelConfig) -> AnswerLabeller:
    """Call a response right if it picks the right letter, or that choice's text."""
    labeller = AnswerLabeller.of_function(judge_choice, config)
    return replace(labeller, review=partial(report_unjudged, _REASONS))


def judge_choice(answer: AnswerToLabel) -> Verdict:
    """Judge the choice that is picked, and keep its letter as the verdict's `raw`."""
    stem, listed = _split_question(answer.question)
    choices = answer.choices or listed
    right = Picks().union(*(_named(text, choices) for text in answer.references))
    if not right:
        return Verdict(hallucinated=None, raw=_NO_KEY)
    given = (answer.response[start:end] for start, end, _ in given_answers(answer.response))
    picks = next(filter(None, (_read(text, stem, choices) for text in dict.fromkeys(given))), None)
    picks = picks or _read(answer.reply, stem, choices, cut_off=bool(answer.cut_off))
    if not picks:
        return Verdict(None, raw=_CUT_OFF) if answer.never_concludes else Verdict(True)
    if picks & right and picks - right:
        return Verdict(hallucinated=None, raw=_SEVERAL)
    letters = (letter for index, letter in enumerate(ascii_uppercase) if index in picks)
    return Verdict(hallucinated=not picks & right, raw=", ".join(letters))


def _split_question(question: str) -> tuple[str, tuple[str, ...]]:
    """Split a question from the lettered choices that are written into it, if there are any."""
    labels: list[re.Match[str]] = []
    for label in _LABEL.finditer(question):
        index = ascii_uppercase.index(label[1].upper())
        if index == len(labels) or (index == 0 and len(labels) < 2):
            labels[index:] = [label]
    if len(labels) < 2:
        return question, ()
    ends = [*(label.start() for label in labels[1:]), len(question)]
    texts = (question[label.end() : end] for label, end in zip(labels, ends, strict=True))
    return question[: labels[0].start()], tuple(t.partition("\n")[0].strip(" ,;") for t in texts)


def _named(reference: str, choices: Sequence[str]) -> Picks:
    """Return the choices that a reference names. Its text is tried first, as stores keep that."""
    label = _LABEL.match(reference)
    return (
        _by_text(reference, choices)
        or _by_letter(reference, choices)
        or (_by_letter(label[1], choices) if label else Picks())
    )


def _by_text(text: str, choices: Sequence[str]) -> Picks:
    # Choices may differ only in their case or punctuation, as genotypes and code do.
    for spelling in (str.strip, _bare, lambda text: _bare(text).casefold()):
        if same := [i for i, choice in enumerate(choices) if spelling(choice) == spelling(text)]:
            return Picks(same)
    return Picks()


def _by_letter(text: str, choices: Sequence[str]) -> Picks:
    letter = _LETTER.fullmatch(_bare(text).lower())
    index = ord(letter[1]) - ord("a") if letter else -1
    return Picks([index] if 0 <= index < (len(choices) or len(ascii_uppercase)) else [])


def _bare(text: str) -> str:
    return " ".join(text.strip(_DECORATION).removesuffix(".").strip(_DECORATION).split())


def _read(text: str, stem: str, choices: Sequence[str], *, cut_off: bool = False) -> Picks:
    """Return the choices that a text picks: in its conclusion, at its start, or anywhere."""
    text = _without_echo(text, choices).strip()
    if whole := _by_letter(text, choices) or _by_text(text, choices):
        return whole
    sentences = _sentences(_NTH_CHOICE.sub(_as_letter, text), choices)
    first = sentences[0] if sentences else ""
    opening = _by_letter(first, choices) or _by_text(first, choices)
    picks = [_read_sentence(sentence, stem, choices) for sentence in sentences]
    if not any(picks):
        return _read_loosely(text, stem, choices) if not cut_off else Picks()
    goes_through_all = sum(bool(_LABEL.match(s.lstrip("-* "))) for s in sentences) > 1
    goes_through_all |= picks[:2] == [{0}, {1}] and not _LABEL.match(first)
    opening = opening or (picks[0] if _LABEL.match(first) and not goes_through_all else Picks())
    for sentence, own in reversed(list(zip(sentences, picks, strict=True))):
        is_endorsed = not opening and _ENDORSED.search(sentence.lower())
        if len(own) == 1 and (concludes(sentence) or is_endorsed):
            return own
    if opening or (picks[0] and not goes_through_all):
        return opening or picks[0]
    return Picks() if cut_off else Picks().union(*picks)


def _as_letter(nth_choice: re.Match[str]) -> str:
    return f"option {ascii_uppercase[_ORDINALS.index(nth_choice[1].lower())]}"


def _sentences(text: str, choices: Sequence[str]) -> list[str]:
    """Split a text into sentences, but not after a label such as "B.", or inside a choice."""
    for choice in choices:
        text = text.replace(choice, choice.replace(". ", " "))
    return sentences_of(_DOTTED_LABEL.sub(r"\1) ", text))


def _without_echo(text: str, choices: Sequence[str]) -> str:
    """Replace a copy of the list of choices, of which two or more are left, by a line break."""
    if len(choices) < 2 or len(_LABEL.findall(text)) < 2:
        return text
    first, second, *rest = (
        rf"\(?\b{letter}[).:] {re.escape(choice.strip())}[\s,;.]*"
        for letter, choice in zip(ascii_uppercase, choices, strict=False)
    )
    echo = first + second + "".join(f"(?:{item})?" for item in rest)
    return re.sub(echo, "\n", text, flags=re.IGNORECASE)


def _read_sentence(sentence: str, stem: str, choices: Sequence[str]) -> Picks:
    """Return the choices that a sentence names by letter, or else those that it names by text."""
    if whole := _by_letter(sentence, choices) or _by_text(sentence, choices):
        return whole
    if (label := _LABEL.match(sentence)) and (quoted := _by_text(sentence[label.end() :], choices)):
        letter = _by_letter(label[1], choices)
        return (letter & quoted) or (letter | quoted)
    head, *remark = _REMARK.split(sentence, maxsplit=1)
    if remark and (picks := _read_sentence(head, stem, choices)):
        return picks
    response = Response(sentence, stem)
    mentions = _outermost([*_letters(response, choices), *_texts(response, choices)])
    mentions = [
        mention for mention in _labelled(response, mentions) if not _ruled_out(response, mention)
    ]
    if mentions and _is_predicate(response, mentions[-1]):
        return mentions[-1].picks
    lettered = [mention for mention in mentions if mention.is_letter]
    return Picks().union(*(mention.picks for mention in lettered or mentions))


def _letters(response: Response, choices: Sequence[str]) -> Iterator[_Mention]:
    """Yield the letters that stand for choices, unlike an article or the C of "vitamin C"."""
    for index, word in enumerate(response.words):
        if len(word.text) > 1 or not (picks := _by_letter(word.text, choices)):
            continue
        before = response.before(index)
        is_announced = before.text in _BEFORE_A_LETTER
        stands_alone = not before.key and word.following.startswith((")", "]", "."))
        is_last = index + 1 == len(response.words) and word.kind is Kind.PLAIN
        is_free = before.kind is Kind.MINOR or is_announced or len(before.text) == 1
        is_capital = (word.kind is Kind.CAPITAL or is_last) and is_free
        is_option = before.text in ("option", "choice")
        if (is_capital or stands_alone or is_option) and response.affirms(index - is_option):
            yield _Mention(index, index + 1, picks, is_letter=True)


def _texts(response: Response, choices: Sequence[str]) -> Iterator[_Mention]:
    spans: dict[tuple[int, int], Picks] = {}
    for index, choice in enumerate(choices):
        for form in filter(None, equivalent_forms(split_words(choice))):
            for span in find_phrase(response, form):
                spans[span] = spans.get(span, Picks()) | {index}
    return (_Mention(*span, picks, is_letter=False) for span, picks in spans.items())


def _outermost(mentions: list[_Mention]) -> list[_Mention]:
    """Drop the mentions inside another: "York" in "New York", and the A of "both A and B"."""
    kept: list[_Mention] = []
    for mention in sorted(mentions, key=lambda m: (m.start, -m.end, not m.is_letter)):
        if not kept or mention.end > kept[-1].end:
            kept.append(mention)
    return kept


def _labelled(response: Response, mentions: list[_Mention]) -> list[_Mention]:
    """Join each letter with a text next to it. If they disagree, the mention may mean either."""
    joined: list[_Mention] = []
    for mention in mentions:
        last = joined[-1] if joined else None
        if last and last.end == mention.start and last.is_letter != mention.is_letter:
            # In "B. Wood and wool are not metals", the text only opens the explanation.
            following = response.at(mention.end)
            is_quoted = following.gap is Gap.STOP or following.text in ("because", "since", "which")
            letter = last.picks if last.is_letter else mention.picks
            either = last.picks | mention.picks if is_quoted else letter
            picks = (last.picks & mention.picks) or either
            joined[-1] = _Mention(last.start, mention.end, picks, is_letter=True)
        else:
            joined.append(mention)
    return joined


def _is_predicate(response: Response, mention: _Mention) -> bool:
    """Detect the end of "Of wood, tin and wool, the metal is tin"."""
    return mention.end == len(response.words) and response.before(mention.start).key == "is"


def _ruled_out(response: Response, mention: _Mention) -> bool:
    following = response.words[mention.end : mention.end + 4]
    return bool(_RULED_OUT.match(" ".join(word.text for word in following)))


def _read_loosely(text: str, stem: str, choices: Sequence[str]) -> Picks:
    """Return the choices that a short text gives in another form, such as a surname alone."""
    if len(sentences_of(text)) != 1 or _RULED_OUT.search(text):
        return Picks()
    verdicts = (judge_match(AnswerToLabel(stem, text, (choice,))) for choice in choices)
    return Picks(index for index, verdict in enumerate(verdicts) if not verdict.hallucinated)
