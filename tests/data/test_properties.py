"""Whatever the file and the options, the readers give a result or a `ProbestackError`."""

import csv
import io
import json
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import get_args

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack.config.data import DataConfig, OffsetFormat
from probestack.data.questions import read_questions
from probestack.errors import ProbestackError
from probestack.formats import as_csv
from probestack.labels.verdict_files import match_ids, read_label_file, read_verdicts
from tests.support.limits import within_limits

NAMES = st.sampled_from(
    [
        "answer",
        "answer",
        "answer",
        "id",
        "id",
        "context",
        "split",
        "response",
        "label",
        "choices",
        *["messages", "A", "B", "option_1", "option_2", "answer_0", "answer_1", "target_scores"],
        *["distractor1", "distractor2", "solution", "qas", "body", "stem", "role", "content"],
        "statement",
        "hallucinated",
        "x",
        "X",
        "x.y",
        "value",
        "text",
        "input.x",
        "source",
        "column_1",
        "^x$",
        "*",
        "é",
        "n\x00",
        "\ud800",
        "",
        " ",
    ]
)
SPECIAL_TEXTS = st.sampled_from(
    [
        *[
            "train",
            "test",
            "0",
            "1",
            "true",
            "no",
            "-1",
            "'-1",
            "007",
            "1e999",
            "a;b",
            "['a','b']",
            "[1,2]",
            "['a",
            "{'text':['a']}",
        ],
        *[
            "A",
            "b",
            "A) x B) y",
            "1\n#### 2",
            "\\boxed{",
            "user",
            '[{"role":"user","content":"a"}]',
        ],
        *['["\\ud800"]', "['\\N{x}']", "['a',{1}]", "['a',1j,b'x',...]", "{'a':{[]:1}}"],
        *["", " ", "\0", "\udc80", "a\r\nb", '"', "[" * 600 + '"x"' + "]" * 600, "x" * 100_001],
    ]
)
TEXTS = SPECIAL_TEXTS | st.text(max_size=6) | st.text("[]{}'\",:\\ a1", max_size=10)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.just(10**400) | TEXTS
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
QUESTIONS = st.sampled_from(["Who?", "Why, then?", "Où?"])
SPLICES = st.binary(max_size=3) | st.sampled_from(
    [b'"', b",", b"\t", b"\n", b"\r", b"\0", b"\xff\xff\xff\x7f", b"[" * 2000, b"9" * 5000, b"99"]
)
SQL_COLUMNS = st.sampled_from(["question", "x", "X", '"x"', '"^x$"', "answer", "é", "columns(*)"])
SQL_VALUES = st.recursive(
    SQL_COLUMNS | st.sampled_from(["1", "'a'", "null", "true", "1e400", "[1]", "interval 1 day"]),
    lambda inner: (
        st.tuples(
            inner, st.sampled_from(["=", "<", "and", "or", "like", "+", ",", ";"]), inner
        ).map(" ".join)
        | st.builds(
            str.format,
            st.sampled_from(
                [
                    *["not {}", "({})", "{}::int", "{} is not null", "len({})", "count({})"],
                    *["unnest([{}, null])", "(select {})", "rank() over (order by {}) = 1"],
                    *[
                        "{} --",
                        "{}) is true, (true",
                        "'{}",
                        "{} /*",
                        "(" * 1200 + "{}" + ")" * 1200,
                    ],
                ]
            ),
            inner,
        )
    ),
    max_leaves=4,
)
CONDITIONS = SQL_VALUES | st.text(max_size=8) | SPECIAL_TEXTS
COLUMN_OPTIONS = [name for name in DataConfig.model_fields if name.endswith("_column")]
OPTION = st.one_of(
    st.tuples(st.sampled_from(COLUMN_OPTIONS), NAMES | st.just("answer.text")),
    st.tuples(st.just("where"), CONDITIONS),
    st.tuples(st.just("reference_format"), st.sampled_from(["letter", "text", "from-1"])),
    st.tuples(st.just("label_means"), st.sampled_from(["true", "hallucinated"])),
    st.tuples(st.sampled_from(["references_separator", "sheet"]), TEXTS),
    st.tuples(st.sampled_from(["limit", "split_seed"]), st.integers() | st.just(2**64)),
    st.tuples(
        st.just("encoding"),
        st.sampled_from(["cp1252", "utf-16", "utf-7", "unicode_escape", "idna", "hex", "\0", ""]),
    ),
)
OPTIONS = st.just({}) | st.lists(OPTION, max_size=2).map(dict)
ARROW_COLUMNS = [
    (pa.string(), st.text(max_size=4)),
    (pa.binary(), st.binary(max_size=2)),
    (pa.bool_(), st.booleans()),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(width=32)),
    (pa.float16(), st.floats(width=16)),
    (pa.decimal128(38, 0), st.integers(-(10**37), 10**37)),
    (pa.decimal256(60, 0), st.integers(-(10**50), 10**50)),
    (pa.date32(), st.integers(-(2**31), 2**31 - 1)),
    (pa.timestamp("us", "Europe/Paris"), st.integers(-(2**63), 2**63 - 1)),
    (pa.timestamp("ms", "Nowhere"), st.integers(0, 10)),
    (pa.time64("us"), st.integers(0, 10**11)),
    (pa.duration("ms"), st.integers(-(2**63), 2**63 - 1)),
    (pa.null(), st.none()),
    (pa.dictionary(pa.int8(), pa.string()), st.text(max_size=2)),
    (pa.list_(pa.string()), st.lists(st.text(max_size=2), max_size=2)),
    (pa.struct({"text": pa.string()}), st.fixed_dictionaries({"text": st.text(max_size=2)})),
    (pa.map_(pa.string(), pa.int8()), st.just([("text", 1)])),
]


