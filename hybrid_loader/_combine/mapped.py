"""A source whose records go through a function."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hybrid_loader._combine.base import Combined, Drawn, finite, parts_of
from hybrid_loader._core.errors import FILTERED
from hybrid_loader._sources.results import as_records
from hybrid_loader._sources.source import Source


class Mapped(Combined):
    def __init__(self, source: Source, fn: Callable[[Any], Any]) -> None:
        super().__init__([source], len(source))
        self._source, self._fn = source, fn

    def __repr__(self) -> str:
        name = getattr(self._fn, "__qualname__", type(self._fn).__qualname__)
        return f"mapped({self._source!r}, {name})"

    def read(self, indices: np.ndarray) -> Iterator[Any]:
        for record in as_records(self._source.read(indices), len(indices), copy=True):
            yield record if record is FILTERED else self._fn(record)

    def drawn_from(self, indices: np.ndarray) -> Iterator[Drawn]:
        yield Drawn(self._source, np.arange(len(indices)), indices)

    def parts(self) -> list[tuple[str, range]]:
        return parts_of(self._source)

    def file_of(self, index: int) -> str | None:
        return self._source.file_of(index)

    def place_of(self, index: int) -> str | None:
        return self._source.place_of(index)

    def chunk_edges(self) -> np.ndarray | None:
        return self._source.chunk_edges()

    def chunk_bytes(self) -> np.ndarray | None:
        return self._source.chunk_bytes()

    def longest_chunk(self) -> int:
        return self._source.longest_chunk()


def mapped(source: Any, fn: Callable[[Any], Any]) -> Mapped:
    """`fn(record)` for each record of a finite source, computed each time that it is read.

    Use it to tokenise before `pack`, or to give the parts of a mixture the same keys and shapes.

    >>> mapped(["a", "bcd"], len)[1]
    3
    """
    if not callable(fn):
        raise TypeError(f"hl.mapped needs a function of a record, but got {fn!r}.")
    return Mapped(finite(source, "the source of hl.mapped"), fn)
