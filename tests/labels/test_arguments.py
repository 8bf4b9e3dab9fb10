"""What `label_answers` and `label_store` make of unusual and wrong arguments."""

from datetime import date
from decimal import Decimal
from fractions import Fraction
from functools import partial, reduce

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from probestack import label_answers, label_store
from probestack.errors import ConfigError, DataError
from tests.support.plain import load_plain
from tests.support.tiny import tiny_tokenizer


def references_seen(value):
    seen = []
    label_answers(["?"], ["x"], [value], lambda *row: seen.extend(row[2]))
    return seen


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), "x")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (" a\xa0e\u0301\r\n", [" a\xa0e\u0301\r\n"]),
        ("long " * 30_000, ["long " * 30_000]),
        ("['a', 'b']", ["['a', 'b']"]),
        ([Decimal("1.50"), Decimal("1E+3"), Fraction(1, 2)], ["1.50", "1E+3", "1/2"]),
        ([1e-5, 1e23, -0.0, float("inf")], ["1e-05", "99999999999999991611392", "0", "inf"]),
        ([True, np.False_, np.nan, None, ""], ["yes", "true", "no", "false"]),
        (np.array([[1.0, np.nan], [2.5, 3]]), ["1", "2.5", "3"]),
        ((pd.Series(["a"]), pl.Series([1, None]), {"b"}, np.str_("c")), ["a", "1", "b", "c"]),
        (nested(500), ["x"]),
    ],
    ids=range(9),
)
def test_references_reach_a_labeller_as_in_release_1(value, expected):
    assert references_seen(value) == expected


@pytest.mark.parametrize("value", [[{"value": "a"}], date(1969, 7, 20), b"a", pd.NA])
def test_other_references_are_refused(value):
    with pytest.raises(DataError, match=r"references\[0\] must be a string, a number"):
        references_seen(value)


def test_deep_or_circular_values_are_refused_by_the_limit():
    circular = []
    circular.append(circular)
    for value in nested(501), nested(20_000), circular:
        with pytest.raises(DataError, match=r"references\[0\].*more than 500 deep"):
            references_seen(value)
    with pytest.raises(DataError, match=r"questions\[0\] must be a string"):
        label_answers([nested(20_000)], ["x"], ["x"])


@pytest.fixture(scope="module")
def wrong_values(tiny_model):
    models = [load_plain(tiny_model), torch.nn.Linear(1, 1), tiny_tokenizer()]
    return [*models, {"name": "match"}, b"match", 3, dict, lambda response: True]


@pytest.mark.parametrize("argument", ["labeller", "model", "endpoint", "name"])
def test_a_wrong_type_is_refused_by_its_argument(wrong_values, trained_store, argument):
    calls = [partial(label_store, trained_store)]
    if argument != "name":
        calls.append(partial(label_answers, ["?"], ["x"], ["x"]))
    for value in wrong_values:
        for call in calls:
            with pytest.raises(
                ConfigError, match=rf"^(Expected )?`{argument}` (must be|as) .{{,250}}\Z"
            ):
                call(**{"labeller": "match", argument: value})


def test_a_module_that_labels_text_is_still_a_labeller():
    class IsLong(torch.nn.Module):
        def forward(self, question, response, references):
            return len(response) > 1

    assert label_answers(["?"] * 2, ["x", "xx"], ["x"] * 2, IsLong()) == [False, True]
