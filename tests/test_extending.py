"""The decoder and the labeller of docs/architecture.md work, added just as that page says."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from probestack import open_store
from probestack.store.snapshot import Snapshot
from tests.support.stores import questions

ROOT = Path(__file__).parents[1]
ADDITION = re.compile(r"```python\n# (\S+\.py)\n(.*?)```", re.S)
GOES_AFTER = {
    "config/decoding.py": "(?=# Declare further decoders)",
    "labels/registry.py": "(?<=LABELLERS = {\n)",
}


@pytest.mark.servers
def test_a_decoder_and_a_labeller_each_take_one_file_and_one_entry(
    tiny_model, prefect_url, tmp_path
):
    package = shutil.copytree(ROOT / "probestack", tmp_path / "probestack")
    additions = dict(ADDITION.findall((ROOT / "docs/architecture.md").read_text()))
    assert len(additions) == 4
    for name, code in additions.items():
        if name in GOES_AFTER:
            before, after = re.split(GOES_AFTER[name], (package / name).read_text())
            code = before + code + after
        (package / name).write_text(code)

    questions(8).write_csv(tmp_path / "sums.csv")
    commands = [
        "extract --help",
        f"extract --model {tiny_model} --data sums.csv --out store --shots 0 --workers 1 "
        "--decoder no-repeat --presence-penalty 100 --labeller prefix",
    ]
    program = f"from probestack.cli import main\nfor each in {commands}: main(each.split())"
    command = [
        "env",
        f"PREFECT_API_URL={prefect_url}",
        "COLUMNS=300",
        sys.executable,
        "-c",
        program,
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "For no-repeat: The amount that is taken from the logit" in result.stdout
    assert re.search(r"\bprefix\b", result.stdout)

    samples = open_store(tmp_path / "store").samples(labels="prefix")
    assert samples["hallucinated"].count() == 8
    answers = samples["response_ids"]
    assert answers.list.len().max() > 10
    assert answers.list.n_unique().equals(answers.list.len())
    # This copy of probestack does not know the setting, so it reads the store but cannot add to it.
    manifest = Snapshot.open(tmp_path / "store").manifest
    assert manifest.recipe.fingerprint != manifest.fingerprint
