import pytest

from probestack import open_store
from probestack.train.linear import default_c_values
from tests.support.objective import worst_gap
from tests.support.stores import extract_here


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    out = tmp_path_factory.mktemp("real")
    settings = {"reading": {"limit": 250}, "layers": [0, 11, 29], "max_new_tokens": 8}
    extract_here("HuggingFaceTB/SmolLM2-135M", "examples/demo-questions.jsonl", out, **settings)
    return open_store(out)


def test_the_demo_model_gets_some_demo_questions_right_and_some_wrong(store):
    assert 0.25 < store.samples()["hallucinated"].mean() < 0.75


@pytest.mark.parametrize("component", ["residual", "mlp", "attention"])
@pytest.mark.parametrize("position", ["last", "max"])
def test_the_objective_is_scikit_learns(store, component, position):
    values = store.activations(component, position)
    sites = values.reshape(len(values), -1, values.shape[-1]).transpose(1, 0, 2)
    labels = store.samples()["hallucinated"].to_numpy()
    assert worst_gap(sites, labels, default_c_values(values.shape[-1])) < 1e-4
