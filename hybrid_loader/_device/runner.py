"""The order in which a loop outside a trace sends its blocks and dispatches its programs.

Block n + 1 is sent, then block n is dispatched, and then the loop waits for block n - 1. So at
most three blocks are on the device.
"""

import collections
import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from hybrid_loader._device.carry import Carry
from hybrid_loader._device.transfer import passing_arguments

Outputs = tuple[Carry, Any, jax.Array]
"""A block's carry, its `y`s, and a scalar to wait on, since the next block donates the carry."""


class Call(NamedTuple):
    """A program with all its arguments bound, except for the carry."""

    steps: int
    program: Callable[[Carry], Outputs]


def one_ahead(calls: Iterator[Call]) -> Iterator[Call]:
    """Yields each call only after the next call's block has been sent.

    On a GPU, a copy waits for every program that was dispatched before it. A block that is sent
    after the previous block's dispatch would therefore not overlap with that program.
    """
    current = next(calls, None)
    while current is not None:
        try:
            following = next(calls, None)
        except Exception:
            yield current  # The steps before a bad record still run.
            raise
        yield current
        current = following


class Runner:
    """Threads a carry through calls. After an error, `carry` is the result of `steps` steps."""

    def __init__(self, carry: Carry, is_only_copy: bool, bar: Any) -> None:
        self.carry, self.steps = carry, 0
        self._guard = _deferring_ctrl_c if is_only_copy else contextlib.nullcontext
        self._running: collections.deque[tuple[int, jax.Array]] = collections.deque()
        self._bar = bar

    def run(self, calls: Iterable[Call]) -> list[Any]:
        """The `y`s of each call."""
        results = []
        try:
            for steps, program in calls:
                with self._guard(), passing_arguments():
                    self.carry, ys, done = program(self.carry)
                    self.steps += steps
                results.append(ys)
                self._running.append((steps, done))
                self._wait(left=1)
        except Exception:
            self._wait(left=0)  # The steps before a bad record run to their end.
            raise
        if self._bar is not None:
            self._wait(left=0)
        return results

    def _wait(self, left: int) -> None:
        while len(self._running) > left:
            steps, done = self._running.popleft()
            jax.block_until_ready(done)
            if self._bar is not None:
                self._bar.update(steps)


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """Defers Ctrl-C, which during a dispatch would lose both the donated carry and the new one."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[tuple[Any, ...]] = []
    try:
        signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])
