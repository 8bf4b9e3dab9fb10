"""Provide the public interface for reading a store."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from probestack.errors import ProbestackWarning, StoreError
from probestack.sites import WITH_HEADS, ArrayName
from probestack.store.arrays import unpadded
from probestack.store.catalogue import describe_layers, describe_shapes, layers_by_shape
from probestack.store.recipe import ModelInfo
from probestack.store.run_choice import detection_runs, finished_run
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.store.sql import Where, matching_rows, run_sql

if TYPE_CHECKING:
    import xarray as xr

Numbers = int | Iterable[int] | None


class ProbeWeights(NamedTuple):
    """The weights of linear probes.

    A row's logit is `activation @ direction + bias`, for activations as they are stored. For a
    numeric target that is the prediction. A multiclass target adds an axis of classes to both
    arrays, after the layers and heads.
    """

    directions: np.ndarray
    """An array of shape (layer, feature), or (layer, head, head_feature) for attention."""
    biases: np.ndarray
    """An array of shape (layer,), or (layer, head) for attention."""


def open_store(location: str | PathLike[str]) -> "Store":
    """Open the store in a folder or at an `s3://` URL. An unfinished one opens with a warning."""
    snapshot = Snapshot.open(location)
    warn_if_unfinished(snapshot)
    return Store(snapshot)


class Store:
    """A store, with the rows that were committed when it was opened.

    Open it again to see newer rows or sites. In its methods, `where` is a polars expression or an
    SQL condition on the columns of `samples`. `labels` names a label set, and defaults to the one
    that the extraction made.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        if not isinstance(snapshot, Snapshot):
            raise StoreError("A store is opened with `probestack.open_store(location)`.")
        self._snapshot = snapshot

    def __repr__(self) -> str:
        state = "" if self.finished else ", unfinished"
        model = self._snapshot.manifest.recipe.model.name
        return f"<Store {self._snapshot.files.location}: {model}, {len(self):,} rows{state}>"

    def __len__(self) -> int:
        return self._snapshot.n_rows

    @property
    def finished(self) -> bool:
        """Whether every planned row has been committed."""
        return self._snapshot.unfinished is None

    def samples(self, where: Where = None, labels: str | None = None) -> pl.DataFrame:
        """Return the questions, answers and labels, in the same order as `activations`."""
        samples = self._snapshot.labelled(labels)
        if (rows := matching_rows(samples, where)) is not None:
            samples = samples.filter(pl.int_range(pl.len()).is_in(rows))
        return samples.collect()

    def activations(
        self,
        component: str,
        position: str,
        layer: Numbers = None,
        head: Numbers = None,
        where: Where = None,
        labels: str | None = None,
    ) -> np.ndarray:
        """Read activations as float32.

        The shape is (row, layer, feature), or (row, layer, head, head_feature) for `attention` and
        `context_attention`. A single number for `layer` or `head` drops that axis, and a list keeps
        it. Negative numbers count back from the model's last. For `tokens`, the first axis holds
        the answer tokens of one row after another.

        Without `layer`, the layers are those at which the store has this component and position.
        Layers that differ in width cannot be read together.
        """
        snapshot = self._snapshot
        asked = _numbers("layer", layer, snapshot.manifest.model.n_layers)
        layers = snapshot.catalogue.require(component, position, asked)
        if head is not None and component not in WITH_HEADS:
            raise StoreError(
                f"Only 'attention' and 'context_attention' have heads; leave `head` out for "
                f"'{component}'."
            )
        shape = _common_shape(snapshot.manifest.model, component, layers)
        heads = _numbers("head", head, shape[0])
        rows = None if where is None else matching_rows(snapshot.labelled(labels), where)
        padded = snapshot.read(component, position, layers, heads, rows)
        own = shape if heads is None else (len(heads), *shape[1:])
        values = np.ascontiguousarray(unpadded(padded, own))
        single = [axis for axis, asked in ((1, layer), (2, head)) if isinstance(asked, Integral)]
        return values.squeeze(tuple(single))

    def to_xarray(self, component: str, position: str, labels: str | None = None) -> "xr.DataArray":
        """Return a lazy, Dask-backed view, with ids, splits and labels as coordinates.

        A layer that is narrower than the others is filled up with NaN.
        """
        from probestack.store.xarray_view import lazy_view

        layers = self._snapshot.catalogue.require(component, position)
        return lazy_view(self._snapshot, ArrayName(component, position), layers, labels)

    def probe_weights(
        self, component: str, position: str, run: str | None = None, *, layer: Numbers = None
    ) -> ProbeWeights:
        """Return a run's linear probes. The default run is the newest one without a target.

        `layer` is as in `activations`, and defaults to each layer that the run trained.
        """
        if not (isinstance(component, str) and isinstance(position, str)):
            raise StoreError("Expected `component` and `position` as text, such as 'mlp', 'last'.")
        found = current_run(self._snapshot, run)
        numbers = found.block_numbers(kind="linear", component=component, position=position)
        if not numbers:
            raise StoreError(
                f"The probe run '{found.name}' has no linear probes at {component}/{position}; "
                "train some, or name another run."
            )
        model, blocks = self._snapshot.manifest.model, found.spec.probe_blocks
        places = {each: (n, place) for n in numbers for place, each in enumerate(blocks[n].layers)}
        layers = _numbers("layer", layer, model.n_layers) or list(places)
        if absent := [each for each in layers if each not in places]:
            raise StoreError(
                f"The probe run '{found.name}' has linear probes at {component}/{position} only at "
                f"{describe_layers(places)}, and not at {describe_layers(absent)}."
            )
        _common_shape(model, component, layers)
        weights, chosen = cache(found.weights), [places[each] for each in layers]
        stacks = (
            np.stack([weights(number)[name][place] for number, place in chosen])
            for name in ("direction", "bias")
        )
        return ProbeWeights(
            *(each[0, ...] if isinstance(layer, Integral) else each for each in stacks)
        )

    def sql(self, query: str, labels: str | None = None) -> pl.DataFrame:
        """Query `samples`, `labels`, `scores`, `probes` and `predictions`, in DuckDB's SQL."""
        return run_sql(self._snapshot, query, labels)


