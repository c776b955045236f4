"""A Grain stream, which has no random access."""

import collections
import copy
import sys
from collections.abc import Iterator
from typing import Any

import grain
import numpy as np

from hybrid_loader._host.errors import Failure
from hybrid_loader._host.sources.bookmarks import Bookmarks

_PEEKED = 256


class Stream:
    """A cursor in a stream, which goes back by restoring Grain's iterator state.

    One thread at a time moves the cursor.
    """

    num_records = None
    bookmarks: Bookmarks
    """From the first `peek` on."""

    def __init__(self, dataset: grain.IterDataset[Any]) -> None:
        self._dataset = dataset
        self._iterator: grain.DatasetIterator[Any] | None = None
        self._ended = False
        self._peeked: collections.deque[Any] = collections.deque(maxlen=_PEEKED)
        self._origin = 0
        self.position = 0

    def peek(self, most: int) -> Iterator[tuple[int, Any]]:
        """Numbered elements from the start, which `take` then gives without a second read."""
        self._iterator = iter(self._dataset)
        self.bookmarks = Bookmarks(copy.deepcopy(self._iterator.get_state()))
        for index in range(most):
            try:
                self._peeked.append(next(self._iterator))
            except StopIteration:
                return
            except Exception as error:
                raise Failure.of_record(error, index, None).to_error() from error
            self.position = index + 1 - len(self._peeked)
            yield index, copy.deepcopy(self._peeked[-1])

    def approach(self, origin: int, position: int) -> None:
        """Moves as near before `position` as it can without reading."""
        start, state = self.bookmarks.before(origin, position)
        if self._iterator and origin == self._origin and start <= self.position <= position:
            return
        self.close()
        self._origin, self.position = origin, start
        self._iterator = iter(self._dataset)
        # A dataset may shuffle anew in each `iter`, but all steps must be of one order.
        with np.printoptions(threshold=sys.maxsize):
            differs = start or repr(self._iterator.get_state()) != repr(state)
        if differs:
            self._iterator.set_state(copy.deepcopy(state))

    def is_at(self, origin: int, position: int) -> bool:
        return (self._origin, self.position) == (origin, position)

    def remember(self, *, left_off: bool = False) -> None:
        """Bookmarks the cursor, if the iterator's state is that of the cursor."""
        if self._iterator and self.position and not self._peeked and not self._ended:
            state = copy.deepcopy(self._iterator.get_state())
            self.bookmarks.remember(self._origin, self.position, state, left_off=left_off)

    def take(self) -> Any:
        """The element at the cursor. Raises StopIteration at the end."""
        if self._ended or self._iterator is None:
            raise StopIteration
        try:
            element = self._peeked.popleft() if self._peeked else next(self._iterator)
        except StopIteration:
            self._ended = True
            raise
        self.position += 1
        return element

    def close(self) -> None:
        """Drops the iterator. The next `approach` makes a new one."""
        iterator, self._iterator, self._ended = self._iterator, None, False
        self._peeked.clear()
        if iterator is not None:
            iterator.close()
