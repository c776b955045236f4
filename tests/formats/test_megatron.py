"""hl.megatron, against the documents that were written."""

import os
import pickle
import resource
import shutil
import struct
import tracemalloc

import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._formats import megatron_index
from tests.formats.megatron_files import CODES, write_pair

DOCUMENTS = [[[1, 2, 3]], [[4], [5, 6], [], [7]], [], [[]], [[8, 9]], []]
JOINED = [[1, 2, 3], [4, 5, 6, 7], [], [], [8, 9], []]


def tokens_in(source):
    return [x.tolist() for x in source.__getitems__(range(len(source)))]


@pytest.mark.parametrize("modes", [False, True])
@pytest.mark.parametrize("kind", CODES)
def test_a_document_is_its_sequences_joined(tmp_path, kind, modes):
    source = hl.megatron(write_pair(tmp_path / "a", DOCUMENTS, kind, modes))
    assert tokens_in(source) == JOINED and source[0].dtype == np.dtype(kind)
    assert source.lengths_of(np.arange(6)).tolist() == list(map(len, JOINED))


def test_any_documents_come_from_any_files_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(megatron_index, "_AT_ONCE", 7)
    rng, joined = np.random.default_rng(0), []
    for number, count in enumerate([30, 0, 1, 50]):
        documents = [
            [rng.integers(2**16, size=size).tolist() for size in rng.integers(6, size=sequences)]
            for sequences in rng.integers(4, size=count)
        ]
        write_pair(tmp_path / str(number), documents)
        joined += [[token for x in document for token in x] for document in documents]
    write_pair(tmp_path / "4", [[], []])
    source, joined = pickle.loads(pickle.dumps(hl.megatron(tmp_path))), [*joined, [], []]
    indices = rng.integers(len(joined), size=500)
    assert [x.tolist() for x in source.read(indices)] == [joined[x] for x in indices]
    assert (source.file_of(32), source.place_of(32)) == (str(tmp_path / "3.bin"), "document 1")
    assert source.chunk_edges().tolist() == [0, 30, 31, 81, 83]


def test_each_way_to_name_the_files_reads_each_pair_once(tmp_path, monkeypatch):
    (tmp_path / "web/a_text").mkdir(parents=True)  # A prefix counts before a folder of its name.
    write_pair(tmp_path / "web/a_text", [[[1]]])
    write_pair(tmp_path / "web/b.v2_text", [[[2]]])
    (tmp_path / "web/tokenizer.json").touch()
    monkeypatch.chdir(tmp_path)
    for paths in [
        *("web", "w*", "web/*", "web/*_text", "web/*.idx", "web/*.bin", "web/{a,b.v2}_text"),
        ["web/a_text", "web/b.v2_text.bin"],
        sorted(tmp_path.glob("web/*_text.*")),
    ]:
        assert tokens_in(hl.megatron(paths)) == [[1], [2]], paths
    assert tokens_in(hl.megatron(["web/b.v2_text", "web/a_text"] * 2)) == [[2], [1]] * 2


def test_pack_plans_from_the_index_and_nothing_is_loaded(tmp_path):
    """The .bin is a hole of 2 GiB."""
    count, size = 2**8, 2**22
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES["H"], count, count + 1)
    tables = np.full(count, size, "<i4"), np.arange(count) * size * 2, np.arange(count + 1)
    (tmp_path / "a.idx").write_bytes(header + b"".join(x.tobytes() for x in tables))
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(count * size * 2)
    tracemalloc.start()
    try:
        source = hl.megatron(tmp_path)
        read, asked = source.read, []
        source.read = lambda indices: asked.extend(indices) or read(indices)
        packed = hl.pack(source, 1024)
        assert len(packed) == count * size // 1024 and asked == [0]  # That one shows the dtype.
        assert packed[-1]["positions"][-1] == 1023
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()
    assert len(pickle.dumps(source.__reduce__())) < 2000


