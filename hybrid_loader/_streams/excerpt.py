"""A stretch of a stream that has been read, for another thread or a worker to transform."""

import collections
import dataclasses
from typing import Any


@dataclasses.dataclass
class Excerpt:
    """It stands in for the stream, which has ended if more is asked for."""

    position: int
    elements: collections.deque[Any]
    """From that position on, with None for the rows of other processes."""
    batch_size: int
    pads: bool
    needs_copies = False

    def take(self) -> Any:
        if not self.elements:
            raise StopIteration
        self.position += 1
        return self.elements.popleft()

    def close(self) -> None:
        pass
