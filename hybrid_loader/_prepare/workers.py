"""Local worker processes, and sending the function and the source to any executor."""

import functools
import multiprocessing.context
import pickle
import secrets
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Self

from hybrid_loader._core import internals
from hybrid_loader._core.errors import describe
from hybrid_loader._engine.workers.worker import BOOT
from hybrid_loader._sources import pickling


class Sent:
    """A value that any executor can send, even if it holds a lambda.

    It is pickled at most once here, and a process that gets it again does not load it again.
    """

    def __init__(self, value: Any, what: str) -> None:
        self.value, self._what = value, what

    def __reduce__(self) -> tuple[Any, ...]:
        return _Received, self.pickled

    @functools.cached_property
    def pickled(self) -> tuple[str, bytes]:
        """A random token and the pickle. The token stops workers from reusing an earlier call's."""
        try:
            return secrets.token_hex(16), pickling.dumps(self.value)
        except Exception as error:
            raise TypeError(
                f"{self._what} cannot be pickled, so it cannot be sent to workers: {error}. Open "
                "files and locks on first use, or call hl.prepare with no workers."
            ) from error


class _Received:
    """Unpickles the value inside the task, since an error outside it would break a process pool."""

    def __init__(self, token: str, data: bytes) -> None:
        self._pickled = token, data

    @property
    def value(self) -> Any:
        return _load(*self._pickled)


@functools.lru_cache(maxsize=2)  # The settings, and the latest inputs.
def _load(token: str, data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise RuntimeError(
            "a worker could not load the source or fn. Install the same packages and modules "
            f"wherever workers run, or call hl.prepare with no workers.\n\n{describe(error)}"
        ) from None


class _Context(multiprocessing.context.SpawnContext):
    """Keeps the processes that it makes, which a pool offers no way to kill before Python 3.14."""

    def __init__(self) -> None:
        self.processes: list[Any] = []

    def Process(self, **arguments: Any) -> Any:  # type: ignore[override]
        self.processes.append(multiprocessing.context.SpawnProcess(**arguments))
        return self.processes[-1]


class LocalWorkers(ProcessPoolExecutor):
    """Processes that start as a loader's workers do, when there is work for them.

    They do not run the user's script again, keep off the accelerator, and die with this process.
    """

    def __init__(self, count: int) -> None:
        self._context = _Context()
        super().__init__(count, self._context)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with internals.main_script(BOOT):
            return super().submit(fn, *args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        """After an error or Ctrl-C, it does not wait for the units that are under way."""
        for process in self._context.processes if kind else ():
            if process.pid is not None:
                process.kill()
        self.shutdown(cancel_futures=True)
