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
from probestack.models.architectures import FAMILIES
from probestack.store import schema

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w+)\n(.*?)```", re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, demo, prefect_url, monkeypatch):
    monkeypatch.chdir(demo.folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    names = {}
    for not_run, language, code in BLOCK.findall(page.read_text()):
        # The `demo` fixture has run `make demo`.
        if not_run or code == "make demo\n":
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
                assert language == "text"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target
        assert linked.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in headings]


def quoted_in(page):
    return set(re.findall(r"`([^`\s]+)`", (ROOT / "docs" / page).read_text()))


def test_the_docs_name_every_column_family_and_public_name():
    columns = {*schema.SAMPLES, *schema.LABELS, *schema.PREDICTIONS, *schema.RUN_ROWS}
    assert columns <= quoted_in("format.md")
    assert set(FAMILIES) <= quoted_in("extraction.md")
    for module in "", ".flows", ".train", ".evaluate":
        assert set(import_module(f"probestack{module}").__all__) <= quoted_in("architecture.md")
