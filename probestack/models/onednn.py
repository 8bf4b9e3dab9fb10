"""Speed up linear layers on a CPU by prepacking their weights into oneDNN's layout once."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# This is only a hint for the layout, which serves any number of tokens.
_TYPICAL_TOKENS = 64


class _PrepackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.bias = plain.bias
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
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def prepack_linear_layers(model: nn.Module) -> None:
    """Replace each of the model's linear layers with a prepacked one, in place."""
    for name, child in model.named_children():
        if type(child) is nn.Linear:
            setattr(model, name, _PrepackedLinear(child))
        else:
            prepack_linear_layers(child)
