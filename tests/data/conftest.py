import json

import pytest

from probestack.config.data import DataConfig
from probestack.data.questions import read_questions


@pytest.fixture
def write(tmp_path):
    """Write text or bytes, exactly as given, and return the file's path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def save(write):
    """Write rows as a JSON list, and return the file's path."""
    return lambda *rows: write("a.json", json.dumps(rows))


@pytest.fixture(scope="session")
def read():
    return lambda path=None, **options: read_questions(DataConfig(path=path, **options))


@pytest.fixture(scope="session")
def pairs(read):
    """Read a question set as a list of (question, references)."""
    return lambda path, **options: read(path, **options).rows["question", "references"].rows()
