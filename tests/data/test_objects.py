"""Questions that are given as lists, columns and pandas frames."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest

from probestack.config.data import DataConfig, RowList
from probestack.data.questions import read_questions
from probestack.errors import DataError

ASKED = ["Who wrote Emma?", "What is 2 + 2?", "Who wrote Emma?", "NA"]
ROWS = [
    {"id": "a", "question": "Who?", "answers": ["x", "y"], "year": 1990, "weight": 3.14},
    {"id": "b", "question": "When?", "answers": ["1066"], "year": None, "weight": None},
]


def read(data):
    data = RowList(data) if isinstance(data, list) else data
    return read_questions(DataConfig.parse({"path": data})).rows


@pytest.mark.parametrize(
    "form",
    [
        list,
        np.array,
        pd.Series,
        pl.Series,
        lambda asked: datasets.Dataset.from_dict({"text": asked})["text"],
    ],
)
def test_a_list_of_questions_keeps_its_order_and_its_repeats(form):
    rows = read(form(ASKED))
    assert rows["question"].to_list() == ASKED
    assert rows.equals(read(pl.DataFrame({"question": ASKED})))


def test_dictionaries_and_pandas_frames_are_read_like_a_polars_frame():
    expected = read(pl.DataFrame(ROWS))
    frame = pl.DataFrame(ROWS).to_pandas().astype({"year": "Int64", "weight": "float32"})
    assert isinstance(frame["answers"][0], np.ndarray)
    for data in ROWS, frame, frame.set_index("id"), frame.set_axis([7, 7]):
        assert read(data).equals(expected)


def test_a_pandas_column_may_mix_types():
    frame = pd.DataFrame({"question": ["Who?", "When?", "Why?"], "answer": ["Eve", 1066, np.nan]})
    assert read(frame)["references"].to_list() == [["Eve"], ["1066"], []]


def test_what_cannot_be_a_row_is_named():
    endless = {"question": "Who?"}
    endless["self"] = endless
    faults = {
        "found none": [],
        "item 2: expected a question": ["Who?", " "],
        "item 1: expected a question": [("Who?", "Eve")],
        "names of files": [__file__],
        "nested more than": [endless],
        "two columns are named 'question'": pd.DataFrame([["a", "b"]], columns=["question"] * 2),
    }
    for message, data in faults.items():
        with pytest.raises(DataError, match=message):
            read(data)
