"""Daemon threads that run the user's code, and how they are stopped at exit.

Python joins ordinary threads at exit, including Grain's, so one stuck read would keep the process
alive forever. Python does not join a daemon thread, but the process aborts if one returns from C++
while the interpreter shuts down. So these threads are daemons, and an exit handler gives them a few
seconds to finish their current record.
"""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Callable

_WAITING_SECONDS = 2.0
"""How long the exit handler waits for the threads while the process is idle."""
_COMPUTING_SECONDS = 10.0
"""How long it waits for them while the process is using the CPU."""

_stops: dict[threading.Thread, Callable[[], None]] = {}


def start(name: str, target: Callable[[], None], stop: Callable[[], None]) -> threading.Thread:
    """Runs `target` in a daemon thread. At exit, `stop` is called to ask it to return."""

    def run() -> None:
        _stops[thread] = stop
        try:
            target()
        finally:
            _stops.pop(thread, None)

    thread = threading.Thread(target=run, name=f"hybrid-loader-{name}", daemon=True)
    thread.start()
    return thread


@atexit.register
def _end_all() -> None:
    started, interrupted = time.monotonic(), set()
    computing = False
    while running := dict(_stops):
        waited, cpu_before = time.monotonic() - started, time.process_time()
        if waited > (_COMPUTING_SECONDS if computing else _WAITING_SECONDS):
            return
        for thread, stop in running.items():
            stop()
            if waited > _WAITING_SECONDS / 2 and thread not in interrupted:
                # Raise SystemExit in the thread, to end a slow record at its next Python line.
                interrupted.add(thread)
                ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
        next(iter(running)).join(0.2)
        computing = time.process_time() - cpu_before > 0.01


os.register_at_fork(after_in_child=_stops.clear)
