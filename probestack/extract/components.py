"""Choose the sites to capture from a model that may lack some components, at some or all layers."""

from collections.abc import Sequence
from typing import Protocol

import polars as pl

from probestack.config.extract import (
    COMPONENTS,
    DEFAULT_COMPONENTS,
    DEFAULT_POSITIONS,
    LONG_FORM,
    POSITIONS,
    layer_numbers,
)
from probestack.errors import ConfigError, listed
from probestack.sites import CONTEXT_ATTENTION, TOKENS, as_stored
from probestack.store.recipe import CaptureRecipe, ModelInfo, Recipe

LONG_FORM_DEPTHS = 1 / 2, 5 / 8, 11 / 16, 3 / 4
"""The shares of a model's depth after which the states of a long answer's tokens are kept."""

_LONG_FORM_COMPONENTS = "residual", CONTEXT_ATTENTION
_POOLED_POSITIONS = "answer_mean", "answer_max"
_MOST_LAYERS_LISTED = 16


class NamedSites(Protocol):
    """Settings that may name the sites to capture."""

    @property
    def components(self) -> Sequence[str] | None: ...

    @property
    def positions(self) -> Sequence[str] | None: ...

    @property
    def layers(self) -> Sequence[int] | None: ...


def usual_capture(task: str, info: ModelInfo, has_spans: bool = False) -> CaptureRecipe:
    """Return the sites that a task captures by default, whether or not the model has them all."""
    every = tuple(range(info.n_layers))
    if task != LONG_FORM:
        return CaptureRecipe(
            components=DEFAULT_COMPONENTS, positions=DEFAULT_POSITIONS, layers=every
        )
    depths = {max(1, int(share * info.n_layers + 0.5)) for share in LONG_FORM_DEPTHS}
    return CaptureRecipe(
        components=_LONG_FORM_COMPONENTS,
        positions=(TOKENS,) if has_spans else (*_POOLED_POSITIONS, TOKENS),
        layers=tuple(depth - 1 for depth in sorted(depths)),
        component_layers={CONTEXT_ATTENTION: every},
    )


def choose_capture(named: NamedSites, usual: CaptureRecipe, info: ModelInfo) -> CaptureRecipe:
    """Return the named sites, with the usual components, positions or layers where none are."""
    if named.layers:
        layers = layer_numbers(named.layers, info.n_layers)
        usual = usual.model_copy(update={"layers": layers, "component_layers": {}})
    components = _choose_components(named.components, usual, info)
    positions = as_stored(name for name in POSITIONS if name in (named.positions or ()))
    # With one component, its layers are the recipe's.
    layers = usual.layers_of(components[0])
    return CaptureRecipe(
        components=components,
        positions=positions or usual.positions,
        layers=layers,
        component_layers={
            c: usual.layers_of(c) for c in components if usual.layers_of(c) != layers
        },
    )


def _choose_components(
    named: Sequence[str] | None, usual: CaptureRecipe, info: ModelInfo
) -> tuple[str, ...]:
    """Return the named components in their usual order, or else the usual ones that there are."""
    available = tuple(name for name in COMPONENTS if info.layers_with(name, usual.layers_of(name)))
    wanted = named or [name for name in usual.components if name in available] or usual.components
    for name in wanted:
        if name not in available:
            remedy = f"choose from {listed(available)}" if available else "use another model"
            raise ConfigError(f"{_absence(name, info)}; {remedy}.")
    return tuple(name for name in available if name in wanted)


def component_notes(named: Sequence[str] | None, recipe: Recipe, info: ModelInfo) -> list[str]:
    """Say what the default leaves out, and which components only some of the layers have."""
    capture = recipe.capture
    usual = () if named else usual_capture(recipe.prompt.task, info).components
    left_out = (name for name in usual if not info.layers_with(name, capture.layers_of(name)))
    notes = [f"{_absence(name, info)}." for name in left_out]
    for name in capture.components:
        chosen = capture.layers_of(name)
        if (layers := info.layers_with(name, chosen)) != chosen:
            notes.append(
                f"Only {len(layers)} of the {len(chosen)} chosen layers have '{name}', so "
                f"it is captured at {_the_layers(layers)}."
            )
    return notes


def missing_context_notes(rows: pl.DataFrame, capture: CaptureRecipe) -> list[str]:
    """Say what `context_attention` measures in rows that have no context."""
    n_without = (rows["context"].fill_null("") == "").sum()
    if CONTEXT_ATTENTION not in capture.components or not n_without:
        return []
    return [
        f"{n_without:,} of the {len(rows):,} rows have no context, so their '{CONTEXT_ATTENTION}' "
        "is on the question and any turns before it, and is constant without those."
    ]


def _absence(name: str, info: ModelInfo) -> str:
    if elsewhere := info.layers_with(name, range(info.n_layers)):
        reason = f"the model has it only at {_the_layers(elsewhere)}"
        return f"The component '{name}' cannot be captured at the chosen layers, because {reason}"
    reason = info.missing.get(name, "none of its layers has it").rstrip(".")
    return f"The component '{name}' cannot be captured from this model, because {reason}"


def _the_layers(layers: Sequence[int]) -> str:
    return f"layer{'s' * (len(layers) > 1)} {listed(layers, _MOST_LAYERS_LISTED)}"
