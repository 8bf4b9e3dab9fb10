"""Values that no setting can take are refused with a short message, and large ones are kept."""

import re
from pathlib import Path, PurePosixPath

import pytest

from probestack.config.base import expand_home
from probestack.config.experiment import Experiment
from probestack.errors import ConfigError

SMALLEST = {"out": "runs", "models": ["a/b"], "data": {"set": {"path": "questions.csv"}}}
HEAD = 'out = "runs"\nmodels = ["a/b"]\ndata.set.path = "questions.csv"\n'


class LoadedModel:
    def __repr__(self):
        return "(layer): Linear()\n" * 500


def parse(key, value):
    """Parse the smallest experiment, with one more value under a dotted key."""
    *tables, last = key.split(".")
    values = table = {**SMALLEST, "data": {"set": {"path": "questions.csv"}}}
    for name in tables:
        table = table.setdefault(name, {})
    table[last] = value
    return Experiment.parse(values)


def assert_refused(call, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as refused:
        call()
    assert len(str(refused.value).encode()) < 450
    assert "\n" not in str(refused.value)


@pytest.mark.parametrize("value", ["inf", float("-inf"), "nan", 10**400], ids=range(4))
@pytest.mark.parametrize(
    "key",
    [
        *(f"train.{key}" for key in ("c_values", "learning_rate")),
        *(f"extract.{key}" for key in ("temperature", "top_p", "strength", "repetition_penalty")),
        "data.set.test_share",
    ],
)
def test_a_float_must_be_finite(key, value):
    assert_refused(lambda: parse(key, value), key)


REFUSED = [
    ("data.set.limit", 2**63, "less than or equal to 9223372036854775807"),
    ("extract.shots", 10**30, "less than or equal to"),
    ("extract.max_new_tokens", 10**5000, "not a number of more than 80 digits"),
    ("extract.heads", 2**63, "less than or equal to"),
    ("extract.layers", 10**30, "less than or equal to 999"),
    ("extract.layers", "0-" + "9" * 5000, "a range within 0-999"),
    ("extract.layers", "0-999," * 5000 + "0", "at most 2,000 values"),
    ("extract.layers", range(10**30), "at most 10,000 values"),
    ("extract.early_layers", 1000, "less than or equal to 999"),
    ("extract.early_layers", -1, "greater than or equal to 0"),
    ("extract.sample_seed", -(10**4299), "at most 4,299 digits"),
    ("extract.top_k", "9" * 4300, "at most 4,299 digits"),
    ("extract.stop", ["x"] * 10_001, "at most 10,000 values"),
    ("extract.stop", range(10**5), "at most 10,000 values"),
    ("models", map(str, range(10**5)), "at most 10,000 values"),
    ("train.seed", 10**5000, "at most 4,299 digits"),
    ("train.epochs", 10**9 + 1, "less than or equal to 1000000000"),
    ("train.repeats", 10**6, "less than or equal to 100000"),
    ("train.shuffles", 10**6, "less than or equal to 100000"),
    ("train.c_values", 1e-39, "at least 1e-38"),
    ("cluster.workers", 10**5000, "at most 4,299 digits"),
    ("models", [LoadedModel()], "models.0.name: expected a name or a path, not a LoadedModel."),
    ("models", [{"name": LoadedModel()}], "not a LoadedModel"),
    ("models", LoadedModel(), "not a LoadedModel"),
    ("models", [None], "not None"),
    ("models", [b"a/b"], "not b'a/b'"),
    ("models", [], "'models' should not be empty"),
    ("out", {"path": "runs"}, "out: expected a name or a path, not a dict"),
    ("out", None, "not None"),
    ("out", True, "not True"),
    ("extract.instruction", LoadedModel(), "should be a valid string, not a LoadedModel"),
    ("extract.components", "x," * 5000, "and 4,993 more"),
    ("extract.template", "{question:>1000000000}", "at most 100,000 characters"),
    ("extract.template", "{question:99999}" * 2, "at most 100,000 characters"),
    ("extract.template", "{question!x}", "Unknown conversion specifier x"),
    ("extract.template", "{question:d}", "Unknown format code 'd'"),
    ("extract.template", "{question:{context}}", "no braces inside a placeholder"),
    ("extract.template", "{question.x}", "is not one of {question}, {context} and {choices}"),
    ("extract.instruction", "caf\udce9", "not valid UTF-8"),
    ("train.where", "'\ud800'", "not valid UTF-8"),
    ("data.set.path", "\ud800.csv", "not valid UTF-8"),
    ("data.set.path", "a\0.csv", "holds a NUL"),
    ("out", "a\0", "holds a NUL"),
    ("models", ["a\0"], "holds a NUL"),
    ("cluster.slurm.logs", "a\0", "holds a NUL"),
]


@pytest.mark.parametrize(("key", "value", "message"), REFUSED, ids=[row[0] for row in REFUSED])
def test_a_bad_value_is_refused_by_its_key(key, value, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as refused:
        parse(key, value)
    assert key in str(refused.value)
    assert len(str(refused.value).encode()) < 1000
    assert "\n" not in str(refused.value)


ACCEPTED = [
    ("data.set.limit", 2**63 - 1),
    ("data.set.split_seed", -(10**4298)),
    ("extract.sample_seed", 10**4298),
    ("extract.top_k", 10**400),
    ("extract.batch_size", 10**400),
    ("extract.template", "{question!r:>20} {context:.99999999999}"),
    ("extract.stop", ("\0",)),
    ("extract.instruction", "\0"),
    ("data.set.path", "caf\udce9.csv"),
    ("train.seed", 2**128),
    ("train.c_values", (1e-38, 1e300)),
]


@pytest.mark.parametrize(("key", "value"), ACCEPTED, ids=[row[0] for row in ACCEPTED])
def test_an_unusual_value_that_works_is_kept(key, value):
    found = parse(key, value)
    for name in key.split("."):
        found = found[name] if isinstance(found, dict) else getattr(found, name)
    assert found == value


def test_a_path_object_or_an_unquoted_name_is_a_location():
    models = [Path("one"), {"name": PurePosixPath("two")}]
    stores = Experiment.parse(SMALLEST | {"out": Path("runs"), "models": models}).stores()
    assert [store.out for store in stores] == ["runs/one/set", "runs/two/set"]
    assert parse("out", 2024).out == "2024"


def test_too_many_stores_are_refused():
    data = {f"set{n}": {"path": "q.csv"} for n in range(100)}
    values = SMALLEST | {"models": [f"m{n}" for n in range(101)], "data": data}
    assert_refused(lambda: Experiment.parse(values), "the limit is 10,000")


FILES = [
    ("x = " + "[" * 100_000, "nested too deeply"),
    ("x = " + "{a = " * 100_000, "nested too deeply"),
    ("a." * 2000 + "a = 1", "nested too deeply"),
    ("[" + '"a" . ' * 2000 + "a]", "nested too deeply"),
    ("#" * 2**22, "at most 4 MiB"),
    ("train.seed = " + "9" * 5000, "not valid TOML"),
    ("train.folds = 0x" + "f" * 5000, "a number of more than 80 digits"),
]


@pytest.mark.parametrize(("text", "message"), FILES, ids=range(len(FILES)))
def test_a_deep_or_huge_file_is_refused(tmp_path, text, message):
    (tmp_path / "e.toml").write_text(HEAD + text)
    assert_refused(lambda: Experiment.read(tmp_path / "e.toml"), message)


def test_a_name_too_long_for_a_file_is_left_for_its_reader_to_refuse(tmp_path):
    (tmp_path / "e.toml").write_text(HEAD.replace("a/b", "m" * 300).replace("questions", "q" * 300))
    assert Experiment.read(tmp_path / "e.toml").models[0].name == "m" * 300


@pytest.mark.parametrize("key", ["out", "cluster.slurm.logs"])
def test_the_home_of_an_unknown_user_is_refused(key):
    assert_refused(parse(key, "~nobody-here/x").anchored, "unknown user")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("~nobody-here/x", "unknown user"),
        ("a\0", "holds a NUL"),
        ("\ud800", "not valid UTF-8"),
        (LoadedModel(), "Expected a path, not a LoadedModel."),
        (None, "Expected a path, not None."),
    ],
    ids=range(5),
)
def test_what_cannot_be_a_path_is_refused(path, message):
    assert_refused(lambda: Experiment.read(path), message)


def test_a_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "~draft.toml").write_text(HEAD)
    assert Experiment.read(Path("~draft.toml")).out == "runs"
    assert expand_home(expand_home("./~new/x")) == tmp_path / "~new/x"
    assert expand_home("~/x") == tmp_path / "home/x"
    assert expand_home("x/~") == Path("x/~")
