"""The cache of the report's script. The browser's tests run what the real bundler makes."""

import pytest

from probestack.evaluate.report.bundle import with_vega


@pytest.fixture(autouse=True)
def bundled(tmp_path, monkeypatch):
    """The scripts that were bundled anew."""
    scripts = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("vl_convert.javascript_bundle", lambda js: scripts.append(js) or f"é;{js}")
    return scripts


def test_a_script_is_bundled_once_for_each_version_of_vega(bundled, monkeypatch):
    assert [with_vega(script) for script in "abab"] == ["é;a", "é;b"] * 2
    assert bundled == ["a", "b"]
    monkeypatch.setattr("probestack.evaluate.report.bundle.version", lambda _: "99")
    assert (with_vega("a"), bundled) == ("é;a", ["a", "b", "a"])


def test_a_damaged_file_is_never_used(tmp_path):
    with_vega("a")
    (kept,) = tmp_path.rglob("*.gz")
    whole = kept.read_bytes()
    for place in range(len(whole)):
        flipped = whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :]
        for damaged in whole[:place], flipped:
            kept.write_bytes(damaged)
            assert with_vega("a") == "é;a"


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "cache").write_text("This is not a folder.")
    assert with_vega("a") == "é;a"
