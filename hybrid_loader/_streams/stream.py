"""A source that has no random access."""

import collections
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hybrid_loader._core import notices
from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._core.failures import Failure
from hybrid_loader._streams import checksums
from hybrid_loader._streams.bookmarks import MARGIN, Bookmark, Bookmarks, Origin
from hybrid_loader._streams.flat_records import Cancellable, FlatRecords
from hybrid_loader._streams.openers import Opener

_PEEKED = 256
"""The most elements that `peek` buffers."""
_RESTARTS, _FAR = 4, 1000
"""Warn after this many restarts from the beginning to reach a record at least this far in."""


class Stream:
    """A read position in a stream, which rewinds by restoring a state or by starting over.

    Only one thread at a time may use it. Within a pass, an iterable must give the same records each
    time that it is read, and checksums verify this. A Grain stream is verified only when it resumes
    from a checkpoint.
    """

    bookmarks: Bookmarks
    """Set by `peek`."""
    _origin: Origin

    def __init__(self, opener: Opener) -> None:
        self._opener, self.repeats = opener, opener.repeats
        self._iterator: Iterator[Any] | None = None
        self._ended = False
        self._peeked: collections.deque[Any] = collections.deque()
        self._origin_number = self.position = 0
        self._opened_at = 0
        """The position at which the iterator began. Above 0, it was restored from a state."""
        self._target = 0
        """The position that the latest `seek` asked for."""
        self._batch_size = 1
        self._checksum: int | None = 0
        """The checksum of the records before `position`, or None if it is unknown."""
        self._trusts_states = True
        """False once a restored state has given the wrong records."""
        self._is_unclaimed = True
        """True until the first `seek`. See `_claim`."""

    def peek(self, most: int, batch_size: int) -> Iterator[tuple[int, Any]]:
        """Yields (index, element) from the start, and buffers the elements for `read` to return."""
        self._iterator, self._batch_size = self._opener.open(0, 0, None), batch_size
        state = self._opener.state(self._iterator) if self.repeats else None
        self.bookmarks = Bookmarks(state, batch_size)
        self._origin = self.bookmarks.origin(0)
        for index in range(most):
            try:
                element = next(self._iterator)
                self._peeked.append(copy_record(element))
            except StopIteration:
                return
            except Exception as error:
                raise Failure.of_record(error, index, None).to_error() from error
            yield index, _spare_copy(self._peeked[-1])
            if len(self._peeked) == _PEEKED:
                self.read(1, None)

    def new_pass(self, epoch: int) -> int:
        """Returns the number of the origin for a new loop over the stream."""
        return 0 if self.repeats else self.bookmarks.new_origin(epoch, None)

    def epoch_of(self, origin_number: int) -> int:
        return self.bookmarks.origin(origin_number).epoch

    def salt_of(self, origin_number: int) -> int:
        """A value to xor into the device's seed, so that each pass has different random keys.

        It is needed because steps restart at 0 in each pass, and a `DeviceMap`'s key depends only
        on the seed and the step.
        """
        origin = self.bookmarks.origin(origin_number)
        return origin.epoch * 0x9E3779B97F4A7C15 % 2**64 if origin.has_own_keys else 0

    def seek(self, origin_number: int, position: int, job: Cancellable) -> bool:
        """Moves to this position. Returns False if the stream ends sooner, or on a cancel."""
        is_there = (self._origin_number, self.position) == (origin_number, position)
        if is_there and self._iterator is not None and not self._is_unclaimed:
            self._target = position
            return True
        if not is_there and not self.position % self._batch_size:
            self.remember(left_off=True)
        self._approach(origin_number, position)
        while self.position < position and not self._ended and not job.cancelled:
            self.read(self._batch_size - self.position % self._batch_size, job, may_flatten=True)
        return self.position == position

    def read(
        self, count: int, job: Cancellable | None, *, may_flatten: bool = False
    ) -> Sequence[Any]:
        """Returns copies of the next `count` elements, which must all be in one batch.

        It returns fewer if the job is cancelled or the stream ends. During a `seek`, it restarts
        from the beginning if a restored state turns out to give the wrong records.

        With `may_flatten` they may come as `FlatRecords`, which user code must never get.
        """
        if self._ended or self._iterator is None:
            return []
        elements, checksum = self._take(self._iterator, count, job, may_flatten)
        if self._checksum is not None:
            self._checksum = checksum
            if (
                elements
                and not self.position % self._batch_size
                and not self._checksum_matches(self.position, checksum)
            ):
                self.position -= 1  # The error then names the batch's last record.
                self._restart_or_raise("gave different records than")
                return []
        if len(elements) < count and not (job and job.cancelled):
            if self._has_more_records():
                self._restart_or_raise("ended sooner than")
                return []
            self._ended = True
        return elements

    def _take(
        self, iterator: Iterator[Any], count: int, job: Cancellable | None, may_flatten: bool
    ) -> tuple[Sequence[Any], int]:
        """Advances by up to `count` elements. Returns their copies, and the checksum after them."""
        upcoming: Iterable[Any] = itertools.islice(self._upcoming(iterator), count)
        flat: Sequence[Any] = ()
        others, checksum = [], self._checksum or 0
        # Copy each element before asking for the next, since a stream may reuse one array.
        try:
            if may_flatten:
                flat = FlatRecords()
                upcoming = flat.fill(iter(upcoming), job)
                checksum = flat.extend(checksum)
            for element in upcoming:
                element, checksum = checksums.copy_and_extend(checksum, element)
                others.append(element)
                if job and job.cancelled:
                    break
        finally:
            self.position += len(flat) + len(others)
        return [*flat, *others] if others else flat, checksum

    def _upcoming(self, iterator: Iterator[Any]) -> Iterator[Any]:
        # Only ever call `next` on a user's iterator, since `iter` may restart it.
        elements: Iterator[Any] = map(next, itertools.repeat(iterator))
        if not self._peeked:
            return elements
        peeked = (self._peeked.popleft() for _ in range(len(self._peeked)))
        return itertools.chain(peeked, elements)

    def _approach(self, origin_number: int, position: int) -> None:
        """Moves as close to `position` as it can without reading, and without passing it."""
        origin, self._target = self.bookmarks.origin(origin_number), position
        if self._is_unclaimed:
            self._claim(origin_number, origin)
        latest = position
        if not self.repeats:
            latest = min(position, origin.checksums.furthest) - MARGIN if self._trusts_states else 0
        elif origin.resumed and origin.resumed.position == position:
            latest -= MARGIN
        bookmark = self.bookmarks.before(origin_number, latest)
        is_on_way = (
            origin_number == self._origin_number and bookmark.position <= self.position <= position
        )
        if self._iterator is None or not is_on_way:
            self._origin_number, self._origin = origin_number, origin
            self._open(bookmark)
            self._count_restart(position)

    def remember(self, *, left_off: bool = False) -> None:
        """Bookmarks the current position, unless the iterator is ahead of it or has no state."""
        is_exact = self._iterator is not None and not self._peeked and not self._ended
        is_useful = is_exact and self.position and self._trusts_states
        if is_useful and (state := self._opener.state(self._iterator)) is not None:
            bookmark = Bookmark(self.position, state, self._checksum)
            self.bookmarks.remember(self._origin_number, bookmark, left_off=left_off)

    def close(self) -> None:
        """Drops the iterator. The next `seek` makes a new one."""
        iterator, has_ended = self._iterator, self._ended
        self._iterator, self._ended = None, False
        self._peeked.clear()
        if iterator is not None:
            self._opener.close(iterator, has_ended)

    def _claim(self, origin_number: int, origin: Origin) -> None:
        """Lets the first loop over pass 0 continue with the iterator that `peek` opened."""
        self._is_unclaimed = False
        if not (self.repeats or origin.epoch or origin.resumed or self._origin.resumed):
            self._origin.checksums, origin.checksums = origin.checksums, self._origin.checksums
            self._origin_number, self._origin = origin_number, origin

    def _count_restart(self, target: int) -> None:
        if not self.repeats and not self.position and target >= _FAR:
            self._origin.restarts += 1
            if self._origin.restarts == _RESTARTS:
                notices.warn(
                    "the stream is being read again from its start over and over, because several "
                    "loops or states are taking turns with it. Give each its own loader."
                )

    def _open(self, bookmark: Bookmark) -> None:
        self.close()
        self.position = self._opened_at = bookmark.position
        self._checksum = bookmark.checksum
        self._iterator = self._opener.open(self._origin.epoch, bookmark.position, bookmark.state)

    def _checksum_matches(self, position: int, checksum: int) -> bool:
        """Stores the checksum and returns True, unless another is known for this position."""
        origin = self._origin
        known = None if self.repeats else origin.checksums.at(position)
        if origin.resumed and origin.resumed.position == position <= self._target:
            known = origin.resumed.checksum
        # A restored state may be giving the wrong records, until it reproduces the checkpoint's
        # checksum. Store no checksums before then.
        is_unproven = self._opened_at and origin.resumed and position < origin.resumed.position
        if known in (None, checksum) and (self.repeats or not is_unproven):
            origin.checksums.put(position, checksum)
        return known in (None, checksum)

    def _has_more_records(self) -> bool:
        """True if the stream is known to have more records, so that ending here is an error."""
        origin = self._origin
        if origin.resumed and self.position < origin.resumed.position <= self._target:
            return True
        if not self.repeats and not self.position:
            raise MismatchError(
                f"pass {origin.epoch} of the stream is empty, though the first was not. The "
                "stream seems to wrap an iterator that works only once. Create a new iterator for "
                "each pass."
            )
        return not self.repeats and self.position < origin.checksums.furthest

    def _restart_or_raise(self, how: str) -> None:
        """Handles a reread that gave other records: restarts without saved states, or raises."""
        if self._opened_at and not self.repeats:
            # The saved state is incomplete. Hugging Face's, for example, omits its shuffle buffer.
            self._trusts_states = False
            if self.position < self._target:
                return self._open(Bookmark(0, None, 0))
        raise MismatchError(
            f"the stream was read again up to here, and it {how} the first time in the same pass, "
            "so continuing would lose or repeat records. Seed its shuffle and any other "
            "randomness (from set_epoch, if passes should differ), or move the randomness into a "
            "RandomMap. To resume anyway, delete ['stream']['records'] from the checkpoint."
        )


def _spare_copy(element: Any) -> Any:
    """A copy for the constructor to try the transforms on, since they may use an element up."""
    try:
        return copy.deepcopy(element)
    except TypeError as error:
        raise TypeError(
            f"an element of the stream cannot be copied ({error}), but the loader tries its "
            "transforms on a copy of the first. Yield data such as bytes, arrays or paths, and "
            "not open files or memoryviews."
        ) from None
