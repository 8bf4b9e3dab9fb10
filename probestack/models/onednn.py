"""Speed up linear layers on a CPU by prepacking their weights into oneDNN's layout once."""

from collections.abc import Container

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# This is only a hint for the layout, which serves any number of tokens.
_TYPICAL_TOKENS = 64

# A smaller layer gains less than it costs to compile a kernel for each number of tokens.
_MIN_WEIGHTS = 2**16


class _PrepackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.bias = plain.bias
        # Some models ask a layer's weight for its dtype. Computing with this one would fail.
        self.weight = plain.weight.new_empty(0)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(
            plain.weight.detach(), _TYPICAL_TOKENS
        )

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self.packed, self.bias, "none", [], "")


def can_prepack(model: PreTrainedModel) -> bool:
    """Say whether prepacking helps. In float32 it does on AMD's processors, where MKL is slow."""
    return (
        model.device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and _has_kernels_for(model.dtype)
        # Quantisers and adapters put their own layers in, and expect to find the weights.
        and not getattr(model, "is_quantized", False)
        and not getattr(model, "peft_config", None)
    )


def _has_kernels_for(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX512"


def prepack_linear_layers(
    model: nn.Module, excluded: Container[str] = (), min_weights: int = _MIN_WEIGHTS
) -> None:
    """Replace the model's linear layers with prepacked ones, except those at the excluded paths."""
    for path in [path for path, _ in model.named_modules() if path not in excluded]:
        plain = model.get_submodule(path)
        if type(plain) is nn.Linear and plain.weight.numel() >= min_weights:
            model.set_submodule(path, _PrepackedLinear(plain))
