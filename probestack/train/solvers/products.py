"""Compute the two matrix products that take most of the logistic solver's time.

The features are multiplied by a matrix with only a few rows, so a CPU's usual routine spends most
of its time rearranging the features. With oneDNN they are reordered only once. This module imports
only torch.
"""

from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

# This is only a hint, since the layout works for any number of rows.
_USUAL_ROWS = 8
# oneDNN reads features in strips of about this width, so a head's rows need no reordering.
_STRIP_WIDTH = 128


@dataclass(frozen=True)
class PlainProducts:
    """The products as ordinary batched matrix multiplications, on any device."""

    features: Tensor
    """The features as (site, feature, row), the layout in which both products are fastest."""

    def over_features(self, weights: Tensor) -> Tensor:
        """Multiply weights (site, k, feature) by the features, giving (site, k, row)."""
        return weights.contiguous() @ self.features

    def over_rows(self, values: Tensor) -> Tensor:
        """Multiply values (site, k, row) by the features, giving (site, k, feature)."""
        return values @ self.features.mT

    def of_sites(self, kept: Tensor) -> "PlainProducts":
        return PlainProducts(self.features[kept])


@dataclass(frozen=True)
class ReorderedProducts:
    """The same products through oneDNN, with a reordered copy of the features for each."""

    by_row: list[Tensor]
    by_feature: list[Tensor]

    def over_features(self, weights: Tensor) -> Tensor:
        return _multiply(weights, self.by_row)

    def over_rows(self, values: Tensor) -> Tensor:
        return _multiply(values, self.by_feature)

    def of_sites(self, kept: Tensor) -> "ReorderedProducts":
        return ReorderedProducts(
            list(compress(self.by_row, kept)), list(compress(self.by_feature, kept))
        )


Products = PlainProducts | ReorderedProducts


def products_of(features: Tensor) -> Products:
    """Choose the fastest products for features of shape (site, row, feature)."""
    if features.is_cpu and features.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        features = features.contiguous()
        narrow = features.shape[2] <= _STRIP_WIDTH
        return ReorderedProducts(
            _reorder(features), list(features.mT) if narrow else _reorder(features.mT)
        )
    return PlainProducts(features.mT.contiguous())


def _reorder(matrices: Tensor) -> list[Tensor]:
    return [torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS) for matrix in matrices]


def _multiply(left: Tensor, reordered: list[Tensor]) -> Tensor:
    product = torch.ops.mkldnn._linear_pointwise.default
    pairs = zip(left.contiguous(), reordered, strict=True)
    return torch.stack([product(rows, matrix, None, "none", [], "") for rows, matrix in pairs])
