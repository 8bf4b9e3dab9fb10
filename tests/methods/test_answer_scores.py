from math import log

import polars as pl
import pytest

from probestack.methods.rules import answer_scores


def test_two_tokens_and_none():
    tokens = {"token_logprobs": [[log(0.5), log(0.25)], []], "token_entropies": [[1.0, 2.0], []]}
    found = {name: list(scores) for name, scores in answer_scores(pl.DataFrame(tokens)).items()}
    assert found == {
        "PE": pytest.approx([2.0794, 0], abs=1e-4),
        "LN-PE": pytest.approx([1.0397, 0], abs=1e-4),
        "sequence-probability": pytest.approx([-0.125, -1]),
        "least-probability": pytest.approx([-0.25, -1]),
        "token-entropy": [1.5, 0],
        "length": [2, 0],
    }
