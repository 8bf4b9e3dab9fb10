"""Plan the blocks of a span run. Each block has one token probe, and the last one fuses them."""

from probestack.config.train import TrainConfig
from probestack.errors import ConfigError, listed
from probestack.methods.probe_kinds import TOKEN_PROBE
from probestack.sites import CONTEXT_ATTENTION, TOKENS
from probestack.store.captures import Sites
from probestack.store.run_specs import Block, ProbeBlock
from probestack.store.span_runs import SPAN_BLOCK
from probestack.train.kinds import resolve_kinds

# A layer has only two such features for each head, and they tell more together.
_CONTEXT_LAYERS_PER_PROBE = 8


def plan_span_blocks(sites: Sites, config: TrainConfig) -> tuple[Block, ...]:
    """Plan the blocks for those of the sites that keep every token. Without any, plan none."""
    blocks = []
    for (component, position), layers in sites.items():
        if position == TOKENS:
            whole = ProbeBlock(
                kind=TOKEN_PROBE, component=component, position=TOKENS, layers=layers
            )
            step = _CONTEXT_LAYERS_PER_PROBE if component == CONTEXT_ATTENTION else 1
            blocks += [whole.at_layers(layers[n : n + step]) for n in range(0, len(layers), step)]
    if blocks and (others := resolve_kinds(config.probe).keys() - {"linear"}):
        raise ConfigError(
            f"The labels mark spans, which {listed(sorted(others))} cannot find; leave --probe "
            "out, or probe whole answers with --positions such as answer_mean."
        )
    return (*blocks, SPAN_BLOCK) if blocks else ()
