import pytest

from probestack import open_store
from probestack.train.solvers.linear import default_c_values
from tests.support.objective import worst_gap


@pytest.mark.parametrize("component", ["residual", "mlp", "attention"])
@pytest.mark.parametrize("position", ["last", "max"])
def test_the_objective_is_scikit_learns(demo, component, position):
    store = open_store(demo.store)
    values = store.activations(component, position, layer=[0, 11, 29])
    sites = values.reshape(len(values), -1, values.shape[-1]).transpose(1, 0, 2)
    labels = store.samples()["hallucinated"].to_numpy()
    assert worst_gap(sites, labels, default_c_values(values.shape[-1])) < 1e-4
