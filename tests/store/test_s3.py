"""Stores on a real S3 server: SeaweedFS, on loopback."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from probestack import open_store
from probestack.errors import DamagedStoreError, StoreError
from probestack.flows import run_experiment
from probestack.store.files import files_at
from probestack.store.verify import find_faults, repair
from tests.support.s3 import s3_server
from tests.support.stores import LABELLED, assert_same_rows, extract_here, labelled_questions


@pytest.fixture(params=["folder", "s3"])
def files(request, tmp_path):
    on_s3 = request.param == "s3"
    return files_at(request.getfixturevalue("s3_url") if on_s3 else tmp_path / "store")


def test_both_kinds_of_place_behave_alike(files):
    assert files.names("") == files.walk() == []
    for path in "a/b/c", "a/bc", "a.json":
        files.write(path, b"0123456789")
    files.write("a/empty", b"")
    assert (files.names(""), files.names("a")) == (["a", "a.json"], ["b", "bc", "empty"])
    assert files.names("a.json") == []
    assert [files.read("a/bc", *part) for part in [(), (0, 2), (8, 5), (20, 5)]] == [
        b"0123456789",
        b"01",
        b"89",
        b"",
    ]
    assert files.read("a/empty") == files.read("a/empty", 0, 4) == b""
    for path in "a/b", "a.json", "never":
        files.remove(path)
    assert files.walk() == ["a/bc", "a/empty"]
    with pytest.raises(FileNotFoundError):
        files.read("a/b/c")


def test_of_many_creators_exactly_one_wins(files):
    with ThreadPoolExecutor(8) as pool:
        for name in "abc":
            won = list(pool.map(files.create, [name] * 8, [bytes([n]) for n in range(8)]))
            assert [bytes([n]) for n in range(8) if won[n]] == [files.read(name)]
    assert len(files.walk()) == 3


@pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")
def test_resuming_and_repair(s3_url, tiny_model, tmp_path):
    job = tiny_model, labelled_questions(30)
    settings = {"shard_size": 10, "positions": ["last"]}
    extract_here(*job, tmp_path, **settings)
    extract_here(*job, s3_url, only=[1], **settings)
    assert extract_here(*job, s3_url, **settings).n_lacking == 20
    files = files_at(s3_url)
    files.write(next(path for path in files.walk() if "mlp/last/c" in path), b"")
    with pytest.raises(DamagedStoreError, match="shards/00000-"):
        open_store(s3_url).activations("mlp", "last")
    repair(files, find_faults(files))
    assert extract_here(*job, s3_url, **settings).n_lacking == 10
    assert_same_rows(s3_url, tmp_path)
    assert open_store(s3_url).to_xarray("mlp", "last").values.shape == (30, 3, 32)


def test_a_run_gives_the_same_tables_as_in_a_folder(s3_url, tiny_model, tmp_path, prefect_url):
    """With workers of its own, which are handed the credentials through the environment."""
    experiment = {
        "models": [tiny_model],
        "extract": {"positions": "last"},
        "data": {"sums": {"path": labelled_questions(100), **LABELLED}},
    }
    on_s3, local = (
        str(run_experiment(experiment | {"out": out})[0]).replace(out, "")
        for out in (s3_url, str(tmp_path))
    )
    assert "Table 3" in on_s3
    assert on_s3 == local


def test_a_missing_bucket_and_wrong_credentials_are_explained(s3_url, monkeypatch):
    with pytest.raises(StoreError, match="s3://nowhere/store"):
        open_store("s3://nowhere/store")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(StoreError, match="your credentials") as refusal:
        open_store(s3_url)
    assert "not-the-secret" not in str(refusal.value)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not on the PATH")
    with s3_server(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def s3_url(server, monkeypatch, tmp_path):
    for name, value in server.items():
        monkeypatch.setenv(name, value)
    return f"s3://stores/{tmp_path.name}"


def test_a_server_that_ignores_conditional_puts_is_refused(s3_url, tiny_model, monkeypatch):
    monkeypatch.setattr(
        "probestack.store.s3.S3Files.create", lambda files, *file: files.write(*file) or True
    )
    with pytest.raises(StoreError, match="ignores conditional puts"):
        extract_here(tiny_model, labelled_questions(5), s3_url)
    assert files_at(s3_url).walk() == []
