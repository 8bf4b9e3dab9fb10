import torch
from torch import nn

from probestack.train.solvers import linear, saplma
from probestack.train.solvers.base import FitOptions, LabelledFeatures, standardise


def xor(n_rows, seed):
    features = torch.randn(2, n_rows, 2, generator=torch.Generator().manual_seed(seed))
    return LabelledFeatures(features, (features[0].prod(1) > 0).float())


def test_it_has_the_published_size():
    weights = saplma.initial_weights(1, 4096, torch.Generator())
    assert sum(tensor.numel() for tensor in weights.values()) == 1_090_049


def test_it_learns_xor_which_a_linear_probe_cannot():
    train, validation, test = xor(1000, 0), xor(200, 1), xor(500, 2)
    network, line = (
        ((kind.fit(train, validation, FitOptions()).logits(test.features)[0] > 0) == test.labels)
        .float()
        .mean()
        for kind in (saplma, linear)
    )
    assert network > 0.9
    assert line < 0.65


def test_a_batch_of_sites_equals_a_plain_network_for_each():
    train, validation = xor(100, 0), xor(50, 1)
    fitted = saplma.fit(train, validation, FitOptions(seed=3)).logits(validation.features)
    features, mean, gain = standardise(train.features)
    held_out = (validation.features - mean) * gain
    for site in range(2):
        generator = torch.Generator().manual_seed(3)
        start = saplma.initial_weights(1, 2, generator)
        layers = [nn.Linear(*start[f"weight_{i}"].shape[1:]) for i in range(4)]
        for i, layer in enumerate(layers):
            layer.weight.data = start[f"weight_{i}"][0].T.clone()
            layer.bias.data = start[f"bias_{i}"][0, 0].clone()
        network = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])
        optimiser, loss, epochs = torch.optim.Adam(network.parameters()), nn.BCEWithLogitsLoss(), []
        for _ in range(5):
            for rows in torch.randperm(100, generator=generator).split(32):
                optimiser.zero_grad()
                loss(network(features[site, rows])[:, 0], train.labels[rows]).backward()
                optimiser.step()
            epochs.append(network(held_out[site])[:, 0].detach())
        best = min(epochs, key=lambda logits: loss(logits, validation.labels))
        torch.testing.assert_close(fitted[site], best, atol=1e-3, rtol=1e-3)
