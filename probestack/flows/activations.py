"""Extract one store from Python."""

from os import PathLike, fspath
from typing import Any

from probestack.config.base import require_path
from probestack.config.cluster import ClusterConfig
from probestack.config.data import SPLITS, RowList
from probestack.config.experiment import DatasetConfig, StoreConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.errors import ConfigError
from probestack.flows.extraction import run_extraction
from probestack.store.reader import Store, location_of, open_store

_WHERE = "extract_activations"


def extract_activations(
    model: str | PathLike[str], data: Any, out: str | PathLike[str], **settings: Any
) -> Store:
    """Run a model over questions, and store its answers, activations and labels.

    An interrupted extraction resumes, and the rows that the store already has are kept.

    Args:
        model: The model's hub id or folder.
        data: The questions, as a file, a folder, a hub id, a preset, or a polars or datasets table.
            Given a `Store`, the model reads that store's answers. It is None if the settings name
            the input, as `train` and `test` or `from_store` do.
        out: The store's folder or s3:// URL.
        settings: `revision`, and the keys of an experiment file's `[extract]`, `[data.NAME]` and
            `[cluster]` tables, such as `layers`, `limit`, `generator` and `workers`.

    Returns:
        The store.
    """
    require_path("out", out, "a folder or an s3:// URL")
    key, origin = ("from_store", location_of(data)) if isinstance(data, Store) else ("path", data)
    if origin is not None and settings.setdefault(key, origin) is not origin:
        raise ConfigError(f"{_WHERE}: give either `data` or `{key}`, not both.")
    for name in "path", *SPLITS:
        if isinstance(settings.get(name), list | tuple):
            settings[name] = RowList(settings[name])
    chosen = {"name": model, "revision": settings.pop("revision", None)}
    where, extraction = (
        {name: settings.pop(name) for name in table.model_fields if name in settings}
        for table in (ClusterConfig, ExtractConfig)
    )
    config = StoreConfig(
        ModelConfig.parse(chosen, _WHERE),
        DatasetConfig.parse(settings, _WHERE),
        ExtractConfig.parse(extraction, _WHERE),
        fspath(out),
    )
    run_extraction(config, ClusterConfig.parse(where, _WHERE))
    return open_store(out)
