"""Where the work runs."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from probestack.config.base import Address, Settings
from probestack.config.extract import Count

LOCAL, IN_PROCESS, SLURM = "local", "in-process", "slurm"
Stage = Literal["extract", "train"]

_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


def walltime_seconds(walltime: str) -> int:
    if not (found := _TIME.fullmatch(walltime)):
        raise ValueError(f'expected a time such as "4:00:00" or "2-00:00:00", not {walltime!r}')
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((24 * days + hours) * 60 + minutes) * 60 + seconds


def _check_walltime(walltime: str) -> str:
    if walltime_seconds(walltime) < 60:
        raise ValueError("expected at least a minute")
    return walltime


def _check_scheduler(scheduler: str) -> str:
    if (name := scheduler.strip().lower()) in (LOCAL, IN_PROCESS, SLURM):
        return name
    if ":" not in scheduler:
        raise ValueError(
            f"expected {LOCAL}, {IN_PROCESS}, {SLURM} or an address such as tcp://host:8786, "
            f"not {scheduler!r}"
        )
    return scheduler.strip()


# TOML reads 04:00:00 without quotes as a time of day.
_Walltime = Annotated[str, BeforeValidator(str), AfterValidator(_check_walltime)]
_Word = Annotated[str, Field(pattern=r"^\S+$")]
_Lines = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[^\n]*$")], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class SlurmJob(Settings):
    """What one worker's job asks for."""

    jobs: Count = None
    """Jobs at once, each of one worker. By default `workers`, or else one."""

    partition: _Word | None = None
    account: _Word | None = None

    walltime: _Walltime | None = None
    """By default 4:00:00. A worker retires shortly before it, and is replaced."""

    cores: Count = None
    """By default four."""

    memory: Annotated[str, Field(pattern=r"(?i)^\d+(\.\d+)? ?[MGT](i?B)?$")] | None = None
    """Such as "64GB". By default twice what the work is calculated to need."""

    gpus: NonNegativeInt | None = None
    """By default none. With several, the model is spread over them."""

    options: _Lines | None = None
    """Further options of sbatch, such as "--constraint=a100"."""

    setup: _Lines | None = None
    """Shell commands that come before the worker's, such as "module load cuda"."""


_DEFAULT_JOB = SlurmJob(walltime="4:00:00", cores=4, gpus=0, options=(), setup=())


class SlurmConfig(SlurmJob):
    """Used when the scheduler is "slurm". Its job settings hold for both stages."""

    extract: SlurmJob = SlurmJob()
    """What differs for extraction."""

    train: SlurmJob = SlurmJob()
    """What differs for training."""

    interface: _Word | None = None
    """The network interface over which the nodes reach this machine, such as ib0."""

    logs: str = "slurm-logs"
    """A folder that all nodes share, for the jobs' output and their temporary TLS keys."""


class SchedulerConfig(Settings):
    """The part of `[cluster]` that is also flags of `train`."""

    scheduler: Annotated[Address, AfterValidator(_check_scheduler)] | None = None
    """Where the work runs: local (worker processes; the default), in-process (the default with one
    worker), slurm, or the address of a running Dask scheduler."""

    workers: Count = None
    """Local workers, or Slurm jobs. Locally one per GPU, or as many as cores and memory allow."""

    tls_ca: str | None = None
    """For a tls:// address: the file of the certificate authority."""

    tls_cert: str | None = None
    """The file of this machine's certificate."""

    tls_key: str | None = None
    """The file of its key, unless that is in the certificate's."""

    @property
    def runs_in_process(self) -> bool:
        return self.scheduler == IN_PROCESS or (self.scheduler is None and self.workers == 1)

    @property
    def address(self) -> str | None:
        """Of the user's own scheduler."""
        return None if self.scheduler in (None, LOCAL, IN_PROCESS, SLURM) else self.scheduler

    @model_validator(mode="after")
    def _require_tls_address(self) -> Self:
        given = self.tls_ca or self.tls_cert or self.tls_key
        if given and self.address and not self.address.startswith("tls://"):
            raise ValueError("with TLS files, the scheduler's address must start with tls://")
        return self


class WorkerConfig(SchedulerConfig):
    """The part that is also flags of `extract`."""

    gpus_per_worker: PositiveInt = 1
    """For a model that is too large for one GPU: how many to spread it over."""

    retries: Annotated[int, Field(ge=0, le=20)] = 3
    """How often a shard or a stage of a flow is tried again after a passing fault."""


class ClusterConfig(WorkerConfig):
    slurm: SlurmConfig = SlurmConfig()

    @classmethod
    def of(cls, flags: SchedulerConfig) -> Self:
        return cls(**flags.model_dump())

    def job_for(self, stage: Stage) -> SlurmJob:
        # One GPU a worker is the default anywhere, so it does not ask Slurm for any.
        spread = stage == "extract" and self.gpus_per_worker > 1
        wish = SlurmJob(gpus=self.gpus_per_worker if spread else None)
        return SlurmJob.of_layers(_DEFAULT_JOB, wish, self.slurm, getattr(self.slurm, stage))

    @property
    def extraction_gpus(self) -> int:
        """The most that a worker spreads a model over."""
        return (self.scheduler == SLURM and self.job_for("extract").gpus) or self.gpus_per_worker
