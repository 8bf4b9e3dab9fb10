"""An experiment: models by data sets, as an experiment file describes it."""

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
    """A question set, its labeller, and the extraction settings that hold for it alone."""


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
    out: Annotated[Address, BeforeValidator(str), Field(min_length=1)]
    """Folder or s3:// URL. Each store goes to `<out>/<model>/<data set>`."""

    models: Annotated[tuple[ModelConfig, ...], Field(min_length=1)]
    data: Annotated[dict[str, DatasetConfig], Field(min_length=1)]

    extract: ExtractConfig = ExtractConfig()
    """Overridden by a model's own settings, and those by a data set's."""

    uncertainty: UncertaintyConfig = UncertaintyConfig()
    """For the stores that have sampled answers."""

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
        """With absolute paths, for a run that starts in another working directory."""
        here = Path.cwd()
        out = self.out if "://" in self.out else str(here / Path(self.out).expanduser())
        logs = {"logs": str(here / Path(self.cluster.slurm.logs).expanduser())}
        cluster = self.cluster.model_copy(
            update={"slurm": self.cluster.slurm.model_copy(update=logs)}
        )
        return self.model_copy(update={"out": out, "cluster": cluster})._beside(here)

    def _beside(self, folder: Path) -> Self:
        """With the relative paths of inputs that exist under `folder` resolved."""
        changes = {
            "data": {
                name: _found(folder, data.relative_to(folder), "labeller_model", *_PROBE_PATHS)
                for name, data in self.data.items()
            },
            "models": tuple(_found(folder, model, "name", *_PROBE_PATHS) for model in self.models),
            "extract": _found(folder, self.extract, *_PROBE_PATHS),
            "uncertainty": _found(
                folder, self.uncertainty, "nli_model", "similarity_model", "judge_model"
            ),
            "cluster": _found(folder, self.cluster, "tls_ca", "tls_cert", "tls_key"),
        }
        return self.model_copy(update=changes)

    def with_cluster(self, **changes: Any) -> Self:
        """Flags go before the file, so that one file serves a laptop and a cluster."""
        given = {name: value for name, value in changes.items() if value is not None}
        cluster = ClusterConfig.parse(self.cluster.model_dump() | given)
        return self.model_copy(update={"cluster": cluster})

    @classmethod
    def read(cls, path: Path, **overrides: Any) -> Self:
        """Inputs are looked for beside the file first; `out` is from the working directory."""
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ConfigError(f"{path} is not valid TOML: {error}.") from None
        return cls.parse(values | overrides, where=str(path))._beside(path.parent)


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
    revision = f"@{model.revision}" if model.revision else ""
    return re.sub(r"[^\w.@-]", "-", Path(model.name).absolute().name + revision)


def _found(folder: Path, settings: S, *keys: str) -> S:
    paths = {key: folder / name for key in keys if (name := getattr(settings, key))}
    found = {key: str(path.absolute()) for key, path in paths.items() if path.exists()}
    return settings.model_copy(update=found)
