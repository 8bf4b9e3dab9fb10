"""SQL never changes a store, reaches the right column, and gives values that can be printed."""

import datetime
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from probestack import open_store
from probestack.errors import ProbestackError, StoreError
from probestack.formats import FORMATS
from probestack.store.files import files_at
from probestack.store.outputs import RESULT_WRITERS
from probestack.store.runs import begin_run, find_run
from probestack.store.sql import query_tables
from probestack.store.sql_guard import connect_offline, require_expression, require_harmless
from tests.support.stores import contents, extract_here

FORMAT_1 = Path(__file__).parent / "format_1"
ROW = "(select 1 a, 2 b)"
HIDDEN_COPY = f"with c as (copy {ROW} to ''old/x.csv'') select 1"
SERIALISED = f"json_execute_serialized_sql(json_serialize_sql('{HIDDEN_COPY}'))"

WRITES = [
    f"copy {ROW} to 'old' (format csv, partition_by a, overwrite)",
    f"copy {ROW} to '.' (format csv, partition_by a, overwrite)",
    f"copy {ROW} to 'old/manifest.json'",
    f"copy {ROW} to 'old/new/../../x.csv'",
    f"copy {ROW} to 'ROOT/old/shards/x.csv'",
    f"copy {ROW} to 'file://ROOT/old/x.csv'",
    f"copy {ROW} to 'file:ROOT/old/x.csv'",
    f"copy {ROW} to '~/old/x.csv'",
    f"copy {ROW} to '../link/x.csv'",
    f"copy {ROW} to '../link/../old/x.csv'",
    f"copy {ROW} to '../dangling.csv'",
    f"copy {ROW} to '../hard.json' (use_tmp_file false)",
    f"copy {ROW} to '../beside.csv'",
    f"copy {ROW} to '../parts' (format csv, partition_by a, overwrite_or_ignore)",
    f"copy {ROW} to ('ol' || 'd/x.csv')",
    f"copy {ROW} to 'new' (format csv, per_thread_output, filename_pattern '../old/x')",
    f"copy {ROW} to 'new' (format csv, per_thread_output, filename_pattern ('.' || './old/x'))",
    f"copy {ROW} to 'new' (format csv, partition_by a, partition_path ('ROOT/old'))",
    f"select 1; /* ; */ COPY\u00a0{ROW} TO 'old/x.csv'; select 2",
    f"with c as (/**/copy {ROW} to 'old/x.csv') select 1",
    f"create table t as with c as (copy {ROW} to 'old/x.csv') select 1",
    f"copy (with c as (copy {ROW} to 'old/x.csv') select 1) to 'fine.csv'",
    f"explain analyze copy {ROW} to 'old/x.csv'",
    f"prepare p as copy {ROW} to 'old/x.csv'; execute p",
    f"from {SERIALISED}",
    f"from query('from {SERIALISED.replace(chr(39), chr(39) * 2)}')",
    "select \"JSON_serialize_plan\"/**/('export database ''old/x''')",
    "export database 'old'",
    "import database '../script'",
    "pragma import_database('../script')",
    "export database '.' (format parquet)",
    "attach 'old/x.db'",
    "attach '../link/x.db' /* ' */ as x",
    "attach 'duckdb:old/x.db'",
    "attach 'old/x.db' as read_only",
    "set log_query_path = 'old/log'; select 1",
    "pragma enable_profiling; pragma profiling_output = 'old/x.txt'; select 1",
    "call enable_profiling(format := 'json', save_location := 'old/x.json'); select 1",
    "from enable_logging(storage := 'file', storage_path := 'old/log')",
    "set secret_directory = 'old'; create persistent secret (type http)",
    "set temp_directory = 'old/spill'",
    "set extension_directories = ['old']",
    "set home_directory = 'old'",
    "reset lock_configuration",
]


@pytest.fixture(scope="module")
def store():
    """Only for statements that name no path."""
    return open_store(FORMAT_1)


@pytest.fixture
def root(old_store, tmp_path, monkeypatch):
    """The working and home folder. It holds the store `old`, and beside it are links to that."""
    (tmp_path / "link").symlink_to(old_store)
    (tmp_path / "dangling.csv").symlink_to(old_store / "x.csv")
    (tmp_path / "hard.json").hardlink_to(old_store / "manifest.json")
    (tmp_path / "beside.csv").touch()
    (tmp_path / "tmp_beside.csv").symlink_to(old_store / "manifest.json")
    for folder in "parts", "script":
        (tmp_path / folder).mkdir()
    (tmp_path / "parts/a=1").symlink_to(old_store)
    (tmp_path / "script/schema.sql").write_text(f"copy {ROW} to 'old/x.csv';")
    (tmp_path / "script/load.sql").touch()
    monkeypatch.chdir(old_store.parent)
    monkeypatch.setenv("HOME", str(old_store.parent))
    return old_store.parent


def test_no_statement_writes_to_a_store(root, subtests):
    before = contents(root), sorted(root.rglob("*"))
    for statement in WRITES:
        with subtests.test(statement):
            with pytest.raises(StoreError, match=r"refused|locked|must not be changed|the link"):
                query_tables(statement.replace("ROOT", str(root)), {})
            assert (contents(root), sorted(root.rglob("*"))) == before


