"""Speed up linear layers on a CPU by packing their weights once, for oneDNN or our own kernel."""

from collections.abc import Container

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from probestack.kernels.product import PackedMatrices, has_fast_products

# This is only a hint for the layout, which serves any number of tokens.
_TYPICAL_TOKENS = 64

# A smaller layer gains less than it costs oneDNN to compile a kernel for each number of tokens.
_MIN_WEIGHTS = 2**16


class _PrepackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.bias = plain.bias
        # Some models ask a layer's weight for its dtype. Computing with this one would fail.
        self.weight = plain.weight.new_empty(0)


class _OneDnnLinear(_PrepackedLinear):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(
            plain.weight.detach(), _TYPICAL_TOKENS
        )

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self.packed, self.bias, "none", [], "")


class _KernelLinear(_PrepackedLinear):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain)
        self.packed = PackedMatrices.of(_narrowest(plain.weight.detach().contiguous())[None])

    def forward(self, states: Tensor) -> Tensor:
        output = self.packed.multiply(states.reshape(1, -1, states.shape[-1]))
        if self.bias is not None:
            output += self.bias
        return output.view(*states.shape[:-1], self.packed.n_outputs).to(states.dtype)


def _narrowest(weight: Tensor) -> Tensor:
    """View float32 weights as bfloat16 if that changes none of them, as in most checkpoints.

    They then give the same sums from half the bytes. A bfloat16 is the upper half of a float32.
    """
    if weight.dtype != torch.float32:
        return weight
    bits_in_use = np.bitwise_or.reduce(weight.view(torch.int32).numpy(), axis=None)
    return weight if bits_in_use & 0xFFFF else weight.view(torch.bfloat16)[:, 1::2]


def can_prepack(model: PreTrainedModel) -> bool:
    """Say whether prepacking is possible and helps."""
    return (
        model.device.type == "cpu"
        and _prepacked_kind(model.dtype) is not None
        # Quantisers and adapters put their own layers in, and expect to find the weights.
        and not getattr(model, "is_quantized", False)
        and not getattr(model, "peft_config", None)
    )


def _prepacked_kind(dtype: torch.dtype) -> type[_PrepackedLinear] | None:
    if torch.backends.mkldnn.is_available() and _onednn_is_fast_in(dtype):
        return _OneDnnLinear
    return _KernelLinear if has_fast_products(torch.device("cpu"), dtype) else None


def _onednn_is_fast_in(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX512"


def prepack_linear_layers(
    model: nn.Module, excluded: Container[str] = (), min_weights: int = _MIN_WEIGHTS
) -> None:
    """Replace the model's linear layers with prepacked ones, except those at the excluded paths."""
    for path in [path for path, _ in model.named_modules() if path not in excluded]:
        plain = model.get_submodule(path)
        if type(plain) is not nn.Linear or plain.weight.numel() < min_weights:
            continue
        if kind := _prepacked_kind(plain.weight.dtype):
            model.set_submodule(path, kind(plain))
