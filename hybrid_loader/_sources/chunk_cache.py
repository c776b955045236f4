"""The decoded chunks that one loader keeps in one process, and when it lets them go."""

import collections
import dataclasses
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core import notices

DEFAULT_MEMORY = 2**30
_ENTRY_BYTES = 512


class Access(NamedTuple):
    """How an order goes through the chunks."""

    lifetime: int | None = None
    """Once so many records have been read without one of a chunk's, it is not needed again
    in this epoch. None if any chunk may be needed at any time."""
    in_order: bool = False
    rereads: bool = False
    """A chunk may be needed even after each of its records has been read."""

    @property
    def is_random(self) -> bool:
        return self.lifetime is None and not self.in_order


@dataclasses.dataclass(eq=False)
class Entry:
    taken: np.ndarray
    """Which of its records have been read, while it has a `run`."""
    value: Any = None
    nbytes: int = 0
    decoding: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    run: "Run | None" = None
    clock: int = 0


@dataclasses.dataclass(eq=False)
class Run:
    """Reads that follow one order, and the chunks that they have open."""

    access: Access
    name: Hashable = None
    """The same for the runs of one mixture's parts."""
    clock: int = 0
    """How many records it has read."""
    entries: collections.OrderedDict[Hashable, Entry] = dataclasses.field(
        default_factory=collections.OrderedDict
    )


class ChunkCache:
    """Keeps chunks for as long as their run may need them, or else as long as there is room."""

    def __init__(self, memory: int = DEFAULT_MEMORY) -> None:
        self.memory = memory
        self._lock = threading.RLock()
        self._entries: collections.OrderedDict[Hashable, Entry] = collections.OrderedDict()
        self._runs: dict[Hashable, Run] = {}
        self._nbytes = 0
        self._warned: dict[bool, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self.memory,)

    def run(self, name: Hashable, access: Access, part: int | None = None) -> Run:
        with self._lock:
            if (name, part) not in self._runs:
                kept = self._runs.items()
                self._runs = {key: run for key, run in kept if run.entries or run.name == name}
                self._runs[name, part] = Run(access, name)
            return self._runs[name, part]

    def entry(self, key: Hashable, size: int, offsets: np.ndarray, run: Run) -> Entry:
        """The entry of a chunk of `size` records, which is empty until someone decodes it."""
        with self._lock:
            entry, lifetime = self._entries.get(key), run.access.lifetime
            # A pass in order leaves alone what shuffled reads have decoded.
            adopts = lifetime is not None and (not entry or entry.run or not run.access.in_order)
            if entry is None:
                entry = self._entries[key] = Entry(np.zeros(0, bool))
            self._entries.move_to_end(key)
            if entry.run is not run and (adopts or lifetime is None):
                if entry.run:
                    del entry.run.entries[key]
                entry.run, entry.taken = (
                    run if adopts else None,
                    np.zeros(size * bool(adopts), bool),
                )
            if entry.run:
                entry.taken[offsets] = not run.access.rereads
                entry.clock, run.entries[key] = run.clock, entry
                run.entries.move_to_end(key)
            return entry

    def fill(self, key: Hashable, entry: Entry, value: Any, nbytes: int, run: Run) -> None:
        with self._lock:
            entry.value = value
            if self._entries.get(key) is entry:
                entry.nbytes = nbytes + _ENTRY_BYTES
                self._nbytes += entry.nbytes
                self._make_room(run, spared=entry)

    def trim(self, run: Run) -> None:
        """Lets go of the chunks that a run has passed, or has taken all the records of."""
        if not run.entries:
            return
        with self._lock:
            while run.entries:
                key, entry = next(iter(run.entries.items()))
                age = run.clock - entry.clock
                if not age or (age <= (run.access.lifetime or 0) and not entry.taken.all()):
                    break
                self._drop(key)
            self._make_room(run)
            runs = [x for x in self._runs.values() if x.name == run.name] if self._is_over else []
            held = sum(entry.nbytes for x in runs for entry in x.entries.values())
            if held > self.memory and not run.access.in_order:
                self._warn(
                    f"the open window of chunks takes {_size(held)}, and is held although "
                    f"chunk_memory is {_size(self.memory)}. Lower ChunkShuffle's window, write "
                    "smaller chunks, or raise chunk_memory.",
                    run,
                )

    def clear(self) -> None:
        with self._lock:
            for key in list(self._entries):
                self._drop(key)

    @property
    def _is_over(self) -> bool:
        return self._nbytes > self.memory

    def _make_room(self, run: Run, spared: Entry | None = None) -> None:
        """Drops the least recently used chunks, but none that this run has open."""
        dropped, excess = [], self._nbytes - self.memory
        for key, entry in self._entries.items():
            if excess <= 0:
                break
            is_open = entry.run and entry.run.name == run.name and not entry.taken.all()
            if entry is not spared and entry.nbytes and not is_open:
                dropped.append(key)
                excess -= entry.nbytes
        for key in dropped:
            self._drop(key)
        if dropped and run.access.is_random:
            self._warn(
                f"the data's chunks do not fit chunk_memory ({_size(self.memory)}), so random "
                "reads decode them again and again. Use shuffle=hl.ChunkShuffle(), or raise "
                "chunk_memory.",
                run,
            )

    def _drop(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._nbytes -= entry.nbytes
            if entry.run:
                del entry.run.entries[key]
                entry.run = None

    def _warn(self, message: str, run: Run) -> None:
        """In the same words each time, since the loader drops a message that it has given."""
        notices.warn(self._warned.setdefault(run.access.is_random, message))


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
