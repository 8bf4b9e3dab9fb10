"""Decide whether a run's probes may be applied to the store of another model."""

from collections.abc import Iterator

from probestack.errors import ModelError
from probestack.store.recipe import ModelInfo
from probestack.store.snapshot import Snapshot


def require_applicable(trained_on: Snapshot, other: Snapshot, other_model: bool) -> None:
    """Refuse a store of another model, unless `other_model` allows it and it has the same shape."""
    difference = next(_differences(trained_on.manifest.model, other.manifest.model), None)
    if other_model and difference:
        first, second = (each.manifest.recipe.model.name for each in (trained_on, other))
        raise ModelError(
            f"The probes of {trained_on.files.location} are for {first}, and do not fit {second} "
            f"of {other.files.location}, since {difference}; --other-model needs the same shape."
        )
    if other_model:
        return
    try:
        other.require_model_of(trained_on)
    except ModelError as error:
        raise ModelError(
            f"{str(error).rstrip('.')}, unless --other-model (in Python, other_model=True) applies "
            "them to another checkpoint of the same shape."
        ) from None


def _differences(first: ModelInfo, second: ModelInfo) -> Iterator[str]:
    """Yield a clause for each way in which two models differ in shape.

    A component that one of them wholly lacks is not compared. Its probes are left out.
    """
    if first.n_layers != second.n_layers:
        yield f"the first has {first.n_layers} layers and the second has {second.n_layers}"
        return
    for component in filter(second.shapes.__contains__, first.shapes):
        for layer in range(first.n_layers):
            ours, theirs = (_size(each.shape_at(component, layer)) for each in (first, second))
            if ours != theirs:
                yield (
                    f"'{component}' at layer {layer} is {ours} in the first and {theirs} in the "
                    "second"
                )


def _size(shape: tuple[int, ...] | None) -> str:
    return f"{' x '.join(map(str, shape))} wide" if shape else "absent"
