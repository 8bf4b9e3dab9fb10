"""Long answers: their spans in every notation, their sources, and their layouts."""

import csv
import io
import json
from datetime import date, time

import openpyxl
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack.cli import main
from probestack.config.data import DataConfig
from probestack.data.questions import read_questions
from probestack.data.quotes import mark, merged
from probestack.errors import ConfigError, DataError
from probestack.extract.tasks import infer_task

SOURCE = "The mill at the ford was built of stone and ground wheat."
ANSWER = "The mill was built in 1802 of brick."
YEAR, BRICK = (22, 26), (30, 35)
ODD = "  🎉 水車は1802年。e\u0301te\u0301\u00a0x\r\nof brick \r\n"
LONG = "It was a mill that stood at the ford, and it ground wheat for the whole of the valley. " * 2


def row(spans, response=ANSWER, **others):
    return {"question": "What?", "context": SOURCE, "response": response, "spans": spans, **others}


def spans_of(questions):
    lists = questions.rows["spans"].to_list()
    return [spans and [(span["start"], span["end"]) for span in spans] for spans in lists]


def as_csv(*rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


LABEL_STUDIO = {"1802": "Wrong", "mill": "Supported", "brick": "Wrong"}
NOTATIONS = [
    [{"start": 22, "end": 26, "text": "1802"}, {"start": 30, "end": 35, "label": "Conflict"}],
    [{"Start Char": "30", "End Char": 35.0}, {"begin": 22, "stop": 26}],
    [{"offset": 22, "length": 4}, {"index": 30, "span": "brick"}],
    [{"span": [22, 26]}, {"value": {"start": 30, "end": 35, "labels": ["x"]}}],
    [{"quote": "1802"}, {"span": "brick"}, {"span": "mill", "label": "Supported"}],
    [{"text": "1802", "supported": False}, {"text": "mill", "supported": True}, {"text": "brick"}],
    [[{"value": {"text": text, "labels": [label]}} for text, label in LABEL_STUDIO.items()]],
    {"start": [22, 30], "end": [26, 35]},
    [[22, 26], [30, 35]],
    [[22, 26, "DATE"], [30, 35, "brick"]],
    [[22, 25], [23, 26], [30, 35], [31, 32], [30, 35]],
    ["brick", "1802"],
    ["BRICK", " “1802” ", ""],
]


@pytest.mark.parametrize("cell", NOTATIONS)
def test_every_notation_gives_the_same_spans_in_json_and_in_a_csv_cell(read, save, write, cell):
    paths = [
        save(row(cell)),
        write("json.csv", as_csv(row(json.dumps(cell)))),
        write("python.tsv", as_csv(row(repr(cell)), delimiter="\t")),
    ]
    assert [spans_of(read(path)) for path in paths] == [[[YEAR, BRICK]]] * 3


@pytest.mark.parametrize(
    "cell",
    [
        *("22-26; 30-35", "[(22, 26), (30, 35)]", "[22, 26]; [30, 35]", "['1802' 'brick']"),
        *("1802|brick", "1802\nbrick", "- 1802\n- brick", "1. 1802\n2. brick"),
        *('"1802", "brick"', "“1802”; “brick”", "[“1802”, “brick”]"),
        # pandas saves these in CSV for the lists of a Parquet file.
        "[[22 26]\n [30 35]]",
        "[array([22, 26]) array([30, 35], dtype=int32)]",
        "[{'start': 22, 'end': 26, 'why': 'array(1 2)'}\n {'start': np.int64(30), 'end': 35}]",
    ],
)
def test_spans_may_be_typed(read, save, cell):
    assert spans_of(read(save(row(cell)))) == [[YEAR, BRICK]]


def test_text_that_looks_like_offsets_is_a_quote_if_the_response_holds_it(read, save):
    rows = row("3-5", "Open 3-5 daily."), row("[2] says so", "And [2] says so."), row([22, 26])
    assert spans_of(read(save(*rows))) == [[(5, 8)], [(4, 15)], [YEAR]]


def test_clean_and_unlabelled_rows_differ(read, save, write):
    found = read(save(row(["1802"]), row([]), row(None)))
    assert spans_of(found) == [[YEAR], [], None]
    assert found.rows["hallucinated"].to_list() == [True, False, None]
    assert spans_of(read(write("a.csv", as_csv(row("1802"), row("[]"), row(""))))) == spans_of(
        found
    )
    sheet = read(write("b.csv", as_csv(row("1802"), row(""), row("None"))))
    assert spans_of(sheet) == [[YEAR], [], []]
    assert "2 with nothing in 'spans' count as clean" in sheet.notes[1]


def test_verdicts_beside_spans_settle_only_blank_cells(read, save):
    rows = row(["1802"], label=0), row(None, label=0), row(None, label=1)
    found = read(save(*rows), label_means="hallucinated")
    assert found.rows["hallucinated"].to_list() == [True, False, None]
    assert "the spans overrule 1 of the verdicts (item 1)" in " ".join(found.notes)
    assert spans_of(read(save(*rows))) == [[YEAR], None, None]


def test_offsets_count_the_response_as_given_in_every_format(read, save, write, tmp_path):
    places = [(ODD.index(text), ODD.index(text) + len(text), text) for text in ("1802年", "brick")]
    cell = [dict(zip(("start", "end", "text"), place, strict=True)) for place in places]
    rows = [row(cell, ODD), row([{"start": 3, "end": 5, "text": "it"}], "   it is")]
    written = [each | {"spans": json.dumps(each["spans"])} for each in rows]
    pl.DataFrame(rows).write_parquet(tmp_path / "a.parquet")
    talks = [
        {"messages": [{"role": "user", "content": "?"}, answer], "spans": each["spans"]}
        for each in rows
        for answer in [{"role": "assistant", "content": each["response"]}]
    ]
    for path in (
        save(*rows),
        write("a.csv", as_csv(*written)),
        write("b.csv", "Our answers\n" + as_csv(*written, delimiter=";", lineterminator="\n")),
        write("talks.json", json.dumps(talks)),
        tmp_path / "a.parquet",
    ):
        found = read(path)
        assert found.rows["response"].to_list() == [ODD, "   it is"]
        assert spans_of(found) == [[place[:2] for place in places], [(3, 5)]]


def test_spaces_that_pad_every_cell_are_not_part_of_a_response(read, write):
    found = read(write("a.csv", f'source, response, spans\n{SOURCE}, {ANSWER}, "[[22, 26]]"\n'))
    assert found.rows["response"].to_list() == [ANSWER]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([[30, 37]], "outside the response .* which has 36 characters"),
        ([[-1, 3]], "outside the response"),
        ([[4, 4]], "holds no character"),
        ([{"start": 22, "end": 25, "text": "1802"}], "holds '180', .* stands from 22 to 26"),
        ([[21, 25, "1802"]], "but its text is '1802'"),
        ([[1.5, 3]], "whole number"),
        ([[True, 3]], "whole number"),
        ([{"start": 3}], "expected spans such as"),
        ('[{"start": 3', "expected spans such as"),
        (True, "not the verdict True"),
        ("0", "not the verdict '0'"),
        (["1802", "slate"], "the quote 'slate' is not in the response"),
    ],
)
def test_a_bad_span_is_refused_with_its_row(read, save, cell, message):
    with pytest.raises(DataError, match=f"item 2, column 'spans': .*{message}"):
        read(save(row([]), row(cell)))


