import torch

from probestack.methods.networks import ClapNetwork
from probestack.train.solvers import clap
from probestack.train.solvers.base import FitOptions, LabelledFeatures


def in_any_layer(n_rows, seed):
    """A hallucinated row has a mark in one of its layers."""
    random = torch.Generator().manual_seed(seed)
    labels = (torch.rand(n_rows, generator=random) < 0.3).float()
    features = torch.randn(1, n_rows, 5, 3, generator=random)
    features[0, range(n_rows), torch.randint(5, (n_rows,), generator=random), 0] += 6 * labels
    return LabelledFeatures(features, labels)


def test_it_has_the_published_size():
    assert sum(part.numel() for part in ClapNetwork(4096).parameters()) == 854_529


def test_it_equals_the_whole_encoder_block_in_any_order_of_layers():
    torch.manual_seed(0)
    network, states = ClapNetwork(6).eval(), torch.randn(7, 5, 6)
    tokens = torch.cat([network.summary.repeat(7, 1, 1), network.project(states)], dim=1)
    expected = network.output(network.block(tokens)[:, 0])[:, 0]
    torch.testing.assert_close(network(states), expected)
    torch.testing.assert_close(network(states[:, [3, 0, 4, 2, 1]]), expected)


def test_it_learns_across_layers_and_the_seed_decides_its_weights():
    train, validation, test = in_any_layer(500, 0), in_any_layer(100, 1), in_any_layer(300, 2)
    options = FitOptions(epochs=8, learning_rate=1e-3)
    first, again = (clap.fit(train, validation, options).logits(test.features) for _ in "12")
    assert ((first[0] > 0) == test.labels).float().mean() > 0.95
    assert first.equal(again)
