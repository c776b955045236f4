"""A Grain stream, which has no random access."""

import collections
import copy
import threading
from collections.abc import Iterator
from typing import Any

import grain

from hybrid_loader._host.errors import Failure
from hybrid_loader._host.reading.first_record import SEARCH_LIMIT
from hybrid_loader._host.sources import stream_state

_REMEMBERED = 64
_PEEKED = 256


class Stream:
    """A cursor in a stream, which can go back by restoring Grain's iterator state.

    One thread at a time moves the cursor. Any thread may use the bookmarks.
    """

    num_records = None
    in_memory = False

    def __init__(self, dataset: grain.IterDataset[Any]) -> None:
        self._dataset = dataset
        self._iterator: grain.DatasetIterator[Any] | None = None
        self._ended = False
        self._peeked: collections.deque[Any] = collections.deque(maxlen=_PEEKED)
        self.position = 0
        self._lock = threading.Lock()
        self._states: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._first_state: Any = None

    def file_of(self, index: int) -> None:
        return None

    def peek(self) -> Iterator[tuple[int, Any]]:
        """Numbered elements from the start, which `take` then gives without a second read."""
        self._iterator = iter(self._dataset)
        self._first_state = copy.deepcopy(self._iterator.get_state())
        for index in range(SEARCH_LIMIT):
            try:
                self._peeked.append(next(self._iterator))
            except StopIteration:
                return
            except Exception as error:
                raise Failure.of_record(error, index, None).to_error() from error
            self.position = index + 1 - len(self._peeked)
            yield index, copy.deepcopy(self._peeked[-1])

    def seek(self, position: int) -> None:
        """Moves to `position`, or to the end if that comes first."""
        start, state = self._state_before(position)
        if self._iterator is None or not start <= self.position <= position:
            self.close()
            self.position = start
            self._iterator = iter(self._dataset)
            # A dataset may shuffle anew in each `iter`, but all blocks must be of one order.
            if state is None and repr(self._iterator.get_state()) != repr(self._first_state):
                state = self._first_state
            if state is not None:
                self._iterator.set_state(copy.deepcopy(state))
        for _ in self.take(position - self.position):
            pass
        if self.position and not self._peeked and not self._ended:
            self._remember(self.position, copy.deepcopy(self._iterator.get_state()))

    def take(self, count: int) -> Iterator[Any]:
        """Up to `count` elements from the cursor on."""
        assert self._iterator is not None
        for _ in range(0 if self._ended else count):
            try:
                element = self._peeked.popleft() if self._peeked else next(self._iterator)
            except StopIteration:
                self._ended = True
                return
            self.position += 1
            yield element

    def close(self) -> None:
        """Drops the cursor. The next `seek` makes a new one."""
        iterator, self._iterator, self._ended = self._iterator, None, False
        self._peeked.clear()
        if iterator is not None:
            iterator.close()

    def bookmark(self, position: int) -> dict[str, Any]:
        """The nearest remembered place at or before `position`, ready for JSON."""
        start, state = self._state_before(position)
        return {"position": start, "state": stream_state.encode(state)}

    def restore(self, bookmark: dict[str, Any]) -> None:
        """Remembers a place that `bookmark` gave, perhaps in another process."""
        state = stream_state.decode(bookmark["state"])
        if state is None:
            return
        if set(state) != set(self._first_state):
            raise ValueError(
                f"the checkpoint's stream state has the keys {list(state)}, but this "
                f"stream's has {list(self._first_state)}. Build the same pipeline."
            )
        self._remember(bookmark["position"], state)

    def _remember(self, position: int, state: Any) -> None:
        with self._lock:
            self._states[position] = state
            self._states.move_to_end(position)
            if len(self._states) > _REMEMBERED:
                self._states.popitem(last=False)

    def _state_before(self, position: int) -> tuple[int, Any]:
        with self._lock:
            start = max((start for start in self._states if start <= position), default=0)
            return start, self._states.get(start)
