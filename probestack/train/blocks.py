"""Plan which probes a run trains at the chosen sites, and split them into blocks."""

from collections.abc import Iterator
from itertools import groupby

from probestack.config.extract import LONG_FORM
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError, listed
from probestack.methods.features import FUSED, FUSED_EARLY
from probestack.methods.probe_kinds import kind_of
from probestack.sites import AFTER_TOKENS, CONTRAST, TOKENS, ArrayName
from probestack.store.captures import Sites
from probestack.store.manifest import Manifest
from probestack.store.recipe import ModelInfo
from probestack.store.run_specs import Block, FusionBlock, ProbeBlock
from probestack.train.fusion import is_fusion_input
from probestack.train.kinds import resolve_kinds
from probestack.train.sites import chosen_sites
from probestack.train.spans.blocks import plan_span_blocks

_LAYERS_PER_BLOCK = 8
_BASELINE_KINDS = ("linear", "saplma")
_BASELINE_ARRAY = ArrayName("residual", "last")


def plan_blocks(
    manifest: Manifest, config: TrainConfig, stored: Sites | None = None, has_spans: bool = False
) -> tuple[Block, ...]:
    """Plan the chosen kinds at the chosen sites, the paper's baselines and the fused detectors.

    A run with a target has neither of the last two.
    `stored` is what the store holds. The default is what its extraction captures.
    If the labels mark spans and the chosen sites have the tokens' states, the run is a span run.
    """
    model = manifest.model
    sites = chosen_sites(model, manifest.arrays if stored is None else stored, config)
    if has_spans and not config.target and (for_spans := plan_span_blocks(model, sites, config)):
        return for_spans
    if manifest.recipe.prompt.task == LONG_FORM and not config.positions:
        # Its tokens are kept for spans, and the first few of a long answer say little about it.
        sites = {array: sites[array] for array in sites if array.position != TOKENS} or sites
    # MA, MC and MV are built from the first kind that has a probe at each site.
    kinds = sorted(resolve_kinds(config.probe), key=lambda kind: kind_of(kind).reads != "site")
    baseline_layers = sites.get(_BASELINE_ARRAY, ())
    blocks: list[ProbeBlock] = []
    if kind_of(kinds[0]).reads != "site" and not config.target:
        blocks += _split_into_blocks(model, "linear", _BASELINE_ARRAY, baseline_layers)
    for kind in kinds:
        # Only that first kind is also trained after 1, 2, 4, ... answer tokens.
        per_token = kind == kinds[0] and kind_of(kind).reads == "site"
        n_tokens = manifest.recipe.decoding.max_new_tokens if per_token else 0
        for array, layers in _sites_of_kind(kind, sites, n_tokens).items():
            blocks += _split_into_blocks(model, kind, array, layers)
    if config.target:
        return tuple(blocks)
    if (last := model.n_layers - 1) in baseline_layers:
        for kind in _BASELINE_KINDS:
            if kind not in {block.kind for block in blocks}:
                blocks += _split_into_blocks(model, kind, _BASELINE_ARRAY, (last,))
    fusions = (FUSED, FUSED_EARLY) if config.fuse and "linear" in kinds else ()
    return (
        *blocks,
        *(
            FusionBlock(kind=f)
            for f in fusions
            if any(is_fusion_input(block, f) for block in blocks)
        ),
    )


def _sites_of_kind(kind: str, sites: Sites, n_tokens: int) -> Sites:
    """Return the arrays that probes of this kind are trained on, with their layers."""
    if kind_of(kind).reads == "contrast":
        if not (pairs := {array: sites[array] for array in sites if array.position == CONTRAST}):
            raise ConfigError(
                f"The probe '{kind}' needs the position 'contrast'; capture it with --positions, "
                "and include it in any --positions for training."
            )
        return pairs
    found = {array: sites[array] for array in sites if array.position not in (TOKENS, CONTRAST)}
    if first := next((array for array in sites if array.position == TOKENS), None):
        for n in range(n_tokens.bit_length()):
            found[ArrayName(first.component, f"{AFTER_TOKENS}{2**n}")] = sites[first]
    if not found:
        positions = dict.fromkeys(array.position for array in sites)
        raise ConfigError(
            f"The probe '{kind}' cannot be trained on {listed(positions)}; "
            "add a position such as 'last'."
        )
    return found


def _split_into_blocks(
    model: ModelInfo, kind: str, array: ArrayName, layers: tuple[int, ...]
) -> Iterator[ProbeBlock]:
    """Split an array's layers where their shape changes, since a block is solved as one."""
    whole = ProbeBlock(kind=kind, component=array.component, position=array.position, layers=layers)
    if kind_of(kind).reads == "all layers":
        yield whole
        return
    for _, group in groupby(layers, lambda layer: model.shape_at(array.component, layer)):
        alike = list(group)
        for start in range(0, len(alike), _LAYERS_PER_BLOCK):
            yield whole.at_layers(alike[start : start + _LAYERS_PER_BLOCK])
