"""File systems that cannot sync a folder, or that have no hard links."""

import errno
import os
import stat

import pytest

from probestack.errors import StoreError, is_transient
from probestack.store.files import files_at, replace_file
from tests.support.stores import extract_here, questions


def fail_to_sync(monkeypatch, number, is_kind=stat.S_ISDIR):
    def fsync(descriptor):
        if is_kind(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


def fail_to_link(monkeypatch, number):
    def link(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "link", link)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP])
def test_a_folder_that_cannot_be_synced_is_still_written(tmp_path, monkeypatch, number):
    fail_to_sync(monkeypatch, number)
    files = files_at(tmp_path / "store")
    assert files.create("a/b", b"1")
    assert files.read("a/b") == b"1"


@pytest.mark.parametrize(
    ("number", "is_kind"), [(errno.EIO, stat.S_ISDIR), (errno.EINVAL, stat.S_ISREG)]
)
def test_any_other_failure_to_sync_is_an_error(tmp_path, monkeypatch, number, is_kind):
    fail_to_sync(monkeypatch, number, is_kind)
    with pytest.raises(OSError, match=os.strerror(number)):
        files_at(tmp_path).write("a", b"1")


@pytest.mark.parametrize("number", [errno.ENOTSUP, errno.EPERM, errno.ENOSYS])
def test_a_place_without_hard_links_is_refused_for_good(tmp_path, monkeypatch, number):
    files = files_at(tmp_path / "new/store")
    files.require_atomic_create()
    fail_to_link(monkeypatch, number)
    with pytest.raises(StoreError, match=r"has no hard links.*local disk.*s3://") as refusal:
        files.require_atomic_create()
    assert not is_transient(refusal.value)
    assert not list(tmp_path.iterdir())
    with pytest.raises(StoreError, match="has no hard links"):
        files.create("a", b"1")


@pytest.mark.parametrize("is_begun", [False, True])
def test_no_shard_is_extracted_there(tiny_model, tmp_path, monkeypatch, is_begun):
    if is_begun:
        extract_here(tiny_model, questions(2), tmp_path, 1, shots=0, only=[0])
    shards = set(tmp_path.glob("shards/*"))
    fail_to_link(monkeypatch, errno.ENOTSUP)
    with pytest.raises(StoreError, match="has no hard links"):
        extract_here(tiny_model, questions(2), tmp_path, 1, shots=0)
    assert set(tmp_path.glob("shards/*")) == shards


def test_a_replaced_file_keeps_its_mode_and_a_pipe_stays_a_pipe(tmp_path):
    (tmp_path / "report.html").touch(0o600)
    replace_file(tmp_path / "report.html", b"new")
    assert (tmp_path / "report.html").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    replace_file(tmp_path / "pipe", b"through")
    assert os.read(reader, 99) == b"through"
    os.close(reader)