def test_another_store_is_safe_too_even_without_its_manifest(store, root):
    (root / "old/manifest.json").unlink()
    with pytest.raises(StoreError, match="is inside the store"):
        store.sql("copy samples to 'old/manifest.json'")


@pytest.mark.parametrize(
    "condition",
    [
        f"true); copy {ROW} to 'old/x.csv'; select 0 as _place where (true",
        "true) union all select (1000",
        f"exists (from {SERIALISED})",
    ],
)
def test_a_condition_stays_a_condition(root, condition):
    with pytest.raises(StoreError, match=r"one SQL expression|refused"):
        open_store("old").activations("residual", "last", where=condition)
    assert not (root / "old/x.csv").exists()


def test_what_leaves_the_machine_is_refused_without_being_run():
    with connect_offline() as connection:
        for statement in "install spatial", "update extensions", "explain analyze install spatial":
            with pytest.raises(StoreError, match="refused"):
                require_harmless(connection, statement)
        require_expression(connection, "question like '%;)%' -- ) ;")


def test_what_is_harmless_still_works(root):
    (root / "site").mkdir()
    (root / "site/manifest.json").write_text('{"name": "not a store"}')
    found = open_store("old").sql("""
        set threads = 1; set variable n = 2;
        create temp table some_rows as select id, 'copy x to y' as copy, 1 as query from samples;
        create view v as from some_rows; create macro twice(x) as 2 * x;
        copy v to 'site/rows.csv'; copy v to 'site/rows.csv'; copy some_rows from 'site/rows.csv';
        copy (select 1 a, 2 b) to '~/parts' (format csv, partition_by a, filename_pattern 'p{i}');
        copy v to 'old/../rows.parquet'; -- Done.
        select twice(count(copy)) * getvariable('n') from v semi join 'rows.parquet' using (id)
    """)
    assert found.item() == 480
    assert (root / "parts/a=1/p0.csv").exists()


@pytest.mark.parametrize(
    "query",
    [
        "describe samples",
        "summarize select draw from samples",
        "show tables",
        "pragma version",
        "explain analyze select count(*) from samples",
        "pivot (select split, draw from samples) on split",
        "prepare p as select $1; execute p(1)",
        "call range(3)",
        "create table t (a int); insert into t values (1) returning a",
        "load json; select 1",
    ],
)
def test_each_kind_of_reading_statement_gives_its_result(store, query):
    assert len(store.sql(query))


def test_a_database_outside_every_store_can_be_written(root):
    query_tables("attach 'it''s.db' as mine; create table mine.t as select 7", {})
    assert query_tables("attach 'it''s.db' as mine; from mine.t", {}).item() == 7
    query_tables("create table t as select 7; export database 'dump' (format parquet)", {})
    assert pl.read_parquet(root / "dump/t.parquet").item() == 7


def test_another_database_can_be_attached_for_reading(root):
    import duckdb

    with duckdb.connect(root / "notes.db") as notes:
        notes.sql("create table t as select 7")
    assert query_tables("attach 'notes.db' as n (READ_ONLY); from n.t", {}).item() == 7


def test_nothing_spills_into_a_store(root, monkeypatch):
    monkeypatch.chdir("old")
    query = "select current_setting('temp_directory')"
    assert Path(query_tables(query, {}).item()).parent == Path(tempfile.gettempdir())
    monkeypatch.setattr(tempfile, "tempdir", str(root / "old"))
    assert query_tables(query, {}).item() == ""


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("interval 36 hours", "36:00:00"),
        ("[interval 1 month]", "[1 month]"),
        ("'infinity'::date", "infinity"),
        ("{'at': '-infinity'::timestamp_ns}", "{'at': -infinity}"),
        ("date '10000-01-01'", "10000-01-01"),
        ("date '9999-12-31'", datetime.date.max),
        ("time '24:00:00'", "24:00:00"),
        ("'12:00:00+02'::timetz", "12:00:00+02"),
        ("'101'::bit", "101"),
        ("union_value(a := 1)", "1"),
        (f"{2**127 - 1}::hugeint", 2**127 - 1),
        (f"'{2**128 - 1}'::uhugeint", str(2**128 - 1)),
        (f"'{10**40}'::bignum", str(10**40)),
        ("map([date '2020-01-01'], [1])", "{2020-01-01=1}"),
        ("map(['a'], [1])", {"a": 1}),
        ("0.5", 0.5),
    ],
)
def test_a_value_that_python_lacks_becomes_text(expression, expected):
    assert query_tables(f"select {expression}", {}).to_series().to_list() == [expected]


