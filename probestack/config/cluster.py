"""Define the settings that say where the work runs."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    model_validator,
)

from probestack.config.base import Address, Settings
from probestack.config.extract import Count

LOCAL, IN_PROCESS, SLURM = "local", "in-process", "slurm"
Stage = Literal["extract", "train"]

_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_GPUS = re.compile(r"(?:gpu:)?(?:(?P<type>\w[\w.+-]*):)?(?P<count>[0-9]{1,6})")


def walltime_seconds(walltime: str) -> int:
    """Convert a Slurm time limit, such as "2-00:00:00", to seconds."""
    if not (match := _TIME.fullmatch(walltime)):
        raise ValueError(f'expected a time such as "4:00:00" or "2-00:00:00", not {walltime!r}')
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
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


def _parse_gpus(gpus: object) -> int | str:
    """Return a number of GPUs as an integer, and a type with a number as "type:number"."""
    if isinstance(gpus, bool | float) and gpus % 1 == 0:
        gpus = int(gpus)
    if not (match := _GPUS.fullmatch(str(gpus).strip())):
        raise ValueError(f'expected a number, or a type and a number as in "a100:2", not {gpus!r}')
    count = int(match["count"])
    return f"{match['type']}:{count}" if match["type"] and count else count


# TOML reads 04:00:00 without quotes as a time of day.
_Walltime = Annotated[str, BeforeValidator(str), AfterValidator(_check_walltime)]
_Word = Annotated[str, Field(pattern=r"^\S+$")]
_Lines = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[^\n]*$")], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class SlurmJob(Settings):
    """Describes the resources that one worker's job requests."""

    jobs: Count = None
    """The number of jobs at once, each with one worker. The default is `workers`, or else one."""

    partition: _Word | None = None
    """The partition to submit to. The default is Slurm's."""

    account: _Word | None = None
    """The account to charge. The default is Slurm's."""

    walltime: _Walltime | None = None
    """The time limit, 4:00:00 by default. A worker retires shortly before it, and is replaced."""

    cores: Count = None
    """The number of CPU cores, four by default."""

    memory: Annotated[str, Field(pattern=r"(?i)^\d+(\.\d+)? ?[MGT](i?B)?$")] | None = None
    """The memory, such as "64GB". The default is twice what the work is calculated to need."""

    gpus: Annotated[int | str, BeforeValidator(_parse_gpus)] | None = None
    """The number of GPUs, or their type and number as in "a100:2". The default is none. With
    several, the model is spread over them."""

    options: _Lines | None = None
    """Further options of sbatch, such as "--constraint=a100"."""

    setup: _Lines | None = None
    """Shell commands that run before the worker starts, such as "module load cuda"."""


_DEFAULT_JOB = SlurmJob(walltime="4:00:00", cores=4, gpus=0, options=(), setup=())


class SlurmConfig(SlurmJob):
    """Configures the scheduler "slurm". Its job settings apply to both stages."""

    extract: SlurmJob = SlurmJob()
    """The job settings that differ for extraction."""

    train: SlurmJob = SlurmJob()
    """The job settings that differ for training."""

    interface: _Word | None = None
    """The network interface over which the nodes reach this machine, such as ib0."""

    logs: str = "slurm-logs"
    """A folder that all nodes share, for the jobs' output and their temporary TLS keys."""


class SchedulerConfig(Settings):
    """Holds the settings of `[cluster]` that are also flags of `train`."""

    scheduler: Annotated[Address, AfterValidator(_check_scheduler)] | None = None
    """Where the work runs: local (worker processes), in-process, slurm, or the address of a running
    Dask scheduler. The default is local, but in-process for one worker or for one small task."""

    workers: Count = None
    """The number of local workers or Slurm jobs. The local default is one per GPU, or else as many
    as the cores and memory allow."""

    tls_ca: str | None = None
    """The file of the certificate authority, for a tls:// address."""

    tls_cert: str | None = None
    """The file of this machine's certificate."""

    tls_key: str | None = None
    """The file of this machine's private key, unless the certificate's file holds it."""

    @property
    def runs_in_process(self) -> bool:
        return self.scheduler == IN_PROCESS or (self.scheduler is None and self.workers == 1)

    @property
    def address(self) -> str | None:
        """Return the address of the user's own Dask scheduler, if the settings name one."""
        return None if self.scheduler in (None, LOCAL, IN_PROCESS, SLURM) else self.scheduler

    @model_validator(mode="after")
    def _require_tls_address(self) -> Self:
        given = self.tls_ca or self.tls_cert or self.tls_key
        if given and self.address and not self.address.startswith("tls://"):
            raise ValueError("with TLS files, the scheduler's address must start with tls://")
        return self


class ModelWorkerConfig(SchedulerConfig):
    """Holds the settings of `[cluster]` that are also flags of `label` and `score`."""

    gpus_per_worker: PositiveInt = 1
    """The number of GPUs to spread a model over, if it is too large for one."""


class WorkerConfig(ModelWorkerConfig):
    """Holds the settings of `[cluster]` that are also flags of `extract`."""

    retries: Annotated[int, Field(ge=0, le=20)] = 3
    """The number of times that a shard or a stage of a flow is retried after a transient error."""


class ClusterConfig(WorkerConfig):
    """Holds all the settings of `[cluster]`."""

    slurm: SlurmConfig = SlurmConfig()
    """The jobs to request, if the scheduler is slurm."""

    @classmethod
    def of(cls, flags: SchedulerConfig) -> Self:
        """Return the settings that a command's flags give, with defaults for the rest."""
        return cls(**flags.model_dump())

    def job_for(self, stage: Stage) -> SlurmJob:
        """Return a stage's Slurm job, with its defaults filled in."""
        # `gpus_per_worker` is 1 by default, even without GPUs, so that value requests none.
        spread = stage == "extract" and self.gpus_per_worker > 1
        for_spreading = SlurmJob(gpus=self.gpus_per_worker if spread else None)
        return SlurmJob.of_layers(
            _DEFAULT_JOB, for_spreading, self.slurm, getattr(self.slurm, stage)
        )
