"""Showing how many units are done, once the work has taken a while."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

DELAY, INTERVAL = 2.0, 30.0


@contextlib.contextmanager
def showing_progress(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of units that are done."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield _printer(total)
        return
    with tqdm(total=total, desc="hl.prepare", unit="unit", delay=DELAY) as bar:
        yield lambda done: bar.update(done - bar.n)


def _printer(total: int) -> Callable[[int], None]:
    due = time.monotonic() + DELAY

    def show(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            print(f"hl.prepare: {done}/{total} units", file=sys.stderr, flush=True)
            due = time.monotonic() + INTERVAL

    return show
