"""What the sources of files say of their data, which a checkpoint stores."""

import os
import pickle
import shutil

import pytest

import hybrid_loader as hl
from tests.formats.test_image_folder import write
from tests.formats.test_tar_shards import tar
from tests.helpers import write_array_record
from tests.http_server import Server

WRITERS = {
    "json_lines": lambda path, items: path.write_bytes(b"\n".join(items)),
    "tar_shards": lambda path, items: path.write_bytes(
        tar([(f"{number}.x", item) for number, item in enumerate(items)])
    ),
    "array_records": write_array_record,
}


def fingerprint(kind, paths):
    source = getattr(hl, kind)(paths)
    assert pickle.loads(pickle.dumps(source)).fingerprint() == source.fingerprint()
    return source.fingerprint()


@pytest.mark.parametrize("kind", WRITERS)
def test_it_follows_the_content_and_the_order_and_not_the_names(tmp_path, kind):
    a, b = tmp_path / "a.x", tmp_path / "b.x"
    WRITERS[kind](a, [b"1", b"2"])
    WRITERS[kind](b, [b"1", b"3"])
    assert a.stat().st_size == b.stat().st_size
    found = fingerprint(kind, [a, b])
    assert found == fingerprint(kind, [a, b]) == PINNED[kind]
    assert fingerprint(kind, [shutil.copy(a, tmp_path / "z.x"), b]) == found
    assert len({found, *(fingerprint(kind, x) for x in ([b, a], [a, a], [a]))}) == 4
    if kind != "array_records":
        with Server(tmp_path) as server:
            assert fingerprint(kind, server.url + "/{a,b}.x") == found


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_is_written_over_after_a_read_is_not_read_again(tmp_path, kind):
    WRITERS[kind](path := tmp_path / "a.x", [b"1", b"2"])
    os.utime(path, (1, 1))
    source = getattr(hl, kind)(path)
    source[0]
    WRITERS[kind](path, [b"3", b"4"])
    with pytest.raises(hl.StorageError, match=r"a\.x has changed"):
        source[1]


def test_that_of_an_image_folder_follows_its_classes_and_names(tmp_path):
    names = ["cat/é 1.jpg", "cat/x/2.jpg", "dog/3.jpg"]
    others = [names[1:], ["ant/é 1.jpg", "ant/x/2.jpg", names[2]], [*names[:2], "dog/4.jpg"]]
    found = fingerprint("image_folder", write(tmp_path / "here", names))
    assert found == PINNED["image_folder"]
    for number, other in enumerate(others):
        assert fingerprint("image_folder", write(tmp_path / str(number), other)) != found
    with Server(tmp_path) as server:
        assert fingerprint("image_folder", server.url + "/here") == found


# Stored checkpoints hold these, so they must never change.
PINNED = {
    "json_lines": "c2b729ec4ce19f529c4b0bd3273fcc95f4a37d72377c7328d822b4835550255f",
    "tar_shards": "b0e7fa8bebdc1782e26b38415cf79246b2d6698721c11ad52b15e20cc1210374",
    "array_records": "2aca0822164e89ffc7e05a12ff3eb6cc9f5b3ee224970497a9ddbce3a1e54849",
    "image_folder": "dadc271632a4efa3e0f4349924a65ae94dc683d8a61f5041c7648e7dc38952dd",
}
