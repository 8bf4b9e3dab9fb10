"""Stores on a real S3 server: SeaweedFS, on loopback."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from probestack import label_store, open_store
from probestack.cli import main
from probestack.errors import DamagedStoreError, StoreError
from probestack.flows import run_experiment
from probestack.store import s3
from probestack.store.files import files_at
from probestack.store.repair import repair
from probestack.store.verify import find_faults
from probestack.train import train_probes
from tests.support.s3 import s3_server
from tests.support.stores import (
    LABELLED,
    assert_same_rows,
    capture_here,
    contents,
    extract_here,
    labelled_questions,
)


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.servers)])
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
    assert extract_here(*job, s3_url, **settings).n_missing == 20
    files = files_at(s3_url)
    files.write(next(path for path in files.walk() if "mlp/last/c" in path), b"")
    with pytest.raises(DamagedStoreError, match="shards/00000-"):
        open_store(s3_url).activations("mlp", "last")
    repair(files, find_faults(files))
    assert extract_here(*job, s3_url, **settings).n_missing == 10
    assert_same_rows(s3_url, tmp_path)
    assert open_store(s3_url).to_xarray("mlp", "last").values.shape == (30, 3, 32)


def test_sites_are_added_and_repaired(s3_url, tiny_model, tmp_path):
    job, files = (tiny_model, labelled_questions(6)), files_at(s3_url)
    extract_here(*job, tmp_path, 3, components=["mlp"], positions=["last", "max"])
    extract_here(*job, s3_url, 3, components=["mlp"], positions=["last"])
    capture_here(s3_url, model=tiny_model, positions=["max"])
    files.write(next(path for path in files.walk("captures") if "mlp/max/c" in path), b"")
    files.write(next(path for path in files.walk("captures") if "spec" in path), b"")
    repair(files, find_faults(files))
    with pytest.raises(StoreError, match="1 of the 2 shards still lack mlp/max"):
        open_store(s3_url).activations("mlp", "max")
    capture_here(s3_url, model=tiny_model)
    assert_same_rows(s3_url, tmp_path, exactly=False)


def test_a_run_gives_the_same_tables_as_in_a_folder(s3_url, tiny_model, tmp_path, prefect_url):
    """With workers of its own, which are handed the credentials through the environment."""
    experiment = {
        "models": [tiny_model],
        "extract": {"positions": "last"},
        "data": {"sums": {"path": labelled_questions(100), **LABELLED}},
    }
    on_s3, local = (
        str(run_experiment(experiment | {"out": out, "cluster": cluster})[0]).replace(out, "")
        for out, cluster in [
            (s3_url, {"scheduler": "local", "workers": 1}),
            (str(tmp_path), {"scheduler": "in-process"}),
        ]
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
    for name, value in (server | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    return f"s3://stores/{tmp_path.name}"


def test_a_server_that_ignores_conditional_puts_is_refused(s3_url, tiny_model, monkeypatch):
    monkeypatch.setattr(
        "probestack.store.s3.S3Files.create", lambda files, *file: files.write(*file) or True
    )
    with pytest.raises(StoreError, match="ignores conditional puts"):
        extract_here(tiny_model, labelled_questions(5), s3_url)
    assert files_at(s3_url).walk() == []


def test_files_and_folders_are_moved_alike(files):
    for path in "a/b/c", "a/b/d/e", "a/bc":
        files.write(path, path.encode())
    for path in "a/b", "a/bc", "never":
        files.move(path, f"z/{path}")
    assert files.walk() == ["z/a/b/c", "z/a/b/d/e", "z/a/bc"]
    assert files.read("z/a/b/d/e") == b"a/b/d/e"


def test_a_copied_run_is_set_aside(s3_url, old_store):
    shutil.copytree(old_store / "probes/first", old_store / "probes/first copy")
    files, stored = files_at(s3_url), contents(old_store)
    for path, data in stored.items():
        files.write(path.relative_to(old_store).as_posix(), data)
    assert [fault.path for fault in find_faults(files)] == ["probes/first copy"]
    repair(files, find_faults(files))
    assert find_faults(files) == []
    # SeaweedFS goes on listing an emptied folder for a while, so the files are looked at.
    assert {path.split("/")[1] for path in files.walk("probes")} == {"first"}
    assert sorted(map(files.read, files.walk())) == sorted(stored.values())


def sent_requests(files):
    """Return a list that collects each request which the client sends from now on."""
    requests = []
    events = files._client.meta.events
    events.register("before-send.s3", lambda request, **_: requests.append(request))
    return requests


def test_a_large_object_goes_in_parts(s3_url, monkeypatch):
    for setting in "multipart_threshold", "multipart_chunksize":
        monkeypatch.setattr(s3._TRANSFER, setting, 5 * 2**20)
    files, data = files_at(s3_url), os.urandom(11 * 2**20)
    requests = sent_requests(files)
    files.write("large", memoryview(data))
    assert sum("partNumber" in request.url for request in requests) == 3
    files.move("large", "moved")
    assert (files.walk(), files.read("moved") == data) == (["moved"], True)


@pytest.mark.parametrize("asked_in", [None, "environment", "file"])
def test_checksums_are_sent_only_if_the_user_asks(s3_url, monkeypatch, tmp_path, asked_in):
    setting = "request_checksum_calculation"
    (tmp_path / "config").write_text(f"[default]\n{setting} = when_supported\n")
    if asked_in == "file":
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    if asked_in == "environment":
        monkeypatch.setenv(f"AWS_{setting.upper()}", "when_supported")
    requests = sent_requests(files := files_at(s3_url))
    files.write("a", b"1")
    files.create("b", b"2")
    assert files.read("a") == b"1"
    has_checksum = [any("checksum" in name.lower() for name in r.headers) for r in requests]
    assert has_checksum == [bool(asked_in), bool(asked_in), False]


def test_a_store_is_copied_to_s3_and_tidied_there(s3_url, old_store, tmp_path):
    main(["copy", str(old_store), "--out", s3_url])
    files = files_at(s3_url)
    copied = files.walk()
    label_store(s3_url, "exact")
    run = train_probes(s3_url, components="residual", positions="last", fuse=False, workers=1)
    for flag, name in ("--labels", "exact"), ("--run", run):
        main(["remove", s3_url, flag, name])
    assert files.walk() == copied
    assert not find_faults(files)
    main(["copy", s3_url, "--out", str(tmp_path / "back")])
    assert_same_rows(tmp_path / "back", old_store)
