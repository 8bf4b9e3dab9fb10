"""Find where a response's thinking ends, and the last answer that it explicitly gives.

A response is its thinking, if it has any, and then its reply. The reply may show its working, and
may give several answers, of which the last one counts. All offsets are into the whole response.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple


class ThinkingMarkers(NamedTuple):
    """The text that a family of models writes before and after its thinking."""

    opening: str
    closing: str
    lead_in: str = ""
    """What the model writes just before `closing`. Write both to end its thinking for it."""


THINKING_MARKERS = (
    ThinkingMarkers("<think>", "</think>"),  # Qwen3, DeepSeek, GLM, SmolLM3, OLMo 3, Phi-4
    ThinkingMarkers("[THINK]", "[/THINK]"),  # Magistral, Ministral
    ThinkingMarkers("<seed:think>", "</seed:think>"),  # Seed-OSS
    ThinkingMarkers(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"
    ),
    ThinkingMarkers("<|channel>thought", "<channel|>"),  # Gemma 4
    ThinkingMarkers("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A Reasoning
    ThinkingMarkers("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ThinkingMarkers("◁think▷", "◁/think▷"),  # Kimi-VL
    ThinkingMarkers("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker, Sky-T1
    ThinkingMarkers("<thought>", "</thought>"),  # EXAONE Deep
    ThinkingMarkers("<thinking>", "</thinking>"),  # any model that is prompted to
)
"""The markers of reasoning models. A chat template may put the opening one in the prompt."""


class GivenAnswer(NamedTuple):
    """One place where a reply explicitly gives an answer."""

    start: int
    end: int
    retraction: str = ""
    """For a changed mind, the words that withdraw what came before, such as "Wait, no"."""


_CLOSING = re.compile("|".join(re.escape(markers.closing) for markers in THINKING_MARKERS))
_OPENING = re.compile("|".join(re.escape(markers.opening) for markers in THINKING_MARKERS))
_REPLY_START = re.compile(r"\s*(?:<\|START_RESPONSE\|>|<\|begin_of_solution\|>|<response>)?\s*")
_REPLY_END = re.compile(
    r"<\|(?:END_RESPONSE|end_of_solution|return)\|>|</response>"
    r"|\n(?:Q|Question|Problem) ?:"  # A base model goes on to ask itself the next question.
)

BOX_COMMAND = r"\\(?:boxed|fbox)"
HASHES = r"(?<!\#)\#{4}(?!\#)"
"""The patterns of the two marks of a worked solution's answer, as MATH and GSM8K write them."""

