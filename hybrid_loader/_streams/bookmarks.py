"""The origins of a stream, and the saved iterator states to which it can rewind."""

import bisect
import collections
import dataclasses
import itertools
import threading
import weakref
from typing import Any, NamedTuple, TypeAlias

from hybrid_loader._streams.checksums import Checksums

MARGIN = 8
"""A resume starts at least this many records early, to check that the stream repeats them."""
_NEWEST = 8
"""How many of the latest origins are kept even if nothing else refers to them."""
_RECENT = 64
"""How many ordinary bookmarks are kept."""
_LEFT_OFF = 4096
"""How many bookmarks are kept for positions at which a loop will continue."""

_Key: TypeAlias = tuple[int, int]
"""An origin and a position."""


class Bookmark(NamedTuple):
    """The state of a stream's iterator after `position` records."""

    position: int
    state: Any
    checksum: int | None
    """The checksum of the records before `position`, or None if the checkpoint had none."""


class ResumePoint(NamedTuple):
    """A position that a checkpoint has verified, and the checksum of the records before it."""

    position: int
    checksum: int


@dataclasses.dataclass
class Origin:
    """One reading of the stream: a pass from its start, or the records after a checkpoint."""

    epoch: int
    first_state: Any
    checksums: Checksums
    has_own_keys: bool
    """False if a `DeviceMap` must get pass 0's keys, because the checkpoint's own run used them."""
    resumed: ResumePoint | None = None
    """From the checkpoint that was restored last."""
    restarts: int = 0
    """How often the stream was started over to reach a distant record of this origin."""


class Bookmarks:
    """Saved iterator states, by origin and position. It is thread-safe.

    A new state starts in origin 0. Each loop over an iterable gets a new origin. So does each
    checkpoint from another loader, so that a wrong checkpoint affects only the run that loaded it.
    """

    def __init__(self, first_state: Any, batch_size: int) -> None:
        self._lock, self._batch_size = threading.Lock(), batch_size
        self._origins: weakref.WeakValueDictionary[int, Origin] = weakref.WeakValueDictionary()
        """An origin lives while an iterator, `_newest` or `_of_states` refers to it."""
        self._newest: collections.deque[Origin] = collections.deque(maxlen=_NEWEST)
        self._of_states: dict[int, Origin] = {}
        self._numbers = itertools.count()
        self._restored: dict[_Key, Bookmark] = {}
        self._recent: collections.OrderedDict[_Key, Bookmark] = collections.OrderedDict()
        self._left_off: collections.OrderedDict[_Key, Bookmark] = collections.OrderedDict()
        self._keys: list[_Key] = []
        """The sorted keys of `_restored`, `_recent` and `_left_off`."""
        self.keep(self.new_origin(0, first_state))

    def origin(self, number: int) -> Origin:
        if (found := self._origins.get(number)) is None:
            raise ValueError(
                "the state belongs to a pass or a checkpoint of another loader. Transfer it with "
                "that loader's save_state and this loader's load_state."
            )
        return found

    def has_origin(self, number: int | None) -> bool:
        return number in self._origins

    def keep(self, number: int) -> None:
        """Keeps an origin forever, since a `State` uses it and may be alive at any time."""
        self._of_states[number] = self.origin(number)

    def new_origin(
        self,
        epoch: int,
        first_state: Any,
        bookmark: Bookmark | None = None,
        has_own_keys: bool = True,
    ) -> int:
        """Adds an origin and returns its number. `bookmark` is kept as long as the origin is."""
        with self._lock:
            number = next(self._numbers)
            self._newest.append(
                Origin(epoch, first_state, Checksums(self._batch_size), has_own_keys)
            )
            self._origins[number] = self._newest[-1]
            for key in [x for x in self._keys if x[0] not in self._origins]:
                self._keys.remove(key)
                for table in self._tables:
                    table.pop(key, None)
            if bookmark:
                self._add(self._restored, number, bookmark)
            return number

    def before(self, origin: int, position: int) -> Bookmark:
        """The nearest bookmark at or before this position."""
        with self._lock:
            after = bisect.bisect(self._keys, (origin, position))
            if not after or (key := self._keys[after - 1])[0] != origin:
                return Bookmark(0, self.origin(origin).first_state, 0)
            return next(x[key] for x in self._tables if key in x)

    def remember(self, origin: int, bookmark: Bookmark, *, left_off: bool = False) -> None:
        """Adds a bookmark. `left_off` marks where a loop will continue, and keeps it for longer."""
        with self._lock:
            self._left_off.pop((origin, bookmark.position), None)
            table, most = (self._left_off, _LEFT_OFF) if left_off else (self._recent, _RECENT)
            self._add(table, origin, bookmark)
            table.move_to_end((origin, bookmark.position))
            if len(table) > most:
                key, _ = table.popitem(last=False)
                if not any(key in x for x in self._tables):
                    del self._keys[bisect.bisect_left(self._keys, key)]

    @property
    def _tables(self) -> tuple[dict[_Key, Bookmark], ...]:
        return self._recent, self._left_off, self._restored

    def _add(self, table: dict[_Key, Bookmark], origin: int, bookmark: Bookmark) -> None:
        table[key := (origin, bookmark.position)] = bookmark
        at = bisect.bisect_left(self._keys, key)
        if self._keys[at : at + 1] != [key]:
            self._keys.insert(at, key)
