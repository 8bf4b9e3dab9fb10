"""Define the commands that make a store smaller. Neither imports torch or Prefect."""

import sys
from typing import Annotated

from cyclopts import Parameter

from probestack.config.copying import CopyConfig
from probestack.errors import ConfigError, listed


def copy(
    store: str,
    /,
    *,
    out: str,
    settings: Annotated[CopyConfig, Parameter(name="*")] = CopyConfig(),
) -> None:
    """Write some of a store's rows and sites as a whole store, with their labels and scores.

    Probe runs are left out. The model is not needed.

    Example:

    ```sh
    probestack copy runs/first --out runs/small --where "split = 'test'" --layers 12-20
    ```

    Args:
        store: The store's folder or s3:// URL.
        out: A new folder or s3:// URL.
    """
    from probestack.store.catalogue import describe_sites
    from probestack.store.copying import copy_store
    from probestack.store.reader import open_store, snapshot_of

    source = snapshot_of(open_store(store))
    copied = copy_store(source, out, settings)
    kept, total = (each.n_rows // each.n_draws for each in (copied, source))
    print(
        f"Copied {kept:,} of {total:,} questions to {out}, with {describe_sites(copied.arrays)}.",
        file=sys.stderr,
    )


def remove(
    store: str, /, *, run: str | None = None, labels: str | None = None, capture: str | None = None
) -> None:
    """Delete a probe run, a label set or a capture, unless something else needs it.

    `probestack info` lists their names.

    Example:

    ```sh
    probestack remove runs/first --run late
    ```

    Args:
        store: The store's folder or s3:// URL.
        run: Delete this probe run, with its repeats and shuffles.
        labels: Delete this label set, with all its versions.
        capture: Delete the sites that this capture added, or began to add.
    """
    from probestack.store.removal import remove_capture, remove_labels, remove_run
    from probestack.store.snapshot import Snapshot

    names = {remove_run: run, remove_labels: labels, remove_capture: capture}
    given = [(remover, name) for remover, name in names.items() if name is not None]
    if len(given) != 1:
        raise ConfigError("Give one of --run NAME, --labels NAME and --capture NAME.")
    [(remover, name)] = given
    print(f"Removed {listed(remover(Snapshot.open(store), name))} from {store}.", file=sys.stderr)


COMMANDS = (copy, remove)
