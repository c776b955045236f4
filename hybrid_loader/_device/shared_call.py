"""Sharing one call on the host among all the devices of a process."""

import dataclasses
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

_MOST_CALLS_AHEAD = 4
"""How many calls one device may be ahead of another."""
_WAIT_SECONDS = 2.0


@dataclasses.dataclass(eq=False)
class _Pending:
    key: Hashable
    result: Future[Any] = dataclasses.field(default_factory=Future)
    takers: set[int] = dataclasses.field(default_factory=set)


class SharedCall:
    """Every device runs a callback. The first one does the work, and the others share its result.

    They share an error too. A device that continued alone would wait forever, in the next
    collective, for the devices that had stopped.
    """

    def __init__(self) -> None:
        self._calls: list[_Pending] = []
        self._changed = threading.Condition()

    def __call__(self, key: Hashable, device: int, devices: int, compute: Callable[[], Any]) -> Any:
        if devices == 1:
            return compute()

        def find() -> _Pending | None:
            return next((c for c in self._calls if c.key == key and device not in c.takers), None)

        with self._changed:
            # If the other devices never arrive, their program has failed, so drop the oldest call.
            if not self._changed.wait_for(
                lambda: find() or len(self._calls) < _MOST_CALLS_AHEAD, _WAIT_SECONDS
            ):
                self._calls.pop(0)
            call = find() or _Pending(key)
            first = not call.takers
            if first:
                self._calls.append(call)
            call.takers.add(device)
            if len(call.takers) == devices:
                self._calls.remove(call)
            self._changed.notify_all()
        if first:
            try:
                call.result.set_result(compute())
            except BaseException as error:
                call.result.set_exception(error)
        return call.result.result()
