"""Place a file's offsets in their response, and notice when they were counted in another way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from probestack.config.data import OffsetFormat
from probestack.data.cells import CellError, shown, tidied
from probestack.data.quotes import QuoteSearch, Span, cuts_word

# No response holds half of a surrogate pair, so one can stand for a line end of two characters.
_LINE_END = "\ud800"
_MOST_SPANS_COMPARED = 20


class Offsets(NamedTuple):
    """A span's offsets as a file gives them, with the text that it says they hold, if it does."""

    start: int
    end: int
    text: str | None = None


@dataclass(frozen=True)
class _Counting:
    """One way to count offsets."""

    description: str
    in_code_points: Callable[[str, int, int], Span]
    """Convert a response's start and end. Offsets that split a character raise `UnicodeError`."""
    is_unwitting: bool = False
    """Whether tools count in this way without saying so. It is then suspected without a sign."""

    def place(self, response: str, offsets: Offsets) -> Span | None:
        """Return the code points that the offsets stand for, or None if there are none."""
        try:
            start, end = self.in_code_points(response, offsets.start, offsets.end)
        except UnicodeError:
            return None
        return (start, end) if offsets.start >= 0 and 0 <= start < end <= len(response) else None

    def fits(self, response: str, offsets: Offsets) -> bool:
        """Return whether the offsets give their text or, if they have none, whole words."""
        if (place := self.place(response, offsets)) is None:
            return False
        held = response[slice(*place)]
        if offsets.text is not None:
            return tidied(held) == tidied(offsets.text)
        return held == held.strip() and not cuts_word(response, place)


