"""Read an experiment file, and derive the settings of each model's store on each data set."""

import io
import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from probestack.config.base import (
    Address,
    Settings,
    as_location,
    briefly,
    exists,
    expand_home,
    shortened,
)
from probestack.config.cluster import ClusterConfig
from probestack.config.data import DataConfig
from probestack.config.decoding import settings_left_behind
from probestack.config.extract import READING_SETTINGS, ExtractConfig, ModelConfig
from probestack.config.labels import LabelConfig, UncertaintyConfig
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError

S = TypeVar("S", bound=Settings)

_PROBE_PATHS = "probe_store", "detector"

_MAX_FILE_BYTES = 4 * 2**20
_MAX_STORES = 10_000
# This matches a dotted key of over 100 parts. The parser's time and memory grow with their square.
_DEEP_KEY = re.compile(
    r"""(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){100}""",
    re.MULTILINE,
)


class DatasetConfig(LabelConfig, ExtractConfig, DataConfig):
    """A question set, its labeller, and the extraction settings that apply to it alone."""


@dataclass(frozen=True)
class StoreConfig:
    """The settings of one store, which holds one model's answers to one question set."""

    model: ModelConfig
    data: DatasetConfig
    extract: ExtractConfig
    """The experiment's settings, with the model's and the data set's overrides applied."""
    out: str
    dropped_settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings of any decoder that an override replaced."""


class Experiment(Settings):
    """The contents of an experiment file. Every model is run on every data set."""

    out: Annotated[Address, BeforeValidator(as_location), Field(min_length=1)]
    """Write the stores under this folder or s3:// URL, each to `<out>/<model>/<data set>`."""

    models: Annotated[tuple[ModelConfig, ...], Field(min_length=1)]
    """Run these models. Each is a hub id, a folder, or a table with a `name` and other settings."""

    data: Annotated[dict[str, DatasetConfig], Field(min_length=1)]
    """Run each model on these question sets, of which each is a table `[data.NAME]`."""

    extract: ExtractConfig = ExtractConfig()
    """These settings apply to every store. A model's override them, and a data set's both."""

    uncertainty: UncertaintyConfig = UncertaintyConfig()
    """These settings apply to the stores that have sampled answers."""

    train: TrainConfig = TrainConfig()
    """These settings describe the probe run that each store gets."""

    cluster: ClusterConfig = ClusterConfig()
    """These settings say where the work runs."""

    @field_validator("data")
    @classmethod
    def _check_data_names(cls, data: dict[str, DatasetConfig]) -> dict[str, DatasetConfig]:
        for name in data:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise ValueError(
                    f"{briefly(name)} names a folder, so use only letters, digits, . _ and -"
                )
        return data

    @model_validator(mode="after")
    def _limit_stores(self) -> Self:
        if (n_stores := len(self.models) * len(self.data)) > _MAX_STORES:
            raise ValueError(
                f"the models and data sets make {n_stores:,} stores, and the limit is "
                f"{_MAX_STORES:,}; divide them among several experiments"
            )
        return self

    @model_validator(mode="after")
    def _check_folders_differ(self) -> Self:
        folder, count = Counter(map(_folder_name, self.models)).most_common(1)[0]
        if count > 1:
            raise ValueError(
                f"{count} models would share the folder '{folder}'; "
                "put them in experiments with different values of 'out'"
            )
        return self

    def stores(self) -> list[StoreConfig]:
        """Return the settings of the store of each model on each data set."""
        stores = []
        for model, (name, data) in product(self.models, self.data.items()):
            shared = [self.extract, model]
            if data.from_store:
                # The other store's prompt and decoder take the place of the experiment's.
                shared = [_reading_settings(layer) for layer in shared]
            extract, dropped = _apply_overrides(*shared, data)
            out = f"{self.out.rstrip('/')}/{_folder_name(model)}/{name}"
            stores.append(StoreConfig(model, data, extract, out, dropped))
        return stores

    def anchored(self) -> Self:
        """Return a copy with absolute paths, for a run that starts in another directory."""
        here = Path.cwd()
        out = self.out if "://" in self.out else str(here / expand_home(self.out))
        logs = {"logs": str(here / expand_home(self.cluster.slurm.logs))}
        cluster = self.cluster.model_copy(
            update={"slurm": self.cluster.slurm.model_copy(update=logs)}
        )
        return self.model_copy(update={"out": out, "cluster": cluster})._with_inputs_under(here)

    def _with_inputs_under(self, folder: Path) -> Self:
        """Resolve the relative paths of those inputs that exist under `folder`."""
        changes = {
            "data": {
                name: _with_paths_under(
                    folder, data.relative_to(folder), "from_store", "labeller_model", *_PROBE_PATHS
                )
                for name, data in self.data.items()
            },
            "models": tuple(
                _with_paths_under(folder, model, "name", *_PROBE_PATHS) for model in self.models
            ),
            "extract": _with_paths_under(folder, self.extract, *_PROBE_PATHS),
            "uncertainty": _with_paths_under(
                folder, self.uncertainty, "nli_model", "similarity_model", "judge_model"
            ),
            "cluster": _with_paths_under(folder, self.cluster, "tls_ca", "tls_cert", "tls_key"),
        }
        return self.model_copy(update=changes)

    def with_cluster(self, **changes: Any) -> Self:
        """Override cluster settings, so that one file can serve both a laptop and a cluster."""
        given = {name: value for name, value in changes.items() if value is not None}
        cluster = ClusterConfig.parse(self.cluster.model_dump() | given)
        return self.model_copy(update={"cluster": cluster})

    def with_extraction(self, **changes: Any) -> Self:
        """Override extraction settings for every store, whatever its model and data set say."""
        given = {name: value for name, value in changes.items() if value is not None}
        checked = ExtractConfig.parse(given).model_dump(include=set(given))
        data = {name: each.model_copy(update=checked) for name, each in self.data.items()}
        return self.model_copy(update={"data": data})

    @classmethod
    def read(cls, path: str | PathLike[str], **overrides: Any) -> Self:
        """Read an experiment file, with `overrides` in place of its top-level keys.

        Inputs are looked for beside the file first. `out` is relative to the working directory.
        """
        file = expand_home(path)
        return cls.parse(_read_toml(file) | overrides, where=str(file))._with_inputs_under(
            file.parent
        )


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(
            f"{path} is too large: an experiment file has at most {_MAX_FILE_BYTES >> 20} MiB."
        )
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        values = None if _DEEP_KEY.search(text) else tomllib.loads(text)
    except RecursionError:
        values = None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML: {shortened(str(error), 200)}.") from None
    if values is None:
        raise ConfigError(
            f"{path} is nested too deeply; an experiment file needs only a few levels."
        )
    return values


