"""Sharing work among the processes, on any hosts, that want the same files in one folder.

A unit of work is named for the file that it writes last, and is done once that file exists. The
result is right because `Folder.write` is whole or absent, and because a unit gives the same result
whoever does it. The claims in `claims.py` only keep a unit from being done twice.
"""

import collections
import concurrent.futures
import contextlib
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from hybrid_loader._storage.claims import Claims
from hybrid_loader._storage.folders import Folder
from hybrid_loader._storage.threads import at_once

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_random = random.SystemRandom()  # Hosts often seed the global generator alike.


def share_work(
    folder: Folder,
    units: Sequence[str],
    start: Callable[[str], Any],
    *,
    in_flight: int = 1,
    one_by_one: bool = False,
    progress: Callable[[int], None] = lambda done: None,
) -> None:
    """Returns once each of `units` is a file in `folder`, whichever process has written it.

    A process that is alone takes the units in order. One that meets another's claim goes on from a
    random place, so each does runs of neighbours. Each unit costs about five small requests.
    If a process dies, the others take over its units: at once on its own host, and after
    `claims.PATIENCE` seconds elsewhere. While work goes on, `folder` holds `claims.CLAIMS`.

    Args:
        folder: Where the results go.
        units: The name of the file that each unit writes last, with `folder.write`.
        start: `start(unit)` does the unit, or returns a `Future` that ends when it is done, as
            `lambda unit: executor.submit(work, folder, unit)` does. It is called in this thread.
            Now and then two processes do the same unit, so both must write the same result.
            The first error is raised here, and futures that have not begun are cancelled.
        in_flight: The most futures that are unfinished at a time.
        one_by_one: Claim a unit only when it can start, for a `start` that does most of the work.
        progress: It is called with the number of units that are known to be done, by anyone.
    """
    unfinished = _Unfinished(folder, units)
    progress(unfinished.done)
    if not unfinished.names:
        return
    untried = collections.deque(x for x in dict.fromkeys(units) if x in unfinished.names)
    theirs: list[str] = []
    running: dict[Future[Any], str] = {}
    pause = _FIRST_PAUSE
    with contextlib.closing(Claims(folder)) as claims, contextlib.ExitStack() as stack:
        stack.callback(lambda: [future.cancel() for future in running])
        while unfinished.names:
            count = min(in_flight - len(running), 1 if one_by_one else in_flight, len(untried))
            if chosen := [untried.popleft() for _ in range(count)]:
                mine, taken = _acquire(chosen, claims, unfinished)
                if taken and untried:
                    untried.rotate(_random.randrange(len(untried)))
                theirs += taken
                for unit in mine:
                    running[_as_future(start(unit))] = unit
                pause = _FIRST_PAUSE
            elif untried or not theirs:
                _wait(running, _LONGEST_PAUSE)  # Poll, since cancelling does not end a wait.
            else:
                _wait(running, pause * _random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
                claims.look()
                untried.extend(unit for unit in theirs if not claims.is_taken(unit))
                theirs = [unit for unit in theirs if claims.is_taken(unit)]
            ended = [future for future in running if future.done()]
            for future in ended:
                future.result()
            finished = [running.pop(future) for future in ended]
            unfinished.names.difference_update(finished)
            claims.release(finished)
            progress(unfinished.done)
        for future in running:  # A listing may show a unit's file before its future has ended.
            future.result()


class _Unfinished:
    """The units whose files have not been seen."""

    def __init__(self, folder: Folder, units: Sequence[str]) -> None:
        self._folder, self.names = folder, set(units)
        self._total = self._found = len(self.names)
        self._list_if_worthwhile()

    @property
    def done(self) -> int:
        return self._total - len(self.names)

    def among(self, units: list[str]) -> list[str]:
        """Those of the units whose files do not exist now."""
        units = [unit for unit in units if unit in self.names]
        # For a missing file, a read is one request and a lookup is two.
        starts = at_once(lambda x: self._folder.read(x, 0, 1), units, self._folder.is_remote)
        found = [unit for unit, start in zip(units, starts, strict=True) if start is not None]
        self.names.difference_update(found)
        self._found += len(found)
        self._list_if_worthwhile()
        return [unit for unit in units if unit in self.names]

    def _list_if_worthwhile(self) -> None:
        """Lists the folder once lookups have found many units done. That is at most 100 times."""
        if self._found > 8 + self._total // 100:
            self.names.difference_update(self._folder.names())
            self._found = 0


def _acquire(
    units: list[str], claims: Claims, unfinished: _Unfinished
) -> tuple[list[str], list[str]]:
    """Claims the unfinished units. Returns those that it has won, and those that others hold."""
    taken = [unit for unit in units if claims.is_taken(unit)]
    wanted = unfinished.among([unit for unit in units if not claims.is_taken(unit)])
    won = claims.take(wanted) if wanted else []
    taken += set(wanted).difference(won)
    # Another process may have finished one, and deleted its claim, since the first lookup.
    mine = unfinished.among(won)
    claims.release(set(units).difference(mine, taken))
    return mine, taken


def _as_future(result: Any) -> Future[Any]:
    if not isinstance(result, Future):
        (result := Future[None]()).set_result(None)
    return result


def _wait(running: dict[Future[Any], str], seconds: float) -> None:
    if running:
        concurrent.futures.wait(running, seconds, concurrent.futures.FIRST_COMPLETED)
    else:
        time.sleep(seconds)