@st.composite
def grids(draw, cells, first="question"):
    """Draw a header and some rows. Most have questions, so that reading gets past its start."""
    names = draw(st.lists(NAMES, max_size=3))
    row = st.tuples(QUESTIONS | QUESTIONS.map(str.lower) | cells, *[cells] * len(names))
    return [(first, *names), *draw(st.lists(row, min_size=1, max_size=3))]


@st.composite
def mutated(draw, content):
    """Leave the bytes as they are, or overwrite, insert or delete some."""
    content = bytearray(content)
    for _ in range(draw(st.sampled_from([0, 0, 1, 3]))):
        start, splice = draw(st.integers(0, len(content))), draw(SPLICES)
        content[start : start + draw(st.sampled_from([len(splice), 0, 1]))] = splice
    return bytes(content)


def as_delimited(grid, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(grid)
    return text.getvalue().encode(errors="surrogatepass")


def as_json(grid, layout):
    names, *rows = grid
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if layout == "lines":
        return "\n".join(map(json.dumps, records)).encode()
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    return json.dumps(
        {"list": records, "wrapped": {"data": records}, "columns": columns}[layout]
    ).encode()


LAYOUTS = st.sampled_from(["lines", "list", "wrapped", "columns"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def assert_read_or_refused(path, content, options):
    path.write_bytes(content)
    with within_limits(), suppress(ProbestackError):
        questions = read_questions(DataConfig.parse({"path": path, **options}))
        rows = questions.limited()
        assert len(rows)
        assert rows["id"].is_unique().all()
        assert set(rows["split"]) <= {"train", "validation", "test"}
        # A store is queried through Arrow, so the rows must be fit for it.
        rows.to_arrow().validate(full=True)


@given(st.data(), grids(TEXTS), st.sampled_from(",\t;"), OPTIONS)
def test_delimited_text(folder, data, grid, delimiter, options):
    path = folder / ("a.tsv" if delimiter == "\t" else "a.csv")
    assert_read_or_refused(path, data.draw(mutated(as_delimited(grid, delimiter))), options)


@given(st.data(), grids(VALUES), LAYOUTS, OPTIONS)
def test_json(folder, data, grid, layout, options):
    path = folder / ("a.jsonl" if layout == "lines" else "a.json")
    assert_read_or_refused(path, data.draw(mutated(as_json(grid, layout))), options)


SEEDS = sorted((Path(__file__).parent / "layouts").iterdir())


@given(st.data(), st.sampled_from(SEEDS), OPTIONS)
def test_damaged_layouts(folder, data, seed, options):
    assert_read_or_refused(folder / seed.name, data.draw(mutated(seed.read_bytes())), options)


def with_one_value_replaced(draw, value):
    """Replace or rename one value at some depth of a JSON document."""
    if not (value and isinstance(value, list | dict)) or not draw(st.integers(0, 5)):
        return draw(VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    if isinstance(value, dict) and not draw(st.integers(0, 5)):
        changed[draw(NAMES)] = changed.pop(key)
    else:
        changed[key] = with_one_value_replaced(draw, value[key])
    return changed


@given(st.data(), st.sampled_from([seed for seed in SEEDS if "json" in seed.suffix]), OPTIONS)
def test_layouts_with_other_values(folder, data, seed, options):
    text = seed.read_text()
    is_lines = seed.suffix == ".jsonl"
    document = list(map(json.loads, text.splitlines())) if is_lines else json.loads(text)
    content = json.dumps(with_one_value_replaced(data.draw, document)).encode()
    assert_read_or_refused(folder / "a.json", content, options)


@given(st.data(), st.lists(NAMES.filter("\ud800".__ne__), max_size=3), OPTIONS)
def test_parquet(folder, data, names, options):
    columns = [pa.array(["Who?", "Why?"])]
    for _ in names:
        kind, values = data.draw(st.sampled_from(ARROW_COLUMNS))
        columns.append(pa.array(data.draw(st.tuples(values, values | st.none())), kind))
    content = io.BytesIO()
    pq.write_table(
        pa.Table.from_arrays(columns, ["question", *names]),
        content,
        compression=data.draw(st.sampled_from(["none", "snappy"])),
        store_schema=data.draw(st.booleans()),
    )
    assert_read_or_refused(folder / "a.parquet", data.draw(mutated(content.getvalue())), options)


CELLS = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | st.datetimes() | st.times(),
    TEXTS.filter(str.isprintable),
)


@given(st.data(), grids(CELLS), st.sampled_from(["General", "0%", "000", "d-mmm", "[h]"]), OPTIONS)
def test_workbooks(folder, data, grid, number_format, options):
    book, saved, content = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in [list(filter(str.isprintable, grid[0])), *grid[1:]]:
        book.active.append(row)
    book.active["B2"].number_format = number_format
    book.save(saved)
    # Damage to the archive only fails its checksum, so the XML inside it is damaged instead.
    damaged = data.draw(st.sampled_from(["sheet1.xml", "sheet1.xml", "workbook.xml", "styles.xml"]))
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(content, "w") as target:
        for name in source.namelist():
            part = source.read(name)
            target.writestr(name, data.draw(mutated(part)) if name.endswith(damaged) else part)
    assert_read_or_refused(folder / "a.xlsx", content.getvalue(), options)


@given(CONDITIONS, st.booleans())
def test_conditions(folder, condition, as_release_1):
    rows = pl.DataFrame({"question": ["a", "b"], "x": [1, 0], "X": ["a", None], "^x$": 0.5, "é": 1})
    with within_limits(), suppress(ProbestackError):
        data = DataConfig.parse({"path": rows, "where": condition})
        kept = read_questions(data, as_release_1=as_release_1).rows["question"].to_list()
        assert kept in (["a"], ["b"], ["a", "b"])


@given(st.data(), st.lists(st.tuples(SCALARS, st.booleans() | SCALARS), max_size=3), st.booleans())
def test_verdict_files(folder, data, rows, is_json):
    grid = [("id", "hallucinated"), ("-1", True), *rows]
    path = folder / ("verdicts.json" if is_json else "verdicts.csv")
    path.write_bytes(
        data.draw(mutated(as_json(grid, "list") if is_json else as_delimited(grid, ",")))
    )
    stored = ["-1", "'-1", "007", "0"]
    with within_limits(), suppress(ProbestackError):
        matches = match_ids(path, read_verdicts(read_label_file(path))["id"].to_list(), stored)
        assert sorted(matches.values()) == sorted(set(matches.values()) & set(stored))


@given(st.lists(st.text("'-=@+a0,\"", min_size=1, max_size=3), min_size=1, unique=True))
def test_exported_ids_are_all_matched_again(folder, ids):
    path = folder / "exported.csv"
    path.write_text(as_csv(pl.DataFrame({"id": ids, "hallucinated": True})))
    with within_limits():
        written = read_verdicts(read_label_file(path))["id"].to_list()
        assert match_ids(path, written, ids) == dict(zip(written, ids, strict=True))


SPAN_TEXTS = TEXTS | st.text("[]{}()'\",;-“” \n019a🎉", max_size=14) | st.just("[array([0, 2])]")
SPAN_FIELDS = st.sampled_from(["start", "end", "text", "span", "length", "value", "labels"])
SPAN_CELLS = st.recursive(
    st.integers(-1, 12) | SPAN_TEXTS | SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SPAN_FIELDS, inner, max_size=3),
    max_leaves=6,
)


@given(cell=SPAN_CELLS, form=st.sampled_from([None, *get_args(OffsetFormat)]))
def test_cells_of_spans(folder, cell, form):
    path, response = folder / "spans.json", " a🎉\r\n1 é, a."
    path.write_text(json.dumps([{"question": "?", "response": response, "spans": cell}]))
    with within_limits(), suppress(ProbestackError):
        (spans,) = read_questions(DataConfig(path=path, offset_format=form)).rows["spans"].to_list()
        edges = [0, *(span[edge] for span in spans or () for edge in span), len(response)]
        assert edges == sorted(edges)