def _apply_overrides(*layers: ExtractConfig) -> tuple[ExtractConfig, dict[str, Any]]:
    """Take each setting from the last layer that sets it.

    A layer that switches the decoder drops the settings of the decoder that it replaces. Those
    are returned too.
    """
    values, dropped = dict[str, Any](), dict[str, Any]()
    for layer in layers:
        if layer.decoder:
            left_behind = settings_left_behind(values, layer.decoder)
            values = {key: value for key, value in values.items() if key not in left_behind}
            dropped |= left_behind
        given = {key: getattr(layer, key) for key in ExtractConfig.model_fields}
        values |= {key: value for key, value in given.items() if value is not None}
    # The values are valid already, and are shared between the stores instead of being copied.
    return ExtractConfig.model_construct(**values), dropped


def _reading_settings(settings: ExtractConfig) -> ExtractConfig:
    return ExtractConfig.model_construct(
        **{key: getattr(settings, key) for key in READING_SETTINGS}
    )


def _folder_name(model: ModelConfig) -> str:
    """Return the name of the folder that holds a model's stores."""
    revision = f"@{model.revision}" if model.revision else ""
    return re.sub(r"[^\w.@-]", "-", Path(model.name).absolute().name + revision)


def _with_paths_under(folder: Path, settings: S, *keys: str) -> S:
    """Make each of the named settings an absolute path, if it names something under `folder`."""
    paths = {key: folder / name for key in keys if (name := getattr(settings, key))}
    found = {key: str(path.absolute()) for key, path in paths.items() if exists(path)}
    return settings.model_copy(update=found)
