"""The hub data sets that are known by a short name."""

from collections.abc import Mapping
from dataclasses import dataclass

from probestack.config.data import DataConfig


@dataclass(frozen=True)
class Preset:
    hub_id: str
    labeller: str

    splits: Mapping[str, str]
    """From our split to the hub's."""

    options: Mapping[str, str]
    """Read options, for those that the user leaves unset."""


# The hub's test split of TriviaQA has no answers, and NQ has none at all.
_VALIDATION_AS_TEST = {"train": "train", "test": "validation"}

PRESETS = {
    "triviaqa": Preset(
        hub_id="mandarjoshi/trivia_qa",
        labeller="rouge1",
        splits=_VALIDATION_AS_TEST,
        # A question_id comes once for each source of evidence, so it cannot be the id.
        options={"subset": "rc.nocontext", "id_column": ""},
    ),
    "nq": Preset(
        hub_id="google-research-datasets/nq_open",
        labeller="rouge1",
        splits=_VALIDATION_AS_TEST,
        options={"subset": "nq_open"},
    ),
    "strategyqa": Preset(
        hub_id="ChilleD/StrategyQA",
        labeller="yes_no",
        splits={"train": "train", "test": "test"},
        options={},
    ),
}


def find_preset(path: object) -> Preset | None:
    """The preset that `path` names, by its short name or its hub id."""
    if not isinstance(path, str):
        return None
    by_hub_id = {preset.hub_id: preset for preset in PRESETS.values()}
    return PRESETS.get(path) or by_hub_id.get(path)


def preset_labeller(data: DataConfig) -> str | None:
    """The labeller that the paper uses for this data set, if it is a preset."""
    presets = (find_preset(source.path) for source in data.sources().values())
    return next((preset.labeller for preset in presets if preset), None)
