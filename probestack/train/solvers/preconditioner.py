"""Precondition the linear solver with the leading eigenpairs of each site's covariance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from probestack.train.solvers.products import Products

_MAX_EIGENVECTORS = 64
# A site up to this wide gets all of its eigenvectors.
_NARROW = 128
# So many rows show the leading directions well enough. Their eigenvalues come from all rows.
_ROWS_FOR_BASIS = 900


@dataclass(frozen=True)
class Preconditioner:
    eigenvectors: Tensor
    """The eigenvectors, as (site, feature, rank)."""
    eigenvalues: Tensor
    """The ascending eigenvalues, as (site, 1, 1, rank). The smallest stands in for the rest."""

    @classmethod
    def of(cls, features: Tensor, products: Products) -> "Preconditioner":
        """Decompose centred features of shape (site, row, feature), given with their products."""
        _, n_rows, width = features.shape
        if width <= _NARROW:
            values, vectors = _eigen_of_gram(features)
        else:
            # Evenly spaced rows already lean towards the leading directions, with no random draw.
            rank = min(_MAX_EIGENVECTORS, n_rows)
            sample = features[:, :: n_rows // rank][:, :rank]
            some_rows = features[:, :: max(1, n_rows // _ROWS_FOR_BASIS)]
            basis = torch.linalg.qr((sample @ some_rows.mT @ some_rows).mT).Q
            values, rotation = _eigen_of_gram(products.over_features(basis.mT).mT)
            # The basis finds its weakest directions only in part, so the rest hold larger values.
            values, vectors = values.maximum(2 * values[:, :1]), basis @ rotation
        return cls(vectors, values.clamp(min=0)[:, None, None] / n_rows)

    def only(self, kept: Tensor) -> "Preconditioner":
        return Preconditioner(self.eigenvectors[kept], self.eigenvalues[kept])

    def apply(self, gradient: Tensor, curvature: Tensor, penalty: Tensor) -> Tensor:
        """Multiply (site, c, output, feature) by the inverse of the approximate Hessian.

        That is `curvature * covariance + penalty * I`, where `curvature` is summed over the rows.
        """
        flat = gradient.flatten(1, 2)
        along = flat @ self.eigenvectors
        inverse = penalty.addcmul(curvature, self.eigenvalues).reciprocal_().flatten(1, 2)
        if along.shape == flat.shape:
            return ((along * inverse) @ self.eigenvectors.mT).view_as(gradient)
        rest = inverse[..., :1]
        scaled = (flat * rest).baddbmm_(along * (inverse - rest), self.eigenvectors.mT)
        return scaled.view_as(gradient)


def _eigen_of_gram(features: Tensor) -> tuple[Tensor, Tensor]:
    # In float32, LAPACK can fail on the repeated zeros of a site with many constant features.
    values, vectors = torch.linalg.eigh((features.mT @ features).double())
    return values.float(), vectors.float()