@pytest.mark.parametrize("cell", [[{"start": None, "end": 4}], [[1.5, 3]], '[{"start": 1, "end"'])
def test_a_faulty_span_does_not_hide_a_column_of_labels(read, save, cell):
    with pytest.raises(DataError, match="item 1, column 'labels': expected"):
        read(save({"source": SOURCE, "response": ANSWER, "labels": cell}))


@pytest.mark.parametrize("cell", [date(2026, 4, 9), time(4, 9)])
def test_a_range_that_a_spreadsheet_has_changed_is_explained(read, tmp_path, cell):
    book = openpyxl.Workbook()
    book.active.append(list(row(cell)))
    book.active.append(list(row(cell).values()))
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match=r"row 2, .* which a spreadsheet makes of a range"):
        read(tmp_path / "a.xlsx")


def test_a_table_with_a_row_for_each_span_is_reported(read, save):
    found = read(save(row(["1802"]), row(["brick"]), row([], "No."), row([], "No.")))
    assert "2 rows repeat an answer with other spans, such as 'The mill" in found.notes[-1]


def test_a_column_that_may_hold_spans_or_their_answers_is_named(read, save):
    found = read(save({"source": SOURCE, "response": LONG, "Unsupported": "wheat"}))
    assert "'Unsupported' may hold spans" in found.notes[1]
    with pytest.raises(DataError, match="answers that the spans mark with --response-column"):
        read(save({"source": SOURCE, "Bot's reply": ANSWER, "spans": []}))


