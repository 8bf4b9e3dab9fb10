import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack.data.splits import assign_splits, question_groups

GROUPS = question_groups(pl.Series([f"Question {number}?" for number in range(10_000)]))


def shares(splits):
    return dict(splits.value_counts(normalize=True).iter_rows())


def test_repeats_share_a_group_despite_case_spacing_and_punctuation():
    groups = question_groups(pl.Series(["Who's Zoë?", " who 's  ZOE\u0308", "2 + 2", "2 × 2"]))
    assert groups[0] == groups[1]
    assert groups.n_unique() == 3


def test_validation_is_a_share_of_what_is_not_test():
    splits = assign_splits(GROUPS, test_share=0.3, validation_share=0.5)
    expected = {"test": 0.3, "validation": 0.35, "train": 0.35}
    assert shares(splits) == pytest.approx(expected, abs=0.02)


def test_shares_of_zero_hold_nothing_out():
    assert shares(assign_splits(GROUPS, test_share=0, validation_share=0)) == {"train": 1}


def test_the_seed_changes_the_splits():
    assert (assign_splits(GROUPS) != assign_splits(GROUPS, seed=1)).mean() > 0.4


@pytest.mark.parametrize(("held", "carved"), [("test", "validation"), ("validation", "test")])
def test_only_the_missing_split_is_carved_and_only_from_train(held, carved):
    splits = assign_splits(GROUPS, pl.Series([held] * 1000 + ["train"] * 9000))
    assert shares(splits[:1000]) == {held: 1}
    assert shares(splits[1000:]) == pytest.approx({"train": 0.8, carved: 0.2}, abs=0.02)


@given(st.lists(st.integers(0, 99)))
def test_a_split_does_not_depend_on_the_other_rows(rows):
    picked = pl.Series(rows, dtype=pl.Int64)
    assert assign_splits(GROUPS[picked]).to_list() == assign_splits(GROUPS[:100])[picked].to_list()


def test_groups_and_splits_never_change_between_releases():
    assert GROUPS[0] == "3fc3e9f155167165"
    assert (
        " ".join(assign_splits(GROUPS[:8])) == "train train train train test train validation test"
    )
