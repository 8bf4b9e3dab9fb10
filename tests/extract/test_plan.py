"""Resuming, growing, and refusing another recipe."""

import polars as pl
import pytest

from probestack import ProbestackWarning, label_store, open_store
from probestack.config.labels import LabelConfig
from probestack.errors import ConfigError, DataError, StoreError
from probestack.extract.plan import plan_extraction
from probestack.extract.worker import ShardTask
from probestack.labels.label_sets import apply_to_store
from probestack.store.commits import remove_losing_attempts
from probestack.store.snapshot import Snapshot
from tests.support.stores import (
    assert_same_rows,
    contents,
    extract_here,
    labelled_questions,
    questions,
    relabel,
    store_config,
)


def ids(store):
    return open_store(store).samples()["id"].to_list()


def test_resuming_redoes_only_uncommitted_shards(tiny_model, tmp_path):
    extract_here(tiny_model, questions(45), tmp_path / "whole", 10)
    extract_here(tiny_model, questions(45), tmp_path / "cut", 10, only=[0, 2])
    with pytest.warns(ProbestackWarning, match="unfinished: it has 20 of 40 rows"):
        assert not open_store(tmp_path / "cut").finished
    before = contents(tmp_path / "cut")
    assert extract_here(tiny_model, questions(45), tmp_path / "cut", 10).n_missing == 20
    assert before.items() <= contents(tmp_path / "cut").items()
    assert_same_rows(tmp_path / "cut", tmp_path / "whole")


def test_a_second_run_writes_nothing(tiny_model, tmp_path):
    extract_here(tiny_model, questions(20), tmp_path)
    before = contents(tmp_path)
    extract_here(tiny_model, questions(20), tmp_path, 3, batch_size=2, dtype=None)
    assert contents(tmp_path) == before


def test_a_grown_file_or_a_higher_limit_adds_only_the_new_rows(tiny_model, tmp_path):
    extract_here(tiny_model, questions(30), tmp_path, reading={"limit": 10})
    first = ids(tmp_path)
    assert extract_here(tiny_model, questions(30), tmp_path).n_missing == 15
    # The new rows stand first, where they would become the examples of a new store.
    grown = questions(40).reverse().with_columns(level=1)
    plan = extract_here(tiny_model, grown, tmp_path)
    assert (plan.n_missing, plan.notes[1:]) == (10, ())
    samples = open_store(tmp_path).samples()
    assert samples["id"][:10].to_list() == first
    assert samples["id"].n_unique() == len(samples) == 35
    assert samples["hallucinated"].null_count() == 0
    assert samples["input"].struct["level"].to_list() == [None] * 25 + [1] * 10


def test_edited_and_removed_rows_are_reported_and_kept(tiny_model, tmp_path):
    extract_here(tiny_model, questions(10), tmp_path, shots=0)
    before = contents(tmp_path)
    edited = questions(9).with_columns(pl.col("answer").replace("2", "two"))
    notes = extract_here(tiny_model, edited, tmp_path, shots=0, reading={"limit": 8}).notes
    assert [(note.split()[7], note.split()[-1]) for note in notes[1:]] == [
        ("edited", "q1)."),
        ("removed", "q9)."),
        ("the", "q8)."),
    ]
    assert contents(tmp_path) == before


def test_a_lower_limit_finishes_an_interrupted_store(tiny_model, tmp_path):
    extract_here(tiny_model, questions(40), tmp_path, 10, shots=0, only=[0])
    extract_here(tiny_model, questions(40), tmp_path, 10, shots=0, reading={"limit": 15})
    assert open_store(tmp_path).finished
    assert ids(tmp_path) == questions(15)["id"].to_list()