_GAP = r"[ \t*_]{1,6}"
_WHICH = rf"(?:(?:final|correct|right|best|short|most\ likely|most\ appropriate){_GAP}){{0,2}}"
_IS = r"(?:is|was|(?:would|should|must|will)\ be)"
_SUPPOSED = r"(?:if|whether|what|unless|hope|(?:may|might|could)\ (?:think|say|assume)(?:\ that)?)"
_NAME = r"(?-i:[A-Z\d])"
_BOX = rf"{BOX_COMMAND}\ ?\{{"
_NEXT_BOX = re.compile(rf"\}}[$\\() ]{{0,4}}(?:,|,?\ ?(?:and|or))[$\\() ]{{1,4}}{_BOX}")
_MARK = re.compile(
    rf"""
    (?P<box>{_BOX})|(?P<another_box>{_NEXT_BOX.pattern})
    |(?P<tag><answer>|<\|begin_of_box\|>)
    |(?P<supposed>\b{_SUPPOSED}\ (?:the|my)\ answer\b)
    |(?P<label>
        (?:^[ \t*_#>-]{{0,9}}|(?<=[.!?,]\ )[*_]{{0,3}}){_WHICH}
        (?:answer|réponse|respuesta|antwort|ответ)[ *_]{{0,4}}(?::|$)
        |(?<![^\W_])final\ answer[ *_]{{0,4}}:|答案[是为為:：])
    |(?P<hashes>{HASHES})
    |(?P<phrase>
        (?<![^\W_])(?:(?:the|my|our){_GAP}{_WHICH}|(?:final|correct)\ |^)answer
        (?:\ to(?:\ [^\s.]{{1,20}}){{1,12}}?|\ here|,\ then,)?{_GAP}{_IS}(?![^\W_])
        |\b(?:correct|right|best)\ (?:option|choice)(?:\ {_IS}\b|:)
        |\b(?:here\ is|here's)\ (?:the|my)\ {_WHICH}answer:
        |\bi(?:'ll|’ll|\ will|'d|\ would)\ go\ with\b|"(?:final_)?answer":
        |\b(?:la\ réponse\ est|la\ respuesta\ es|die\ antwort\ (?:ist|lautet))\b)
    |(?P<afterwards>\ is\ (?:the|my)\ {_WHICH}(?:answer|option|choice)(?=[.!]|$))
    |(?P<retraction>\bwait,?\ no(?=,?\ {_NAME})
        |\b(?:at\ first,?\ i|i\ (?:first|initially|originally))\ thought\ [^.\n]{{1,80}}?\ but\b
        |(?<=[.!?,;…—–\n-])\ ?[*_(]{{0,3}}(?:(?:oh|hmm|but|oops|sorry),?\ )?(?:
        (?:wait|actually|sorry)[ ,.!…—–-]{{1,4}}(?:no(?=\ ?[,.!:;…—–-]|\ it\b|$)
            |that(?:'s|’s|\ is)\ (?:wrong|incorrect|not\ (?:right|correct)))
        |no[ ,.!]{{1,3}}(?:wait|sorry)(?=\ ?[,.!:;…—–-]|\ it\b)
        |(?:scratch|strike|make)\ that(?=[,.:;]|\ {_NAME})|correction:
        |on\ (?:second\ thoughts?|reflection)\b|let\ me\ correct\ (?:that|myself)
        |i\ meant?(?:\ to\ say)?(?=\ {_NAME})|or\ rather\b|i\ was\ wrong(?=[,.:;])
        |(?:wait|actually|sorry|no),?\ (?:i\ think\ )?(?:it's|it’s|it\ {_IS})(?:\ actually)?
            (?=\ {_NAME})
        |(?:(?:wait|actually|sorry|(?<=[.!?]\ )no),|wait,?\ actually|actually,\ the\ \w+\ {_IS})
            (?=(?:\ {_NAME}[\w'-]*){{1,4}}[.!]?\Z)))
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
# Most replies have no mark, and this shows that far sooner than the search for marks does.
_CUES = (
    *("answer", "box", "####", "option", "choice", "go with"),
    *("réponse", "respuesta", "antwort", "ответ", "答案"),
    *("wait", "actually", "sorry", "h that", "ke that", "correct"),
    *("thought", "i mean", "or rather", "was wrong", "no, ", "no it", "on reflection"),
)
_AFTER_RETRACTION = re.compile(
    rf"[\s,.!:;…—–)*_-]*(?:(?:actually|sorry|i meant?|it's|it’s|it {_IS}),? )*", re.IGNORECASE
)
# What follows "the answer is" may be a remark about the answer.
_REMARK = re.compile(
    r"(?:(?:a bit|quite|very|more|fairly|rather|somewhat|indeed|also) )?(?:not|correct|incorrect"
    r"|wrong|right(?=\W*$)|consistent|reasonable|based|because|complicated|complex|simple|subjective"
    r"|straightforward|obvious|clear|verified|confirmed|supported|derived|obtained|found|rounded"
    r"|helpful|useful|easy|well.known|widely|often|surprising|sensible|plausible|valid|accurate"
    r"|an integer|a whole number|the same|in the (?:text|passage|context)$)\b"
)
_PRONOUN = re.compile(r"\b(?:this|that|it|which|what|here|so)$", re.IGNORECASE)
_HEADING = re.compile(r"Step\b|\d+[.)] ")
_NUMBER = re.compile(r"[-−$€£]{0,2}[\d.,/]+%?")
_BRACE = re.compile(r"\\.|[{}]")
_TAG_END = re.compile(r"</answer>|<\|end_of_box\|>")
_LEADING = re.compile(r"[\s*_:：,]*")
_NEW_SENTENCE = r" (?:The|This|That|It|I|But|However|Wait|(?:\w+ ){1,2}(?:is|are|was))\b(?!\.)"
_SENTENCE_END = re.compile(
    r"(?:(?<!\b[A-Z])(?<!\b(?:St|Mt|Dr|Mr|Ms|Jr|Sr|vs))(?<!Mrs)(?<!\.[a-z])\.|[!?])(?=[*_\"”]{0,3}\s)"
    rf"|\.(?={_NEW_SENTENCE})|。|\n"
)
_NAMES_IT = re.compile(r"\. It(?: is|'s| was) (?:called )?[A-Z]")
_JSON_VALUE = re.compile(r'"[^"]*"|\[[^\]]*\]|[^,}]*')
_BLOCK = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|(?:(?:[-*•]|\d+[.)]) [^\n]*\n*){2,}", re.DOTALL)
_WRAPPERS = [("$", "$"), ("\\(", "\\)"), ("\\[", "\\]"), ('"', '"'), ("“", "”"), ("`", "`")]
_WRAPPERS += [(f"\\{name}{{", "}") for name in ("text", "textbf", "mathrm", "mathbf")]
_LONGEST_SUBJECT = 80
_MOST_WORDS_OF_A_BARE_ANSWER = 6


def thinking_end(response: str) -> int | None:
    """Return the offset just past the last closing marker, or None if no thinking has ended."""
    end = max((marker.end() for marker in _CLOSING.finditer(response)), default=None)
    return None if end is None or _OPENING.search(response, end) else end


def reply_span(response: str) -> tuple[int, int] | None:
    """Return the offsets of the reply, or None if the response ends while it is still thinking."""
    start = thinking_end(response) or 0
    if _OPENING.search(response, start):
        return None
    start = _skip(_REPLY_START, response, start, len(response))
    ending = _REPLY_END.search(response, start)
    return start, start + len(response[start : ending.start() if ending else None].rstrip())


def after_thinking(response: str) -> str | None:
    """Return all the text after a response's thinking, or None if that thinking never ends."""
    if end := thinking_end(response):
        return response[end:].strip()
    return None if _OPENING.search(response) else response


def final_answer_span(response: str) -> tuple[int, int] | None:
    """Return the offsets of the last answer that is explicitly given outside the thinking."""
    last = next(given_answers(response), None)
    return last and (last.start, last.end)


def final_answer(response: str) -> str:
    """Return the last answer that is explicitly given, or else the whole reply."""
    start, end = final_answer_span(response) or reply_span(response) or (0, 0)
    return response[start:end]


def given_answers(response: str) -> Iterator[GivenAnswer]:
    """Yield the answers that the reply explicitly gives, from the last to the first."""
    offset, end = reply_span(response) or (0, 0)
    reply = response[offset:end]
    lowered = reply.lower()
    if not any(cue in lowered for cue in _CUES):
        return
    # Each answer is looked for only up to the next mark, so the whole search takes linear time.
    limit = len(reply)
    for mark in reversed(list(_MARK.finditer(reply))):
        start, end = _trimmed(reply, *_answer_at(mark, limit))
        if start < end:
            retraction = mark["retraction"] or ""
            yield GivenAnswer(offset + start, offset + end, retraction.strip())
        if start < end or mark.lastgroup not in ("afterwards", "another_box"):
            limit = mark.start()


def _answer_at(mark: re.Match[str], limit: int) -> tuple[int, int]:
    """Return the span of the answer that a mark announces. It is empty if there is none."""
    reply, start = mark.string, mark.end()
    match mark.lastgroup:
        case "box":
            end = first_end = closing_brace(reply, start, limit)
            while another := _NEXT_BOX.match(reply, end, limit):  # Boxes in a row are one answer.
                end = closing_brace(reply, another.end(), limit)
            return (start, end) if end == first_end else (mark.start(), min(end + 1, limit))
        case "tag":
            closing = _TAG_END.search(reply, start, limit)
            return start, closing.start() if closing else limit
        case "hashes":
            line = reply[start:limit].partition("\n")[0]
            is_last = start + len(line) == len(reply) and not _HEADING.match(line.strip())
            is_answer = is_last or _NUMBER.fullmatch(line.strip())
            return start, start + len(line) if is_answer else start
        case "label" | "phrase":
            return _announced(mark, limit)
        case "afterwards":
            first = max(mark.start() - _LONGEST_SUBJECT, 0)
            stops = (stop.end() for stop in _SENTENCE_END.finditer(reply, first, mark.start()))
            first = max(stops, default=first)
            return first, first if _PRONOUN.search(reply, first, mark.start()) else mark.start()
        case "retraction":
            start = _skip(_AFTER_RETRACTION, reply, start, limit)
            # If nothing follows "Wait, no", those words are all that is left of the answer.
            return (start, limit) if start < len(reply) else mark.span()
    return start, start


def _announced(mark: re.Match[str], limit: int) -> tuple[int, int]:
    """Return the span of the sentence, list or formula after words such as "the answer is"."""
    reply = mark.string
    start = _skip(_LEADING, reply, mark.end(), limit)
    if block := _BLOCK.match(reply, start, limit):
        return block.span()
    if mark[0].startswith('"'):  # a field of a JSON object
        limit = _skip(_JSON_VALUE, reply, start, limit)
    stop = _SENTENCE_END.search(reply, start, limit)
    end = stop.start() if stop else limit
    sentence = reply[start:end].rstrip(". ")
    if mark["phrase"] and _REMARK.match(sentence):
        return start, start
    # A reply that opens with "Answer:" and a whole sentence has no working to set it apart from.
    is_prefix = mark["label"] and mark.start() == 0
    is_wordy = len(sentence.split()) > _MOST_WORDS_OF_A_BARE_ANSWER
    runs_on = sentence.endswith(":") or _NAMES_IT.match(reply, end, limit)
    return start, limit if (is_prefix and is_wordy) or runs_on else end


def closing_brace(text: str, start: int, limit: int) -> int:
    """Return the offset of the brace that closes the one before `start`, or else `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return start


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Narrow a span to leave out emphasis, quotes, formula delimiters and a closing full stop."""
    for _ in range(3):
        start = _skip(_LEADING, text, start, end)
        inner = text[start:end].rstrip(" \t\r\n*_.,")
        end = start + len(inner)
        for left, right in _WRAPPERS:
            core = inner.removeprefix(left).removesuffix(right)
            if len(core) == len(inner) - len(left + right) and right not in core:
                start, end = start + len(left), end - len(right)
    return start, end


def _skip(pattern: re.Pattern[str], text: str, start: int, limit: int) -> int:
    found = pattern.match(text, start, limit)
    return found.end() if found else start
