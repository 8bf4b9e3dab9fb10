import pytest
import torch
from torch import nn

from probestack.train.solvers import ccs
from probestack.train.solvers.base import FitOptions, LabelledFeatures

SHORT = FitOptions(epochs=150)


def pairs(n_rows=120):
    """Two sites. The first feature says whether the statement is true; the second, its word."""
    random = torch.Generator().manual_seed(0)
    labels = (torch.rand(n_rows, generator=random) < 0.5).float()
    yes, no = 0.3 * torch.randn(2, 2, n_rows, 4, generator=random)
    yes[..., 0] += 1 - 2 * labels
    no[..., 0] -= 1 - 2 * labels
    yes[..., 1] += 10
    return LabelledFeatures(torch.cat([yes, no], dim=-1), labels)


def fitted_logits(rows):
    return ccs.fit(rows, rows, SHORT).logits(rows.features)


def test_the_loss_of_a_pair_and_of_the_best_constant():
    assert ccs.loss(torch.tensor([0.8]), torch.tensor([0.3])) == pytest.approx(0.10)
    constants = torch.linspace(0, 1, 101)[:, None]
    assert ccs.loss(constants, constants).min(0) == (pytest.approx(0.2), 40)


def test_labels_fix_only_the_sign():
    rows = pairs()
    found = fitted_logits(rows)
    assert ((found > 0) == rows.labels).float().mean() > 0.95
    flipped = fitted_logits(LabelledFeatures(rows.features, 1 - rows.labels))
    torch.testing.assert_close(flipped.sigmoid(), 1 - found.sigmoid())


def test_shifting_all_yes_states_changes_nothing():
    rows = pairs()
    shifted = LabelledFeatures(
        rows.features + torch.tensor([3.0, -2, 1, 5, 0, 0, 0, 0]), rows.labels
    )
    found, expected = (fitted_logits(each).sigmoid() for each in (shifted, rows))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_batch_equals_a_plain_probe_for_each_site_and_restart():
    rows = pairs()
    starts = ccs.initial_weights(4, torch.Generator().manual_seed(0))
    for site, found in zip(rows.features, fitted_logits(rows).sigmoid(), strict=True):
        halves = [(h - h.mean(0)) / h.std(0, correction=0) for h in site.chunk(2, dim=1)]
        restarts = []
        for direction, bias in zip(*starts, strict=True):
            line = nn.Linear(4, 1)
            line.load_state_dict({"weight": direction[None], "bias": bias})
            optimiser = torch.optim.AdamW(line.parameters(), lr=0.01, weight_decay=0.01)
            for epoch in range(SHORT.epochs + 1):
                yes, no = (line(half)[:, 0].sigmoid() for half in halves)
                loss = ((yes - (1 - no)) ** 2 + torch.min(yes, no) ** 2).mean()
                if epoch < SHORT.epochs:
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
            restarts.append((loss.item(), ((yes + 1 - no) / 2).detach()))
        _, expected = min(restarts, key=lambda restart: restart[0])
        assert min((found - expected).abs().max(), (found - (1 - expected)).abs().max()) < 1e-3