def test_questions_prints_the_spans_of_a_named_column(save, capsys):
    path = save({"source": SOURCE, "response": ANSWER, "marks": ["brick"]})
    main(["questions", str(path), "--spans-column", "marks"])
    assert json.loads(capsys.readouterr().out)["spans"] == [{"start": 30, "end": 35}]


def test_a_repeated_quote_marks_each_whole_word_and_is_reported(read, save):
    found = read(save(row(["ten"], "Often ten, then ten.")))
    assert spans_of(found) == [[(6, 9), (16, 19)]]
    assert "occurs more than once, such as 'ten'" in found.notes[1]


def test_a_quote_is_found_despite_what_copying_changes():
    assert mark(ODD, ["été x\nof"]).spans == ((ODD.index("e\u0301"), ODD.index(" brick")),)
    assert mark("It\u2019s  late", ["it's late."]).spans == ((0, 10),)
    assert mark("水車は1802年", ["1802"]).spans == ((3, 7),)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6))))
def test_merging_keeps_every_character_once(pairs):
    spans = [(start, start + length) for start, length in pairs]
    covered = [place for span in merged(spans) for place in range(*span)]
    assert covered == sorted({place for span in spans for place in range(*span)})


LABELS = [{"start": 22, "end": 26, "text": "1802", "meta": {"why": "new"}}]
RECORD = {"name": "Café", "wifi": None, "hours": {"Monday": "9-17"}}
ASKED = {"question": "When?", "passages": f"passage 1:{SOURCE}\n\n"}


@pytest.mark.parametrize(
    ("source", "question", "context"),
    [
        (ASKED, "When?", f"When?\n\npassage 1:{SOURCE}"),
        (RECORD, "", '{"name": "Café", "wifi": null, "hours": {"Monday": "9-17"}}'),
        (SOURCE, "", SOURCE),
    ],
)
def test_each_kind_of_source_in_each_of_ragtruths_layouts(read, write, source, question, context):
    prompt = f"Write about this:\n{source}\noutput:".replace("\\n", "\n")
    answer = {"response": ANSWER, "model": "a", "labels": LABELS}
    flat = {"input": prompt, "output": ANSWER, "hall_info": LABELS, "model": "a", "context": source}
    official = {
        "source_id": 1,
        "source": "MARCO",
        "source_info": source,
        "prompt": prompt,
        **answer,
    }
    nested = {"source_id": 1, "source": source, "responses": [answer]}
    files = [
        write(f"{n}.jsonl", json.dumps(each)) for n, each in enumerate([flat, official, nested])
    ]
    for path in *files, write("flat.csv", as_csv(flat)):
        found = read(path)
        assert found.rows["question", "context", "response"].rows() == [(question, context, ANSWER)]
        assert (spans_of(found), found.rows["input"][0]["model"]) == ([[YEAR]], "a")
        assert infer_task(found).name == "long_form"


def test_nested_responses_get_ids_of_their_own_and_may_be_named_by_path(read, save):
    answers = [{"response": ANSWER, "marks": [YEAR]}, {"response": ANSWER, "marks": []}]
    path = save({"qid": 7, "question": "When?", "source": SOURCE, "responses": answers})
    for name in "marks", "responses.marks":
        found = read(path, spans_column=name)
        assert (spans_of(found), found.rows["id"].n_unique()) == ([[YEAR], []], 2)


