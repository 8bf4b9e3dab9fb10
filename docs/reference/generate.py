"""Write the reference pages in this folder from the code. `make reference` runs this."""

import inspect
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple, get_args, get_origin

from cyclopts import App, Argument

from probestack.cli import build_app
from probestack.config.base import Settings
from probestack.config.cluster import ClusterConfig, SchedulerConfig, SlurmConfig
from probestack.config.data import DataConfig, ReadOptions, Source
from probestack.config.decoding import DECODERS, DecodingConfig
from probestack.config.experiment import Experiment
from probestack.config.extract import GeneratorConfig, ModelConfig, PromptAndCaptureConfig
from probestack.config.labels import LabelConfig, UncertaintyConfig
from probestack.config.train import TrainConfig
from probestack.data.hub import PRESETS
from probestack.extract.tasks import TASKS, PromptDefaults
from probestack.labels.registry import LABELLERS
from probestack.methods.rules import ANSWER_SCORES
from probestack.uncertainty.registry import SCORES

FOLDER = Path(__file__).parent
NOTICE = "<!-- `make reference` writes this page from the code. Do not edit it. -->"


class Section(NamedTuple):
    """A group of settings, and the place in an experiment file that takes them."""

    title: str
    settings: type[Settings]
    place: str

    def own_keys(self) -> list[str]:
        """Return the keys that it does not inherit from another section."""
        bases = (each.settings for each in SECTIONS if each.settings in self.settings.__mro__[1:])
        inherited = {key for base in bases for key in base.model_fields}
        return [key for key in self.settings.model_fields if key not in inherited]


_ANY_LEVEL = "in `[extract]`, in a model's table or in `[data.NAME]`"
SECTIONS = [
    Section("The experiment", Experiment, "at the top of the file"),
    Section("Models", ModelConfig, "in a table in the list `models`"),
    Section("Prompt and capture", PromptAndCaptureConfig, _ANY_LEVEL),
    Section("Answers from a server", GeneratorConfig, _ANY_LEVEL),
    Section("Sampling and other decoders", DecodingConfig, _ANY_LEVEL),
    Section("Question sets", DataConfig, "in `[data.NAME]`"),
    Section("One split", Source, "in a data set's `train`, `validation` or `test`"),
    Section("Reading the questions", ReadOptions, "in `[data.NAME]`, or in one of its splits"),
    Section("Labels", LabelConfig, "in `[data.NAME]`"),
    Section("Scores", UncertaintyConfig, "in `[uncertainty]`"),
    Section("Probes", TrainConfig, "in `[train]`"),
    Section("Workers", SchedulerConfig, "in `[cluster]`"),
    Section("GPUs and retries", ClusterConfig, "in `[cluster]` too"),
    Section("Slurm", SlurmConfig, "in `[cluster.slurm]`"),
]


