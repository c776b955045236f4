"""Megatron's `.idx` files: checking one against its `.bin`, and finding documents with it.

The layout is that of `megatron/core/datasets/indexed_dataset.py` in Megatron-LM, little-endian:

    9 bytes     "MMIDIDX" and two NULs
    uint64      the version, 1
    uint8       the code of the tokens' dtype
    uint64      S, the number of sequences
    uint64      D, the number of documents plus one
    int32[S]    the tokens in each sequence
    int64[S]    where each sequence starts in the `.bin`, in bytes
    int64[D]    the first sequence of each document, and then S
    int8[S]     the mode of each sequence, only in multimodal data

The `.bin` holds the sequences end to end, and nothing else.
"""

import dataclasses
import hashlib
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._storage import errors
from hybrid_loader._storage.files import LocalFile

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_AT_ONCE = 2**18


@dataclasses.dataclass(frozen=True)
class Pair:
    """An `.idx` and its `.bin`, which have been found to agree."""

    index: LocalFile
    tokens: LocalFile
    dtype: np.dtype
    sequences: int
    documents: int
    digest: bytes
    """A digest of the index's content. Checkpoints depend on it."""

    def token_ranges(self, index: Any, documents: np.ndarray) -> np.ndarray:
        """Two rows: where each document's tokens start, and end. `index` is the `.idx`'s bytes."""
        count = self.sequences
        if not count:
            return np.zeros((2, len(documents)), np.int64)
        # The tables are not aligned, so `take` would copy a whole one. Indexing does not.
        offsets = np.frombuffer(index, "<i8", count, _HEADER.size + 4 * count)
        firsts = np.frombuffer(index, "<i8", self.documents + 1, _HEADER.size + 12 * count)
        sequences = firsts[np.stack([documents, documents + 1])]
        found = np.where(sequences < count, offsets[sequences.clip(0, count - 1)], self.tokens.size)
        return found // self.dtype.itemsize


def checked_pair(index: LocalFile, tokens: LocalFile) -> Pair:
    """Reads the index once, a block at a time, and no token."""
    header = index.read(0, min(index.size, _HEADER.size))
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise ValueError(
            f"{index.path} starts with {header[: len(_MAGIC)]!r}, but the index of a Megatron "
            f"dataset starts with {_MAGIC!r}. Pass only the files that Megatron's tools wrote."
        )
    if len(header) < _HEADER.size:
        raise errors.damaged(index.path, f"it has only {index.size} bytes")
    _, version, code, count, edges = _HEADER.unpack(header)
    if version != 1 or code not in _DTYPES:
        raise ValueError(
            f"{index.path} has the version {version} and the dtype code {code}, but hl.megatron "
            "reads version 1 with the codes 1 to 8. Write it again with Megatron-LM."
        )
    size = _HEADER.size + 12 * count + 8 * edges
    if index.size not in (size, size + count):
        finding = f"its header promises {size:,} bytes, but it has {index.size:,}"
        raise errors.damaged(index.path, finding)
    dtype, digest = np.dtype(_DTYPES[code]), hashlib.sha256(header)
    expected = _check_sequences(index, count, dtype.itemsize, digest)
    _check_documents(index, count, edges, digest)
    if tokens.size != expected:
        raise OSError(
            f"{tokens.path} has {tokens.size:,} bytes, but {index.path} describes {expected:,}. "
            "The .bin is cut short, or the two do not belong together. Copy or write both again."
        )
    return Pair(index, tokens, dtype, count, edges - 1, digest.digest())


def _check_sequences(index: LocalFile, count: int, itemsize: int, digest: Any) -> int:
    """Returns the size that the `.bin` must have."""
    end = 0
    all_lengths = _blocks(index, _HEADER.size, count, np.dtype("<i4"))
    all_offsets = _blocks(index, _HEADER.size + 4 * count, count, np.dtype("<i8"))
    for lengths, offsets in zip(all_lengths, all_offsets, strict=True):
        sizes = lengths * np.int64(itemsize)
        ends = end + sizes.cumsum()
        if lengths.min() < 0 or not np.array_equal(offsets, ends - sizes):
            raise errors.damaged(index.path, "its sequences' offsets disagree with their lengths")
        end = int(ends[-1])
        digest.update(lengths)
    return end


def _check_documents(index: LocalFile, count: int, edges: int, digest: Any) -> None:
    last = None
    for firsts in _blocks(index, _HEADER.size + 12 * count, edges, np.dtype("<i8")):
        if (firsts[0] != 0 if last is None else firsts[0] < last) or (np.diff(firsts) < 0).any():
            raise errors.damaged(index.path, "its documents are not in order")
        last = int(firsts[-1])
        digest.update(firsts)
    if last != count:
        raise OSError(
            f"{index.path} has {count:,} sequences, but its documents hold {last or 0:,}. It is "
            "damaged, or its writer did not call end_document. Copy or write it again."
        )


def _blocks(index: LocalFile, offset: int, count: int, dtype: np.dtype) -> Iterator[np.ndarray]:
    end, step = offset + count * dtype.itemsize, _AT_ONCE * dtype.itemsize
    for start in range(offset, end, step):
        yield np.frombuffer(index.read(start, min(start + step, end)), dtype)
