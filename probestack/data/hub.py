"""The hub data sets that are known by a short name."""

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
    hub_id: str
    labeller: str

    splits: Mapping[str, str]
    """From our split to the hub's."""

    options: Mapping[str, str]
    """Read options, for those that the user leaves unset."""


# The hub's test split of TriviaQA has no answers, and NQ has none at all.
_VALIDATION_AS_TEST = {"train": "train", "test": "validation"}

PRESETS = {
    "triviaqa": Preset(
        hub_id="mandarjoshi/trivia_qa",
        labeller="rouge1",
        splits=_VALIDATION_AS_TEST,
        # A question_id comes once for each source of evidence, so it cannot be the id.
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
    """The preset that `path` names, by its short name or its hub id."""
    if not isinstance(path, str):
        return None
    by_hub_id = {preset.hub_id: preset for preset in PRESETS.values()}
    return PRESETS.get(path) or by_hub_id.get(path)


def preset_labeller(data: DataConfig) -> str | None:
    """The labeller that the paper uses for this data set, if it is a preset."""
    presets = (find_preset(source.path) for source in data.sources().values())
    return next((preset.labeller for preset in presets if preset), None)


def load_splits(path: str, subset: str | None) -> Mapping[str, Any]:
    """Each split by its name, as a `datasets.Dataset` or as a list of local files."""
    import datasets

    folder = Path(path)
    with _explained(path):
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
    return InputTable.from_frame(name, pl.DataFrame(dataset.with_format("arrow")[:]))


def _check_reachable(hub_id: str) -> None:
    """Ask once and briefly: left to itself, `datasets` retries for up to minutes."""
    import huggingface_hub

    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        huggingface_hub.dataset_info(hub_id, timeout=_TIMEOUT_SECONDS)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` and its HTTP client share no base class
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
