"""What every source that is made of others has in common."""

import abc
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.arguments import integer
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._formats.detection import open_source
from hybrid_loader._sources.arrays import new_array
from hybrid_loader._sources.old import Source

TRIES = 64
"""How many records are looked at for one that shows the form of all."""


class Endless:
    """What only a loader takes, and no other source."""


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A record of one of the sources that the user began with: `source[index]` reads it.

    Attributes:
        row: Which of the indices led to it, so its row in a batch.
        parts: Its key in each `mix` and `concat` on the way, the outermost first.
        index: In that source, before any `split`, `subset`, `mapped` or `pack`.
        file: The file that holds it, or None.
    """

    row: int
    parts: tuple[Any, ...]
    index: int
    file: str | None
    source: Source = dataclasses.field(repr=False, compare=False)


class MadeOf(NamedTuple):
    """The records that go into one record of a combined source."""

    source: Source
    indices: list[int]
    parts: tuple[Any, ...] = ()


class Combined(Source):
    """It can do what all of its sources can, and costs what any of them does."""

    def __init__(self, sources: Sequence[Source], num_records: int) -> None:
        self.sources, self.num_records = tuple(sources), num_records
        filled = [source for source in sources if len(source)] or sources
        self.in_memory = all(x.in_memory for x in filled)
        self.columnar = all(x.columnar for x in filled)
        self.can_gather = all(x.can_gather for x in filled)
        self.reads_batches = any(x.reads_batches for x in filled)
        self.least_read = max(x.least_read for x in filled)
        self.filters = any(x.filters for x in filled)
        self.may_mask = any(x.may_mask for x in filled)
        self.decodes_chunks = any(x.decodes_chunks for x in filled)
        self.rereads = any(x.rereads for x in filled)

    def provenance(self, indices: Any) -> list[Provenance]:
        """Where the records at these indices come from, one entry for each segment if packed.

        It takes what `Loader.indices` gives, passes over -1, and reads no record.
        """
        found: list[Provenance] = []
        for row, index in enumerate(np.ravel(indices).tolist()):
            if integer("an index", index, -1, len(self) - 1) >= 0:
                found += self._provenance(row, index, ())
        return found

    def blank(self) -> Any:
        """A first record with a null must not set the form, or the good ones would be blamed."""
        for index in range(min(len(self), TRIES) if self.columnar and self.can_gather else 0):
            try:
                self.gather(np.array([index]), new_array)
            except MismatchError:
                continue
            except Exception:
                return None  # The search for the first record reports it.
            return self[index] if index else None
        return None

    def describe(self) -> dict[str, str]:
        found = [source.describe() for source in self.sources]
        names = sorted(set().union(*found))
        return {name: digest(*(x.get(name) for x in found)) for name in names}

    def close(self) -> None:
        for source in self.sources:
            source.close()

    @abc.abstractmethod
    def _made_of(self, index: int) -> MadeOf: ...

    def _provenance(self, row: int, index: int, outer: tuple[Any, ...]) -> Iterator[Provenance]:
        source, indices, parts = self._made_of(index)
        for own in indices:
            if isinstance(source, Combined):
                yield from source._provenance(row, own, outer + parts)
            else:
                yield Provenance(row, outer + parts, own, source.file_of(own), source)


def finite(given: Any, name: str) -> Source:
    """The user's object as a source with a length. `name` is how a message speaks of it."""
    try:
        source = None if isinstance(given, Endless) else open_source(given)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    if not isinstance(source, Source) or source.num_records is None:
        raise TypeError(
            f"{name} has no length: it is a stream, an endless dataset or a mixture. Pass a finite "
            "source, and call hl.mix last."
        )
    return source


def is_ordered(values: Any) -> bool:
    """True if it can be iterated, in the order in which the user wrote it."""
    return isinstance(values, Iterable) and not isinstance(values, set | frozenset)


def digest(*values: Any) -> str:
    """The same on every platform, whatever the width of an array's integers."""
    found = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            found.update(f"{len(value)}:".encode())
            for start in range(0, len(value), 2**20):
                found.update(value[start : start + 2**20].astype("<i8").data)
        else:
            found.update(f"{value};".encode())
    return found.hexdigest()[:32]


def compact(values: np.ndarray) -> np.ndarray:
    """A read-only copy of integers that are not negative, in 32 bits if they fit."""
    kept = values.astype(np.int32 if values.max(initial=0) < 2**31 else np.int64)
    kept.flags.writeable = False
    return kept


def search(ascending: np.ndarray, values: Any, side: Any = "left") -> np.ndarray:
    """`searchsorted`, which would convert the whole array to the dtype of wider values."""
    limit = np.iinfo(ascending.dtype).max
    found = ascending.searchsorted(np.minimum(values, limit).astype(ascending.dtype), side)
    return np.where(np.greater(values, limit), len(ascending), found)
