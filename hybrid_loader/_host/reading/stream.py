"""Reading a part from a stream."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._host.reading.indices import Wanted
from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.rows import PartBuilder
from hybrid_loader._host.reading.task import Part, Task
from hybrid_loader._host.sources.stream import Stream
from hybrid_loader._order.base import Order


class StreamReader:
    """Reads whole blocks of the global stream, and keeps this process's rows."""

    def __init__(self, stream: Stream, order: Order, plan: ReadPlan, pads: bool) -> None:
        self._pads = pads
        self._stream = stream
        self._order = order
        self._plan = plan
        self._rows = plan.slot_rows.astype(np.intp)

    def read(self, task: Task) -> Part:
        stream, per_step = self._stream, self._order.batch_size
        builder = PartBuilder(self._plan, task, stream.file_of)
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
            keep_short = bool(extra) and self._pads
            builder.end_at((whole_steps + keep_short) * len(self._rows))
        return builder.finish()

    def close(self) -> None:
        self._stream.close()
