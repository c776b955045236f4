"""Noticing Ctrl-C while the main thread is inside a compiled program.

Python runs signal handlers only in the main thread, between bytecodes, but XLA runs callbacks on
its own threads. `signal.set_wakeup_fd` makes Python also write each signal's number to a pipe,
which any thread can read. A signal found there is still unhandled only if the main thread has run
no Python code since it arrived.
"""

import contextlib
import os
import signal
import threading

from hybrid_loader._core.internals import clear_in_main_thread


class _Watch:
    def __init__(self) -> None:
        self.receiver, self.sender = os.pipe()
        os.set_blocking(self.receiver, False)
        os.set_blocking(self.sender, False)
        self.lock = threading.Lock()
        self.interrupted = False

    def drain(self) -> bytes:
        numbers = b""
        with contextlib.suppress(BlockingIOError):
            while True:
                numbers += os.read(self.receiver, 4096)
        return numbers


_watch: _Watch | None = None
_main_is_blocked: set[bool] = set()
"""A flag that is not empty while the main thread has run no Python code since `check`."""


def listen() -> None:
    """Starts to record signals, unless the program or an event loop has its own wakeup pipe."""
    global _watch
    if threading.current_thread() is threading.main_thread():
        _watch = _watch or _Watch()
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            previous = signal.set_wakeup_fd(_watch.sender, warn_on_full_buffer=False)
            if previous not in (-1, _watch.sender):
                signal.set_wakeup_fd(previous)


def check() -> None:
    """Raises KeyboardInterrupt if Ctrl-C has come and the main thread cannot handle it yet."""
    watch = _watch
    if watch is None or threading.current_thread() is threading.main_thread():
        return
    with watch.lock:
        came = signal.SIGINT in watch.drain()
        if not _main_is_blocked:
            watch.interrupted = False
            _main_is_blocked.add(True)
            clear_in_main_thread(_main_is_blocked)
        elif came and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            watch.interrupted = True  # It stays set, so that other devices' callbacks raise too.
        if watch.interrupted:
            raise KeyboardInterrupt


def _forget_after_fork() -> None:
    """Detaches the pipe in a forked child, so that its signals do not reach the parent."""
    global _watch
    if _watch and (previous := signal.set_wakeup_fd(-1)) != _watch.sender:
        signal.set_wakeup_fd(previous)
    _watch = None
    _main_is_blocked.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