StoreLike = Store | str | PathLike[str]


def snapshot_of(store: StoreLike) -> Snapshot:
    """Return the snapshot of an open store, or open the store at a location."""
    return store._snapshot if isinstance(store, Store) else Snapshot.open(store)


def location_of(store: StoreLike) -> str | PathLike[str]:
    return store._snapshot.files.location if isinstance(store, Store) else store


def snapshots_of(stores: StoreLike | Sequence[StoreLike]) -> list[Snapshot]:
    """Return the snapshots of one store or of several."""
    each = _as_list(stores)
    if not each:
        raise StoreError("Expected at least one store.")
    return [snapshot_of(store) for store in each]


def warn_if_unfinished(snapshot: Snapshot) -> None:
    if snapshot.unfinished:
        warnings.warn(f"{snapshot.unfinished}.", ProbestackWarning, stacklevel=3)


def current_run(snapshot: Snapshot, name: str | None) -> ProbeRun:
    """Return a finished run, with a warning if the store's rows or labels have changed since."""
    run = finished_run(snapshot.files, name)
    if name is None and (newest := detection_runs(snapshot.files)[-1]).name != run.name:
        message = f"The newest probe run, '{newest.name}', is unfinished; using '{run.name}'."
        warnings.warn(message, ProbestackWarning, stacklevel=3)
    if snapshot.is_stale(run):
        labels = f" or its '{run.spec.labels}' labels" * bool(run.spec.labels)
        warnings.warn(
            f"The probe run '{run.name}' is stale: the store's rows{labels} have changed since it "
            "was trained.",
            ProbestackWarning,
            stacklevel=3,
        )
    return run


def _common_shape(model: ModelInfo, component: str, layers: list[int]) -> tuple[int, ...]:
    """Return the shape that a component has at each of these layers. Unequal ones are refused."""
    shapes = layers_by_shape(model, component, layers)
    if len(shapes) > 1:
        raise StoreError(
            f"The layers of '{component}' differ in width ({describe_shapes(shapes)}); choose "
            "layers of one width with `layer`."
        )
    return next(iter(shapes), model.shapes[component])


def _as_list(value: Any) -> list[Any]:
    """Return the items of a collection, or a list of the one value that is not a collection."""
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_many else [value]


def _numbers(what: str, asked: Numbers, count: int) -> list[int] | None:
    """Check the requested layers or heads, and return them as a list of non-negative numbers."""
    if asked is None:
        return None
    numbers = _as_list(asked)
    for number in numbers:
        if not isinstance(number, Integral):
            raise StoreError(
                f"Expected `{what}` as an integer or a list of them, not {asked!r:.60}."
            )
        if not -count <= int(number) < count:
            raise StoreError(f"There is no {what} {number!r}; the model's are 0 to {count - 1}.")
    return [int(number) % count for number in numbers]
