"""Every example in the README and the docs runs, and what is generated from the code is fresh."""

import os
import re
import shutil
import subprocess
import tomllib
from contextlib import chdir
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest

from docs.reference import generate
from probestack.cli import build_app
from probestack.config.base import Settings
from probestack.config.experiment import Experiment
from probestack.config.extract import COMPONENTS, POSITIONS
from probestack.methods.probe_kinds import PROBE_KINDS
from probestack.store import schema
from probestack.store.sql import TABLES
from tests.support.processes import finish, fork

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w+)\n(.*?)```", re.S)
WITHOUT_EXAMPLES = {
    *("accuracy.md", "architecture.md", "format.md", "serving.md", "speed.md", "study.md"),
    *(page.name for page in generate.FOLDER.glob("*.md")),
}
"""These pages have only listings, or blocks that are marked as not run, with the reason."""

FOLLOWS = {"tutorial.md": None, "README.md": "spans.md"}
"""The page whose files a page uses. The tutorial follows the demo, and any other the tutorial."""

LIST_COMMANDS = r"""
probestack() { printf '%s\0' "$@"; printf '\n\0'; }
make() { [ "$*" = demo ]; }  # The fixture `demo` has run that.
"""


def examples_in(page):
    """Return the language and the code of each block that is to be run."""
    blocks = BLOCK.findall(page.read_text())
    assert 2 * len(blocks) == page.read_text().count("```"), "a block lacks its language or end"
    return [(language, code) for skip, language, code in blocks if not skip and language != "text"]


def commands_in(script):
    """Have a real shell expand a script, and return the arguments of each call of probestack."""
    listed = subprocess.check_output(["bash", "-euc", LIST_COMMANDS + script], text=True)
    return [call.split("\0")[:-1] for call in listed.split("\n\0")[:-1]]


def on_one_worker(arguments):
    """Spare a command the start of a Dask cluster. The demo itself runs on one."""
    flags = build_app()[arguments[0]].assemble_argument_collection()
    return arguments + ["--workers", "1"] * any(flag.name == "--workers" for flag in flags)


def run_examples(page):
    script, n_done, names = "", 0, {}
    for language, code in examples_in(page):
        match language:
            case "sh":
                # A block may use the variables of those before it.
                script += code
                commands = commands_in(script)
                for arguments in commands[n_done:]:
                    finish(fork(*on_one_worker(arguments)))
                n_done = len(commands)
            case "python":
                exec(code, names)
            case "toml":
                rest = {"out": "runs", "models": ["a/b"], "data": {"mine": {"path": "mine.csv"}}}
                Experiment.parse(rest | tomllib.loads(code))
            case _:
                pytest.fail(f"There is no way to run a block of {language}.")


@pytest.fixture(scope="module")
def folder_after(demo, tmp_path_factory):
    """Run a page's examples once, in a copy of the folder that the page before it has left."""

    @cache
    def folder_after(name):
        before = FOLLOWS.get(name, "tutorial.md")
        source = folder_after(before) if before else demo.folder
        folder = tmp_path_factory.mktemp("docs") / name
        # No command changes a file in place, so links are as good as copies.
        shutil.copytree(source, folder, symlinks=True, copy_function=os.link)
        with chdir(folder):
            run_examples(PAGES[name])
        return folder

    return folder_after


@pytest.mark.parametrize("name", PAGES)
def test_a_page_has_examples_unless_it_is_declared_to_have_none(name):
    assert bool(examples_in(PAGES[name])) == (name not in WITHOUT_EXAMPLES)


@pytest.mark.parametrize("name", [name for name in PAGES if name not in WITHOUT_EXAMPLES])
def test_examples_run(name, folder_after):
    assert (folder_after(name) / "runs/detector/detector.json").is_file()


def test_the_tutorial_does_by_hand_what_the_demo_does(demo, folder_after):
    store = folder_after("tutorial.md") / demo.store.relative_to(demo.folder)
    by_hand, by_demo = (each.rglob("*.json") for each in (store, demo.store))
    assert {p.relative_to(store) for p in by_hand} == {p.relative_to(demo.store) for p in by_demo}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.is_file()
        assert not anchor or anchor in anchors_of(linked)


def test_the_readme_links_every_page():
    linked = re.findall(r"\]\(docs/(?:\w+/)?([\w-]+\.md)\)", PAGES["README.md"].read_text())
    assert {*linked, "README.md"} == set(PAGES)


def test_the_code_mentions_only_pages_that_exist():
    patterns = "probestack/**/*.py", "benchmarks/*.py", "examples/*.toml", "tests/**/*.py"
    texts = (path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    mentioned = {page for text in texts for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert [page for page in mentioned if not (ROOT / page).is_file()] == []


def test_the_reference_is_fresh():
    for path, text in generate.pages().items():
        assert path.read_text() == text, f"{path.name} is stale: run `make reference`"


def settings_under(annotation):
    """Yield the classes of settings that an annotation holds, at any depth."""
    parts = get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
        parts = [field.annotation for field in annotation.model_fields.values()]
    for part in parts:
        yield from settings_under(part)


def test_the_reference_describes_every_key_of_an_experiment():
    page = PAGES["settings.md"].read_text()
    for settings in settings_under(Experiment):
        for key, field in settings.model_fields.items():
            assert field.description, f"{settings.__name__}.{key} has no docstring"
            assert f"| `{key}` | {' '.join(field.description.split())}" in page


def quoted_in(name):
    return set(re.findall(r"`([^`\s]+)`", PAGES[name].read_text()))


def test_the_docs_name_every_column_site_and_public_name():
    columns = {
        *schema.SAMPLES,
        *schema.OPTIONAL_SAMPLES,
        *schema.LABELS,
        *schema.PREDICTIONS,
        *schema.RUN_ROWS,
        *schema.TARGET_ROWS,
    }
    assert columns <= quoted_in("format.md")
    assert {*COMPONENTS, *POSITIONS} <= quoted_in("extraction.md")
    assert set(PROBE_KINDS) <= quoted_in("training.md")
    assert set(TABLES) <= quoted_in("querying.md")
    for module in "", ".extract", ".flows", ".train", ".evaluate":
        assert set(import_module(f"probestack{module}").__all__) <= quoted_in("architecture.md")
