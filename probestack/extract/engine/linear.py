"""Linear layers for a CPU, whose weights are laid out once in the order that oneDNN reads them.

A plain layer does that anew in every call, which takes much of a step that has few tokens.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# Only a hint for the layout, which serves any number of tokens.
_USUAL_TOKENS = 64


class _LaidOutLinear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.bias = plain.bias
        self.blocks = torch.ops.mkldnn._reorder_linear_weight(plain.weight.detach(), _USUAL_TOKENS)

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self.blocks, self.bias, "none", [], "")


def can_lay_out(model: PreTrainedModel) -> bool:
    """In float32, torch's plain layers use another library, which is as fast."""
    return (
        model.device.type == "cpu"
        and model.dtype == torch.bfloat16
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def lay_out_linear_layers(model: nn.Module) -> None:
    for name, child in model.named_children():
        if type(child) is nn.Linear:
            setattr(model, name, _LaidOutLinear(child))
        else:
            lay_out_linear_layers(child)
