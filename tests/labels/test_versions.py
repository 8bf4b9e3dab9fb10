"""A label set that release 1 made is brought up to date whole, and never in silence."""

import polars as pl
import pytest

from probestack import label_store, open_store
from probestack.config.labels import LabelConfig
from probestack.labels import judge
from probestack.labels.base import AnswerLabeller, Verdict
from probestack.labels.label_sets import commit_labels
from probestack.store import schema
from probestack.store.derived import saving_derived
from probestack.store.labels import read_label_set
from probestack.store.records import digest_of
from probestack.store.snapshot import Snapshot
from tests.support.stores import contents, extract_here

SAID = ["Paris", "Paris. Wait, no, Lyon", "The passage does not say."]


@pytest.fixture
def snapshot(tmp_path, tiny_model):
    rows = pl.DataFrame({"question": ["A?", "B?", "C?"], "answer": "Paris", "said": SAID})
    reading = {"response_column": "said", "label_column": None, "label_means": None}
    extract_here(tiny_model, rows, tmp_path / "store", reading=reading, shots=0)
    return Snapshot.open(tmp_path / "store")


def table_of(snapshot, verdicts):
    rows = snapshot.samples.collect()
    hallucinated = pl.col("response").replace_strict(SAID, verdicts, return_dtype=pl.Boolean)
    table = rows.select(*schema.ANSWER_KEY, hallucinated=hallucinated)
    return schema.conform(table.with_columns(abstained=False, score=None, raw=None), schema.LABELS)


def verdicts_in(snapshot, name):
    samples = open_store(snapshot.files.location).samples(labels=name)
    return [dict(samples["response", "hallucinated"].rows())[text] for text in SAID]


def test_an_old_set_is_kept_if_no_verdict_changes_and_else_replaced(snapshot, tmp_path, capsys):
    def relabel(verdicts):
        table = table_of(snapshot, verdicts)
        commit_labels(snapshot, "match", {"name": "match"}, table, schema.ANSWER_KEY)
        before = contents(tmp_path)
        label_store(snapshot.files.location, "match")
        assert verdicts_in(snapshot, "match") == [False, True, None]
        return contents(tmp_path) != before

    assert not relabel([False, True, None])
    assert relabel([False, False, True])
    assert "2 of 3 verdicts changed" in capsys.readouterr().err
    assert read_label_set(snapshot.files, "match").labeller == {"name": "match", "rules": "2"}


def test_a_judge_is_asked_again_only_where_its_prompt_has_changed(snapshot, monkeypatch):
    asked = []

    def label(answers):
        asked.extend(answer.final for answer in answers)
        return [Verdict(True)] * len(answers)

    def prepare(config: LabelConfig):
        return AnswerLabeller(label, costly=True)

    monkeypatch.setattr(judge, "prepare", prepare)
    with saving_derived(snapshot.files, f"verdicts-{digest_of({'name': 'judge'})}") as save:
        save(table_of(snapshot, [False, False, True]))
    label_store(snapshot.files.location, "judge")
    assert asked == ["Lyon"]
    assert verdicts_in(snapshot, "judge") == [False, True, None]