def _in_units(encoding: str, unit_bytes: int, response: str, start: int, end: int) -> Span:
    encoded = response.encode(encoding)

    def converted(offset: int) -> int:
        n_beyond = max(0, offset - len(encoded) // unit_bytes)
        return len(encoded[: offset * unit_bytes].decode(encoding)) + n_beyond

    return converted(start), converted(end)


def _after_trimming(response: str, start: int, end: int) -> Span:
    n_spaces = len(response) - len(response.lstrip())
    return start + n_spaces, end + n_spaces


def _with_short_line_ends(response: str, start: int, end: int) -> Span:
    text = response.replace("\r\n", _LINE_END)
    return start + text.count(_LINE_END, 0, start), end + text.count(_LINE_END, 0, end)


_USUAL: OffsetFormat = "code-points"
_COUNTINGS: dict[OffsetFormat, _Counting] = {
    _USUAL: _Counting(
        "the code points of the response as it is written, from 0 and with the end excluded",
        lambda response, start, end: (start, end),
    ),
    "utf-16": _Counting(
        "an emoji as two, as JavaScript does", partial(_in_units, "utf-16-le", 2), is_unwitting=True
    ),
    "lf": _Counting("a \\r\\n line end as one", _with_short_line_ends, is_unwitting=True),
    "trimmed": _Counting("from the end of the response's leading space", _after_trimming),
    "utf-8": _Counting("the bytes of UTF-8", partial(_in_units, "utf-8", 1), is_unwitting=True),
    "end-included": _Counting(
        "from 0 and with the end included", lambda response, start, end: (start, end + 1)
    ),
    "from-1": _Counting(
        "from 1 and with the end included", lambda response, start, end: (start - 1, end)
    ),
}


def placed(offsets: Offsets, response: str, form: OffsetFormat | None) -> Span:
    """Return the code points of a span. Offsets that do not fit the response raise `CellError`."""
    counting = _COUNTINGS[form or _USUAL]
    place = counting.place(response, offsets)
    if place and (offsets.text is None or counting.fits(response, offsets)):
        return place
    rival = next((name for name, each in _COUNTINGS.items() if each.fits(response, offsets)), None)
    remedy = (
        f"it fits if the offsets count {_COUNTINGS[rival].description}, so correct it or pass "
        f"--offset-format {rival}"
        if rival
        else f"count {counting.description}, or give only quotes"
    )
    raise CellError(f"{_name(offsets)} {_problem(offsets, response, place)}; {remedy}")


def _name(offsets: Offsets) -> str:
    return f"the span from {offsets.start} to {offsets.end}"


def _problem(offsets: Offsets, response: str, place: Span | None) -> str:
    if place:
        problem = f"holds {shown(response[slice(*place)])}, but its text is {shown(offsets.text)}"
    elif offsets.start >= offsets.end:
        problem = "holds no character"
    elif offsets.start < 0 or offsets.end > len(response):
        problem = (
            f"is outside the response {shown(response, 30)}, which has {len(response):,} characters"
        )
    else:
        problem = f"does not hold whole characters of the response {shown(response, 30)}"
    if offsets.text and (places := QuoteSearch(response).find(offsets.text)):
        start, end = min(places, key=lambda each: abs(each[0] - offsets.start))
        problem += f" (the text stands from {start} to {end})"
    return problem


class _RowSpan(NamedTuple):
    row: int
    response: str
    offsets: Offsets

    def read_by(self, counting: _Counting) -> str | None:
        place = counting.place(self.response, self.offsets)
        return self.response[slice(*place)] if place else None

    def fits(self, counting: _Counting) -> bool:
        return counting.fits(self.response, self.offsets)


class Doubt(NamedTuple):
    """A reason to think that some rows' offsets mark other words than were meant."""

    rows: list[int]
    reason: str


def doubt_about(
    offsets: Sequence[Sequence[Offsets]], responses: Sequence[str], form: OffsetFormat | None
) -> Doubt | None:
    """Question the offsets that come without a text, since nothing else can check those.

    Every span must have been `placed`. A way of counting that the user has named is believed.
    """
    spans = [
        _RowSpan(row, response, each)
        for row, (own, response) in enumerate(zip(offsets, responses, strict=True))
        for each in own[:_MOST_SPANS_COMPARED]
    ]
    if all(span.offsets.text is not None for span in spans):
        return None
    if form is None and (rivals := list(_rivals(spans))):
        _, doubt = max(rivals, key=lambda each: (each[0], len(each[1].rows)))
        return doubt
    return _cut_words(spans, _COUNTINGS[form or _USUAL])


def _rivals(spans: list[_RowSpan]) -> Iterator[tuple[int, Doubt]]:
    """Yield each counting that suits the spans, with how many more of them it fits than ours."""
    usual = _COUNTINGS[_USUAL]
    as_usual = [(span, span.read_by(usual), span.fits(usual)) for span in spans]
    for name, rival in _COUNTINGS.items():
        gains = [
            (span.fits(rival) - fits, span)
            for span, held, fits in as_usual
            if span.read_by(rival) != held
        ]
        lead = sum(gain for gain, _ in gains)
        if gains and (lead > 0 or (lead == 0 and rival.is_unwitting)):
            _, example = max(gains, key=lambda each: each[0])
            reason = (
                f"the offsets may count {rival.description}, so that {_name(example.offsets)} "
                f"holds {shown(example.read_by(rival))} and not {shown(example.read_by(usual))}; "
                f"if they do, pass --offset-format {name}"
            )
            yield lead, Doubt(sorted({span.row for _, span in gains}), reason)


def _cut_words(spans: list[_RowSpan], counting: _Counting) -> Doubt | None:
    cutting = [
        span
        for span in spans
        if span.offsets.text is None
        and (place := counting.place(span.response, span.offsets))
        and cuts_word(span.response, place)
    ]
    if not cutting:
        return None
    reason = (
        f"{_name(cutting[0].offsets)} holds {shown(cutting[0].read_by(counting))}, which begins or "
        f"ends inside a word; check that the offsets count {counting.description}"
    )
    return Doubt(sorted({span.row for span in cutting}), reason)
