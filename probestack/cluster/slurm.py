"""Start workers in Slurm jobs, through dask-jobqueue. The scheduler runs in this process."""

import logging
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import dask
from dask.utils import parse_bytes
from distributed import Client, Security

from probestack.cluster.local import LOOPBACK, sigint_blocked
from probestack.cluster.resources import (
    ALL_CORES,
    DASK_SETTINGS,
    MALLOC_SETTINGS,
    WORKER_THREADS,
    ResourceRequest,
    thread_settings,
)
from probestack.cluster.slurm_gpus import job_directives
from probestack.config.base import expand_home
from probestack.config.cluster import SlurmConfig, SlurmJob, walltime_seconds
from probestack.errors import ClusterError, first_line

_MAX_MARGIN_SECONDS = 300
_POLL_SECONDS = 10
_MAX_EMPTY_POLLS = 3
# A lost worker is replaced after this time-out.
_SETTINGS = DASK_SETTINGS | {"distributed.deploy.lost-worker-timeout": "2s"}
_WORKER_SETTINGS = {"DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]"}


@dataclass(frozen=True)
class SlurmJobs:
    """Submits and monitors the jobs of one stage."""

    cluster: Any
    name: str
    """The name that these jobs share, and that no other run's jobs have."""
    logs: Path

    def scale_to(self, n_jobs: int) -> None:
        """Keep `n_jobs` jobs submitted. Dask replaces each worker that retires or dies."""
        self.cluster.adapt(minimum=n_jobs, maximum=n_jobs)

    def require_queued(self) -> None:
        """Raise an error if every submitted job has ended. Call it while no worker has joined.

        Dask does not replace a job that fails as it starts.
        """
        submitted = any(job.job_id for job in list(self.cluster.workers.values()))
        queue = _run("squeue", "--noheader", "--format=%i", f"--name={self.name}")
        if submitted and queue.returncode == 0 and not queue.stdout.strip():
            paths = sorted(self.logs.glob(f"{self.name}-*"), key=lambda path: path.stat().st_mtime)
            outputs = (path.read_text(errors="replace") for path in paths)
            lines = "".join(outputs).strip().splitlines() or ["nothing"]
            raise ClusterError(
                f"The Slurm jobs {self.name} ended before their workers joined, saying: "
                f"{lines[-1][:300]}; see their output in {self.logs}."
            )

    @contextmanager
    def watching(self, client: Client, give_up: Callable[[], None]) -> Iterator[None]:
        """Call `give_up` if replacement jobs fail to start, or the tasks would wait for ever."""
        ended, errors = threading.Event(), list[ClusterError]()

        def watch() -> None:
            while not ended.wait(_POLL_SECONDS):
                try:
                    if not client.nthreads():
                        self.require_queued()
                    errors.clear()
                except ClusterError as error:
                    errors.append(error)
                # One empty poll may fall between a job's end and the next one's submission.
                if len(errors) == _MAX_EMPTY_POLLS:
                    give_up()
                    return

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        except Exception:
            if len(errors) == _MAX_EMPTY_POLLS:
                raise errors[-1] from None
            raise
        finally:
            ended.set()


def job_memory(job: SlurmJob, request: ResourceRequest) -> int:
    """Return a job's memory in bytes. Slurm's units are powers of 1,024, however it is written."""
    if job.memory is None:
        return 2 * request.worker_bytes
    return parse_bytes(job.memory.upper().removesuffix("B").removesuffix("I") + "iB")


def job_options(job: SlurmJob, memory: int) -> dict[str, Any]:
    """Return the keyword arguments that describe the job to `SLURMCluster`."""
    assert job.walltime
    assert job.cores
    seconds = walltime_seconds(job.walltime)
    margin = min(_MAX_MARGIN_SECONDS, seconds // 3)
    environment = thread_settings(job.cores) | MALLOC_SETTINGS | _WORKER_SETTINGS
    return {
        "queue": job.partition,
        "account": job.account,
        "walltime": job.walltime,
        "job_cpu": job.cores,
        "memory": f"{memory}B",
        "job_extra_directives": job_directives(job),
        "job_script_prologue": [
            *(f"export {name}={shlex.quote(value)}" for name, value in environment.items()),
            *(job.setup or ()),
        ],
        "python": shlex.quote(sys.executable),
        "cores": WORKER_THREADS,
        "processes": 1,
        # A dead worker's job then ends, and frees its node.
        "nanny": False,
        "worker_extra_args": [
            # The lifetimes are staggered, so that the workers do not all leave at once.
            *("--lifetime", f"{seconds - margin}s", "--lifetime-stagger", f"{margin // 3}s"),
            *("--resources", *(f"{name}={amount}" for name, amount in ALL_CORES.items())),
            *("--memory-limit", "0", "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"),
        ],
    }


@contextmanager
def slurm_jobs(config: SlurmConfig, job: SlurmJob, request: ResourceRequest) -> Iterator[SlurmJobs]:
    """Start a scheduler for Slurm jobs. No job is submitted until `scale_to` is called.

    The workers and the scheduler trust only the TLS keys that are temporary for this run.
    """
    if not shutil.which("sbatch"):
        raise ClusterError(
            "There is no sbatch here; run on a login node, or pass --scheduler local."
        )
    logs = expand_home(config.logs).absolute()
    if shlex.quote(str(logs)) != str(logs):
        raise ClusterError(f"A job cannot log to {logs}; set `logs` to a path of plain characters.")
    name = f"probestack-{request.stage}-{secrets.token_hex(4)}"
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_SETTINGS))
        # This cancels any job that Dask has lost track of, such as one that was being submitted.
        stack.callback(_run, "scancel", f"--name={name}")
        try:
            with sigint_blocked():
                cluster = jobqueue().SLURMCluster(
                    **job_options(job, job_memory(job, request)),
                    name=name,
                    job_name=name,
                    log_directory=str(logs),
                    interface=config.interface,
                    security=fresh_keys(Path(stack.enter_context(TemporaryDirectory(dir=logs)))),
                    scheduler_options={"dashboard_address": f"{LOOPBACK}:0", "dashboard": False},
                    silence_logs=logging.CRITICAL,
                )
                stack.callback(cluster.close)
        except RuntimeError as error:
            raise ClusterError(
                f"Cannot start a scheduler for Slurm: {first_line(error)}."
            ) from None
        if (dry_run := _run("sbatch", "--test-only", script=cluster.job_script())).returncode:
            reason = "; ".join(dry_run.stderr.splitlines())
            raise ClusterError(
                f"Slurm refuses the job to {request.stage} ({reason}); change [cluster.slurm]."
            )
        yield SlurmJobs(cluster, name, logs)


@cache
def jobqueue() -> ModuleType:
    """Import dask-jobqueue without its Ctrl-C handler, which would exit silently with status 0."""
    handler = signal.getsignal(signal.SIGINT)
    module = import_module("dask_jobqueue.slurm")
    signal.signal(signal.SIGINT, handler)
    return module


def fresh_keys(folder: Path) -> Security:
    """Make new TLS keys. They are written to files, so that no job's command line shows them."""
    temporary, cert, key = Security.temporary(), folder / "cert.pem", folder / "key.pem"
    cert.write_text(temporary.tls_ca_file)
    key.write_text(temporary.tls_client_key)
    files: dict[str, Any] = {
        f"tls_{role}_{part}": str(path)
        for role in ("client", "scheduler", "worker")
        for part, path in (("cert", cert), ("key", key))
    }
    return Security(require_encryption=True, tls_ca_file=str(cert), **files)


def _run(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=script, capture_output=True, text=True, check=False)