def page(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join([f"# {title}", NOTICE, *blocks]) + "\n"


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (" ".join(str(cell).split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def link(title: str, target: str = "") -> str:
    return f"[{title}]({target}#{title.lower().replace(' ', '-')})"


def choices_of(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices_of(part)]


def meaning(text: str, annotation: Any, default: Any, is_required: bool) -> str:
    """Add to a help text its default, and its choices unless it names them all."""
    choices = choices_of(annotation)
    if not set(choices) <= set(re.findall(r"[\w-]+", text)):
        text += f" Choices: {code(choices)}."
    if is_required:
        return f"{text} Required."
    if default and default is not inspect.Parameter.empty and not isinstance(default, Settings):
        return f"{text} Default: `{json.dumps(default, default=str)}`."
    return f"{text} Default: `0`." if type(default) is int else text


def settings_blocks() -> Iterator[str]:
    yield paragraph(
        "These are the keys of an [experiment file](../experiments.md). Where a "
        "[command](commands.md) takes one as a flag, `max_new_tokens` is written "
        "`--max-new-tokens`, and `chat = false` is written `--no-chat`."
    )
    for section in SECTIONS:
        fields = {key: section.settings.model_fields[key] for key in section.own_keys()}
        rows = [
            (f"`{key}`", meaning(f.description or "", f.annotation, f.default, f.is_required()))
            for key, f in fields.items()
        ]
        yield f"## {section.title}"
        yield f"These keys go {section.place}."
        yield table(["Key", "Meaning"], rows)


def name_of(argument: Argument) -> str:
    """Return a flag with its aliases, and without its negative form."""
    return " or ".join(f"`{name}`" for name in argument.parameter.name or ())


def section_of(argument: Argument) -> Section | None:
    """Return the section of the settings page that describes a flag, if one does."""
    key = argument.keys[-1] if argument.keys else None
    for section in SECTIONS:
        is_listed = key in section.own_keys()
        if is_listed and section.settings.model_fields[key].description == argument.parameter.help:
            return section
    return None


def command_blocks(name: str, command: App, described: dict[Any, str]) -> Iterator[str]:
    """Describe a command. `described` has the first command of each flag so far, and grows."""
    rows, settings, repeated = [], defaultdict(list), defaultdict(list)
    arguments = [a for a in command.assemble_argument_collection(parse_docstring=True) if a.show]
    for argument in arguments:
        flag, text = name_of(argument), argument.parameter.help or ""
        if section := section_of(argument):
            settings[section].append(flag)
        elif "--" in flag and (first := described.setdefault((flag, text), name)) != name:
            repeated[first].append(flag)
        else:
            default = argument.field_info.default
            rows.append((flag, meaning(text, argument.hint, default, argument.required)))
    rows += [(", ".join(flags), f"As for {link(first)}.") for first, flags in repeated.items()]
    for section, flags in settings.items():
        names = "more flags" if len(flags) == len(section.own_keys()) else ", ".join(flags)
        rows.append((names, f"See {link(section.title, 'settings.md')}."))
    yield f"## {name}"
    yield paragraph(command.help.partition("**Example:**")[0].replace("\n\n", " "))
    yield table(["Argument", "Meaning"], rows)


def commands_blocks() -> Iterator[str]:
    yield paragraph(
        "`probestack COMMAND --help` shows the same, with an example. Results go to standard "
        "output, and notes and errors to standard error. The exit status is 0 on success, 1 on an "
        "error, 2 on a mistake in the flags, and 130 after an interruption."
    )
    app, described = build_app(), {}
    for name in app:
        if not name.startswith("-"):
            yield from command_blocks(name, app[name], described)


def prompt_defaults(prompt: PromptDefaults | None) -> str:
    if prompt is None:
        return "as for a base model"
    shots = f"{prompt.shots} examples; " if prompt.shots else ""
    stop = f", or until {code(map(json.dumps, prompt.stop))}" if prompt.stop else ""
    return f"{shots}`{json.dumps(prompt.template)}`; up to {prompt.max_new_tokens:,} tokens{stop}"


def names_blocks() -> Iterator[str]:
    yield "## Tasks"
    yield table(
        ["`--task`", "Base model", "Chat model", "Labellers"],
        [
            (f"`{name}`", *map(prompt_defaults, (task.base, task.chat)), code(task.labellers))
            for name, task in TASKS.items()
        ],
    )
    yield "## Presets"
    yield table(
        ["`--data`", "Hub id", "The hub's split that is tested", "Labeller"],
        [
            [f"`{cell}`" for cell in (name, each.hub_id, each.splits["test"], each.labeller)]
            for name, each in PRESETS.items()
        ],
    )
    yield "## Labellers"
    functions = {
        name: resolve_name(f"probestack.labels.{entry.judge or entry.prepare}")
        for name, entry in LABELLERS.items()
    }
    yield table(["`--labeller`", "Rule"], summaries(functions))
    yield "## Decoders"
    yield table(["`--decoder`", "What it does"], summaries(DECODERS))
    yield "## Answer scores"
    yield table(
        ["Method", "Score"], [(f"`{name}`", s.description) for name, s in ANSWER_SCORES.items()]
    )
    yield "## Scores from samples"
    yield table(
        ["`--scores`", "Score", "Helper model"],
        [
            (f"`{name}`", s.description, f"`{s.model_setting}`" if s.model_setting else "none")
            for name, s in SCORES.items()
        ],
    )


def summaries(described: dict[str, Any]) -> list[tuple[str, str]]:
    return [(f"`{name}`", each.__doc__.partition("\n\n")[0]) for name, each in described.items()]


def pages() -> dict[Path, str]:
    return {
        FOLDER / "commands.md": page("Commands", commands_blocks()),
        FOLDER / "settings.md": page("Settings", settings_blocks()),
        FOLDER / "names.md": page("Tasks, labellers, decoders and scores", names_blocks()),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
