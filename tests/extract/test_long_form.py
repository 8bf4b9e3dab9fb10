"""Stores of long answers: their prompts, their shards and their span labels."""

import json
import shutil

import polars as pl
import pytest

from probestack import open_store
from probestack.extract.plan import plan_extraction
from probestack.store.snapshot import Snapshot
from tests.support.stores import contents, extract_here, store_config
from tests.support.tiny import tiny_tokenizer

SMALL = {"layers": [0], "components": ["residual"], "positions": ["last"], "shard_size": 4}
ROWS = [
    {
        "question": "Why?" if n % 3 else "",
        "context": f"Mill {n % 3}.",
        "response": f" In {1800 + n}. ",
        "spans": [str(1800 + n)] if n % 2 else [],
        "model": "writer",
    }
    for n in range(9)
]


def saved(path, rows):
    path.write_text(json.dumps(rows))
    return path


def marked(store, labels=None):
    """Map each response to the texts of its spans."""
    rows = open_store(store).samples(labels=labels)["response", "spans"].rows()
    return {text: spans and [text[s["start"] : s["end"]] for s in spans] for text, spans in rows}


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    extract_here(tiny_model, saved(folder / "rows.json", ROWS), folder / "store", **SMALL)
    return folder / "store"


@pytest.fixture
def store(made, tmp_path):
    return shutil.copytree(made, tmp_path / "store")


def test_a_store_keeps_responses_as_given_with_their_spans(made):
    assert marked(made) == {row["response"]: row["spans"] for row in ROWS}
    samples = open_store(made).samples()
    assert samples["hallucinated"].equals(samples["spans"].list.len() > 0)
    assert set(tiny_tokenizer().batch_decode(samples["prompt_ids"].to_list())) == {
        "<s>Mill 0.\n\nWrite a text that is based only on the information above.\nAnswer:",
        "<s>Mill 1.\n\nWhy?\nAnswer:",
        "<s>Mill 2.\n\nWhy?\nAnswer:",
    }


def test_edited_spans_change_the_labels_and_no_shard(tiny_model, store, tmp_path):
    shards, digest = contents(store / "shards"), Snapshot.open(store).source_digest("given")
    edited = [ROWS[0], ROWS[1] | {"spans": ["In"]}, *ROWS[2:-1]]
    plan = extract_here(tiny_model, saved(tmp_path / "rows.json", edited), store, **SMALL)
    assert (plan.n_missing, contents(store / "shards")) == (0, shards)
    assert marked(store) == {row["response"]: row["spans"] for row in [*edited, ROWS[-1]]}
    assert Snapshot.open(store).source_digest("given") != digest


def test_a_store_keeps_its_task_when_the_spans_leave_the_file(tiny_model, store):
    rows = pl.DataFrame(ROWS).drop("spans")
    plan = plan_extraction(store_config(tiny_model, rows, store, **SMALL))
    assert (plan.manifest.recipe.prompt.task, plan.n_missing) == ("long_form", 0)
