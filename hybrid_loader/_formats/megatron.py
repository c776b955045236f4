"""Megatron's tokenised corpora: pairs of a `.bin` file of tokens and an `.idx` file."""

import contextlib
import functools
import hashlib
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hybrid_loader._core.copies import copy_record
from hybrid_loader._formats.file_index import CHUNK_BYTES
from hybrid_loader._formats.megatron_index import Pair, checked_pair
from hybrid_loader._sources import chunks
from hybrid_loader._sources.source import Source
from hybrid_loader._storage import errors, urls
from hybrid_loader._storage.files import LocalFile
from hybrid_loader._storage.open_files import OpenFiles
from hybrid_loader._storage.paths import Paths, expand_braces, find_local, listed

_SUFFIXES = ".idx", ".bin"
_SAMPLE_BYTES = 2**12


class Megatron(Source):
    """One array of tokens for each document. It maps each file when first read."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._pairs = pairs
        self._starts = np.cumsum([0, *(pair.documents for pair in pairs)])
        self._files = [file for pair in pairs for file in (pair.index, pair.tokens)]
        self._mappings = OpenFiles(functools.partial(_Mapping, self._files))

    def __reduce__(self) -> tuple[Any, ...]:
        return Megatron, (self._pairs,)

    def __repr__(self) -> str:
        return f"megatron({[pair.tokens.path for pair in self._pairs]!r})"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray) -> list[Any]:
        documents: list[Any] = [None] * len(indices)
        for number, places, own in chunks.split(self._starts, indices):
            ranges = self._token_ranges(number, own).tolist()
            with self._mapped(2 * number + 1) as data:
                tokens = np.frombuffer(data, self._pairs[number].dtype)
                for place, start, stop in zip(places.tolist(), *ranges, strict=True):
                    # Copy, since a view would keep the file open. A very long one stays a view.
                    documents[place] = copy_record(tokens[start:stop])
        return documents

    def lengths_of(self, indices: np.ndarray) -> np.ndarray:
        lengths = np.empty(len(indices), np.int64)
        for number, places, own in chunks.split(self._starts, indices):
            starts, stops = self._token_ranges(number, own)
            lengths[places] = stops - starts
        return lengths

    def fingerprint(self) -> str:
        return self._fingerprint

    def file_of(self, index: int) -> str:
        return self._pairs[chunks.locate(self._starts, index)[0]].tokens.path

    def place_of(self, index: int) -> str:
        return f"document {chunks.locate(self._starts, index)[1]}"

    def chunk_edges(self) -> np.ndarray:
        firsts = []
        for pair, start in zip(self._pairs, self._starts.tolist(), strict=False):
            step = max(1, CHUNK_BYTES * pair.documents // max(1, pair.tokens.size))
            firsts.append(np.arange(start, start + pair.documents, step))
        return np.concatenate([*firsts, self._starts[-1:]])

    def close(self) -> None:
        self._mappings.close()

    @functools.cached_property
    def _fingerprint(self) -> str:
        """A digest of each index and its first and last tokens. Checkpoints depend on it.

        The tokens distinguish files whose documents all have the same length.
        """
        digest = hashlib.sha256()
        for pair in (x for x in self._pairs if x.documents):
            size, sample = pair.tokens.size, min(pair.tokens.size, _SAMPLE_BYTES)
            ends = pair.tokens.read_ranges([(0, sample), (size - sample, size)])
            digest.update(b"".join([pair.digest, *ends]))
        return digest.hexdigest()

    def _token_ranges(self, number: int, documents: np.ndarray) -> np.ndarray:
        with self._mapped(2 * number) as data:
            return self._pairs[number].token_ranges(data, documents)

    @contextlib.contextmanager
    def _mapped(self, number: int) -> Iterator[Any]:
        # Reading a mapping past the end of a truncated file would kill the process.
        self._files[number].check_unchanged()
        mapping = self._mappings.take(number)
        yield mapping.data
        self._mappings.give_back(number, mapping)


class _Mapping:
    """One file, mapped. It holds a descriptor, so `OpenFiles` limits how many there are."""

    def __init__(self, files: Sequence[LocalFile], number: int) -> None:
        file = files[number]
        self.data: mmap.mmap | bytes = b""  # An empty file cannot be mapped.
        try:
            if file.size:
                with open(file.path, "rb") as opened:
                    self.data = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise errors.unreadable(file.path, error) from None


def megatron(paths: Paths) -> Megatron:
    """The documents in Megatron's `.bin` and `.idx` files, each as one array of tokens.

    The files are mapped, and not loaded. A document of several sequences comes as one array.
    `hl.pack` takes the documents' lengths from the index.

    Args:
        paths: A local path without its suffix, as Megatron takes it, or either file of a pair, a
            folder, a glob, or a list of those.
    """
    names = [name for path in listed(paths, "hl.megatron") for name in expand_braces(path)]
    files = [file for name in names for file in _find(name)]
    indexed = {file[:-4] for file in files if file.endswith(".idx")}
    prefixes = [x[:-4] for x in files if x.endswith(".idx") or x[:-4] not in indexed]
    pairs = [checked_pair(*(_file_of_pair(x, suffix) for suffix in _SUFFIXES)) for x in prefixes]
    for pair in pairs:
        if pair.dtype != pairs[0].dtype:
            raise ValueError(
                f"{pair.tokens.path} holds {pair.dtype} tokens, but {pairs[0].tokens.path} holds "
                f"{pairs[0].dtype}. If they share a vocabulary, open them apart, cast one with "
                "hl.mapped, and join them with hl.concat."
            )
    return Megatron(pairs)


def _find(name: str) -> list[str]:
    """The `.idx` and `.bin` files that one path, folder or glob stands for."""
    if urls.is_url(name):
        raise ValueError(
            f"hl.megatron maps its files, so it cannot read {urls.shown(name)}. Copy them to a "
            "local disk, or mount the bucket."
        )
    if any(os.path.lexists(name + suffix) for suffix in _SUFFIXES):
        return [os.path.abspath(name + ".idx")]
    found = {path for suffix in ("", *_SUFFIXES) for path in _matches(name + suffix)}
    if files := sorted(path for path in found if path.endswith(_SUFFIXES)):
        return files
    raise FileNotFoundError(f"no .idx or .bin file matches {name}. Check it, from {os.getcwd()}.")


def _matches(pattern: str) -> list[str]:
    try:
        return [file.path for file in find_local(pattern)]
    except FileNotFoundError as error:
        if isinstance(error, errors.MissingFileError):  # A link to nothing.
            raise
        return []


def _file_of_pair(prefix: str, suffix: str) -> LocalFile:
    if not os.path.lexists(prefix + suffix):
        raise errors.MissingFileError(
            f"{prefix}{suffix} is missing, but hl.megatron needs both the .bin and the .idx. "
            "Restore it, or leave the other file out."
        )
    return LocalFile.at(prefix + suffix)
