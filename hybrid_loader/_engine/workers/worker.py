"""The main process's handle on one worker process."""

import contextlib
import functools
import itertools
import os
import queue
import secrets
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from hybrid_loader._core import internals
from hybrid_loader._core.buffers import Buffers
from hybrid_loader._core.errors import describe
from hybrid_loader._engine.tasks import Assignment, Job
from hybrid_loader._engine.workers import messages
from hybrid_loader._engine.workers.child import WorkerDataset
from hybrid_loader._engine.workers.messages import Command, Report, WorkerConfig

BOOT = str(Path(__file__).with_name("boot.py"))


class Worker:
    """One Grain worker, with a thread that sends to it and one that receives from it."""

    def __init__(self, descriptor: int, config: WorkerConfig, buffers: Buffers) -> None:
        self.is_ready = False
        self.fault: str | None = None
        """Why the process has ended, or None while it runs."""
        self._buffers = buffers
        self._error: str | None = None
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._numbers, self._stopped = itertools.count(), False
        self._jobs: dict[int, tuple[Job, Assignment]] = {}
        self._prefix = f"psm_hl{secrets.token_hex(5)}_"
        with contextlib.ExitStack() as cleanup:
            folder = tempfile.TemporaryDirectory(prefix="hl-", dir=_short_temp_dir())
            address = os.path.join(cleanup.enter_context(folder), "socket")
            listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen()
            cleanup.callback(os.close, descriptor := os.dup(descriptor))
            spawned: Future[Any] = Future()
            self._sender = _thread(self._send_commands, listener, descriptor, config)
            self._receiver = _thread(self._receive_reports, address, spawned)
            self._receiver.start()
            self._process = spawned.result()
            self._handshake = cleanup.pop_all()
            self._sender.start()

    def job_count(self) -> int:
        return len(self._jobs)

    def send(self, job: Job, assignment: Assignment) -> None:
        number = next(self._numbers)
        data = messages.pickle_assignment(assignment._replace(stop=None))
        self._jobs[number] = job, assignment._replace(elements=None)
        self._commands.put(Command(number, data))
        job.on_cancel = functools.partial(self._commands.put, Command(number))
        # Another thread may have cancelled the job or stopped the worker before the job was added.
        if job.cancelled:
            job.on_cancel()
        if self._stopped:
            self.stop()

    def stop(self) -> None:
        """Tells the process to exit, and finishes its jobs with their results so far."""
        self._stopped = True
        self._commands.put(None)
        with contextlib.suppress(KeyError):
            while True:
                _, (job, _) = self._jobs.popitem()
                job.finish()

    def join(self, deadline: float) -> None:
        """Waits until `deadline` for the process to exit, and then kills it. Call `stop` first."""
        threads = {self._sender, self._receiver} - {threading.current_thread()}
        if self.is_ready and self._receiver in threads:
            self._receiver.join(max(0, deadline - time.monotonic()))
        self._process.kill()
        for thread in threads:
            thread.join(2.0)

    def _send_commands(
        self, listener: socket.socket, descriptor: int, config: WorkerConfig
    ) -> None:
        """Accepts the worker's connection, sends it the pickles' file, and then its commands."""
        with contextlib.suppress(EOFError, OSError), contextlib.ExitStack() as cleanup:
            with self._handshake:
                if listener not in wait([listener, self._process.sentinel]):
                    return
                with listener.accept()[0] as client:
                    client.setblocking(True)  # Override `socket.setdefaulttimeout`.
                    socket.send_fds(client, [b"."], [descriptor])
                    connection = cleanup.enter_context(Connection(client.detach()))
            connection.send(config)
            self._error = connection.recv()
            if self._error is None:
                self.is_ready = True
                while command := self._commands.get():
                    connection.send(command)
                connection.send(None)  # Closing is not enough: a fork may hold the socket open.

    def _receive_reports(self, address: str, spawned: Future[Any]) -> None:
        """Spawns the worker, and receives its reports until it ends.

        One thread does both, because Linux kills the worker when the thread that spawned it ends.
        """
        try:
            iterator, process = internals.start_worker(WorkerDataset(address, self._prefix), BOOT)
        except BaseException as error:
            message = f"a worker could not be started. Try num_workers=0.\n\n{describe(error)}"
            return spawned.set_exception(RuntimeError(message))
        spawned.set_result(process)
        received = 0
        try:
            while True:
                for report in next(iterator).open(self._buffers):
                    self._deliver(report)
                received += 1
        except BaseException as error:
            process.join(0.5)
            if process.exitcode is None:
                self._error = describe(error)
        process.kill()
        # Another thread may reap the process, and set its exit code a moment later.
        for _ in range(100):
            process.join()
            if process.exitcode is not None:
                break
            time.sleep(0.01)
        messages.remove_segments(self._prefix, received)
        internals.release_worker(iterator)
        if not self.is_ready and self._sender.ident:
            self._sender.join(1.0)  # The sender may be about to receive the reason.
        self.fault = self._explain(process.pid, process.exitcode or 0)
        self.stop()

    def _deliver(self, report: Report) -> None:
        if not (sent := self._jobs.get(report.number)):
            return
        job, assignment = sent
        if report.result is not None:
            job.add(report.result, report.cost)
        if report.is_done:
            self._jobs.pop(report.number, None)
            is_whole = job.reached == assignment.task.steps.stop
            job.finish(report.stop or (assignment.stop if is_whole else None))

    def _explain(self, pid: int, code: int) -> str:
        name = f"worker process {pid}"
        if self._error:
            return (
                f"{name} could not load or send the data. Define the source and transforms "
                f"in an importable module, or use num_workers=0.\n\n{self._error}"
            )
        if code >= 0:
            how = f"exited with code {code}"
        else:
            names = {number.value: number.name for number in signal.Signals}
            how = f"was killed by signal {-code} ({names.get(-code)}: {signal.strsignal(-code)})"
        hint = "It may have run out of memory" if code == -signal.SIGKILL else "Check the source"
        steps = sorted({job.reached for job, _ in list(self._jobs.values())})[:8]
        held = f" It was reading the steps {steps}." if steps else ""
        return f"{name} {how}. {hint}; asking for the batch again starts new workers.{held}"


def _thread(target: Callable[..., None], *args: Any) -> threading.Thread:
    return threading.Thread(target=target, args=args, name="hybrid-loader-worker", daemon=True)


def _short_temp_dir() -> str:
    """A temporary folder with a short name, since a socket's path is limited to about 100 bytes."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) < 70 else "/tmp"
