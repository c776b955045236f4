import gzip
import io
import re
import tarfile

import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._core import limits

KEYS = ["a", "./b", "v1.2/c", "deep/" * 30 + "d", "é" * 60]
MEMBERS = [
    (f"{key}.{suffix}", key.encode() * size)
    for key in KEYS
    for suffix, size in [("JPG", 700), ("seg.png", 1), ("cls", 0)]
]
SAMPLES = [
    {"__key__": key, "jpg": key.encode() * 700, "seg.png": key.encode(), "cls": b""} for key in KEYS
]


def tar(members, format=tarfile.PAX_FORMAT):
    """A member is a name and its bytes, or a name and the attributes of its header."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for attribute, value in content.items():
                    setattr(info, attribute, value)
                archive.addfile(info)
            else:
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def source_of(tmp_path, data):
    (tmp_path / "a.tar").write_bytes(data)
    len(source := hl.tar_shards(tmp_path))
    return source


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_samples_are_webdatasets(tmp_path, format, compress):
    others = [("v1.2", {"type": tarfile.DIRTYPE}), ("README", b"x"), ("__meta__/a.json", b"{}")]
    source = source_of(tmp_path, compress(tar([*others, *MEMBERS], format)))
    assert list(source) == SAMPLES
    assert [x for batch in hl.Loader(source, 2) for x in batch["jpg"]] == [
        sample["jpg"] for sample in SAMPLES
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]
    iterators = pytest.importorskip("webdataset.tariterators")
    with open(tmp_path / "a.tar", "rb") as stream:
        theirs = iterators.group_by_keys(
            iterators.tar_file_expander([{"url": "", "stream": stream}])
        )
        assert list(theirs) == [sample | {"__url__": ""} for sample in source]


def test_what_macos_adds_is_passed_over(tmp_path):
    members = [("v1.2/.DS_Store", b"x"), ("__MACOSX/a.jpg", b"x")]
    for name, data in MEMBERS:
        members += [(re.sub(r"([^/]+)$", r"._\1", name), b"fork"), (name, data)]
    assert list(source_of(tmp_path, tar(members))) == SAMPLES


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        (("c.x", {"type": tarfile.SYMTYPE, "linkname": "a.x"}), "it is a link"),
        (("c.x", {"type": tarfile.LNKTYPE, "linkname": "a.x"}), "it is a link"),
        (("c.x", {"type": tarfile.GNUTYPE_SPARSE}), "it is a link, a device or a sparse"),
        (("b.X", b""), "the sample has 'x' already"),
        (("a.y", b""), "the sample 'a' came earlier"),
        (("b.y", bytes(1000)), "its sample takes 1,512 bytes"),
    ],
    ids=range(6),
)
def test_a_bad_member_is_named(tmp_path, monkeypatch, member, cause):
    monkeypatch.setattr(limits, "RECORD_LIMIT", 1500)
    with pytest.raises(ValueError, match=re.escape(f"a.tar, member {member[0]!r}: {cause}")):
        source_of(tmp_path, tar([("a.x", b""), ("b.x", b""), member], tarfile.GNU_FORMAT))


WHOLE = tar([("a.x", b"1" * 600), ("b.x", b"2" * 600)])


def header(kind, size):
    info = tarfile.TarInfo("c.x")
    info.type, info.size = kind, size
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (tar([]), "is empty: it holds no records"),
        (tar([("README", b"")]), "holds no samples"),
        (b"<html>404</html>" * 99, "is not a tar file"),
        (WHOLE[:1536], "is cut short or damaged, in or after member 'a.x'"),
        (WHOLE[:1600], "is cut short or damaged, in or after member 'a.x'"),
        (WHOLE[:2100], "is cut short or damaged, in or after member 'b.x'"),
        (WHOLE[:1540] + b"?" + WHOLE[1541:], "is cut short or damaged, in or after member 'a.x'"),
        (WHOLE[:1536] + bytes(1536) + WHOLE, "is cut short or damaged, in or after member 'a.x'"),
        (WHOLE + b"<html>", "is cut short or damaged, at byte 10,240"),
        (WHOLE[:1536] + header(tarfile.GNUTYPE_LONGNAME, 2**40), "is cut short or damaged"),
        (WHOLE[:1536] + header(tarfile.REGTYPE, -512) + WHOLE, "is cut short or damaged"),
        (gzip.compress(WHOLE)[:-4], "is cut short or damaged"),
    ],
    ids=range(13),
)
def test_a_bad_shard_is_named(tmp_path, data, cause):
    with pytest.raises((ValueError, OSError), match=re.escape(f"{tmp_path}/a.tar {cause}")):
        source_of(tmp_path, data)


def test_a_failure_names_the_shard_and_the_sample(tmp_path):
    source = source_of(tmp_path, tar([("a.cls", b"1"), ("b.cls", b"?")]))
    with pytest.raises(hl.RecordError, match=r"a\.tar, sample 'b'"):
        list(hl.Loader(source, 2, transforms=[lambda sample: int(sample["cls"])]))


def test_the_chunks_never_change(tmp_path):
    members = [(f"{n}.x", bytes(n * 7919 % 100_000)) for n in range(200)]
    edges = source_of(tmp_path, tar(members)).chunk_edges()
    np.testing.assert_array_equal(edges, np.int64([0, 86, 168, 200]), strict=True)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_joined_and_empty_shards_give_the_samples_of_their_parts(tmp_path, compress):
    unpadded = tar([("a.y", b"3")])[:2048]
    (tmp_path / "0.tar").write_bytes(compress(tar([])))
    source = source_of(tmp_path, b"".join(map(compress, [WHOLE, unpadded, WHOLE])))
    both = [{"__key__": "a", "x": b"1" * 600}, {"__key__": "b", "x": b"2" * 600}]
    assert list(source) == [*both, {"__key__": "a", "y": b"3"}, *both]


def test_a_failure_says_when_dots_have_made_one_sample_of_many_images(tmp_path):
    source = source_of(tmp_path, tar([(f"cam.{n}.jpg", b"") for n in range(50)]))
    assert len(source) == 1
    with pytest.raises(hl.RecordError, match=r"50 fields that end in \.jpg.*first dot"):
        hl.Loader(source, 1, transforms=[lambda sample: sample["jpg"]])
