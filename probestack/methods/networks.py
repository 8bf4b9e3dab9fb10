"""Apply the saved weights of each kind of probe. This module needs only torch.

Each `*_logits` function takes weights of shape (site, ...) and raw features of shape
(site, row, feature), and returns logits of shape (site, row). CLAP reads all layers as one site,
so its features are (1, row, layer, feature).
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from probestack.methods.sequence_network import TOKENS_AT_ONCE, raw_fold_logits

SAPLMA_WIDTHS = (256, 128, 64)
_CLAP_WIDTH = 128
_ROWS_SCORED_AT_ONCE = 1024


def linear_logits(weights: dict[str, Tensor], raw: Tensor) -> Tensor:
    """Apply linear or mass-mean probes. Multinomial ones give (site, class, row)."""
    direction = weights["direction"].double()
    # Float64 is needed because the bias cancels the features' means, which may be in the thousands.
    products = raw.double() @ direction.reshape(len(raw), -1, raw.shape[-1]).mT
    return products.mT.squeeze(1) + weights["bias"][..., None]


def saplma_forward(weights: dict[str, Tensor], features: Tensor) -> Tensor:
    """Map standardised features (site, row, feature) to logits (site, row)."""
    for index in range(len(SAPLMA_WIDTHS) + 1):
        inputs = features.relu() if index else features
        features = torch.baddbmm(weights[f"bias_{index}"], inputs, weights[f"weight_{index}"])
    return features[..., 0]


def saplma_logits(weights: dict[str, Tensor], raw: Tensor) -> Tensor:
    return saplma_forward(weights, (raw - weights["mean"][:, None]) * weights["gain"][:, None])


def ccs_probabilities(
    directions: Tensor, biases: Tensor, features: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the probabilities of "Yes" and of "No", each (site, restart, row)."""
    yes, no = _ccs_halves(directions, biases, features)
    return yes.sigmoid(), no.sigmoid()


def _ccs_halves(directions: Tensor, biases: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    yes, no = (torch.baddbmm(biases, directions, half.mT) for half in features.chunk(2, dim=-1))
    return yes, no


def _saved_ccs_halves(weights: dict[str, Tensor], raw: Tensor) -> tuple[Tensor, Tensor]:
    features = (raw - weights["mean"][:, None]) * weights["gain"][:, None]
    yes, no = _ccs_halves(weights["direction"][:, None], weights["bias"][:, None, None], features)
    return yes[:, 0], no[:, 0]


def ccs_logits(weights: dict[str, Tensor], raw: Tensor) -> Tensor:
    """Return the logit of the mean of P(Yes) and 1 - P(No)."""
    yes, no = (half.double() for half in _saved_ccs_halves(weights, raw))
    # The sums are taken in log space, where a confident probe does not round to 0 or 1.
    return logsigmoid(yes).logaddexp(logsigmoid(-no)) - logsigmoid(-yes).logaddexp(logsigmoid(no))


def clamped_ccs_logits(weights: dict[str, Tensor], raw: Tensor) -> Tensor:
    """Return the same logit as release 1 computed it, from a clamped float32 probability."""
    yes, no = _saved_ccs_halves(weights, raw)
    return ((yes.sigmoid() + 1 - no.sigmoid()) / 2).logit(eps=1e-7)


class ClapNetwork(nn.Module):
    """CLAP's network: one encoder block over a learnt summary token and a token for each layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, _CLAP_WIDTH)
        self.summary = nn.Parameter(0.02 * torch.randn(1, 1, _CLAP_WIDTH))
        self.block = nn.TransformerEncoderLayer(_CLAP_WIDTH, 16, 1024, batch_first=True)
        self.output = nn.Linear(_CLAP_WIDTH, 1)

    def forward(self, states: Tensor) -> Tensor:
        """Run the encoder block for the summary token alone, since no other output is used."""
        block, summary = self.block, self.summary.expand(len(states), -1, -1)
        tokens = torch.cat([summary, self.project(states)], dim=1)
        attended, _ = block.self_attn(summary, tokens, tokens, need_weights=False)
        summary = block.norm1(summary + block.dropout1(attended))
        fed = block.linear2(block.dropout(block.linear1(summary).relu()))
        return self.output(block.norm2(summary + block.dropout2(fed)))[:, 0, 0]


@torch.no_grad()
def clap_logits(weights: dict[str, Tensor], raw: Tensor) -> Tensor:
    own = {name: tensor[0] for name, tensor in weights.items()}
    mean, gain = own.pop("mean"), own.pop("gain")
    with torch.device("meta"):
        network = ClapNetwork(raw.shape[-1]).eval()
    network.load_state_dict(own, assign=True)
    parts = [network((rows - mean) * gain) for rows in raw[0].split(_ROWS_SCORED_AT_ONCE)]
    return torch.cat(parts)[None]


def token_logits(weights: dict[str, Tensor], features: Tensor) -> Tensor:
    """Apply a token probe to features of shape (1, token, layer, feature)."""
    parts = features.flatten(2).split(TOKENS_AT_ONCE, 1)
    return torch.cat([linear_logits(weights, part) for part in parts], 1)


def sequence_logits(
    weights: dict[str, Tensor], features: Tensor, traits: Tensor, is_first: Tensor
) -> Tensor:
    """Apply a sequence probe to features of shape (1, token, layer, feature)."""
    own = {name: array[0] for name, array in weights.items()}
    return raw_fold_logits(own, features[0].flatten(1), traits, is_first).mean(0, keepdim=True)
