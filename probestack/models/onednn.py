"""Speed up linear layers on a CPU by prepacking their weights into oneDNN's layout once."""

from collections.abc import Container

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# This is only a hint for the layout, which serves any number of tokens.
_TYPICAL_TOKENS = 64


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
    """Say whether prepacking helps. In float32, torch's plain layers are already as fast."""
    return (
        model.device.type == "cpu"
        and model.dtype == torch.bfloat16
        # Quantisers and adapters put their own layers in, and expect to find the weights.
        and not getattr(model, "is_quantized", False)
        and not getattr(model, "peft_config", None)
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def prepack_linear_layers(model: nn.Module, excluded: Container[str] = ()) -> None:
    """Replace the model's linear layers with prepacked ones, except those at the excluded paths."""
    paths = [path for path, module in model.named_modules() if type(module) is nn.Linear]
    for path in paths:
        if path not in excluded:
            plain = model.get_submodule(path)
            assert isinstance(plain, nn.Linear)
            model.set_submodule(path, _PrepackedLinear(plain))
