"""Noticing Ctrl-C while the main thread is inside a compiled program.

Python handles a signal only in the main thread, between bytecodes, and XLA runs
callbacks on threads of its own. The signal's number lies in a socket from when it comes
until the main thread gets to it, and any thread can look there.
"""

import contextlib
import signal
import socket
import threading
from types import FrameType

_receiver, _sender = socket.socketpair()
_receiver.setblocking(False)
_sender.setblocking(False)


def listen() -> None:
    """Has no effect if the program or an event loop handles signals in its own way."""
    if threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        previous = signal.set_wakeup_fd(_sender.fileno(), warn_on_full_buffer=False)
        if previous in (-1, _sender.fileno()):
            _drain()
            signal.signal(signal.SIGINT, _handle)
        else:
            signal.set_wakeup_fd(previous)


def check() -> None:
    """Raises KeyboardInterrupt if the main thread has one that it has not got to."""
    if threading.current_thread() is threading.main_thread():
        return
    with contextlib.suppress(BlockingIOError):
        came = signal.SIGINT in _receiver.recv(4096, socket.MSG_PEEK)
        if came and signal.getsignal(signal.SIGINT) is _handle:
            raise KeyboardInterrupt


def _handle(number: int, frame: FrameType | None) -> None:
    _drain()
    signal.default_int_handler(number, frame)


def _drain() -> None:
    with contextlib.suppress(BlockingIOError):
        while _receiver.recv(4096):
            pass
