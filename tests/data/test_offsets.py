"""Offsets that another tool counted are read right if a flag says how, and are never silent."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack.data.offsets import Offsets, placed
from probestack.errors import DataError

RESPONSE = "  Café 🎉🎉\r\nopens.\r\nIt was\r\nbuilt in 1802 of brick, they say."
COUNTS = {
    "code-points": lambda before, text: (len(before), len(before + text)),
    "utf-16": lambda before, text: [
        len(t.encode("utf-16-le")) // 2 for t in (before, before + text)
    ],
    "utf-8": lambda before, text: [len(t.encode()) for t in (before, before + text)],
    "lf": lambda before, text: [len(t.replace("\r\n", "\n")) for t in (before, before + text)],
    "trimmed": lambda before, text: [len(t.lstrip()) for t in (before, before + text)],
    "end-included": lambda before, text: (len(before), len(before + text) - 1),
    "from-1": lambda before, text: (len(before) + 1, len(before + text)),
}
OTHERS = list(COUNTS)[1:]


def row(form, text="1802", response=RESPONSE, with_text=False):
    start, end = COUNTS[form](response[: response.index(text)], text)
    span = {"start": start, "end": end} | ({"text": text} if with_text else {})
    return {"source": "The mill is of stone.", "response": response, "spans": [span]}


def marked(questions):
    rows = questions.rows["response", "spans"].rows()
    return [text[span["start"] : span["end"]] for text, spans in rows for span in spans]


TEXTS = st.lists(st.sampled_from(["a", " ", "é", "水", "🎉", "\r\n", "\n"])).map("".join)


@given(st.sampled_from(list(COUNTS)), TEXTS, TEXTS, TEXTS)
def test_each_format_gives_the_code_points_that_it_counted(form, before, inside, after):
    text = f"<{inside}>"
    offsets = Offsets(*COUNTS[form](before, text), text)
    assert placed(offsets, before + text + after, form) == (len(before), len(before + text))


@pytest.mark.parametrize("form", OTHERS)
def test_a_text_that_disagrees_is_refused_with_the_format_that_fits(read, save, form):
    path = save(row(form, with_text=True))
    with pytest.raises(DataError, match=f"item 1, column 'spans': .* --offset-format {form}\\.$"):
        read(path)
    assert marked(read(path, offset_format=form)) == ["1802"]


@pytest.mark.parametrize("form", OTHERS)
def test_bare_offsets_get_a_note_with_the_format_that_fits(read, save, form):
    path = save(row(form), row(form, "built", f"{RESPONSE} Yes."))
    assert re.search(f"holds '1802' and not .* {form} \\(items 1, 2\\)", read(path).notes[1])
    found = read(path, offset_format=form)
    assert (marked(found), found.notes[1:]) == (["1802", "built"], ())


def test_code_points_that_give_whole_words_get_no_note(read, save):
    found = read(save(row("code-points")))
    assert (marked(found), found.notes[1:]) == (["1802"], ())


@pytest.mark.parametrize("form", ["utf-16", "utf-8"])
def test_a_script_without_spaces_cannot_show_the_format_so_it_is_asked_for(read, save, form):
    mill = "水は石で建てられ、谷の小麦を挽いたと言われている。"
    path = save(row(form, "石", f"🎉{mill}"), row(form, "石", mill))
    assert re.search(f"holds '石' and not .* --offset-format {form}", read(path).notes[1])
    assert read(path, offset_format="code-points").notes[1:] == ()


def test_a_span_that_cuts_a_word_for_no_known_reason_is_named(read, save):
    found = read(save(row("code-points", "n 18", "It was built in 1802.")))
    assert "holds 'n 18', which begins or ends inside a word" in found.notes[1]


@pytest.mark.parametrize(
    ("span", "message"),
    [([0, 1], "does not hold whole characters"), ([0, 5], "is outside"), ([-2, 4], "is outside")],
)
def test_units_that_are_no_characters_of_the_response_are_refused(read, save, span, message):
    with pytest.raises(DataError, match=message):
        read(save({"question": "?", "response": "🎉ab", "spans": span}), offset_format="utf-16")
