"""Reading a part from a Grain stream, which has no random access."""

import collections
import copy
import json
import threading
from collections.abc import Iterator
from typing import Any

import grain
import numpy as np

from hybrid_loader._host.block import Part, Task
from hybrid_loader._host.builder import PartBuilder, Recipe, Wanted
from hybrid_loader._host.errors import Failure
from hybrid_loader._host.probe import SEARCH_LIMIT
from hybrid_loader._order.schedule import Order

_REMEMBERED = 64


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
        self._peeked: collections.deque[Any] = collections.deque()
        self.position = 0
        self._lock = threading.Lock()
        self._states: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._state_keys: list[str] = []

    def file_of(self, index: int) -> None:
        return None

    def peek(self) -> Iterator[tuple[int, Any]]:
        """Numbered elements from the start, which `take` then gives without a second read."""
        self._iterator = iter(self._dataset)
        self._state_keys = sorted(self._iterator.get_state())
        for index in range(SEARCH_LIMIT):
            try:
                self._peeked.append(next(self._iterator))
            except StopIteration:
                return
            except Exception as error:
                raise Failure.of_record(error, index, None).to_error() from error
            yield index, copy.deepcopy(self._peeked[-1])

    def seek(self, position: int) -> None:
        """Moves to `position`, or to the end if that comes first."""
        start, state = self._state_before(position)
        if self._iterator is None or not start <= self.position <= position:
            self.close()
            self.position = start
            self._iterator = iter(self._dataset)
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
        text = json.dumps(state, default=lambda value: value.tolist())
        return {"position": start, "state": json.loads(text)}

    def restore(self, bookmark: dict[str, Any]) -> None:
        """Remembers a place that `bookmark` gave, perhaps in another process."""
        state = bookmark["state"]
        if state is None:
            return
        if sorted(state) != self._state_keys:
            raise ValueError(
                f"the checkpoint's stream state has the keys {sorted(state)}, but this "
                f"stream's has {self._state_keys}. Build the pipeline that it was saved from."
            )
        self._remember(bookmark["position"], copy.deepcopy(state))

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


class StreamReader:
    """Reads whole blocks of the global stream, and keeps this process's rows."""

    def __init__(self, stream: Stream, order: Order, recipe: Recipe) -> None:
        self._stream = stream
        self._order = order
        self._recipe = recipe
        self._rows = recipe.slot_rows.astype(np.intp)

    def read(self, task: Task) -> Part:
        stream, per_step = self._stream, self._order.batch_size
        builder = PartBuilder(self._recipe, task, stream.file_of)
        start, steps = task.step * per_step, task.last // len(self._rows)
        indices = (start + np.arange(steps)[:, None] * per_step + self._rows).reshape(-1)
        broken: list[BaseException] = []

        def read(wanted: list[int]) -> Iterator[Any]:
            try:
                for index in () if broken else wanted:
                    if index != stream.position:
                        collections.deque(stream.take(index - stream.position), 0)
                    yield from stream.take(1)
            except GeneratorExit:
                raise
            except BaseException as error:
                broken.append(error)

        try:
            stream.seek(start)
        except BaseException as error:
            broken.append(error)
        counters = np.zeros_like(indices), indices
        builder.add_records(Wanted(np.arange(len(indices)), indices, counters), read)
        # Every process must see the end, or a fault, whoever's row it falls in.
        stop = start + steps * per_step
        if not builder.part.failure and stream.position < stop:
            collections.deque(read([stop - 1]), 0)

        whole_steps, extra = divmod(max(stream.position - start, 0), per_step)
        if broken:
            # An iterator that has raised cannot be trusted to go on from the right place.
            index = stream.position
            stream.close()
            builder.fail(whole_steps * len(self._rows), index, broken[0])
        elif not builder.part.failure and stream.position < stop:
            keep_short = bool(extra) and self._order.remainder == "pad"
            builder.end_at((whole_steps + keep_short) * len(self._rows))
        return builder.finish()

    def close(self) -> None:
        self._stream.close()
