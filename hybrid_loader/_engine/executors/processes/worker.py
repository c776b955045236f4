"""The parent's handle on one worker process."""

import contextlib
import os
import secrets
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol

from hybrid_loader._core import internals
from hybrid_loader._core.errors import describe
from hybrid_loader._engine.executors.processes import messages
from hybrid_loader._engine.executors.processes.child import Results
from hybrid_loader._engine.executors.processes.messages import Result, Shorten, Start, WorkerConfig

_BOOT = str(Path(__file__).with_name("boot.py"))


class Owner(Protocol):
    """What a worker's threads call."""

    def outgoing(self, worker: "Worker") -> Iterator[Start | Shorten]:
        """What to send to a worker that is ready, until it is to stop."""

    def on_result(self, worker: "Worker", result: Result) -> None: ...

    def on_end(self, worker: "Worker", message: str) -> None: ...


class Worker:
    """One Grain worker, with a thread that sends to it and one that receives from it."""

    def __init__(self, owner: Owner, descriptor: int, config: WorkerConfig) -> None:
        self._owner = owner
        self._fault: str | None = None
        self._is_ready = False
        self._prefix = f"psm_hl{secrets.token_hex(5)}_"
        with contextlib.ExitStack() as cleanup:
            folder = tempfile.TemporaryDirectory(prefix="hl-", dir=_short_temp_dir())
            address = os.path.join(cleanup.enter_context(folder), "socket")
            listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen()
            cleanup.callback(os.close, descriptor := os.dup(descriptor))
            spawned: Future[Any] = Future()
            self._sender = _thread(self._send, listener, descriptor, config)
            self._receiver = _thread(self._receive, address, spawned)
            self._receiver.start()
            self._process = spawned.result()
            self._handshake = cleanup.pop_all()
            self._sender.start()

    def join(self, deadline: float) -> None:
        """Once `outgoing` has ended, waits for the process until `deadline`, or kills it."""
        threads = {self._sender, self._receiver} - {threading.current_thread()}
        if self._is_ready and self._receiver in threads:
            self._receiver.join(max(0, deadline - time.monotonic()))
        self._process.kill()
        for thread in threads:
            thread.join(2.0)

    def _send(self, listener: socket.socket, descriptor: int, config: WorkerConfig) -> None:
        with contextlib.suppress(EOFError, OSError), contextlib.ExitStack() as cleanup:
            with self._handshake:
                if listener not in wait([listener, self._process.sentinel]):
                    return
                with listener.accept()[0] as client:
                    client.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
                    socket.send_fds(client, [b"."], [descriptor])
                    connection = cleanup.enter_context(Connection(client.detach()))
            connection.send(config)
            self._fault = connection.recv()
            if self._fault is None:
                self._is_ready = True
                for message in self._owner.outgoing(self):
                    connection.send(message)
                connection.send(None)  # A fork of this process may hold the socket open.

    def _receive(self, address: str, spawned: Future[Any]) -> None:
        """It spawns the process too, which Linux kills when the thread that spawned it ends."""
        try:
            elements, process = internals.start_worker(Results(address, self._prefix), _BOOT)
        except BaseException as error:
            message = f"a worker could not be started. Try num_workers=0.\n\n{describe(error)}"
            return spawned.set_exception(RuntimeError(message))
        spawned.set_result(process)
        received = 0
        try:
            while True:
                self._deliver(next(elements))
                received += 1
        except BaseException as error:
            process.join(0.5)
            if process.exitcode is None:
                self._fault = describe(error)
        process.kill()
        for _ in range(100):  # Another thread may reap it, and tell its code a moment later.
            process.join()
            if process.exitcode is not None:
                break
            time.sleep(0.01)
        messages.remove_segments(self._prefix, received)
        internals.release_worker(elements)
        if not self._is_ready and self._sender.ident:
            self._sender.join(1.0)  # It may be about to learn why.
        self._owner.on_end(self, self._explain(process.pid, process.exitcode or 0))

    def _deliver(self, element: dict[str, Any]) -> None:
        for result in messages.decode(element):
            self._owner.on_result(self, result)

    def _explain(self, pid: int, code: int) -> str:
        name = f"worker process {pid}"
        if self._fault:
            return (
                f"{name} could not load or send the data. Define the source and transforms "
                f"in an importable module, or use num_workers=0.\n\n{self._fault}"
            )
        if code >= 0:
            how = f"exited with code {code}"
        else:
            names = {number.value: number.name for number in signal.Signals}
            how = f"was killed by signal {-code} ({names.get(-code)}: {signal.strsignal(-code)})"
        hint = "It may have run out of memory" if code == -signal.SIGKILL else "Check the source"
        return f"{name} {how}. {hint}; asking for the batch again starts new workers."


def _thread(target: Callable[..., None], *args: Any) -> threading.Thread:
    return threading.Thread(target=target, args=args, name="hybrid-loader-worker", daemon=True)


def _short_temp_dir() -> str:
    """A socket's path has room for about 100 bytes."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) < 70 else "/tmp"
