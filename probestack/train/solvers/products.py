"""The two products of a site's features that the solver spends its time in. It imports only torch.

Their other side has only a few rows, so a CPU's usual routine spends most of its time rearranging
the features. oneDNN lets that be done once.
"""

from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

# Only a hint for the layout, which serves any number of rows.
_USUAL_ROWS = 8
# oneDNN reads features in strips of about this width, so a head's rows serve as they are.
_STRIP_WIDTH = 128


@dataclass(frozen=True)
class Plain:
    features: Tensor
    """(site, feature, row): the layout in which both products are fastest."""

    def over_features(self, weights: Tensor) -> Tensor:
        """From (site, k, feature) to (site, k, row)."""
        return weights.contiguous() @ self.features

    def over_rows(self, values: Tensor) -> Tensor:
        """From (site, k, row) to (site, k, feature)."""
        return values @ self.features.mT

    def of_sites(self, kept: Tensor) -> "Plain":
        return Plain(self.features[kept])


@dataclass(frozen=True)
class LaidOut:
    """The same, from a copy of each site's features for each product."""

    by_row: list[Tensor]
    by_feature: list[Tensor]

    def over_features(self, weights: Tensor) -> Tensor:
        return _multiply(weights, self.by_row)

    def over_rows(self, values: Tensor) -> Tensor:
        return _multiply(values, self.by_feature)

    def of_sites(self, kept: Tensor) -> "LaidOut":
        return LaidOut(list(compress(self.by_row, kept)), list(compress(self.by_feature, kept)))


Products = Plain | LaidOut


def products_of(features: Tensor) -> Products:
    """`features` are (site, row, feature)."""
    if features.is_cpu and features.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        features = features.contiguous()
        narrow = features.shape[2] <= _STRIP_WIDTH
        return LaidOut(_lay_out(features), list(features.mT) if narrow else _lay_out(features.mT))
    return Plain(features.mT.contiguous())


def _lay_out(matrices: Tensor) -> list[Tensor]:
    return [torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS) for matrix in matrices]


def _multiply(left: Tensor, laid_out: list[Tensor]) -> Tensor:
    product = torch.ops.mkldnn._linear_pointwise.default
    pairs = zip(left.contiguous(), laid_out, strict=True)
    return torch.stack([product(rows, matrix, None, "none", [], "") for rows, matrix in pairs])
