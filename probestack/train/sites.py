"""Choose the sites to probe among those that a store holds, and refuse the ones that it lacks."""

from collections.abc import Collection, Iterable, Sequence

from probestack.config.extract import layer_numbers
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError, listed
from probestack.methods.features import readable_layers
from probestack.sites import CONTRAST, CONTRAST_PAIR, ArrayName
from probestack.store.captures import Sites
from probestack.store.catalogue import describe_layers, describe_sites
from probestack.store.recipe import ModelInfo


def chosen_sites(model: ModelInfo, stored: Sites, config: TrainConfig) -> Sites:
    """Return the stored sites that the settings name, in stored order.

    Whatever is named must be in some chosen site. The exception is a layer at which the model lacks
    the chosen components, so that a range of layers can span a hybrid model's recurrent ones.
    """
    offered = _readable(stored)
    layers = layer_numbers(config.layers or (), model.n_layers)
    for component in config.components or ():
        if component not in model.shapes:
            reason = model.missing.get(component, "none of its layers has it").rstrip(".")
            raise ConfigError(
                f"The model has no '{component}' to probe, because {reason}; "
                f"choose from {listed(_components(offered))}."
            )
    _require_captured("component", config.components, _components(offered))
    _require_captured("position", config.positions, _positions(offered))
    existing = _having_any(model, _components(offered), layers)
    _require_captured("layer", existing or layers, _layers(offered))
    chosen = {
        array: some
        for array, held in offered.items()
        if array.component in (config.components or [array.component])
        and array.position in (config.positions or [array.position])
        and (some := tuple(layer for layer in held if layer in (layers or held)))
    }
    if unmet := _unmet(model, config, layers, chosen):
        raise ConfigError(f"{unmet}; the store has {describe_sites(offered)}.")
    return chosen


def _readable(stored: Sites) -> Sites:
    """Return the arrays as probes name them, with each contrast pair as one."""
    names = (ArrayName(c, CONTRAST if p in CONTRAST_PAIR else p) for c, p in stored)
    return {array: layers for array in names if (layers := readable_layers(stored, array))}


def _components(sites: Sites) -> list[str]:
    return list(dict.fromkeys(array.component for array in sites))


def _positions(sites: Sites) -> list[str]:
    return list(dict.fromkeys(array.position for array in sites))


def _layers(sites: Sites) -> list[int]:
    return sorted({layer for layers in sites.values() for layer in layers})


def _having_any(model: ModelInfo, components: Sequence[str], layers: Sequence[int]) -> list[int]:
    return [layer for layer in layers if any(model.shape_at(name, layer) for name in components)]


def _require_captured(what: str, asked: Iterable[object] | None, held: Collection[object]) -> None:
    for name in asked or ():
        if name not in held:
            raise ConfigError(
                f"The {what} {name!r} is not captured, so cannot be probed; "
                f"choose from {listed(held, most=130)}, or add it with `probestack capture`."
            )


def _unmet(
    model: ModelInfo, config: TrainConfig, layers: Sequence[int], chosen: Sites
) -> str | None:
    """Name something that was asked for and is in no chosen site, if there is any such thing."""
    components, positions = config.components or (), config.positions or ()
    for component in components:
        if layers and not model.layers_with(component, layers):
            return f"The model has no '{component}' at {describe_layers(layers)}"
        if component not in _components(chosen):
            return _not_captured([component], positions, layers)
    for position in positions:
        if position not in _positions(chosen):
            return _not_captured(components, [position], layers)
    for layer in _having_any(model, _components(chosen), layers):
        if layer not in _layers(chosen):
            return _not_captured(components, positions, [layer])
    return None


def _not_captured(
    components: Sequence[str], positions: Sequence[str], layers: Sequence[int]
) -> str:
    where = [" or ".join(map(repr, positions))] if positions else []
    where += [describe_layers(layers)] if layers else []
    subject = f"No {' or '.join(map(repr, components))}" if components else "Nothing"
    return f"{subject} is captured at {', '.join(where)}"
