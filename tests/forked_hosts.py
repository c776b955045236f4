"""Real processes to kill, forked from one that has no threads."""

import collections
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from tests.forks import run_forked
from tests.helpers import eventually


def run_in_script(function, *arguments):
    """Calls `function` in a new process, which has no threads and so may fork."""
    code = f"from {function.__module__} import {function.__name__} as run; run(*{arguments!r})"
    with tempfile.TemporaryDirectory() as folder:
        run_forked(Path(folder), code)


@contextlib.contextmanager
def forked(function, *arguments, host=None):
    """A process that calls `function`. With `host`, it seems to be on another machine."""

    def run():
        if host:
            socket.gethostname = lambda: host
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run)
    sys.stdout.flush()
    process.start()
    try:
        yield process
    finally:
        kill(process)


def kill(process):
    if process.is_alive():
        os.kill(process.pid, signal.SIGKILL)
    process.join()


def succeeds(process):
    process.join(120)
    return process.exitcode == 0


class Log:
    """What several processes have begun to do."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.write_text("")

    def add(self, name):
        with self.path.open("a") as file:
            file.write(f"{name}\n")

    def add_and_hang(self, name):
        self.add(name)
        time.sleep(600)

    def names(self):
        return self.path.read_text().split()

    def counts(self):
        return collections.Counter(self.names())

    def wait_for(self, count):
        eventually(lambda: len(self.names()) >= count, 120)
