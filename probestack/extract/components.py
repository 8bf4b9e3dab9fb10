"""Choose the components to capture from a model that may lack some, at some or all layers."""

from collections.abc import Sequence

from probestack.config.extract import COMPONENTS
from probestack.errors import ConfigError, listed
from probestack.store.recipe import CaptureRecipe, ModelInfo

_MOST_LAYERS_LISTED = 16


def choose_components(
    named: Sequence[str] | None, layers: Sequence[int], info: ModelInfo
) -> tuple[str, ...]:
    """Return the named components in their usual order, or else all that these layers have."""
    available = tuple(name for name in COMPONENTS if info.layers_with(name, layers))
    for name in named or (() if available else COMPONENTS):
        if name not in available:
            remedy = f"choose from {listed(available)}" if available else "use another model"
            raise ConfigError(f"{_absence(name, info)}; {remedy}.")
    return tuple(name for name in available if name in (named or available))


def component_notes(
    named: Sequence[str] | None, capture: CaptureRecipe, info: ModelInfo
) -> list[str]:
    """Say what the default leaves out, and which components only some of the layers have."""
    left_out = (
        () if named else (name for name in COMPONENTS if not info.layers_with(name, capture.layers))
    )
    notes = [f"{_absence(name, info)}." for name in left_out]
    for name in capture.components:
        if (layers := info.layers_with(name, capture.layers)) != capture.layers:
            notes.append(
                f"Only {len(layers)} of the {len(capture.layers)} chosen layers have '{name}', so "
                f"it is captured at {_the_layers(layers)}."
            )
    return notes


def _absence(name: str, info: ModelInfo) -> str:
    if elsewhere := info.layers_with(name, range(info.n_layers)):
        reason = f"the model has it only at {_the_layers(elsewhere)}"
        return f"The component '{name}' cannot be captured at the chosen layers, because {reason}"
    reason = info.missing.get(name, "none of its layers has it").rstrip(".")
    return f"The component '{name}' cannot be captured from this model, because {reason}"


def _the_layers(layers: Sequence[int]) -> str:
    return f"layer{'s' * (len(layers) > 1)} {listed(layers, _MOST_LAYERS_LISTED)}"
