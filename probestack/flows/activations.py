"""Extract one store from Python."""

import warnings
from os import PathLike, fspath
from typing import Any

from probestack.config.base import require_path
from probestack.config.cluster import ClusterConfig
from probestack.config.data import SPLITS, RowList, table_kind
from probestack.config.experiment import DatasetConfig, StoreConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.errors import ConfigError, ProbestackWarning
from probestack.extract.plan import ExtractionPlan
from probestack.flows.extraction import run_extraction
from probestack.store.reader import Store, location_of, open_store, snapshot_of

_WHERE = "extract_activations"


def extract_activations(
    model: Any, data: Any, out: str | PathLike[str], *, tokenizer: Any = None, **settings: Any
) -> Store:
    """Run a model over questions, and store its answers, activations and labels.

    An interrupted extraction resumes, and the rows that the store already has are kept.

    Args:
        model: A hub id, a folder, a loaded transformers model, or a pair of such a model and its
            tokenizer. A loaded model runs in this process, and is left as it was found.
        data: The questions, as a file, a folder, a hub id, a preset, a pandas, polars or datasets
            table, or a list of questions, dictionaries or conversations. Given a `Store`, the
            model reads that store's answers. It is None if the settings name the input, as `train`
            and `test` or `from_store` do.
        out: The store's folder or s3:// URL.
        tokenizer: A loaded model's tokenizer. The default is that of the model's checkpoint.
        settings: `revision`, and the keys of an experiment file's `[extract]`, `[data.NAME]` and
            `[cluster]` tables, such as `layers`, `limit`, `generator` and `workers`.

    Returns:
        The store. A new one has its rows in the order of `data`.
    """
    require_path("out", out, "a folder or an s3:// URL")
    settings = _with_data(settings, data)
    if isinstance(model, tuple | list) and len(model) == 2 and tokenizer is None:
        model, tokenizer = model
    if not isinstance(model, str | PathLike):
        # These import torch, which a caller who gives a name has only on the workers.
        from probestack.engine.borrowing import causal_model_in
        from probestack.flows.loaded import extract_loaded

        model = causal_model_in(model)
        name = model.name_or_path or type(model).__name__
        plan = extract_loaded(model, tokenizer, *_configs(name, fspath(out), settings))
    elif tokenizer is None:
        plan = run_extraction(*_configs(model, fspath(out), settings))
    else:
        raise ConfigError(
            f"{_WHERE}: a model that is given by name has its own tokenizer; leave out "
            "`tokenizer`, or load the model too."
        )
    _warn_unless_in_order(store := open_store(out), plan)
    return store


def _with_data(settings: dict[str, Any], data: Any) -> dict[str, Any]:
    key, origin = ("from_store", location_of(data)) if isinstance(data, Store) else ("path", data)
    if origin is not None and settings.setdefault(key, origin) is not origin:
        raise ConfigError(f"{_WHERE}: give either `data` or `{key}`, not both.")
    lists = (name for name in ("path", *SPLITS) if isinstance(settings.get(name), list | tuple))
    return settings | {name: RowList(settings[name]) for name in lists}


def _configs(
    model: str | PathLike[str], out: str, settings: dict[str, Any]
) -> tuple[StoreConfig, ClusterConfig]:
    chosen = {"name": model, "revision": settings.pop("revision", None)}
    where, extraction = (
        {name: settings.pop(name) for name in table.model_fields if name in settings}
        for table in (ClusterConfig, ExtractConfig)
    )
    store = StoreConfig(
        ModelConfig.parse(chosen, _WHERE),
        DatasetConfig.parse(settings, _WHERE),
        ExtractConfig.parse(extraction, _WHERE),
        out,
    )
    return store, ClusterConfig.parse(where, _WHERE)


def _warn_unless_in_order(store: Store, plan: ExtractionPlan) -> None:
    """Warn if an earlier call has left rows by which the arrays no longer line up with a list."""
    if table_kind(plan.config.data.path) != "list":
        return
    stored = snapshot_of(store).main_samples.select("id").collect()["id"]
    if not stored.equals(plan.rows["id"]):
        warnings.warn(
            f"The store {plan.config.out} keeps the rows of an earlier call first, so its rows are "
            "not in the order of this list; match them by `samples()`, or write to another folder.",
            ProbestackWarning,
            stacklevel=3,
        )