def test_a_transform_may_change_a_document(tmp_path):
    source = hl.megatron(write_pair(tmp_path / "a", [[[1, 2]]] * 2))
    loader = hl.Loader(source, 2, transforms=[lambda x: np.add(x, 1, out=x)])
    assert [next(iter(loader)).tolist() for _ in range(2)] == [[[2, 3]] * 2] * 2


def test_more_files_than_descriptors_can_be_shuffled(tmp_path):
    for number in range(150):
        write_pair(tmp_path / f"{number:03}", [[[number]]] * 2)
    source, limits = hl.megatron(tmp_path), resource.getrlimit(resource.RLIMIT_NOFILE)
    before, indices = len(os.listdir("/dev/fd")), np.random.default_rng(0).permutation(300)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * before + 50, limits[1]))
    try:
        assert np.concatenate(source.read(indices)).tolist() == (indices // 2).tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        source.close()


@pytest.mark.parametrize("suffix", [".idx", ".bin"])
def test_a_file_that_is_cut_anywhere_or_missing_is_named(tmp_path, suffix):
    write_pair(tmp_path / "a", DOCUMENTS)
    source, path = hl.megatron(write_pair(tmp_path / "b", DOCUMENTS)), tmp_path / f"b{suffix}"
    whole = path.read_bytes()
    assert source[0].tolist() == [1, 2, 3]
    for data in [whole + b"\0\0", *(whole[:size] for size in range(len(whole)))]:
        path.write_bytes(data)
        with pytest.raises(OSError, match=rf"^\S+b\{suffix} .*cut short"):
            hl.megatron(tmp_path)
        with pytest.raises(hl.StorageError, match=rf"b\{suffix} has changed"):
            source[0]
    path.unlink()
    for paths in tmp_path, tmp_path / "b":
        with pytest.raises(FileNotFoundError, match=rf"b\{suffix} is missing"):
            hl.megatron(paths)


@pytest.mark.parametrize(
    ("place", "data", "message"),
    [
        (0, b"TNTIDX", "starts with b'TNTIDX"),
        (9, b"\2", "has the version 2"),
        (17, b"\x09", "the dtype code 9"),
        (17, b"\4", "offsets disagree"),
        (18, b"\xff" * 8, "its header promises"),
        (34, struct.pack("<i", -3), "offsets disagree"),
        (34 + 4 * 6, b"\1", "describes 16"),
        (34 + 12 * 7, b"\1", "not in order"),
        (34 + 12 * 7 + 8, b"\6", "not in order"),
        (34 + 12 * 7 + 8 * 5, struct.pack("<2q", 6, 6), "7 sequences, but its documents hold 6"),
    ],
)
def test_a_damaged_index_is_named(tmp_path, place, data, message):
    write_pair(tmp_path / "a", DOCUMENTS)
    with open(tmp_path / "a.idx", "r+b") as file:
        file.seek(place)
        file.write(data)
    with pytest.raises((OSError, ValueError), match=rf"a\.idx .*{message}|{message}.*a\.idx"):
        hl.megatron(tmp_path)


def test_wrong_paths_and_mixed_dtypes_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no \.idx or \.bin file matches .*nothing"):
        hl.megatron(tmp_path / "nothing")
    with pytest.raises(ValueError, match="cannot read memory://corpus"):
        hl.megatron("memory://corpus")
    pairs = [write_pair(tmp_path / name, DOCUMENTS, kind) for name, kind in ("aH", "bi")]
    with pytest.raises(ValueError, match=r"b\.bin holds int32 tokens, but .*a\.bin holds uint16"):
        hl.megatron(pairs)


def test_a_checkpoint_follows_the_content_and_not_the_names(tmp_path):
    (tmp_path / "here").mkdir()
    first, second = (write_pair(tmp_path / f"here/{x}", [[[x, x]]] * 2) for x in (1, 2))
    saved = hl.Loader(hl.pack(hl.megatron([first, second]), 4), 1).iterate().get_state()
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there")
    hl.Loader(hl.pack(hl.megatron(moved), 4), 1).load_state(saved)
    with pytest.raises(ValueError, match="other data"):
        hl.Loader(hl.pack(hl.megatron([second, first]), 4), 1).load_state(saved)
