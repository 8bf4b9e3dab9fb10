"""Data sets on the Hugging Face hub, or in a folder laid out like one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from probestack.errors import DataError
from probestack.extract.questions.base import Table

_TIMEOUT_SECONDS = 5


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


def dataset_table(name: str, dataset: Any) -> Table:
    return Table.from_frame(name, pl.DataFrame(dataset.with_format("arrow")[:]))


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
