"""Folders that are written to, on the disk, on S3 and on a file system with real folders."""

import os
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

import hybrid_loader as hl
from hybrid_loader._storage.folders import DRAFTS, folder_at


@pytest.fixture(params=["disk", "s3", "fsspec"])
def folder(request, tmp_path):
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return folder_at(f"{bucket.url}/folders/{tmp_path.name}/", bucket.options, what="test")
    scheme = "local://" if request.param == "fsspec" else ""
    return folder_at(f"{scheme}{tmp_path}/new/folder", what="test")


def test_a_copy_of_a_folder_sees_each_change(folder):
    copy = pickle.loads(pickle.dumps(folder))
    assert (copy.names(), copy.read("a"), copy.file("a")) == ([], None, None)
    folder.write("a", b"old")
    folder.write("empty", b"")
    (folder / "sub").write("b", memoryview(b"inner"), durable=False)
    assert copy.names() == ["a", "empty", "sub"] and (copy / "sub").read("b") == b"inner"
    folder.write("a", data := b"0123456789")
    for start, stop in (None, None), (2, 5), (-3, None), (-30, None), (8, 20), (10, 12):
        assert copy.read("a", start, stop) == data[start:stop]
    assert copy.read("empty") == copy.read("empty", -4) == b""
    assert copy.file("a").read(1, 3) == b"12" and copy.file("sub") is None
    folder.delete("a")
    folder.delete("a")
    assert copy.names() == ["empty", "sub"] and copy.read("a") is None
    assert "dummy" not in repr(folder)


def test_a_reader_never_sees_a_part_of_a_file(tmp_path):
    folder, versions = folder_at(tmp_path, what="test"), [bytes([n]) * 2**18 for n in range(4)]

    def write_and_read(data):
        for _ in range(30):
            folder.write("a", data, durable=False)
            assert folder.read("a") in versions

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_and_read, versions))
    assert os.listdir(tmp_path) == ["a"]


def test_the_draft_of_a_killed_writer_is_removed_by_the_next(tmp_path, monkeypatch):
    folder = folder_at(tmp_path, what="test")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *_: None)
        patch.setattr(os, "unlink", lambda *_: None)
        folder.write("a", b"lost")
    assert os.listdir(tmp_path / DRAFTS) and folder.names() == []
    folder.write("a", b"kept")
    assert os.listdir(tmp_path) == ["a"]


def test_a_full_disk_is_named_and_leaves_the_former_file(tmp_path):
    folder, limits = folder_at(tmp_path, what="test"), resource.getrlimit(resource.RLIMIT_FSIZE)
    folder.write("a", b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(hl.StorageError, match=f"write {tmp_path}/a .* disk is full"):
            folder.write("a", bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["a"] and folder.read("a") == b"old"


def test_a_folder_that_cannot_be_made_is_a_storage_error(tmp_path, bucket):
    (tmp_path / "file").touch()
    with pytest.raises(hl.StorageError, match=r"could not write .*file/a"):
        folder_at(tmp_path / "file", what="test").write("a", b"x")
    with pytest.raises(hl.StorageError, match="could not write s3://absent/x/a: its bucket"):
        folder_at("s3://absent/x", bucket.options, what="test").write("a", b"x")
