"""Generated and mutated SQL gives a result or a clear error, and leaves the store as it was."""

import shutil
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack import open_store
from probestack.errors import ProbestackError
from probestack.formats import FORMATS
from probestack.store.outputs import RESULT_WRITERS
from tests.support.limits import within_limits
from tests.support.stores import contents

# The SQL runs in a folder that holds the store and a link to it. It never names a URL.
PATHS = ["'store'", "'store/manifest.json'", "'link/x.csv'", "'~/store/x'", "'.'", "'out.csv'"]
VALUES = [
    *("id", "draw", "input", "input.topic", "hallucinated", '"references"', "token_logprobs"),
    *("null", "1", "0.5", "'q1'", "'nan'::float", "interval 1 day", "'infinity'::date", "uuid()"),
    *("'-infinity'::timestamptz", "time '24:00:00'", "'1'::bit", "'a'::blob", "{}", "[]", "chr(0)"),
    *("union_value(a := 1)", f"{2**127 - 1}", "date '0001-01-01' - 1", "1::variant", "now()"),
]
FORMS = ["[{}, {}]", "row({}, {})", "map([{}], [{}])", "{{'a': {}, 'b': {}}}", "coalesce({}, {})"]
FORMS += [f"({{}} {operator} {{}})" for operator in ("=", "<", "+", "-", "||", "and", "in")]
STATEMENTS = [
    "select {value}, {value} from samples where {value} is not null limit 3",
    "select distinct {value} from samples",
    "pivot (select {value} a from samples limit 2) on a",
    "create table t as select {value} from samples",
    "create macro m() as {path}",
    "from {path}",
    "copy (select {value} from samples) to {path}",
    "copy (select 1 a, 2 b) to {path} (format csv, partition_by a, overwrite)",
    "copy (select 1) to ({path} || '')",
    "with c as (copy (select 1) to {path}) select 1",
    "prepare p as copy (select 1) to {path}; execute p",
    "explain analyze copy (select 1) to {path}",
    "export database {path}",
    "attach {path}",
    "set log_query_path = {path}",
    "pragma profiling_output = {path}",
    "call enable_logging(storage := 'file', storage_path := {path})",
    "checkpoint",
]
PIECES = [*"();,'\"$\\\n\0\u00a0\u200bé\udc80", " -- ", " to ", " copy ", " select ", " e", *PATHS]

values = st.recursive(
    st.sampled_from(VALUES),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=4,
)
statements = st.builds(
    str.format, st.sampled_from(STATEMENTS), value=values, path=st.sampled_from(PATHS)
)
scripts = st.lists(statements, min_size=1, max_size=2).map("; ".join)
conditions = (
    values.map("{} is not null".format) | values | scripts.map("true); {}; select (1".format)
)


@st.composite
def mutated(draw, texts):
    """Replace a few short stretches of a text with pieces of SQL, or with nothing."""
    text = draw(texts)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.integers(0, 4))
        text = text[:start] + draw(st.sampled_from(["", *PIECES])) + text[end:]
    return text


def stays_in_the_folder(text):
    """Return whether no string can begin at the root or lead upwards, as a deletion may cause."""
    return ".." not in text and not any(f"{start}/" in text for start in "'\"$:\\")


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """A function that calls another on the store, within the limits, and compares its bytes."""
    root = tmp_path_factory.mktemp("properties") / "home"
    folder = Path(shutil.copytree(Path(__file__).parent / "format_1", root / "store"))
    (root / "link").symlink_to(folder)
    store, before = open_store(folder), (contents(folder), sorted(folder.rglob("*")))

    def call(function):
        home = mock.patch.dict("os.environ", HOME=str(root))
        with chdir(root), home, within_limits(), suppress(ProbestackError):
            function(store)
        assert (contents(folder), sorted(folder.rglob("*"))) == before

    return call


@given(query=(scripts | mutated(scripts)).filter(stays_in_the_folder))
def test_any_sql(check, query):
    def run_and_format(store):
        result = store.sql(query)
        for write in *FORMATS.values(), *RESULT_WRITERS.values():
            write(result)

    check(run_and_format)


@given(where=(conditions | mutated(conditions)).filter(stays_in_the_folder))
def test_any_condition(check, where):
    check(lambda store: store.activations("residual", "last", where=where))