@pytest.mark.parametrize("second_size", [10, 7])
@pytest.mark.parametrize("second_limit", [40, 25])
def test_two_runs_in_turn_never_store_a_row_twice(tiny_model, tmp_path, second_size, second_limit):
    slow = plan_extraction(store_config(tiny_model, questions(40), tmp_path, 10, shots=0))
    late = slow.claim()
    ShardTask(slow.job, late[1]).run(int)
    reading = {"limit": second_limit}
    extract_here(tiny_model, questions(40), tmp_path, second_size, reading, shots=0)
    for shard in late:
        ShardTask(slow.job, shard).run(int)
    extract_here(tiny_model, questions(40), tmp_path, 10, shots=0)
    remove_losing_attempts(slow.files, ["shards"])
    assert sorted(ids(tmp_path)) == sorted(questions(40)["id"])


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"shots": 2}, "prompt.shots"),
        ({"instruction": "Be brief."}, "prompt.instruction"),
        ({"dtype": "bfloat16"}, "model.dtype"),
        ({"max_new_tokens": 7}, "decoding.max_new_tokens"),
        ({"layers": [-1]}, "capture.layers"),
        ({"positions": ["last"]}, "capture.positions"),
    ],
)
def test_another_recipe_is_refused_by_field(tiny_model, tmp_path, change, field):
    extract_here(tiny_model, questions(12), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(StoreError, match=f"made with {field} ="):
        extract_here(tiny_model, questions(20), tmp_path, **change)
    assert contents(tmp_path) == before


def test_a_folder_of_other_files_does_not_become_a_store(tiny_model, tmp_path):
    (tmp_path / "thesis.tex").write_text("x")
    with pytest.raises(StoreError, match=r"not a store.*thesis\.tex"):
        extract_here(tiny_model, questions(12), tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"layers": [3]}, "no layer 3"), ({"reading": {"labeller": "rogue"}}, "no labeller 'rogue'")],
)
def test_mistakes_are_found_before_anything_is_written(tiny_model, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        extract_here(tiny_model, questions(12), tmp_path / "store", **settings)
    assert not (tmp_path / "store").exists()


def test_the_disk_estimate_is_close(tiny_model, tmp_path):
    plan = extract_here(tiny_model, questions(200), tmp_path, shots=0)
    stored = sum(path.stat().st_size for path in tmp_path.rglob("c.0*"))
    assert plan.n_missing * plan.sizing.row_bytes == pytest.approx(stored, rel=0.01)


def test_ids_that_have_moved_and_another_set_behind_the_same_ids_are_refused(tiny_model, tmp_path):
    extract_here(tiny_model, questions(12), tmp_path, shots=0)
    renumbered = questions(13)[1:].with_columns(questions(12)["id"])
    with pytest.raises(DataError, match=r"11 stored rows have other ids.*'q1', which is 'q0'"):
        extract_here(tiny_model, renumbered, tmp_path, shots=0)
    other = questions(12).with_columns(pl.col("question") + " Really?")
    with pytest.raises(DataError, match="another question set"):
        extract_here(tiny_model, other, tmp_path, shots=0)


def test_a_given_verdict_follows_a_correction_but_not_an_edited_answer(tiny_model, tmp_path):
    rows = labelled_questions(3)
    extract_here(tiny_model, rows, tmp_path)
    flipped = rows.with_columns(~pl.col("wrong"), said=pl.Series([*rows["said"][:2], "other"]))
    extract_here(tiny_model, flipped, tmp_path)
    unchanged = open_store(tmp_path).samples()["hallucinated"] == rows["wrong"]
    assert unchanged.to_list() == [False, False, True]


def test_corrected_labels_outlive_a_second_extraction(tiny_model, tmp_path):
    extract_here(tiny_model, questions(20), tmp_path)
    relabel(tmp_path, "match", lambda samples: samples.with_columns(hallucinated=False))
    extract_here(tiny_model, questions(20), tmp_path)
    assert set(open_store(tmp_path).samples(labels="match")["hallucinated"]) == {False}


def test_a_function_without_a_name_needs_one_for_its_labels(store_copy):
    with pytest.raises(ConfigError, match="give the label set a `name`"):
        label_store(store_copy, lambda question, response, references: True)


def test_a_crash_while_replanning_leaves_the_store_unfinished(tiny_model, tmp_path, monkeypatch):
    extract_here(tiny_model, questions(30), tmp_path, 10, shots=0, only=[0])
    with monkeypatch.context() as patch:
        patch.setattr("probestack.store.plans._plan", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            extract_here(tiny_model, questions(30).reverse(), tmp_path, 10, shots=0)
    with pytest.warns(ProbestackWarning, match="10 of 30 rows"):
        open_store(tmp_path)
    extract_here(tiny_model, questions(30), tmp_path, 10, shots=0)
    assert open_store(tmp_path).finished
    assert ids(tmp_path) == questions(30)["id"].to_list()


def test_an_empty_column_takes_the_type_of_later_values(tiny_model, tmp_path):
    years = pl.Series("year", [None, None, 999, 2001])
    extract_here(tiny_model, questions(2).with_columns(years[:2].cast(str)), tmp_path, shots=0)
    extract_here(tiny_model, questions(4).with_columns(years), tmp_path, shots=0)
    assert open_store(tmp_path).samples("input.year > 2000")["id"].to_list() == ["q3"]


def test_a_recipe_with_settings_from_a_later_release_is_not_added_to(tiny_model, tmp_path):
    plan = plan_extraction(store_config(tiny_model, questions(9), tmp_path))
    later = plan.manifest.model_copy(update={"fingerprint": "of more fields"})
    later.create(plan.files, "manifest.json")
    with pytest.raises(StoreError, match="upgrade probestack"):
        extract_here(tiny_model, questions(9), tmp_path)


def test_a_late_labeller_keeps_the_verdicts_of_newer_rows(tiny_model, tmp_path):
    extract_here(tiny_model, questions(4), tmp_path, shots=0)
    earlier = Snapshot.open(tmp_path)
    extract_here(tiny_model, questions(8), tmp_path, shots=0)
    apply_to_store(earlier, "match", None, LabelConfig())
    assert open_store(tmp_path).samples()["hallucinated"].null_count() == 0