def test_answers_without_their_sources_are_grouped_by_the_sources_id(read, save):
    rows = [{"source_id": n // 2, "response": f"{ANSWER} {n}", "labels": LABELS} for n in range(4)]
    found = read(save(*rows))
    assert found.rows["group"].rle_id().to_list() == [0, 0, 1, 1]
    assert "join them to this table by 'source_id'" in " ".join(found.notes)


def test_conversations_are_grouped_by_a_source_in_their_system_turn(read, save):
    def talk(n):
        turns = {"system": f"{SOURCE} {n // 2}", "user": "Summarise it.", "assistant": f"No {n}."}
        return [{"role": role, "content": content} for role, content in turns.items()]

    found = read(save(*({"messages": talk(n), "spans": []} for n in range(4))))
    assert found.rows["group"].rle_id().to_list() == [0, 0, 1, 1]


def test_only_long_form_groups_by_source_and_keeps_spans(save):
    rows = [row([], f" {n}", context=f"{SOURCE} {n // 3}", split="test") for n in range(90)]
    data = DataConfig(path=save(*rows))
    long, short = read_questions(data), read_questions(data, long_form=False)
    assert long.rows["group"].n_unique() == long.rows["context", "split"].n_unique() == 30
    assert set(long.rows["split"]) == {"train", "validation", "test"}
    assert "pass --split-column split" in long.notes[1]
    assert short.rows["group", "split"].unique().rows() == [(short.rows["group"][0], "test")]
    assert (short.rows["response"][0], short.rows["spans"].count()) == ("0", 0)
    kept = read_questions(data.model_copy(update={"split_column": "split"}))
    assert set(kept.rows["split"]) == {"test"}


@pytest.mark.parametrize(
    ("fields", "options", "task"),
    [
        ({"question": "?", "context": SOURCE, "response": LONG}, {}, "long_form"),
        ({"document": SOURCE, "summary": LONG, "label": 1}, {"label_means": "true"}, "long_form"),
        ({"question": "?", "response": LONG * 2, "label": 1}, {"label_means": "true"}, "long_form"),
        ({"question": "Summarise.", "context": SOURCE}, {}, "long_form"),
        ({"question": "?", "context": SOURCE, "response": LONG, "answer": "x"}, {}, "short_answer"),
        ({"question": "?", "answer": "x", "labels": ["art", "law"]}, {}, "short_answer"),
        ({"question": "?", "answer": "x", "labels": [1, 5]}, {}, "short_answer"),
        ({"question": "?", "answer": "x", "labels": []}, {}, "short_answer"),
        ({"claim": ANSWER, "context": SOURCE, "label": 1}, {"label_means": "true"}, "statement"),
    ],
)
def test_the_task_is_inferred_and_a_resumed_store_reads_the_same(save, fields, options, task):
    rows = [{k: f"{v} {n}" if v == SOURCE else v for k, v in fields.items()} for n in range(6)]
    found = read_questions(data := DataConfig(path=save(*rows), **options))
    assert infer_task(found).name == task
    assert read_questions(data, long_form=task == "long_form").rows.equals(found.rows)


def test_sources_alone_need_the_task(save):
    data = DataConfig(path=save({"article": SOURCE, "summary": "A mill."}, {"article": ""}))
    with pytest.raises(DataError, match="or pass --task long_form"):
        read_questions(data)
    found = read_questions(data, long_form=True)
    assert found.rows["question", "context", "response"].rows() == [("", SOURCE, None)]
    assert "'summary' may hold given answers" in found.notes[-1]


def test_spans_need_responses_and_a_new_store(save):
    data = DataConfig(path=save({"question": "?", "marks": []}), spans_column="marks")
    with pytest.raises(ConfigError, match="name those with --response-column"):
        read_questions(data)
    with pytest.raises(ConfigError, match="made by release 1, and --spans-column"):
        read_questions(data, as_release_1=True)


@pytest.mark.parametrize("name", ["ragtruth-qa.jsonl", "ragtruth-data2txt.jsonl"])
def test_ragtruth_needs_no_flags(public_data, read, name):
    lines = list(map(json.loads, (public_data / name).read_text().splitlines()))
    answers = [answer for line in lines for answer in line.get("responses", [line])]
    found = read(public_data / name)
    rows = found.rows
    assert rows["response"].to_list() == [
        each.get("output") or each["response"] for each in answers
    ]
    for answer, spans in zip(answers, spans_of(found), strict=True):
        theirs = answer.get("hall_info", answer.get("labels"))
        expected = {place for span in theirs for place in range(span["start"], span["end"])}
        assert [place for span in spans for place in range(*span)] == sorted(expected)
    assert (rows["id"].n_unique(), rows["group", "split"].n_unique()) == (900, 150)
    assert (rows["split"].n_unique(), rows["input"].struct.field("model").n_unique()) == (3, 6)
