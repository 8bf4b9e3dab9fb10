import shutil
from pathlib import Path

import pytest


@pytest.fixture
def old_store(tmp_path):
    """A copy of the store that release 1 wrote, which has 60 rows and the probe run `first`."""
    return Path(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "stores/old"))
