"""Showing how much of the work is done, once it has taken a while."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

DELAY, INTERVAL = 2.0, 30.0


@contextlib.contextmanager
def showing_progress(total: int, what: str) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number that are done. `what` is a plural, as "units"."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield _printer(total, what)
        return
    with tqdm(total=total, desc="hl.prepare", unit=f" {what}", delay=DELAY) as bar:
        yield lambda done: bar.update(done - bar.n)


def _printer(total: int, what: str) -> Callable[[int], None]:
    due = time.monotonic() + DELAY

    def show(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            print(f"hl.prepare: {done}/{total} {what}", file=sys.stderr, flush=True)
            due = time.monotonic() + INTERVAL

    return show
