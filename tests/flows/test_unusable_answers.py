"""The warning about answers that are all empty or all cut off."""

import warnings
from types import SimpleNamespace

import polars as pl
import pytest

from probestack.config.cluster import ClusterConfig
from probestack.errors import ProbestackWarning
from probestack.extract.answer_check import warn_of_unusable_answers
from probestack.flows.extraction import run_extraction
from probestack.store.snapshot import Snapshot
from tests.support.runs import n_committed
from tests.support.stores import extract_here, questions, store_config

GIVEN, COMPLETE = ("", "given"), ("Paris", "eos")


def warnings_about(answers, thinking=False):
    decoding = SimpleNamespace(generator=None, max_new_tokens=64, stop=("\n",))
    recipe = SimpleNamespace(decoding=decoding, prompt=SimpleNamespace(thinking=thinking))
    snapshot = SimpleNamespace(
        main_samples=pl.LazyFrame(answers, ["response", "finish_reason"], orient="row"),
        manifest=SimpleNamespace(recipe=recipe),
        files=SimpleNamespace(location="store"),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_of_unusable_answers(snapshot)
    return [str(warning.message) for warning in caught if warning.category is ProbestackWarning]


@pytest.mark.parametrize(
    ("answers", "thinking", "phrases"),
    [
        ([("", "stop")], False, ["is empty", "'\\n' first, so change --stop"]),
        ([("", "eos")], False, ["is empty", "check the --template"]),
        ([("It is", "length")], False, ["cut off at 64 tokens", "Raise --max-new-tokens"]),
        ([("<think>So", "length")], False, ["pass --thinking"]),
        ([("<think>So", "length")], True, ["raise --max-new-tokens, or set --thinking-budget"]),
        ([("", "eos"), ("It is", "length")], False, ["is empty or cut off", "--template"]),
    ],
)
def test_the_remedy_fits_the_answers(answers, thinking, phrases):
    (message,) = warnings_about([*answers, ("Rome", "given")], thinking)
    assert all(phrase in message for phrase in phrases), message
    assert warnings_about([*answers, COMPLETE], thinking) == []


def test_given_answers_do_not_count():
    assert warnings_about([GIVEN, GIVEN]) == []


def test_the_warning_comes_once_after_the_first_generated_shard(tiny_model, tmp_path, prefect_url):
    settings = {"shots": 0, "max_new_tokens": 1, "stop": ["never"]}
    given = questions(2).with_columns(response=pl.lit("a"))
    extract_here(tiny_model, given, tmp_path, **settings)
    config = store_config(tiny_model, questions(20), tmp_path, 2, **settings)
    shown = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", ProbestackWarning)
        warnings.showwarning = lambda message, *_: shown.append(
            (str(message), n_committed(tmp_path, "commits"))
        )
        run_extraction(config, ClusterConfig(workers=1))
    (n_at_warning,) = (n for message, n in shown if "cut off at 1 token." in message)
    # The first shard has the given answers. A worker runs two shards at once, and does not wait.
    assert 2 <= n_at_warning <= 5 < n_committed(tmp_path, "commits")
    assert Snapshot.open(tmp_path).n_rows == 20
