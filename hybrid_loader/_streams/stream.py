"""A source that has no random access."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

from hybrid_loader._core import notices
from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import Failure, MismatchError
from hybrid_loader._streams import digests
from hybrid_loader._streams.bookmarks import MARGIN, Bookmark, Bookmarks, Origin
from hybrid_loader._streams.openers import Opener

_PEEKED = 256
_RESTARTS, _FAR = 4, 1000
"""To read so many times from the start, up to a record so far in, draws a warning."""


class Cancellable(Protocol):
    cancelled: bool


class Stream:
    """A cursor in a stream, which goes back by restoring a state, or by starting over.

    One thread at a time moves the cursor. An iterable must give again whatever it gave in the
    same pass. Grain's streams are trusted to, except up to a checkpoint.
    """

    num_records = None
    bookmarks: Bookmarks
    """From the first `peek` on."""
    _reading: Origin

    def __init__(self, opener: Opener) -> None:
        self._opener, self.repeats = opener, opener.repeats
        self._iterator: Iterator[Any] | None = None
        self._ended = False
        self._peeked: collections.deque[Any] = collections.deque()
        self._origin = self.position = self._start = self._target = 0
        self._batch_size = 1
        self._checksum: int | None = 0
        self._trusts_states = True
        self._is_unclaimed = True

    def peek(self, most: int, batch_size: int) -> Iterator[tuple[int, Any]]:
        """Numbered elements from the start, which `read` then gives without a second read."""
        self._iterator, self._batch_size = self._opener.open(0, 0, None), batch_size
        state = self._opener.state(self._iterator) if self.repeats else None
        self.bookmarks = Bookmarks(state, batch_size)
        self._reading = self.bookmarks.origin(0)
        for index in range(most):
            try:
                element = next(self._iterator)
                self._peeked.append(copy_record(element))
            except StopIteration:
                return
            except Exception as error:
                raise Failure.of_record(error, index, None).to_error() from error
            yield index, copy.deepcopy(self._peeked[-1])
            if len(self._peeked) == _PEEKED:
                self.read(1, None)

    def new_pass(self, epoch: int) -> int:
        """The origin for a loop over it."""
        return 0 if self.repeats else self.bookmarks.new_origin(epoch, None)

    def epoch_of(self, origin: int) -> int:
        return self.bookmarks.origin(origin).epoch

    def salt_of(self, origin: int) -> int:
        """What to xor into the seed that the device has, so that each pass has its own keys there.

        Steps start at 0 in each pass, and a `DeviceMap` knows only the seed and the step.
        """
        reading = self.bookmarks.origin(origin)
        return reading.epoch * 0x9E3779B97F4A7C15 % 2**64 if reading.has_own_keys else 0

    def seek(self, origin: int, position: int, job: Cancellable) -> bool:
        """Moves the cursor to this position. False if the stream ends sooner, or on a cancel."""
        is_there = (self._origin, self.position) == (origin, position)
        if not is_there and not self.position % self._batch_size:
            self.remember(left_off=True)
        self._approach(origin, position)
        while self.position < position and not self._ended and not job.cancelled:
            self.read(self._batch_size - self.position % self._batch_size, job)
        return self.position == position

    def read(self, count: int, job: Cancellable | None) -> list[Any]:
        """Copies of the next elements, which must lie in one batch. It ends early on a cancel.

        On the way to where `seek` is to go, it may go back to the start.
        """
        if self._ended or self._iterator is None:
            return []
        # Each is copied before the next is asked for, since a stream may fill one array again.
        elements, checksum = [], self._checksum or 0
        try:
            for element in itertools.islice(self._upcoming(self._iterator), count):
                element, checksum = digests.copy_and_extend(checksum, element)
                elements.append(element)
                if job and job.cancelled:
                    break
        finally:
            self.position += len(elements)
        if self._checksum is not None:
            self._checksum = checksum
            if (
                elements
                and not self.position % self._batch_size
                and not self._agrees(self.position, checksum)
            ):
                self.position -= 1  # An error names the batch's last record.
                self._differs("has given other records")
                return []
        if len(elements) < count and not (job and job.cancelled):
            if self._should_go_on():
                self._differs("has ended sooner")
                return []
            self._ended = True
        return elements

    def _upcoming(self, iterator: Iterator[Any]) -> Iterator[Any]:
        # A user's iterator may start afresh in `iter`, so it only ever gets `next`.
        elements: Iterator[Any] = map(next, itertools.repeat(iterator))
        if not self._peeked:
            return elements
        peeked = (self._peeked.popleft() for _ in range(len(self._peeked)))
        return itertools.chain(peeked, elements)

    def _approach(self, origin: int, position: int) -> None:
        """Moves as near before `position` as it can without reading."""
        reading, self._target = self.bookmarks.origin(origin), position
        if self._is_unclaimed:
            self._claim(origin, reading)
        latest = position
        if not self.repeats:
            latest = min(position, reading.digests.furthest) - MARGIN if self._trusts_states else 0
        elif reading.resumed and reading.resumed[0] == position:
            latest -= MARGIN
        bookmark = self.bookmarks.before(origin, latest)
        is_on_way = origin == self._origin and bookmark.position <= self.position <= position
        if self._iterator is None or not is_on_way:
            self._origin, self._reading = origin, reading
            self._open(bookmark)
            self._count_restart(position)

    def remember(self, *, left_off: bool = False) -> None:
        """Bookmarks the cursor, if the iterator's state is that of the cursor."""
        is_exact = self._iterator is not None and not self._peeked and not self._ended
        is_of_use = is_exact and self.position and self._trusts_states
        if is_of_use and (state := self._opener.state(self._iterator)) is not None:
            bookmark = Bookmark(self.position, state, self._checksum)
            self.bookmarks.remember(self._origin, bookmark, left_off=left_off)

    def close(self) -> None:
        """Drops the iterator. The next `seek` makes a new one."""
        iterator, has_ended = self._iterator, self._ended
        self._iterator, self._ended = None, False
        self._peeked.clear()
        if iterator is not None:
            self._opener.close(iterator, has_ended)

    def _claim(self, origin: int, reading: Origin) -> None:
        """Whoever first reads pass 0 goes on from the constructor's reading."""
        self._is_unclaimed = False
        if not (self.repeats or reading.epoch or reading.resumed or self._reading.resumed):
            self._reading.digests, reading.digests = reading.digests, self._reading.digests
            self._origin, self._reading = origin, reading

    def _count_restart(self, target: int) -> None:
        if not self.repeats and not self.position and target >= _FAR:
            self._reading.restarts += 1
            if self._reading.restarts == _RESTARTS:
                notices.warn(
                    "the stream is being read again from its start over and over, since several "
                    "loops or states take turns in it. Give each a loader of its own."
                )

    def _open(self, bookmark: Bookmark) -> None:
        self.close()
        self.position = self._start = bookmark.position
        self._checksum = bookmark.checksum
        self._iterator = self._opener.open(self._reading.epoch, bookmark.position, bookmark.state)

    def _agrees(self, position: int, checksum: int) -> bool:
        """Notes the checksum, unless another was to come here."""
        reading = self._reading
        known = None if self.repeats else reading.digests.at(position)
        if reading.resumed and reading.resumed[0] == position <= self._target:
            known = reading.resumed[1]
        # Until a restored state has led to the checkpoint's records, it may be giving others.
        is_unproven = self._start and reading.resumed and position < reading.resumed[0]
        if known in (None, checksum) and (self.repeats or not is_unproven):
            reading.digests.put(position, checksum)
        return known in (None, checksum)

    def _should_go_on(self) -> bool:
        reading = self._reading
        if reading.resumed and self.position < reading.resumed[0] <= self._target:
            return True
        if not self.repeats and not self.position:
            raise MismatchError(
                f"pass {reading.epoch} of the stream is empty, though the first was not. It seems "
                "to wrap an iterator that works only once: make that anew for each pass."
            )
        return not self.repeats and self.position < reading.digests.furthest

    def _differs(self, how: str) -> None:
        if self._start and not self.repeats:
            # Hugging Face's state, for one, leaves out what its shuffle has buffered.
            self._trusts_states = False
            if self.position < self._target:
                return self._open(Bookmark(0, None, 0))
        raise MismatchError(
            f"read again up to here, the stream {how} than before in the same pass, so to go on "
            "would lose or repeat records. Seed its shuffle and its other randomness, by "
            "set_epoch if it has passes, or move that into a RandomMap. To resume regardless, "
            "delete ['stream']['records'] from the checkpoint."
        )
