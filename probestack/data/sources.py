"""Resolve a `path` of any kind (file, folder, hub id, preset or table) to its tables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import polars as pl

from probestack.config.data import Source, table_kind
from probestack.data.columns import expected_header
from probestack.data.files import input_path, read_table
from probestack.data.hub import PRESETS, Preset, dataset_table, find_preset, load_splits
from probestack.data.objects import list_table, pandas_table
from probestack.data.rows import SPLIT_NAMES
from probestack.data.table import InputTable
from probestack.errors import ConfigError, DataError, listed


@dataclass(frozen=True)
class Part:
    """The input that one `limit` applies to: a file, or one split of a data set."""

    split: str | None
    tables: list[InputTable]
    options: Source
    notes: tuple[str, ...] = ()


def open_source(source: Source, split: str | None) -> list[Part]:
    """Read the input of `split`, or of a whole question set if that is None."""
    preset = find_preset(source.path)
    if preset:
        unset = {key: text for key, text in preset.options.items() if getattr(source, key) is None}
        source = source.model_copy(update=unset)
    try:
        name, contents = _locate(source, preset)
    except OSError as error:
        raise DataError(f"{source.path}: cannot be read ({error.strerror}).") from None
    if not isinstance(contents, Mapping):
        if source.hub_split:
            raise ConfigError(f"{name}: a single table has no splits; remove 'hub_split'.")
        return [Part(split, _tables(name, contents, source), source)]
    chosen = _choose_splits(name, list(contents), source.hub_split, split, preset)
    unread = [theirs for theirs in contents if theirs not in chosen.values()]
    notes = (f"{name}: did not read the split {listed(unread)}.",) if unread and not split else ()
    return [
        Part(ours, _tables(f"{name}, split '{theirs}'", contents[theirs], source), source, notes)
        for ours, theirs in chosen.items()
    ]


def _locate(source: Source, preset: Preset | None) -> tuple[str, Any]:
    """Return a name for messages, and the input for `_tables`, either alone or by split."""
    if not isinstance(source.path, str):
        kind = table_kind(source.path) or ""
        name = "The list" if kind == "list" else f"The {type(source.path).__name__}"
        convert = {"list": list_table, "pandas": pandas_table}.get(kind)
        return name, convert(name, source.path) if convert else source.path
    if preset:
        return preset.hub_id, load_splits(preset.hub_id, source.subset)
    path = input_path(source.path)
    if path.is_file():
        return str(path), [path]
    if path.is_dir():
        return str(path), load_splits(str(path.absolute()), source.subset)
    if _could_be_hub_id(source.path):
        return source.path, load_splits(source.path, source.subset)
    neighbours = [file.name for file in path.parent.glob("*")]
    close = get_close_matches(path.name, [*neighbours, *PRESETS], n=1)
    raise DataError(
        f"{source.path}: there is no such file or folder, and it is neither a hub id "
        f"(owner/name) nor a preset ({listed(PRESETS)}); "
        + (f"did you mean '{close[0]}'?" if close else "check the name.")
    )


def _could_be_hub_id(text: str) -> bool:
    """Return whether text has the form owner/name. What looks like a file is never sent out."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII) is not None
        and re.search(r"\.[A-Za-z]\w*$", text) is None
        and not Path(text).parent.exists()
    )


def _choose_splits(
    name: str, found: list[str], hub_split: str | None, split: str | None, preset: Preset | None
) -> dict[str | None, str]:
    """Map our splits to the data set's own. A lone split is divided like a single file."""
    known = (
        preset.splits
        if preset
        else {SPLIT_NAMES[own.lower()]: own for own in found if own.lower() in SPLIT_NAMES}
    )
    chosen: dict[str | None, str]
    if hub_split:
        chosen = {split: hub_split}
    elif len(found) == 1 and not preset:
        chosen = {split: found[0]}
    else:
        wanted = [split] if split else ["train", "validation", "test"]
        chosen = {ours: known[ours] for ours in wanted if ours in known}
    if not chosen or not set(chosen.values()) <= set(found):
        raise DataError(
            f"{name}: cannot tell which split to read as {split or 'train and test'}; give each "
            f"split a source whose 'hub_split' is one of {listed(found)}."
        )
    return chosen


def _tables(name: str, contents: Any, source: Source) -> list[InputTable]:
    if isinstance(contents, InputTable):
        return [contents]
    if isinstance(contents, pl.DataFrame):
        return [InputTable.from_frame(name, contents)]
    if not isinstance(contents, list):
        return [dataset_table(name, contents)]
    header = expected_header(source)
    return [
        read_table(file, header, encoding=source.encoding, sheet=source.sheet) for file in contents
    ]
