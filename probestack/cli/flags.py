"""Turn the settings classes that an experiment file fills into groups of flags."""

import re
from collections.abc import Sequence
from typing import Annotated

from cyclopts import Group, Parameter

from probestack.config.base import Settings
from probestack.config.cluster import ModelWorkerConfig, SchedulerConfig, WorkerConfig
from probestack.config.data import ReadOptions
from probestack.config.decoding import DECODERS, DecodingConfig
from probestack.config.extract import (
    DtypeName,
    EngineName,
    ExtractConfig,
    GeneratorConfig,
    PromptAndCaptureConfig,
)
from probestack.config.labels import LabelConfig, UncertaintyConfig
from probestack.config.serve import ServeConfig
from probestack.config.train import TrainConfig
from probestack.labels.registry import LABELLERS


def _flattened(group: Group) -> Parameter:
    """Make each field of a settings class a flag of its own, listed under `group`."""
    return Parameter(name="*", group=group)


def _list_decoders() -> str:
    summaries = {name: (each.__doc__ or "").partition("\n")[0] for name, each in DECODERS.items()}
    return "The decoders are:\n\n" + "\n".join(f"- {n}: {text}" for n, text in summaries.items())


# The help shows the groups in this order, after a command's own parameters.
_PROMPT = Group.create_ordered("Prompt and capture")
_PROBES = Group.create_ordered("Probes")
_READING = Group.create_ordered("Reading the questions")
LABELS = Group.create_ordered("Labels", help=f"The labellers are {', '.join(LABELLERS)}.")
IMPORTED_LABELS = Group.create_ordered("Labels from a file")
_SCORES = Group.create_ordered("Scores")
_GENERATOR = Group.create_ordered("Answers from a server")
_SERVING = Group.create_ordered("Serving")
_WORKERS = Group.create_ordered("Workers")
_DECODING = Group.create_ordered("Sampling and other decoders", help=_list_decoders())

PromptFlags = Annotated[PromptAndCaptureConfig, _flattened(_PROMPT)]
GeneratorFlags = Annotated[GeneratorConfig, _flattened(_GENERATOR)]
ServeFlags = Annotated[ServeConfig, _flattened(_SERVING)]
TrainFlags = Annotated[TrainConfig, _flattened(_PROBES)]
ReadFlags = Annotated[ReadOptions, _flattened(_READING)]
LabelFlags = Annotated[LabelConfig, _flattened(LABELS)]
ScoreFlags = Annotated[UncertaintyConfig, _flattened(_SCORES)]
ClusterFlags = Annotated[WorkerConfig, _flattened(_WORKERS)]
HelperFlags = Annotated[ModelWorkerConfig, _flattened(_WORKERS)]
SchedulerFlags = Annotated[SchedulerConfig, _flattened(_WORKERS)]
DecodingFlags = Annotated[DecodingConfig, _flattened(_DECODING)]
RunName = Annotated[str | None, Parameter(name=["--name", "--run"])]
Switch = Annotated[bool, Parameter(negative=())]


class LoadingConfig(Settings):
    """The options of `Detector.load`, for each command that runs a detector."""

    model: str | None = None
    """The model's new path, if it is a folder that has moved."""
    dtype: DtypeName | None = None
    """The dtype that the model computes in. The default is that of the training store."""
    engine: EngineName = "auto"
    """The back end that runs the model. Auto uses packed if it matches stock here."""
    gpus: int = 1
    """The number of GPUs to spread the model over, if it is too large for one."""
    trust_remote_code: Switch = False
    """Run the Python code that comes with the model. Read that code first."""


LoadingFlags = Annotated[LoadingConfig, Parameter(name="*")]


def with_negative_lists_joined(arguments: Sequence[str]) -> list[str]:
    """Write `--layers -2,-1` as `--layers=-2,-1`, since the list would be taken for a flag."""
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1].endswith("-layers") and re.match(r"-\d+,", argument):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def with_new_lines(settings: ExtractConfig) -> ExtractConfig:
    r"""Turn \n, which a shell passes as two characters, into a new line, and halve each \\."""

    def unescape(text: str) -> str:
        return re.sub(r"\\([n\\])", lambda found: found[1].replace("n", "\n"), text)

    return settings.model_copy(
        update={
            "system": settings.system and unescape(settings.system),
            "instruction": settings.instruction and unescape(settings.instruction),
            "template": settings.template and unescape(settings.template),
            "stop": settings.stop and tuple(map(unescape, settings.stop)),
        }
    )
