"""`on_error="skip"` skips a bad record, but never a failure of the storage."""

import gzip
import os

import pytest

import hybrid_loader as hl
from hybrid_loader._storage import urls
from tests.formats.test_tar_shards import tar
from tests.helpers import write_array_record
from tests.http_server import Server

WRITERS = {
    "json lines": lambda path: path.write_bytes(b"1\n2\n"),
    "gzipped json lines": lambda path: path.write_bytes(gzip.compress(b"1\n2\n")),
    "tar": lambda path: path.write_bytes(tar([("a.x", b"1"), ("b.x", b"2")])),
    "array records": lambda path: write_array_record(path, [b"1", b"2"]),
    "images": lambda path: path.write_bytes(b"1"),
}
OPENERS = {
    "json lines": hl.json_lines,
    "gzipped json lines": hl.json_lines,
    "tar": hl.tar_shards,
    "array records": hl.array_records,
    "images": hl.image_folder,
}


def write(folder, kind):
    """Two files, of which it returns the second. The suffix matters only to an image folder."""
    (folder / "cat").mkdir()
    for name in "first.jpg", "second.jpg":
        WRITERS[kind](folder / "cat" / name)
    return folder / "cat" / "second.jpg"


def skipping(source, **options):
    return hl.Loader(source, 1, on_error="skip", num_threads=0, **options)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_has_gone(tmp_path, kind, shuffle):
    second = write(tmp_path, kind)
    source = OPENERS[kind](tmp_path)
    second.unlink()
    with pytest.raises(hl.StorageError, match=r"second\.jpg"):
        list(skipping(source, shuffle=shuffle))


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "images"])
def test_a_file_that_has_changed(tmp_path, kind):
    second = write(tmp_path, kind)
    source = OPENERS[kind](tmp_path)
    os.utime(second, (1, 1))
    with pytest.raises(hl.StorageError, match=r"second\.jpg has changed"):
        list(skipping(source))


@pytest.mark.parametrize(("status", "message"), [(403, "refused"), (503, "status 503")])
@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "array records"])
def test_a_server_that_refuses_or_is_down(tmp_path, monkeypatch, kind, status, message):
    monkeypatch.setattr(urls, "FIRST_PAUSE", 0)
    write(tmp_path, kind)
    with Server(tmp_path) as server:
        loader = skipping(OPENERS[kind](server.url + "/"))
        server.fail_every, server.failures = 1, [status]
        with pytest.raises(hl.StorageError, match=message):
            list(loader)


def test_an_empty_image_is_skipped(tmp_path):
    write(tmp_path, "images").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"second\.jpg"):
        batches = list(skipping(hl.image_folder(tmp_path)))
    assert [image for batch in batches for image in batch["image"]] == [b"1"]


def test_a_damaged_array_record_is_skipped(tmp_path):
    items = [b"record %d" % number for number in range(3)]
    path = write_array_record(tmp_path / "a", items, "group_size:1,uncompressed")
    path.write_bytes(path.read_bytes().replace(b"record 1", b"record X"))
    with pytest.warns(UserWarning, match="damaged"), skipping(hl.array_records(path)) as loader:
        assert [record for batch in loader for record in batch] == [items[0], items[2]]
