"""Compute the two matrix products that take most of the logistic solver's time.

The features are multiplied by a matrix with only a few rows, so a CPU's usual routine spends most
of its time rearranging the features. With oneDNN or our own kernel they are reordered only once.
The products are at least as exact as the features' dtype, and are given in float32.
"""

from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from probestack.kernels.product import PackedMatrices, has_fast_products

# This is only a hint, since the layout works for any number of rows.
_USUAL_ROWS = 8
# oneDNN reads features in strips of about this width, so a head's rows need no reordering.
_STRIP_WIDTH = 128


@dataclass(frozen=True)
class PlainProducts:
    """The products as ordinary batched matrix multiplications, on any device."""

    features: Tensor
    """The features, as (site, feature, row)."""

    def over_features(self, weights: Tensor) -> Tensor:
        """Multiply weights (site, k, feature) by the features, giving (site, k, row)."""
        return (weights.to(self.features.dtype).contiguous() @ self.features).float()

    def over_rows(self, values: Tensor) -> Tensor:
        """Multiply values (site, k, row) by the features, giving (site, k, feature)."""
        return (values.to(self.features.dtype) @ self.features.mT).float()

    def of_sites(self, kept: Tensor) -> "PlainProducts":
        # On a CPU, copying whole sites in their own layout is far faster than indexing.
        is_by_row = self.features.mT.is_contiguous()
        sites = self.features.mT if is_by_row else self.features
        sites = sites.index_select(0, kept.nonzero()[:, 0].to(sites.device))
        return PlainProducts(sites.mT if is_by_row else sites)


@dataclass(frozen=True)
class ReorderedProducts:
    """The same products through oneDNN, with each site's features in a layout for each."""

    by_row: list[Tensor]
    by_feature: list[Tensor]

    def over_features(self, weights: Tensor) -> Tensor:
        return _multiply(weights, self.by_row)

    def over_rows(self, values: Tensor) -> Tensor:
        return _multiply(values, self.by_feature)

    def of_sites(self, kept: Tensor) -> "ReorderedProducts":
        return ReorderedProducts(
            list(compress(self.by_row, kept.tolist())),
            list(compress(self.by_feature, kept.tolist())),
        )


@dataclass(frozen=True)
class KernelProducts:
    """The same products through our own kernel, which takes all sites in one call."""

    by_row: PackedMatrices
    by_feature: PackedMatrices

    def over_features(self, weights: Tensor) -> Tensor:
        return self.by_row.multiply(weights)

    def over_rows(self, values: Tensor) -> Tensor:
        return self.by_feature.multiply(values)

    def of_sites(self, kept: Tensor) -> "KernelProducts":
        return KernelProducts(self.by_row.only(kept), self.by_feature.only(kept))


Products = PlainProducts | ReorderedProducts | KernelProducts


def products_of(features: Tensor) -> Products:
    """Choose the fastest products for features of shape (site, row, feature)."""
    if has_fast_products(features.device, features.dtype):
        return KernelProducts(PackedMatrices.of(features), PackedMatrices.of(features.mT))
    if not (features.is_cpu and torch.backends.mkldnn.is_available()):
        return PlainProducts(features.mT.contiguous())
    features, is_narrow = features.contiguous(), features.shape[2] <= _STRIP_WIDTH
    if features.dtype == torch.float32:
        by_feature = list(features.mT) if is_narrow else _reorder(features.mT)
        return ReorderedProducts(_reorder(features), by_feature)
    # A draft takes few iterations, which repay only the cheaper reordering of a wide site.
    if is_narrow:
        return PlainProducts(features.mT)
    return ReorderedProducts(_reorder(features), list(features.mT))


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 on a CPU that multiplies it faster, and otherwise float32."""
    is_native = (
        device.type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    return (
        torch.bfloat16 if is_native or has_fast_products(device, torch.bfloat16) else torch.float32
    )


def _reorder(matrices: Tensor) -> list[Tensor]:
    return [torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS) for matrix in matrices]


def _multiply(left: Tensor, reordered: list[Tensor]) -> Tensor:
    product = torch.ops.mkldnn._linear_pointwise.default
    pairs = zip(left.to(reordered[0].dtype).contiguous(), reordered, strict=True)
    parts = [product(rows, matrix, None, "none", [], "") for rows, matrix in pairs]
    return torch.stack(parts).float()
