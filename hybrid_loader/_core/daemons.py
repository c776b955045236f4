"""Threads that run the user's code, and how they end when the program does.

Python joins ordinary threads at exit, Grain's among them, so one stuck read would keep the
process alive for good. A daemon thread is left behind, but if it comes back from C++ while
the interpreter shuts down, the process aborts. So ours are daemons, and exit gives them a
while to finish their record.
"""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Callable

_WAITING_SECONDS = 2.0
_COMPUTING_SECONDS = 10.0

_stops: dict[threading.Thread, Callable[[], None]] = {}


def start(name: str, target: Callable[[], None], stop: Callable[[], None]) -> threading.Thread:
    """Runs `target`. At exit, `stop` asks it to return."""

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
    started, seen = time.monotonic(), set()
    computing = False
    while running := dict(_stops):
        waited, cpu_before = time.monotonic() - started, time.process_time()
        if waited > (_COMPUTING_SECONDS if computing else _WAITING_SECONDS):
            return
        for thread, stop in running.items():
            stop()
            if waited > _WAITING_SECONDS / 2 and thread not in seen:
                # A record of many native calls ends at the next line of Python.
                seen.add(thread)
                ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
        next(iter(running)).join(0.2)
        computing = time.process_time() - cpu_before > 0.01


os.register_at_fork(after_in_child=_stops.clear)
