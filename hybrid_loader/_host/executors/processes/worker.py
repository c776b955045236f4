"""The parent's handle on one worker process."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import grain

from hybrid_loader._host.errors import describe
from hybrid_loader._host.executors.processes.child import Served, WorkerConfig
from hybrid_loader._host.executors.processes.messages import unseal
from hybrid_loader._host.reading.task import Part, Task

_spawning = threading.Lock()


class Worker:
    """One Grain worker. Its threads call back when it is ready, delivers or ends."""

    def __init__(
        self,
        descriptor: int,
        briefing: WorkerConfig,
        on_ready: Callable[["Worker"], None],
        on_part: Callable[["Worker", int, Part], None],
        on_end: Callable[["Worker", str], None],
    ) -> None:
        self._on_ready, self._on_part, self._on_end = on_ready, on_part, on_end
        self._connection: Connection | None = None
        self._lock = threading.RLock()  # The garbage collector may call `stop` anywhere.
        self._stopping = False
        self._fault: str | None = None
        folder = tempfile.TemporaryDirectory(prefix="hl-", dir=_short_temp_dir())
        address = os.path.join(folder.name, "socket")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(address)
        listener.listen()
        self._pump = _thread(self._receive, address)
        self._watcher = _thread(self._watch, folder, listener, os.dup(descriptor), briefing)
        self._process: Any = None
        with _spawning, _main_module_replaced():
            self._process = self._spawn()
        self._watcher.start()

    def _spawn(self) -> Any:
        """Grain starts the process in a thread of its own, and does not hand it over."""
        before = set(multiprocessing.active_children())
        self._pump.start()
        while self._pump.is_alive():
            for child in set(multiprocessing.active_children()) - before:
                if child.name.startswith("grain"):
                    return child
            time.sleep(0.001)
        raise RuntimeError(f"a worker could not be started. Try num_workers=0.\n\n{self._fault}")

    def send(self, number: int, task: Task) -> None:
        with self._lock, contextlib.suppress(OSError):  # The watcher reports a death.
            if self._connection:
                self._connection.send((number, task._replace(into=None)))

    def stop(self) -> None:
        """Hangs up, upon which the worker hands over what it holds and exits."""
        with self._lock:
            self._stopping = True
            connection, self._connection = self._connection, None
        if connection:
            connection.close()
        else:
            self._process.kill()  # It has read nothing yet.

    def join(self, deadline: float) -> None:
        """Waits for the process until `deadline`, kills it if need be, and cleans up."""
        threads = {self._watcher, self._pump} - {threading.current_thread()}
        for patience in max(0, deadline - time.monotonic()), 2.0:
            if self._watcher in threads:
                self._watcher.join(patience)
            self._process.kill()
        if self._pump in threads:
            self._pump.join(2.0)

    def _receive(self, address: str) -> None:
        try:
            options = grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=1)
            with contextlib.closing(iter(Served(address).mp_prefetch(options))) as envelopes:
                for envelope in envelopes:
                    self._on_part(self, *unseal(envelope))
        except Exception as error:
            if self._process is None or self._process.is_alive():
                self._fault = describe(error)
            if self._process is not None:
                self._process.kill()

    def _watch(
        self,
        folder: tempfile.TemporaryDirectory[str],
        listener: socket.socket,
        descriptor: int,
        briefing: WorkerConfig,
    ) -> None:
        process = self._process
        with contextlib.suppress(EOFError, OSError), contextlib.ExitStack() as starting:
            starting.callback(os.close, descriptor)
            with folder, listener:
                if listener not in wait([listener, process.sentinel]):
                    raise EOFError
                connection = starting.enter_context(Connection(listener.accept()[0].detach()))
            reduction.send_handle(connection, descriptor, process.pid)
            connection.send(briefing)
            self._fault = connection.recv()
            with self._lock:
                if self._fault is None and not self._stopping:
                    self._connection = Connection(os.dup(connection.fileno()))
            if self._connection:
                self._on_ready(self)
        # The sentinel alone would miss the death of a worker that has forked.
        while process.exitcode is None:
            if wait([process.sentinel], 0.5):
                time.sleep(0.001)
        code = process.exitcode
        # Grain takes an exit code of 0 for a sign of life, and would poll for good.
        process._popen.returncode = code or 1
        self._on_end(self, self._explain(code))

    def _explain(self, code: int) -> str:
        name = f"worker process {self._process.pid}"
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


@contextlib.contextmanager
def _main_module_replaced() -> Iterator[None]:
    """Has `multiprocessing` run `boot.py` in new processes, and not the user's script."""
    main = sys.modules["__main__"]
    stand_in = types.ModuleType("__main__")
    stand_in.__file__ = str(Path(__file__).with_name("boot.py"))
    # Other threads, and their pickles, still find all else in it.
    stand_in.__dict__["__getattr__"] = lambda name: getattr(main, name)
    sys.modules["__main__"] = stand_in
    try:
        yield
    finally:
        sys.modules["__main__"] = main