@pytest.mark.parametrize(
    "query",
    [
        "select * exclude (medium_enum, large_enum) from test_all_types()",
        "from test_all_types() limit 0",
        'select 1 a, 2 a, 3 A, 4 a_1, 0.5 as "*", 1 as "^a$"',
        "select [{}], row(), 1::variant, map([[1]], [2])",
        "set timezone = 'Asia/Tokyo'; select now(), timestamptz '0001-01-01 00:00:00'",
        "create table t (a int)",
    ],
)
def test_every_type_can_be_printed_and_saved(query):
    result = query_tables(query, {})
    for write in *FORMATS.values(), *RESULT_WRITERS.values():
        write(result)
    assert len(json.loads(FORMATS["json"](result))) == len(result)


def test_ctrl_c_ends_a_query_that_would_take_days():
    script = """
import signal, threading
from probestack.store.sql import query_tables

query_tables("select 1", {})
for _ in range(4):
    try:
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        query_tables(f"select count(*) from range({10**15}) where hash(range) = 3", {})
    except KeyboardInterrupt:
        print("interrupted")
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert said.split() == ["interrupted"] * 4


def test_repeated_names_are_numbered_and_the_order_is_kept():
    result = query_tables("select range a, -range a from range(3000) order by 2", {})
    assert result.columns == ["a", "a_1"]
    assert result["a"].to_list() == list(range(2999, -1, -1))


@pytest.mark.parametrize("query", ["select '\0'", "select '\udc80'", "select " + "(" * 5000])
def test_text_that_duckdb_cannot_take_is_refused(store, query):
    with pytest.raises(StoreError, match="refused"):
        store.sql(query)


@pytest.fixture(scope="module")
def awkward(tiny_model, tmp_path_factory):
    """A store whose first shard has `topic`, whose second has `Topic`, and whose third has both."""
    folder, rows = tmp_path_factory.mktemp("awkward"), []
    for n, extra in enumerate([{"topic": "a"}, {"Topic": "B"}, {"Topic": "C", "topic": "c"}]):
        rows.append({"id": n, "question": f"{n}?", "answer": "x", "^x$": "1", "*": "2"} | extra)
        extract_here(tiny_model, pl.DataFrame(rows), folder, shots=0, components=["mlp"])
    return open_store(folder)


def test_columns_that_differ_only_by_case_are_never_confused(awkward):
    for condition in "input.topic = 'a'", "input.\"Topic\" = 'B'", "input['topic'] = 'c'":
        with pytest.raises(StoreError, match="'Topic' is named Topic_1, 'topic' is named topic_2"):
            awkward.samples(condition)
    found = awkward.sql('select input.Topic_1, input.topic_2, input."^x$", input."*" from samples')
    assert found.rows() == [(None, "a", "1", "2"), ("B", None, "1", "2"), ("C", "c", "1", "2")]
    assert awkward.samples("input.topic_2 = 'c'")["input"].struct["topic"].to_list() == ["c"]


def test_a_bare_name_reaches_the_input_only_if_it_is_unambiguous(awkward):
    assert awkward.samples("""topic_2 = 'c' and "*" = '2'""")["id"].to_list() == ["2"]
    with pytest.raises(StoreError, match="'topic' is named topic_2"):
        awkward.samples("topic = 'c'")


def test_the_same_holds_for_a_table_of_such_columns():
    tables = {"t": pl.LazyFrame({"topic": ["a"], "Topic": ["A"], "topic_1": ["other"]})}
    with pytest.raises(StoreError, match="'topic' is named topic_3"):
        query_tables("select topic from t", tables)
    assert query_tables("select topic_1, Topic_2, topic_3 from t", tables).row(0) == (
        "other",
        *"Aa",
    )


def test_a_nul_in_the_name_of_an_input_column():
    tables = {"samples": pl.LazyFrame({"input": [{"n\0": "1"}]})}
    assert query_tables("from samples where input.n_ = '1'", tables).item() == {"n_": "1"}


def test_predictions_have_logits_unless_release_1_wrote_them(old_store):
    old = find_run(files_at(old_store), "first")
    new = begin_run(old.files, "new", old.spec, old.all_rows)
    logits = np.linspace(-40, 40, 60, dtype=np.float32)
    probes = old.block_metrics(0).with_columns(scores=[0.5] * 60, logits=logits.tolist())
    new.write_block(0, probes, {})
    store = open_store(old_store)
    counts = store.sql("select run, count(score), count(logit) from predictions group by 1")
    assert sorted(counts.rows()) == [("first", 780, 0), ("new", *[60 * len(probes)] * 2)]
    found = dict(store.sql("select id, logit from predictions where run = 'new'").rows())
    assert [found[id] for id in old.rows["id"]] == logits.tolist()


@pytest.mark.parametrize("wrong", [None, b"x", {"a": 1}, 1.5, np.zeros(2)], ids=repr)
def test_an_argument_of_the_wrong_type_is_a_clear_error(store, wrong):
    calls = [
        lambda: open_store(wrong),
        lambda: store.sql(wrong),
        lambda: store.activations(wrong, "last"),
        lambda: store.probe_weights("residual", wrong),
    ]
    if wrong is not None:
        calls += [
            lambda: store.samples(labels=wrong),
            lambda: store.activations("residual", "last", layer=wrong),
            lambda: store.probe_weights("residual", "last", run=wrong),
        ]
    for call in calls:
        with pytest.raises(ProbestackError):
            call()
