"""Plan the blocks of a span run. Each block has one probe, and the last one fuses them."""

from probestack.config.train import TrainConfig
from probestack.errors import ConfigError, listed
from probestack.methods.probe_kinds import SEQUENCE_PROBE, TOKEN_PROBE
from probestack.sites import CONTEXT_ATTENTION, TOKENS
from probestack.store.captures import Sites
from probestack.store.recipe import ModelInfo
from probestack.store.run_specs import Block, ProbeBlock
from probestack.store.span_runs import SPAN_BLOCK
from probestack.train.kinds import resolve_kinds

# A layer has only two such features for each head, and they tell more together.
_CONTEXT_LAYERS_PER_PROBE = 8


def plan_span_blocks(model: ModelInfo, sites: Sites, config: TrainConfig) -> tuple[Block, ...]:
    """Plan the blocks for those of the sites that keep every token. Without any, plan none."""
    arrays = [
        ProbeBlock(kind=TOKEN_PROBE, component=component, position=position, layers=layers)
        for (component, position), layers in sites.items()
        if position == TOKENS
    ]
    if not arrays:
        return ()
    if others := resolve_kinds(config.probe).keys() - {"linear"}:
        raise ConfigError(
            f"The labels mark spans, which {listed(sorted(others))} cannot find; leave --probe "
            "out, or probe whole answers with --positions such as answer_mean."
        )
    linear = [block for array in arrays for block in _linear_blocks(array)]
    # The sequence probe takes longest, so it starts first.
    return *_sequence_blocks(linear, model.n_layers), *linear, SPAN_BLOCK


def _linear_blocks(array: ProbeBlock) -> list[ProbeBlock]:
    step = _CONTEXT_LAYERS_PER_PROBE if array.component == CONTEXT_ATTENTION else 1
    return [array.at_layers(array.layers[n : n + step]) for n in range(0, len(array.layers), step)]


def _sequence_blocks(linear: list[ProbeBlock], n_layers: int) -> list[ProbeBlock]:
    """Choose the site nearest two thirds of the depth, if any has states and not only attention."""
    states = [block for block in linear if block.component != CONTEXT_ATTENTION]
    nearest = sorted(states, key=lambda block: abs(1 + block.layers[0] - 2 / 3 * n_layers))
    return [block.model_copy(update={"kind": SEQUENCE_PROBE}) for block in nearest[:1]]
