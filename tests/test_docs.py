"""Every example in the README and the docs, against the demo's store."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from probestack.config.experiment import Experiment
from probestack.store import schema

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w+)\n(.*?)```", re.S)
WITHOUT_EXAMPLES = {"architecture.md", "benchmarks.md", "format.md", "speed.md", "study.md"}
"""These pages have only listings, or blocks that are marked as not run, with the reason."""


def examples_in(page):
    """Return the language and the code of each block that is to be run."""
    blocks = BLOCK.findall(page.read_text())
    assert 2 * len(blocks) == page.read_text().count("```"), "a block lacks its language or end"
    return [(language, code) for skip, language, code in blocks if not skip and language != "text"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_examples_unless_it_is_declared_to_have_none(page):
    assert bool(examples_in(page)) == (page.name not in WITHOUT_EXAMPLES)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in WITHOUT_EXAMPLES], ids=lambda p: p.name
)
def test_examples_run(page, demo, prefect_url, monkeypatch):
    monkeypatch.chdir(demo.folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    names = {}
    for language, code in examples_in(page):
        # The `demo` fixture has run `make demo`.
        if code == "make demo\n":
            continue
        match language:
            case "sh":
                result = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
                assert result.returncode == 0, result.stderr
            case "python":
                exec(code, names)
            case "toml":
                Experiment.parse({"out": "runs", "models": ["a/b"]} | tomllib.loads(code))
            case _:
                pytest.fail(f"There is no way to run a block of {language}.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target
        assert linked.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in headings]


def quoted_in(page):
    return set(re.findall(r"`([^`\s]+)`", (ROOT / "docs" / page).read_text()))


def test_the_docs_name_every_column_and_public_name():
    columns = {
        *schema.SAMPLES,
        *schema.OPTIONAL_SAMPLES,
        *schema.LABELS,
        *schema.PREDICTIONS,
        *schema.RUN_ROWS,
        *schema.TARGET_ROWS,
    }
    assert columns <= quoted_in("format.md")
    for module in "", ".extract", ".flows", ".train", ".evaluate":
        assert set(import_module(f"probestack{module}").__all__) <= quoted_in("architecture.md")
