import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from probestack.train.solvers import mass_mean
from probestack.train.solvers.base import FitOptions, LabelledFeatures


def test_it_is_a_discriminant_along_the_line_between_the_means():
    random = torch.Generator().manual_seed(0)
    labels = (torch.rand(4000, generator=random) < 0.3).float()
    features = 50 + torch.randn(3, 4000, 5, generator=random) + labels[:, None] * 0.4
    rows = LabelledFeatures(features, labels)
    found = mass_mean.fit(rows, rows, FitOptions()).logits(features)
    for site, logits in zip(features.double().numpy(), found, strict=True):
        along = site @ (site[labels == 1].mean(0) - site[labels == 0].mean(0))[:, None]
        expected = LinearDiscriminantAnalysis().fit(along, labels).decision_function(along)
        np.testing.assert_allclose(logits, expected, atol=5e-3)


def test_constant_and_separable_sites_give_finite_logits():
    labels = torch.tensor([0.0, 0, 0, 1])
    rows = LabelledFeatures(torch.stack([torch.ones(4, 2), labels[:, None].repeat(1, 2)]), labels)
    constant, separable = mass_mean.fit(rows, rows, FitOptions()).logits(rows.features)
    np.testing.assert_allclose(constant.sigmoid(), 0.25, rtol=1e-6)
    assert separable.isfinite().all()
    assert (separable > 0).tolist() == [False, False, False, True]
