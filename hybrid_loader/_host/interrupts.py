"""Noticing Ctrl-C while the main thread is inside a compiled program.

Python handles a signal only in the main thread, between bytecodes, and XLA runs
callbacks on threads of its own. A wakeup descriptor lets those see the signal too.
"""

import contextlib
import os
import signal
import sys
import threading

_read_end, _write_end = os.pipe()
os.set_blocking(_read_end, False)
os.set_blocking(_write_end, False)
_last_place: tuple[int, int] | None = None


def listen() -> None:
    """Has signals written to our pipe, unless an event loop has asked for them."""
    if threading.current_thread() is threading.main_thread():
        previous = signal.set_wakeup_fd(_write_end, warn_on_full_buffer=False)
        if previous not in (-1, _write_end):
            signal.set_wakeup_fd(previous)


def check() -> None:
    """Raises KeyboardInterrupt if the main thread has one that it cannot get to."""
    global _last_place
    main = threading.main_thread()
    frame = sys._current_frames().get(main.ident or 0)
    place = None if frame is None else (id(frame), frame.f_lasti)
    del frame
    stayed, _last_place = place == _last_place, place
    with contextlib.suppress(BlockingIOError):
        # If the main thread has moved since the last look, it has had the signal itself.
        pending = signal.SIGINT in os.read(_read_end, 4096) and stayed
        default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if pending and default and threading.current_thread() is not main:
            raise KeyboardInterrupt
