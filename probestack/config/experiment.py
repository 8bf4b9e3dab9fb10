"""Read an experiment file, and derive the settings of each model's store on each data set."""

import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from probestack.config.base import Address, Settings
from probestack.config.cluster import ClusterConfig
from probestack.config.data import DataConfig
from probestack.config.decoding import settings_left_behind
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.config.labels import LabelConfig, UncertaintyConfig
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError

S = TypeVar("S", bound=Settings)

_PROBE_PATHS = "probe_store", "detector"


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

    out: Annotated[Address, BeforeValidator(str), Field(min_length=1)]
    """Write the stores under this folder or s3:// URL, each to `<out>/<model>/<data set>`."""

    models: Annotated[tuple[ModelConfig, ...], Field(min_length=1)]
    data: Annotated[dict[str, DatasetConfig], Field(min_length=1)]

    extract: ExtractConfig = ExtractConfig()
    """These settings apply to every store. A model's override them, and a data set's both."""

    uncertainty: UncertaintyConfig = UncertaintyConfig()
    """These settings apply to the stores that have sampled answers."""

    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()

    @field_validator("data")
    @classmethod
    def _check_data_names(cls, data: dict[str, DatasetConfig]) -> dict[str, DatasetConfig]:
        for name in data:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise ValueError(f"{name!r} names a folder, so use only letters, digits, . _ and -")
        return data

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
            extract, dropped = _apply_overrides(self.extract, model, data)
            out = f"{self.out.rstrip('/')}/{_folder_name(model)}/{name}"
            stores.append(StoreConfig(model, data, extract, out, dropped))
        return stores

    def anchored(self) -> Self:
        """Return a copy with absolute paths, for a run that starts in another directory."""
        here = Path.cwd()
        out = self.out if "://" in self.out else str(here / Path(self.out).expanduser())
        logs = {"logs": str(here / Path(self.cluster.slurm.logs).expanduser())}
        cluster = self.cluster.model_copy(
            update={"slurm": self.cluster.slurm.model_copy(update=logs)}
        )
        return self.model_copy(update={"out": out, "cluster": cluster})._with_inputs_under(here)

    def _with_inputs_under(self, folder: Path) -> Self:
        """Resolve the relative paths of those inputs that exist under `folder`."""
        changes = {
            "data": {
                name: _with_paths_under(
                    folder, data.relative_to(folder), "labeller_model", *_PROBE_PATHS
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

    @classmethod
    def read(cls, path: Path, **overrides: Any) -> Self:
        """Read an experiment file, with `overrides` in place of its top-level keys.

        Inputs are looked for beside the file first. `out` is relative to the working directory.
        """
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ConfigError(f"{path} is not valid TOML: {error}.") from None
        return cls.parse(values | overrides, where=str(path))._with_inputs_under(path.parent)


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
        values |= layer.model_dump(include=set(ExtractConfig.model_fields), exclude_none=True)
    return ExtractConfig(**values), dropped


def _folder_name(model: ModelConfig) -> str:
    """Return the name of the folder that holds a model's stores."""
    revision = f"@{model.revision}" if model.revision else ""
    return re.sub(r"[^\w.@-]", "-", Path(model.name).absolute().name + revision)


def _with_paths_under(folder: Path, settings: S, *keys: str) -> S:
    """Make each of the named settings an absolute path, if it names something under `folder`."""
    paths = {key: folder / name for key in keys if (name := getattr(settings, key))}
    found = {key: str(path.absolute()) for key, path in paths.items() if path.exists()}
    return settings.model_copy(update=found)
