"""Load data sets from the hub or from a folder in its layout, and define the presets."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from probestack.config.data import DataConfig
from probestack.data.table import InputTable
from probestack.errors import DataError

_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Preset:
    """A hub data set that is known by a short name."""

    hub_id: str
    labeller: str

    splits: Mapping[str, str]
    """The name of the hub's split for each of our splits."""

    options: Mapping[str, str]
    """Defaults for the read options that the user leaves unset."""


# The hub's test split of TriviaQA has no answers, and NQ has no test split.
_VALIDATION_AS_TEST = {"train": "train", "test": "validation"}

PRESETS = {
    "triviaqa": Preset(
        hub_id="mandarjoshi/trivia_qa",
        labeller="rouge1",
        splits=_VALIDATION_AS_TEST,
        # A question_id is repeated for each of its source documents, so it cannot be the id.
        options={"subset": "rc.nocontext", "id_column": ""},
    ),
    "nq": Preset(
        hub_id="google-research-datasets/nq_open",
        labeller="rouge1",
        splits=_VALIDATION_AS_TEST,
        options={"subset": "nq_open"},
    ),
    "strategyqa": Preset(
        hub_id="ChilleD/StrategyQA",
        labeller="yes_no",
        splits={"train": "train", "test": "test"},
        options={},
    ),
}


def find_preset(path: object) -> Preset | None:
    """Return the preset that `path` names by its short name or its hub id, if there is one."""
    if not isinstance(path, str):
        return None
    by_hub_id = {preset.hub_id: preset for preset in PRESETS.values()}
    return PRESETS.get(path) or by_hub_id.get(path)


def preset_labeller(data: DataConfig) -> str | None:
    """Return the labeller that the paper uses for this data set, if it is a preset."""
    presets = (find_preset(source.path) for source in data.sources().values())
    return next((preset.labeller for preset in presets if preset), None)


def load_splits(path: str, subset: str | None) -> Mapping[str, Any]:
    """Return each split by name, as a `datasets.Dataset` or as a list of local files."""
    import datasets

    folder = Path(path)
    with _as_data_error(path):
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            saved = datasets.load_from_disk(path)
            return saved if isinstance(saved, Mapping) else {"train": saved}
        if not folder.is_dir():
            _check_reachable(path)
            return datasets.load_dataset(path, subset)
        builder = datasets.load_dataset_builder(path, subset)
        if builder.name not in ("csv", "json", "parquet"):
            return datasets.load_dataset(path, subset)
        # `datasets` would read "NA" as missing and "007" as 7, so it only finds the files.
        files = builder.config.data_files
        return {str(split): [Path(file) for file in files[split]] for split in files}


def dataset_table(name: str, dataset: Any) -> InputTable:
    """Convert a `datasets.Dataset` to a table, with its rows in their current order."""
    return InputTable.from_frame(name, pl.DataFrame(dataset.with_format("arrow")[:]))


def _check_reachable(hub_id: str) -> None:
    """Send one request with a short timeout, because `datasets` would retry for minutes."""
    import huggingface_hub

    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        huggingface_hub.dataset_info(hub_id, timeout=_TIMEOUT_SECONDS)


@contextmanager
def _as_data_error(path: str) -> Iterator[None]:
    """Turn any failure to load a data set into a `DataError` that suggests a remedy."""
    try:
        yield
    except Exception as error:  # The errors of `datasets` and its HTTP client share no base class.
        reason = _reason(error)
        if Path(path).is_dir():
            raise DataError(
                f"{path}: cannot be read as a folder in the hub's layout ({reason}); name a file "
                "in it, or a subset with --subset."
            ) from None
        raise DataError(
            f"{path}: there is no such file here, and the hub did not give a data set of that id "
            f"({reason}); check the name, --subset and the connection, or set HF_HUB_OFFLINE=1 to "
            "use a copy downloaded earlier."
        ) from None


def _reason(error: Exception) -> str:
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return "it does not exist, or it needs a login"
    return " ".join(str(error).split())[:300].rstrip(".")
