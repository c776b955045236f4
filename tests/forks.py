"""Starts workers and scripts as forks of a server that has only done the imports.

A new interpreter spends two seconds on importing JAX and Grain, which is longer than most tests
take. A fork is still a process of its own, and gets nothing from the test but pickles, the
environment and the working folder. Tests of how a process starts or ends need a new interpreter.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
import threading
import warnings
from multiprocessing import connection, forkserver, popen_forkserver, reduction
from pathlib import Path

import jax
import pytest

from hybrid_loader._device.cpu_threads import reserve_spare_threads
from tests.helpers import environment, finish, write_script

_server_environment = {}


def start_server():
    """It returns at once, and the first fork waits for the imports."""
    _server_environment.update(os.environ)
    forkserver.set_forkserver_preload(["tests.preloaded"])
    forkserver.ensure_running()


def fork_instead_of_spawning(monkeypatch):
    """This applies to the workers of loaders, of `prepare`, of Grain and of Dask."""

    def fork(process):
        process.inheritance = _Inheritance(os.environ, [1, 2])
        return _Popen(process)

    monkeypatch.setattr(multiprocessing.context.SpawnProcess, "_Popen", staticmethod(fork))


class _Popen(popen_forkserver.Popen):
    """The server sends an exit code once. Without the lock, a second thread would make it 255."""

    _lock = threading.RLock()

    def poll(self, flag=os.WNOHANG):
        if flag != os.WNOHANG and self.returncode is None:
            connection.wait([self.sentinel])
        with self._lock:
            return super().poll()


class _Inheritance:
    """The fork that unpickles this takes on an environment, a stdout and a stderr."""

    def __init__(self, variables, outputs):
        differing = variables.items() ^ _server_environment.items()
        self.changes, self.outputs = {name: variables.get(name) for name, _ in differing}, outputs

    def __reduce__(self):
        return _inherit, (self.changes, list(map(reduction.DupFd, self.outputs)))


def _inherit(changes, outputs):
    _server_environment.update(os.environ)
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    for number, output in enumerate(outputs, 1):
        os.dup2(descriptor := output.detach(), number)
        os.close(descriptor)
    # A new interpreter would have read these variables during the imports.
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS"))
    reserve_spare_threads()


class ForkedScript:
    """Runs a script as `start_python` does, and has what `finish` needs of a `Popen`.

    The script's workers are forks too.
    """

    def __init__(self, script, *args, cwd=".", **options):
        self._outputs = [tempfile.TemporaryFile("a+") for _ in range(2)]  # noqa: SIM115
        server = vars(forkserver._forkserver)
        access = {name: server[name] for name in server if name.endswith(("address", "authkey"))}
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_run_as_main, args=[[str(x) for x in (script, *args)], cwd, access]
        )
        descriptors = [file.fileno() for file in self._outputs]
        self._process.inheritance = _Inheritance(environment(**options), descriptors)
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self, timeout):
        self._process.join(timeout)
        with self._outputs[0] as out, self._outputs[1] as err:
            out.seek(0), err.seek(0)
            texts = out.read(), err.read()
        assert self.returncode is not None, "The script hung.\n" + "".join(texts)
        return texts

    def kill(self):
        self._process.kill()


def _run_as_main(argv, cwd, access_to_server):
    # `multiprocessing` would start another server for the processes of this one.
    vars(forkserver._forkserver).update(access_to_server, ensure_running=lambda: None)
    fork_instead_of_spawning(pytest.MonkeyPatch())
    multiprocessing.set_start_method(None, force=True)
    for kind in DeprecationWarning, FutureWarning:
        warnings.filterwarnings("error", category=kind, module="__main__|hybrid_loader")
    os.chdir(cwd)
    sys.argv[:] = argv
    sys.path.insert(0, str(Path(argv[0]).parent))
    runpy.run_path(argv[0], run_name="__main__")


def run_forked(folder, body, **options):
    """`run_script`, in a fork."""
    return finish(ForkedScript(write_script(folder, body), **options))
