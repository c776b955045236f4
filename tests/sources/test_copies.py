"""What the user's code gets is its own, unless it has yet to be read from a file."""

import collections
import copy
import dataclasses
import types

import h5py
import numpy as np
import pytest
from PIL import Image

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


def test_a_change_at_any_depth_of_the_original_does_not_reach_the_copy():
    rng = np.random.default_rng(0)
    for _ in range(300):
        record = leaf = copy.deepcopy(LEAVES[rng.integers(len(LEAVES))])
        for number in rng.integers(len(WRAPPERS), size=rng.integers(4)):
            record = WRAPPERS[number](record)
        before, copied = repr(record), copy_record(record)
        leaf[() if isinstance(leaf, np.ndarray) else 0] = 9
        assert repr(copied) == before != repr(record)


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
