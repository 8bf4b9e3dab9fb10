"""Define the command that adds sites to a store."""

from typing import Annotated

from cyclopts import Parameter

from probestack.cli.flags import ClusterFlags, Switch
from probestack.config.capture import CaptureConfig
from probestack.config.cluster import ClusterConfig, WorkerConfig


def capture(
    store: str,
    /,
    *,
    settings: Annotated[CaptureConfig, Parameter(name="*")] = CaptureConfig(),
    dry_run: Switch = False,
    cluster: ClusterFlags = WorkerConfig(),
) -> None:
    """Add components, positions or layers to a store, by having its model read the stored tokens.

    Answers, labels and probe runs stay as they are. With no site named, it finishes any capture
    that was interrupted.

    Example:

    ```sh
    probestack capture runs/first --positions answer_mean,tokens --layers 12-20
    ```

    Args:
        store: The store's folder or s3:// URL.
        dry_run: Only print what would be done, and the disk and memory that it would need.
    """
    from probestack.flows.capture import run_capture

    run_capture(store, settings, ClusterConfig.of(cluster), dry_run)


COMMANDS = (capture,)
