"""The ranking of stores, against a plain paired bootstrap."""

from functools import partial

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from probestack import metrics
from probestack.evaluate.measures import with_interval
from probestack.evaluate.report.ranking import Contender, rank_stores
from probestack.store.snapshot import Snapshot

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.random(300) < 0.5
GOOD = LABELS + RANDOM.normal(size=300)
WORSE = GOOD - 0.2 * LABELS + RANDOM.normal(scale=0.1, size=300)
QUESTIONS = np.array([f"q{number}" for number in range(300)], object)


@pytest.fixture
def contender(trained_store):
    def make(scores, rows=slice(None), questions=QUESTIONS):
        measure = partial(metrics.auroc, scores[rows], LABELS[rows])
        _, *ends = with_interval("auroc", measure, questions[rows]).values()
        store, interval = Snapshot.open(trained_store), tuple(map(float, ends))
        return Contender(
            "fused", "AUROC", None, "given", store, questions[rows], measure, interval, False
        )

    return make


def plain_gap(rows):
    return roc_auc_score(LABELS[rows], WORSE[rows]) - roc_auc_score(LABELS[rows], GOOD[rows])


def test_pairing_shows_a_gap_that_overlapping_intervals_hide(contender):
    shuffled = RANDOM.permutation(300)
    table, verdict = rank_stores({"worse": contender(WORSE, shuffled), "good": contender(GOOD)})
    best, other = table.data.to_dicts()
    assert (best["store"], other["shared_questions"], other["differs_in"]) == ("good", 300, "")
    assert other["value_high"] > best["value_low"]
    gaps = [plain_gap(drawn) for drawn in RANDOM.integers(300, size=(200, 300))]
    ends = other["difference_low"], other["difference_high"]
    assert ends == pytest.approx(np.quantile(gaps, [0.025, 0.975]), abs=0.005)
    assert verdict == [f"good has the highest test AUROC, {best['value']:.3f}, by a clear gap."]


def test_other_questions_are_not_paired(contender):
    stores = {"good": contender(GOOD), "worse": contender(WORSE, questions=QUESTIONS + "?")}
    table, verdict = rank_stores(stores)
    assert table.rows[1][4:] == ["300, none shared: not paired", "questions"]
    assert verdict[0].endswith("but cannot be told from worse.")


def test_partly_shared_questions_are_also_compared_alone(contender):
    stores = {"good": contender(GOOD, slice(200)), "worse": contender(WORSE, slice(100, 300))}
    best, other = rank_stores(stores)[0].data.to_dicts()
    assert other["shared_questions"] == 100
    assert other["difference"] == pytest.approx(other["value"] - best["value"])
    sign = 1 if best["store"] == "good" else -1
    assert other["shared_difference"] == pytest.approx(sign * plain_gap(slice(100, 200)))
