"""Describe where a model keeps its components, from its class and configuration alone."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedModel

from probestack.errors import ModelError, first_line
from probestack.models.discovery import (
    BlockGraph,
    DiscoveryError,
    Term,
    attention_modules,
    find_blocks,
    mixing_taps,
    token_axes,
)
from probestack.models.taps import LayerComponent, Tap
from probestack.models.tracing import Trace, hollow_copy
from probestack.sites import CONTEXT_ATTENTION

_UNLIMITED_CONTEXT = 2**20
"""The context that is assumed for a model that states none, as recurrent models do."""

_ABSENT = {"mlp": "its layers have no MLP", "attention": "its layers have no attention heads"}

_DTYPE = re.compile(r'"dtype": [^,\n]*')

_known: dict[tuple[type, str], "Architecture"] = {}


@dataclass(frozen=True)
class Architecture:
    """What a trial pass found out about a model."""

    block_inputs: tuple[Tap, ...]
    components: Mapping[str, tuple[LayerComponent | None, ...]]
    """Each component at every layer, with None where the layer lacks it."""
    missing: Mapping[str, str]
    """For each component that is not in `components`, a clause that says why."""
    context_tokens: int
    cache_values_per_token: int
    """An estimate of the size of one token's keys and values in all layers."""
    mixes_without_attention: bool
    """Whether a recurrence or a convolution carries anything from token to token."""
    counts_positions: bool
    """Whether a layer numbers the tokens itself, so that padding or packing would shift them."""
    borrowed_layers: frozenset[str]
    """The linear layers whose weights another module computes with."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Architecture":
        """Describe a model, which needs no weights. Refuse one whose layers cannot be found."""
        # The trial pass is in float32, so a plan and its loaded model can share one.
        key = type(model), _DTYPE.sub("", model.config.to_json_string(use_diff=False))
        if key not in _known:
            try:
                _known[key] = _discover(model)
            except DiscoveryError as reason:
                raise ModelError(
                    f"This '{model.config.model_type}' model cannot be captured, because {reason}."
                ) from None
        return _known[key]

    @property
    def n_layers(self) -> int:
        return len(self.block_inputs)

    @property
    def reason_against_packing(self) -> str | None:
        """A clause that says why rows cannot share one sequence, if the trial pass shows that."""
        if self.mixes_without_attention:
            return "it has recurrent or convolutional layers"
        return (
            "its layers count the tokens' positions themselves" if self.counts_positions else None
        )

    def at(self, component: str, layer: int) -> LayerComponent | None:
        """Return a component at a layer, or None if the layer lacks it."""
        return self.components[component][layer] if component in self.components else None

    def padded_shape(self, component: str) -> tuple[int, ...]:
        """Return the smallest shape that holds a component at each layer that has it."""
        shapes = (part.shape for part in self.components[component] if part)
        return tuple(map(max, zip(*shapes, strict=True)))


def _discover(model: PreTrainedModel) -> Architecture:
    config = model.config.get_text_config()
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise DiscoveryError("it attends in both directions, and so is not a causal language model")
    try:
        hollow = hollow_copy(model)
        trace = Trace(hollow)
    # A model's code fails in any way when it needs more than tokens, or a package that is missing.
    except Exception as error:
        raise DiscoveryError(
            f"a trial pass over a few tokens failed ({first_line(error)})"
        ) from None
    blocks = find_blocks(hollow, trace)
    graphs = [BlockGraph(trace, block) for block in blocks]
    components: dict[str, tuple[LayerComponent | None, ...]] = {
        "residual": tuple(graph.residual() for graph in graphs)
    }
    missing = {}
    terms = {graph: _terms_if_any(graph) for graph in graphs}
    mixing = mixing_taps(hollow, blocks, [term for found in terms.values() for term in found])
    finders: dict[str, Callable[[BlockGraph], LayerComponent | None]] = {
        "mlp": lambda graph: graph.mlp(mixing),
        "attention": BlockGraph.heads,
    }
    for name, find in finders.items():
        try:
            if not any(layers := tuple(map(find, graphs))):
                raise DiscoveryError(_ABSENT[name])
            components[name] = layers
        except DiscoveryError as reason:
            missing[name] = str(reason)
    try:
        if not any(graph.n_attention_outputs for graph in graphs):
            raise DiscoveryError(_ABSENT["attention"])
        components[CONTEXT_ATTENTION] = attention_modules(hollow, blocks)
    except DiscoveryError as reason:
        missing[CONTEXT_ATTENTION] = str(reason)
    inside_blocks = tuple(f"{block.module}." for block in blocks)
    return Architecture(
        block_inputs=tuple(map(_block_input, graphs)),
        components=components,
        missing=missing,
        context_tokens=_context_tokens(config),
        cache_values_per_token=_cache_values(config, components.get("attention", ())),
        mixes_without_attention=any(
            graph.has_convolution
            or sum(term.tap in mixing for term in found) > graph.n_attention_outputs
            for graph, found in terms.items()
        ),
        counts_positions=any(
            f"{path}.".startswith(inside_blocks) for path in trace.counting_modules
        ),
        borrowed_layers=frozenset(trace.borrowed_layers),
    )


def _terms_if_any(graph: BlockGraph) -> list[Term]:
    with suppress(DiscoveryError):
        return graph.terms()
    return []


def _block_input(graph: BlockGraph) -> Tap:
    block = graph.block
    if block.input is None or (axes := token_axes(block.input)) is None:
        raise DiscoveryError("its layers do not take one state for each token")
    return Tap(block.module, axes, reads_input=True)


def _cache_values(config: PreTrainedConfig, layers: Sequence[LayerComponent | None]) -> int:
    n_kv_heads = vars(config).get("num_key_value_heads")
    shapes = (layer.shape for layer in layers if layer)
    return sum(2 * (n_kv_heads or n_heads) * head_size for n_heads, head_size in shapes)


def _context_tokens(config: PreTrainedConfig) -> int:
    # Past its original length, LongRoPE switches frequencies for the whole batch, so a row's
    # values would depend on its neighbours.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    names = "max_position_embeddings", "max_seq_len", "max_target_positions"
    stated = (getattr(config, name, None) or 0 for name in names)
    return next((n_tokens for n_tokens in stated if n_tokens > 0), _UNLIMITED_CONTEXT)
