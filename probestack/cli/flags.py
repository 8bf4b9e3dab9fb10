"""Settings as flags: the models that an experiment file fills, flattened."""

import re
from typing import Annotated

from cyclopts import Group, Parameter

from probestack.config.cluster import SchedulerConfig, WorkerConfig
from probestack.config.data import ReadOptions
from probestack.config.extract import ExtractConfig
from probestack.config.labels import LabelConfig, UncertaintyConfig
from probestack.config.train import TrainConfig


def _flattened(title: str) -> Parameter:
    return Parameter(name="*", group=Group.create_ordered(title))


ExtractFlags = Annotated[ExtractConfig, _flattened("Prompt, decoding and capture")]
TrainFlags = Annotated[TrainConfig, _flattened("Probes")]
ReadFlags = Annotated[ReadOptions, _flattened("Reading the questions")]
LabelFlags = Annotated[LabelConfig, _flattened("Labels")]
ScoreFlags = Annotated[UncertaintyConfig, _flattened("Scores")]
ClusterFlags = Annotated[WorkerConfig, _flattened("Workers")]
SchedulerFlags = Annotated[SchedulerConfig, _flattened("Workers")]
Switch = Annotated[bool, Parameter(negative=())]


def with_new_lines(settings: ExtractConfig) -> ExtractConfig:
    r"""A shell passes '\n' on as two characters. Two backslashes stand for one."""

    def unescape(text: str) -> str:
        return re.sub(r"\\([n\\])", lambda found: found[1].replace("n", "\n"), text)

    return settings.model_copy(
        update={
            "instruction": settings.instruction and unescape(settings.instruction),
            "template": settings.template and unescape(settings.template),
            "stop": settings.stop and tuple(map(unescape, settings.stop)),
        }
    )
