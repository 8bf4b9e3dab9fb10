"""Settings as flags: the models that an experiment file fills, flattened."""

from typing import Annotated

from cyclopts import Group, Parameter

from probestack.config.cluster import ClusterConfig
from probestack.config.data import ReadOptions
from probestack.config.extract import ExtractConfig
from probestack.config.label import LabelConfig
from probestack.config.train import TrainConfig


def _flattened(title: str) -> Parameter:
    return Parameter(name="*", group=Group.create_ordered(title))


ExtractFlags = Annotated[ExtractConfig, _flattened("Prompt, decoding and capture")]
TrainFlags = Annotated[TrainConfig, _flattened("Probes")]
ReadFlags = Annotated[ReadOptions, _flattened("Reading the questions")]
LabelFlags = Annotated[LabelConfig, _flattened("Labels")]
ClusterFlags = Annotated[ClusterConfig, _flattened("Workers")]
Switch = Annotated[bool, Parameter(negative=())]
