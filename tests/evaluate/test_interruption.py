"""An interrupted report leaves the files that were there."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from probestack.cli.detectors import report
from probestack.errors import ConfigError
from probestack.evaluate.report.page import Report
from tests.support.stores import contents

STORE = str(Path(__file__).parents[1] / "detector/format_1/store")


@contextmanager
def files_cut_at(n_bytes):
    """Make a write fail partway, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_write_that_fails_leaves_the_old_report_and_tables(tmp_path, monkeypatch):
    made = Report.of_stores([STORE], None, None, None)
    monkeypatch.setattr(Report, "of_stores", lambda *_: made)
    report(STORE, out=tmp_path / "report.html", tables=tmp_path / "tables")
    before = contents(tmp_path)
    with files_cut_at(100):
        with pytest.raises(OSError, match="too large"):
            report(STORE, out=tmp_path / "report.html")
        with pytest.raises(OSError, match="too large"):
            made.write_tables(tmp_path / "tables")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("flag", ["out", "tables"])
def test_an_unknown_home_folder_is_refused(tmp_path, monkeypatch, flag):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="unknown user"):
        report(STORE, **{flag: Path("~nobody-here/x.html")})
