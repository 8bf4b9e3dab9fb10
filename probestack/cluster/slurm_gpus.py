"""Work out which GPUs a Slurm job will get. Planning uses this, so it does not import Dask.

A job requests GPUs through its setting `gpus`, through its `options`, or through sbatch's SBATCH_
variables. As in sbatch, the last use of an option counts, and a variable overrides its option.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from probestack.config.cluster import SLURM, ClusterConfig, SlurmJob

_RESOURCE_OPTIONS = "gres", "tres-per-task"
"""The options that list resources of any kind, such as `gpu:a100:2,nvme:1` or `gres/gpu=2`."""
_GPU_OPTIONS = "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"
"""The options that list only GPUs, such as `a100:2` or `2`."""
_NODE_OPTIONS = "constraint", "partition"
"""The options that select nodes, whose values often name a type of GPU."""
_SHORT_OPTIONS = {"G": "gpus", "C": "constraint", "p": "partition"}
_OPTION = re.compile(r"(?<!\S)(?:--([a-z-]+)(?:=|\s+(?=[^\s-]))|-([GCp])\s*)(\S+)")
_COMMENT = re.compile(r"(?<!\S)#.*")

# A shard or an MPS share is a part of one GPU, whatever its count.
_GPU_RESOURCE = re.compile(r"(?:gres[/:])?(?:gpu(?:[:=](?P<gpus>.*))?|(?:shard|mps)(?:[:=].*)?)")

_BEFORE_AMPERE = re.compile(
    r"(?<![a-z0-9!])(?:nvidia|tesla|geforce|gpu)?"
    r"(?:g?[vp]100|p40?00|p[56]000|p40?|t4|k[248]0|m[146]0|(?:[gr]tx)?[-_]?(?:10|20)[678]0|gtx"
    r"|rtx[-_]?[4568]000(?![-_]?ada)|titan|kepler|maxwell|pascal|volta|turing)(?!\d)",
    re.IGNORECASE,
)
"""Matches the usual names of NVIDIA GPUs that cannot compute in bfloat16."""


@dataclass(frozen=True)
class JobGpus:
    """Describes the GPUs that a job requests."""

    count: int
    description: str
    """The types of GPU that are requested, or else the job's constraint and partition."""

    @property
    def default_dtype(self) -> str:
        """Return the dtype that a worker on these GPUs would choose, judging by their names."""
        if not self.count:
            return "float32"
        return "float16" if _BEFORE_AMPERE.search(self.description) else "bfloat16"


def gpus_per_model(config: ClusterConfig) -> int:
    """Return the number of GPUs that a worker spreads its model over, under any scheduler."""
    in_job = job_gpus(config.job_for("extract")).count if config.scheduler == SLURM else 0
    return in_job or config.gpus_per_worker


def job_gpus(job: SlurmJob) -> JobGpus:
    """Return the GPUs that a job will get if it is submitted from this process."""
    options = {"partition": job.partition or ""} | _parse_options(job_directives(job))
    for name in *_RESOURCE_OPTIONS, *_GPU_OPTIONS, *_NODE_OPTIONS:
        if value := os.environ.get(f"SBATCH_{name.upper().replace('-', '_')}"):
            options[name] = value
    requests = list(_gpu_requests(options))
    # A job has one node and one task, so different options count the same GPUs.
    count = max((sum(n for _, n in request) for request in requests), default=0)
    types = " ".join(name for request in requests for name, _ in request).strip()
    return JobGpus(count, types or " ".join(options.get(name, "") for name in _NODE_OPTIONS))


def job_directives(job: SlurmJob) -> list[str]:
    """Return the job's `options`, and a request for its `gpus` unless the options make one."""
    directives = list(job.options or ())
    options = _parse_options(directives)
    if not job.gpus or any(_gpu_requests(options)):
        return directives
    # Only the last --gres counts, so this one repeats any other resources.
    others = "" if options.get("gres", "none") == "none" else f",{options['gres']}"
    return [*directives, f"--gres=gpu:{job.gpus}{others}"]


def _parse_options(directives: Iterable[str]) -> dict[str, str]:
    """Return the last value of each option, under its long name."""
    text = " ".join(_COMMENT.sub("", directive) for directive in directives)
    return {
        long or _SHORT_OPTIONS[short]: value.strip("\"'")
        for long, short, value in _OPTION.findall(text)
    }


def _gpu_requests(options: Mapping[str, str]) -> Iterator[list[tuple[str, int]]]:
    """Yield a list for each option, of the type and count of the GPUs that it requests."""
    for name in _RESOURCE_OPTIONS:
        matches = map(_GPU_RESOURCE.fullmatch, options.get(name, "").split(","))
        yield [_type_and_count(match["gpus"] or "") for match in matches if match]
    for name in _GPU_OPTIONS:
        yield [_type_and_count(part) for part in options.get(name, "").split(",") if part]


def _type_and_count(request: str) -> tuple[str, int]:
    """Split `a100:2`, `a100=2`, `a100` or `2`. A missing type is empty, and a missing count 1."""
    name, _, count = request.replace("=", ":").rpartition(":")
    return (name, int(count)) if re.fullmatch(r"[0-9]{1,9}", count) else (request, 1)
