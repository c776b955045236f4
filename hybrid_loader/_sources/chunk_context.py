"""Which cache a thread's reads use, and in which pattern they go through the chunks."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import TracebackType
from typing import Any

from hybrid_loader._core.errors import pass_on_interrupt
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._sources.chunk_cache import AccessPattern, CachedChunk, ChunkCache, ChunkWindow

Decode = Callable[[int], tuple[Any, int]]
"""Decodes the chunk with this number. Returns it, in any form but None, and its size in bytes."""
_NO_MEMORY = (
    "No record is at fault: memory ran out while a chunk was decoded. Lower chunk_memory or "
    "ChunkShuffle's window, or write smaller chunks."
)


@dataclasses.dataclass
class ChunkContext:
    """The cache and the window that a thread's reads use.

    It is thread-local, and not an argument of `read`, so that it also reaches a source that is
    wrapped in the user's own dataset.
    """

    cache: ChunkCache
    window: ChunkWindow
    parts: Sequence[AccessPattern] = ()
    """How each source of a mixture is read."""
    failures: dict[Hashable, tuple[BaseException, TracebackType | None]] = dataclasses.field(
        default_factory=dict
    )
    """The errors of damaged chunks, so that each is not decoded again for every record."""
    runs_read: dict[Hashable, range] | None = None
    """For each source, the consecutive chunks that were read last. It predicts the next ones.

    It is None in a loader's steps, where the order says which chunks come next.
    """

    @classmethod
    def in_order(cls, cache: ChunkCache, lifetime: int | None = None) -> "ChunkContext":
        """A context for sequential reads outside any batch, such as those that plan a packing."""
        window = ChunkWindow(AccessPattern(lifetime, in_order=True))
        return cls(cache, window, runs_read=None if lifetime is None else {})

    @property
    def pattern(self) -> AccessPattern:
        return self.window.pattern

    @contextlib.contextmanager
    def of(self, records: int) -> Iterator[None]:
        """Makes this the thread's current context during a read of this many records."""
        outer, _local.context = _local.context, self
        self.window.records_read += records
        try:
            yield
        finally:
            _local.context = outer
        self.cache.trim(self.window)
        if records:  # Only now is it known how much memory the open chunks take.
            self.cache.fetches.set_room(self.cache.room)

    def part(self, number: int) -> "ChunkContext":
        """The context for one source of a mixture."""
        window = self.cache.window(self.window.series, self.parts[number], number)
        return ChunkContext(self.cache, window, (), self.failures)

    def decoded(self, chunk: CachedChunk, number: int, decode: Decode) -> Any:
        """Returns the chunk's value. One thread decodes it if necessary, and the others wait."""
        if chunk.value is not None:
            return chunk.value
        if chunk.key in self.failures:
            failure, traceback = self.failures[chunk.key]
            raise failure.with_traceback(traceback)
        with chunk.decoding:
            try:
                if chunk.value is None:
                    fetched = self.cache.fetches.take(chunk.key)
                    with fetched.serving() if fetched else contextlib.nullcontext():
                        self.cache.fill(chunk, *decode(number), self.window)
            except BaseException as error:
                pass_on_interrupt(error)
                if isinstance(error, MemoryError):
                    error.add_note(_NO_MEMORY)
                self.failures[chunk.key] = error, error.__traceback__
                raise
        return chunk.value


class _Local(threading.local):
    context: ChunkContext | None = None


_local = _Local()


def current_context() -> ChunkContext | None:
    """This thread's context, or None outside a loader, as in `source[i]`."""
    return _local.context


@dataclasses.dataclass(frozen=True)
class ChunkUse:
    """A loader's cache, and the patterns in which the loader goes through the chunks."""

    cache: ChunkCache
    in_steps: AccessPattern
    in_passes: AccessPattern
    """The pattern of `map` and `reduce`."""
    in_parts: tuple[AccessPattern, ...] = ()
    """One for each source of a mixture, unless all are read at random."""

    def context(self, series: Series) -> ChunkContext:
        pattern = self.in_steps if series.purpose is Purpose.STEPS else self.in_passes
        return ChunkContext(self.cache, self.cache.window(series, pattern), self.in_parts)
