"""What the user's code gets is its own, unless it has yet to be read from a file."""

import collections
import copy
import dataclasses
import mmap
import types
from array import ArrayType

import h5py
import numpy as np
import pytest
from PIL import Image

import hybrid_loader as hl
from hybrid_loader._core.copies import copy_record

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    x: object


WRAPPERS = [
    lambda x: {"n": 1, "x": x},
    lambda x: [x],
    lambda x: [1, x, 2.0],
    lambda x: ("text", x),
    lambda x: Pair(x, None),
    lambda x: collections.OrderedDict(x=x),
    lambda x: collections.UserDict(x=x),
    lambda x: collections.deque([x]),
    lambda x: types.SimpleNamespace(x=x),
    lambda x: np.fromiter([x], object),
    Box,
]
LEAVES = [[1, 2], np.array(1), np.ones(2), np.ma.masked_equal([1, 2], 2), bytearray(b"ab")]
LEAVES += [ArrayType("i", [1, 2])]


def test_a_change_at_any_depth_of_the_original_does_not_reach_the_copy():
    rng = np.random.default_rng(0)
    for _ in range(300):
        record = leaf = copy.deepcopy(LEAVES[rng.integers(len(LEAVES))])
        for number in rng.integers(len(WRAPPERS), size=rng.integers(4)):
            record = WRAPPERS[number](record)
        before, copied = repr(record), copy_record(record)
        leaf[() if isinstance(leaf, np.ndarray) else 0] = 9
        assert repr(copied) == before != repr(record)


def test_views_of_a_reused_buffer_give_each_record():
    class Reader(hl.Source):
        def __len__(self):
            return 4

        def read(self, indices):
            buffer = bytearray(2)
            for buffer[0] in indices.tolist():
                yield memoryview(buffer)

    assert next(iter(hl.Loader(Reader(), 4)))[:, 0].tolist() == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="element of the stream cannot be copied"):
        hl.Loader(lambda: Reader().read(np.arange(4)), 4)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_chunked_source_has_its_own_chunks(clone):
    class Run(hl.ChunkedSource):
        first, chunk_sizes = 0, (4,)

        def read_chunk(self, number):
            return self.first + np.arange(self.chunk_sizes[number])

    original = Run()
    assert original[3] == 3
    other = clone(original)
    other.first, other.chunk_sizes = 100, (2,)
    (batch,) = hl.Loader(hl.concat([original, other]), 6)
    assert batch.tolist() == [0, 1, 2, 3, 100, 101]


def test_only_a_large_view_of_a_mapped_file_stays_a_view(tmp_path):
    large = np.zeros(2**22 + 1, np.uint8)
    large.tofile(tmp_path / "data")
    mapped = np.memmap(tmp_path / "data", np.uint8, "r")
    for array, stays in (
        (large, False),
        (mapped[1:], False),
        (mapped, True),
        (np.asarray(mapped), True),
    ):
        assert np.shares_memory(copy_record({"x": array})["x"], array) == stays


def test_lazy_handles_are_not_read(tmp_path):
    Image.new("L", (2, 2), 7).save(tmp_path / "a.png")
    with h5py.File(tmp_path / "a.h5", "w") as file, Image.open(tmp_path / "a.png") as image:
        for handle in file.create_dataset("x", (2**40,), "u1", chunks=1024), image:
            assert copy_record([handle])[0] is handle
        image.load()
        copy_record(image).putpixel((0, 0), 0)
        assert image.getpixel((0, 0)) == 7


def test_a_row_of_a_structured_array_is_copied():
    rows = np.zeros(2, [("x", "i4", 2)])
    copy_record(rows[0])["x"] += 1
    assert not rows["x"].any()


def test_tensors_are_copied():
    torch = pytest.importorskip("torch")
    record = [1, torch.ones(()), 2]
    copy_record(record)[1].zero_()
    assert record[1] == 1


@pytest.mark.parametrize("kind", ["list", "dicts", "dataclasses", "column", "concat"])
def test_a_transform_cannot_change_an_opened_image_that_a_list_keeps(tmp_path, kind):
    def brighten(record):
        image = record["x"] if isinstance(record, dict) else getattr(record, "x", record)
        image.putpixel((0, 0), image.getpixel((0, 0)) + 1)
        return np.asarray(image)

    Image.new("L", (1, 1), 7).save(tmp_path / "a.png")
    images = [Image.open(tmp_path / "a.png") for _ in range(4)]
    source = {
        "list": images,
        "dicts": [{"x": x} for x in images],
        "dataclasses": list(map(Box, images)),
        "column": {"x": images},
        "concat": hl.concat([images[:2], images[2:]]),
    }[kind]
    loader = hl.Loader(source, 4, transforms=[brighten])
    assert [batch.ravel().tolist() for _ in range(2) for batch in loader] == [[8] * 4] * 2


class Frames:
    """Fills one buffer for each record."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.buffer[:] = index
        return self.buffer


class BulkFrames(hl.Source):
    def __init__(self):
        self.buffer = np.empty((64, 2), np.uint8)

    def __len__(self):
        return 4

    def read(self, indices):
        self.buffer[: len(indices)] = indices[:, None]
        return self.buffer[: len(indices)]


REFILLED = {
    "small": lambda: Frames(np.zeros(2, np.uint8)),
    "large": lambda: Frames(np.zeros(2**22 + 1, np.uint8)),
    "shared memory": lambda: Frames(np.frombuffer(mmap.mmap(-1, 2**22 + 1), np.uint8)),
    "in bulk": BulkFrames,
    "mapped": lambda: hl.mapped(range(4), Frames(np.zeros(2, np.uint8)).__getitem__),
}


@pytest.mark.parametrize("kind", REFILLED)
@pytest.mark.parametrize("options", [{}, {"collate": np.stack}], ids=["stacked", "collated"])
def test_a_source_that_fills_one_buffer_gives_each_record_in_every_nesting(kind, options):
    source = REFILLED[kind]()
    halves = [hl.subset(source, [0, 1]), hl.subset(source, [2, 3])]
    for nested, expected in (
        (source, [0, 1, 2, 3]),
        (hl.concat(halves), [0, 1, 2, 3]),
        (hl.mapped(hl.concat(halves[::-1]), lambda x: x), [2, 3, 0, 1]),
        (hl.mix(halves, [1, 0]), [0, 1, 0, 1]),
    ):
        with hl.Loader(nested, 4, num_threads=0, cache_size=1, **options) as loader:
            assert next(loader.iterate())[0][:, -1].tolist() == expected
    size = len(source[0])
    assert hl.pack(hl.concat(halves), 2 * size, method="concat")[1]["tokens"][::size].tolist() == [
        2,
        3,
    ]


@pytest.mark.parametrize("memory", [0, 2**20])
def test_a_chunked_array_that_fills_one_buffer(memory):
    class Refilled:
        shape, dtype, chunks, buffer = (8,), np.dtype(np.int32), (2,), np.zeros(8, np.int32)

        def __getitem__(self, which):
            rows = np.arange(8)[which]
            self.buffer[: len(rows)] = rows
            return self.buffer[: len(rows)]

    for source in Refilled(), hl.windows(Refilled(), 2, 2):
        loader = hl.Loader(source, 4, num_threads=0, chunk_memory=memory, shuffle=True)
        for _ in range(2):
            assert sorted(np.concatenate(list(loader)).ravel()) == list(range(8))
