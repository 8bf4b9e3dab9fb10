"""Define the commands that inspect questions and stores. None imports torch or Prefect."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from probestack.cli.flags import ReadFlags, Switch
from probestack.config.base import Settings
from probestack.config.data import DataConfig, ReadOptions
from probestack.config.extract import LONG_FORM, Layers, TaskName
from probestack.errors import StoreError
from probestack.progress import note


class _Axes(Settings):
    layer: Layers = None
    """The layers to save, such as 3,10-12. The default is all that have the component."""

    head: Layers = None
    """The attention heads to save. All are saved by default."""


def questions(
    data: str,
    /,
    *,
    limit: int | None = None,
    task: TaskName | None = None,
    reading: ReadFlags = ReadOptions(),
) -> None:
    """Show how a question file is read, as JSON lines, and the task that it suggests.

    Example:

    ```sh
    probestack questions questions.csv --limit 5
    ```

    Args:
        data: A file, a hub id, or a preset: triviaqa, nq or strategyqa.
        limit: The number of rows to show. All are shown by default.
        task: Read the rows as `extract` does for this task. Only long_form reads them differently.
    """
    from probestack.data.questions import read_questions
    from probestack.extract.tasks import infer_task

    config = DataConfig.parse({"path": data, "limit": limit, **reading.model_dump()})
    found = read_questions(config, long_form=task == LONG_FORM if task else None)
    for line in found.notes:
        print(line, file=sys.stderr)
    rows = found.limited()
    if task is None:
        print(infer_task(found), file=sys.stderr)
    optional = ("choices", "messages", "context", "response", "hallucinated", "spans")
    present = [name for name in optional if rows[name].count()]
    for batch in rows.select("id", "question", "references", *present).iter_slices():
        print(batch.write_ndjson(), end="")


def query(
    store: str,
    sql: str,
    /,
    *,
    format: Literal["table", "csv", "json"] = "table",
    out: Path | None = None,
    labels: str | None = None,
) -> None:
    """Run SQL over the tables samples, labels, scores, probes and predictions.

    Example:

    ```sh
    probestack query runs/my-store "select response from samples limit 5"
    ```

    Args:
        store: The store's folder or s3:// URL.
        sql: A query in DuckDB's dialect.
        format: The format in which to print the result.
        out: A .csv, .json, .jsonl or .parquet file to save the result to, instead of printing it.
            Its suffix decides the format, and an existing file is replaced.
        labels: The label set that fills the column hallucinated of samples.
    """
    from probestack.formats import FORMATS
    from probestack.store.outputs import (
        RESULT_WRITERS,
        output_path,
        require_outside_stores,
        save_result,
    )
    from probestack.store.reader import open_store, snapshot_of
    from probestack.store.sql import mentions_verdicts

    if path := out and output_path(out, RESULT_WRITERS):
        require_outside_stores(path)
    opened = open_store(store)
    result = opened.sql(sql, labels)
    if "samples" in sql.lower() and mentions_verdicts(" ".join([sql, *result.columns])):
        used = labels or snapshot_of(opened).manifest.default_labels
        note(f"The verdicts in `samples` are those of the labels '{used}'.")
    if path is None:
        print(FORMATS[format](result), end="")
        return
    save_result(result, path)
    print(f"Saved {len(result):,} row{'s' * (len(result) != 1)} to {out}.", file=sys.stderr)


def info(store: str, /) -> None:
    """Describe a store: its recipe, rows, sites, label sets and probe runs.

    Example:

    ```sh
    probestack info runs/my-store
    ```

    Args:
        store: The store's folder or s3:// URL.
    """
    from probestack.store.snapshot import Snapshot
    from probestack.store.summary import summarise

    print(summarise(Snapshot.open(store)))


def slice(
    store: str,
    component: str,
    position: str,
    /,
    *,
    out: Path,
    chosen: Annotated[_Axes, Parameter(name="*")] = _Axes(),  # noqa: B008
    where: str | None = None,
    labels: str | None = None,
) -> None:
    """Save some of a store's activations as a Parquet or .npy file.

    Example:

    ```sh
    probestack slice runs/my-store mlp last --layer 20 --out mlp20.parquet
    ```

    Args:
        store: The store's folder or s3:// URL.
        component: One of residual, mlp and attention.
        position: A position that the store has, such as last.
        out: A new file whose name ends in .parquet or .npy.
        where: An SQL condition that chooses the samples.
        labels: The label set that fills the column hallucinated.
    """
    from probestack.store.reader import open_store
    from probestack.store.slices import save_slice

    axes = {
        name: numbers[0] if numbers and len(numbers) == 1 else numbers
        for name, numbers in chosen.model_dump().items()
    }
    shape = save_slice(open_store(store), out, component, position, where, labels, **axes)
    print(f"Saved activations of shape {shape} to {out}.", file=sys.stderr)


def verify(store: str, /, *, repair: Switch = False) -> None:
    """Check every committed file of a store against its checksum.

    Example:

    ```sh
    probestack verify runs/my-store
    ```

    Args:
        store: The store's folder or s3:// URL.
        repair: Move what is damaged or foreign to the folder set-aside in the store, so that the
            command that made it redoes just that. Nothing is deleted.
    """
    from probestack.formats import printable
    from probestack.store.files import files_at
    from probestack.store.repair import repair as repair_store
    from probestack.store.snapshot import Snapshot
    from probestack.store.verify import find_faults

    files = files_at(store)
    faults = find_faults(files)
    for fault in faults:
        print(printable(f"{fault.path} {fault.problem}"))
    if faults and not repair:
        raise StoreError(
            f"The store {store} has {len(faults):,} fault{'s' * (len(faults) > 1)}; add --repair "
            "to set aside what is damaged or foreign, or restore the damaged files from a backup."
        )
    for line in repair_store(files, faults):
        print(printable(line))
    snapshot = Snapshot.open(store)
    print(f"Every committed file is intact: {snapshot.n_rows:,} rows.")
    if snapshot.unfinished:
        print(f"{snapshot.unfinished}; the same extraction command finishes it.")
    for sentence in snapshot.catalogue.unfinished:
        print(sentence)


COMMANDS = (questions, query, info, slice, verify)
