import re
import shlex
import subprocess
import sys

import pytest

from probestack.cli import build_app, main
from probestack.cli.flags import with_negative_lists_joined
from probestack.config.decoding import DECODERS
from probestack.labels.registry import LABELLERS

APP = build_app()
COMMANDS = [name for name in APP if not name.startswith("-")]


def test_a_list_of_layers_may_begin_with_a_negative_one():
    arguments = with_negative_lists_joined(["train", "store", "--layers", "-2,-1", "--name", "a"])
    assert set(APP.parse_args(arguments)[1].arguments["settings"].layers) == {-2, -1}


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")

    def show(*command):
        main([*command, "--help"])
        return capsys.readouterr().out

    return show


def examples_in(page):
    """Return the arguments of each command line above the first panel, as a user would copy it."""
    lines = re.sub(r"\\ *\n", "", page.partition("╭")[0]).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(" probestack ")]


def flags_in(page):
    return re.findall(r"^│ [* ]{0,3}(--[\w-]+)", page, re.M)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_shows_an_example_that_parses(help_of, command):
    page = help_of(command)
    parsed = [APP.parse_args(example)[0] for example in examples_in(page)]
    assert "example:" in page.lower()
    assert APP[command].default_command in parsed


def test_the_overview_shows_the_usual_sequence(help_of):
    steps = [APP.parse_args(example)[0].__name__ for example in examples_in(help_of())]
    assert steps == ["extract", "train", "evaluate", "export", "ask"]


@pytest.mark.parametrize(
    ("command", "common"),
    [
        ("extract", "--model --data --out --limit --dry-run"),
        ("train", "--name --labels --probe --components --positions --layers --where"),
        ("label", "--labeller"),
        ("score", "--scores"),
        ("run", "--out"),
    ],
)
def test_the_common_flags_come_first(help_of, command, common):
    assert flags_in(help_of(command))[: len(common.split())] == common.split()


def test_extract_lists_every_labeller_and_ends_with_the_decoders(help_of):
    page = help_of("extract")
    flags, text = flags_in(page), " ".join(page.replace("│", " ").split())
    assert flags.index("--template") < flags.index("--labeller") < flags.index("--workers")
    assert flags.index("--workers") < flags.index("--decoder") < flags.index("--beams")
    assert ", ".join(LABELLERS) in text
    for name, declaration in DECODERS.items():
        assert f"{name}: {declaration.__doc__.splitlines()[0]}" in text


def test_help_imports_no_large_library():
    program = (
        "import sys; from probestack.cli import main; main(['extract', '--help'])\n"
        "sys.exit(sorted({'numpy', 'polars', 'torch'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
