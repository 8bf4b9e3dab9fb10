"""Any experiment, as a file or as a dictionary, gives settings or a short `ProbestackError`."""

import copy
import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack.config.experiment import Experiment
from probestack.errors import ProbestackError
from tests.release_1.interface import experiment_keys
from tests.support.limits import within_limits

EXAMPLES = [path.read_text() for path in sorted(Path(__file__).parents[2].glob("examples/*.toml"))]
KEYS = [key.split(".") for key in experiment_keys()]

WORDS = [
    *("greedy", "iti", "dola", "cad", "opera", "rerank", "last", "mlp", "test", "slurm", "nq"),
    *("", " ", ".", "..", "/", "~", "~nobody-here/x", "a\0", "\ud800", "\udce9", "x" * 5000),
    *("inf", "nan", "1e999", "9" * 5000, "0-9999999999", "3-1", "0-999," * 50, "1,2", "(", ","),
    *("{question}", "{question:>1000000000}", "{question!x}", "{question.x}", "{", "{0}", "{}"),
    *("s3://", "s3://user:key@bucket", "tcp://" + ":" * 100_000, "1:00:00", "9" * 5000 + ":00:00"),
]
# Hypothesis cannot print the largest of these, so it draws their exponents.
NUMBERS = st.sampled_from([0, 1, 9, 19, 400, 4299, 5000]).flatmap(
    lambda digits: st.sampled_from([-1, 1]).map(lambda sign: sign * 10**digits)
)
SCALARS = st.one_of(
    st.sampled_from(WORDS),
    st.text(),
    st.integers(-2, 20),
    NUMBERS,
    st.floats(),
    st.booleans(),
    st.dates(),
)
OBJECTS = st.sampled_from([None, object(), b"\xff", Path("a"), range(10**30), {1: 2}, {3}, int, 1j])


def nested(leaves):
    names = st.sampled_from([key[-1] for key in KEYS] + WORDS)
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
        max_leaves=4,
    )


def experiments(leaves):
    """Draw an example experiment, and values to put under some of its keys."""
    changes = st.lists(
        st.tuples(st.sampled_from(KEYS), leaves | nested(leaves)), min_size=1, max_size=3
    )
    return st.tuples(st.sampled_from(EXAMPLES), changes)


def changed(example, changes):
    values = tomllib.loads(example)
    values["models"] = [{"name": name} for name in values["models"]]
    first = {"models": values["models"][0], "data": next(iter(values["data"].values()))}
    for (*tables, last), value in changes:
        table = values
        for name in tables:
            if table is values and name in first:
                table = first[name]
                continue
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        table[last] = copy.copy(value)
    return values


def as_toml(value):
    match value:
        case dict():
            pairs = (f"{as_toml(key)} = {as_toml(each)}" for key, each in value.items())
            return "{" + ", ".join(pairs) + "}"
        case list():
            return "[" + ", ".join(map(as_toml, value)) + "]"
        case str() | bool():
            return json.dumps(value)
        case int() if value >= 10**4000:
            return hex(value)
        case int() if value <= -(10**4000):
            return "-" + "9" * 5000
    return str(value)


def check(load):
    """Take the settings as far as a run does before it opens a model or a question file."""
    with within_limits():
        try:
            experiment = load()
            for store in experiment.stores():
                store.extract.decoder_settings().for_model(4)
            anchored = experiment.anchored().with_cluster(workers=1)
            assert len(anchored.stores()) == len(experiment.models) * len(experiment.data)
        except ProbestackError as error:
            message = str(error)
        else:
            return
    assert len(message.encode()) < 6000


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("experiment") / "experiment.toml"


@given(st.data())
def test_generated_dictionaries(data):
    values = changed(*data.draw(experiments(SCALARS | OBJECTS)))
    check(lambda: Experiment.parse(values))


@given(st.data())
def test_generated_files(file, data):
    values = changed(*data.draw(experiments(SCALARS)))
    file.write_text("\n".join(f"{key} = {as_toml(value)}" for key, value in values.items()))
    check(lambda: Experiment.read(file))


PIECES = [b"[", b"]", b"{a=", b'"', b"'''", b"a.", b"=", b"\n", b"\r", b"9", b"-", b"\\u0000", b","]
EDITS = st.tuples(
    st.floats(0, 1),
    st.integers(0, 12),
    st.sampled_from(PIECES) | st.binary(max_size=3),
    st.sampled_from([0, 1, 1, 1, 2, 5000, 100_000]),
)


@given(st.sampled_from(EXAMPLES), st.lists(EDITS, min_size=1, max_size=3))
def test_mutated_files(file, example, edits):
    text = example.encode()
    for share, n_removed, piece, n_copies in edits:
        at = int(share * len(text))
        text = text[:at] + piece * n_copies + text[at + n_removed :]
    file.write_bytes(text)
    check(lambda: Experiment.read(file))
