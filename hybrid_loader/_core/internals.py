"""All the code that relies on undocumented behaviour of Grain, Hugging Face, xarray or Python.

`pyproject.toml` allows only the Grain releases that pass the tests of these functions.
"""

import contextlib
import ctypes
import importlib.metadata
import inspect
import multiprocessing.process
import multiprocessing.spawn
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import grain

_ENDLESS = 2**40
"""Grain gives an endless dataset the length `sys.maxsize`, which slicing and batching divide.

A slice of an endless dataset that is shorter than this is assumed to be meant as finite.
"""

_spawning = threading.Lock()
_children: weakref.WeakSet[Any] = weakref.WeakSet()


def is_endless(dataset: grain.MapDataset[Any]) -> bool:
    lengths = [int(node.__len__()) for node in _pipeline(dataset)]
    return lengths[0] >= _ENDLESS and sys.maxsize in lengths


def has_filter(dataset: grain.MapDataset[Any]) -> bool:
    return any(type(node).__name__ == "FilterMapDataset" for node in _pipeline(dataset))


def _pipeline(dataset: Any) -> list[Any]:
    nodes = [dataset]
    for node in nodes:
        nodes.extend(node.parents)
    return nodes


def generator_of(dataset: grain.IterDataset[Any]) -> Callable[[Any], Iterator[Any]] | None:
    """The dataset's unwrapped `__iter__` if it is a generator, for which Grain's wrapper raises."""
    written = inspect.unwrap(type(dataset).__iter__)
    return written if inspect.isgeneratorfunction(written) else None


def is_loaded(variable: Any) -> bool:
    """True if an xarray variable has its values in memory. Every public way to ask loads them."""
    return bool(getattr(variable, "_in_memory", False))


def table_rows(dataset: Any) -> Any:
    """The table rows that a Hugging Face dataset selects, or None if it has them all in order."""
    mapping = dataset._indices
    return None if mapping is None else mapping.column(0).to_numpy()


def executor_size(executor: Any) -> int | None:
    """The number of workers in one of Python's own pools, or None for another executor."""
    size = getattr(executor, "_max_workers", None)
    return size if isinstance(size, int) else None


def start_worker(dataset: grain.IterDataset[Any], script: str) -> tuple[Iterator[Any], Any]:
    """Has Grain run a dataset in a new process, which runs `script` instead of `__main__`.

    It returns Grain's iterator and the process. The iterator raises once the process has ended for
    any reason. The caller must end the process and then call `release_worker`, because Grain's own
    shutdown waits 25 s for a stuck read, and forever for a lock that a killed worker held.
    """
    options = grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=1)
    # `mp_prefetch` hides the worker behind threads that Python would join at exit.
    nodes = _pipeline(dataset.mp_prefetch(options))
    (single,) = _grain_attribute(next((x for x in nodes if not x.parents), None), "_datasets")
    iterator = iter(single)
    _grain_attribute(iterator, "_prefetch_process")
    pipe = _grain_attribute(_grain_attribute(iterator, "_buffer"), "_writer")
    with main_script(script):
        iterator.start_prefetch()
    _children.add(iterator._prefetch_process)
    pipe.close()  # Now the death of the process, even in mid-message, raises EOFError here.
    return iterator, iterator._prefetch_process


def _grain_attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise RuntimeError(
            f"workers rely on Grain's {name}, which grain {importlib.metadata.version('grain')} "
            "lacks. Install the version of grain that hybrid-loader requires, or use num_threads "
            "instead of num_workers."
        )
    return getattr(owner, name)


@contextlib.contextmanager
def main_script(script: str) -> Iterator[None]:
    """Replaces the main script, but only in the processes that the current thread spawns."""
    thread = threading.get_ident()

    def prepare(name: str) -> dict[str, Any]:
        data = original(name)
        if threading.get_ident() == thread:
            data.pop("init_main_from_name", None)
            data["init_main_from_path"] = script
        return data

    with _spawning:
        original = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = prepare
        try:
            yield
        finally:
            multiprocessing.spawn.get_preparation_data = original


def release_worker(iterator: Any) -> None:
    """Frees the pipes and semaphores of an ended worker, without waiting for garbage collection."""
    for name, value in list(vars(iterator).items()):
        if type(value).__module__.startswith("multiprocessing.") or name == "_stats":
            del vars(iterator)[name]
    iterator._prefetch_process = None  # So that Grain's `close` has nothing to wait for.


def _disown_children() -> None:
    """Stops a forked child from terminating its parent's workers when the child exits."""
    global _spawning
    _spawning = threading.Lock()
    multiprocessing.process._children.difference_update(_children)  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_disown_children)


def write_segment(memory: SharedMemory, pieces: Sequence[memoryview]) -> None:
    """Fills new shared memory with these pieces, one after another.

    Linux can write to it as to a file. That avoids a page fault for every page, and a full
    `/dev/shm` is then an OSError and not a bus error.
    """
    if sys.platform == "linux":
        with open(memory._fd, "wb", closefd=False) as file:  # type: ignore[attr-defined]
            file.writelines(pieces)
    else:
        data = b"".join(pieces)
        memory.buf[: len(data)] = data


def finalizer(owner: Any, close: Callable[[], None]) -> Callable[[], None]:
    """Arranges for one call of `close`: on request, when `owner` is freed, or at exit.

    It is never called in a forked child. At exit it runs before `multiprocessing` waits for its
    children, and before Grain's finalizers, which have priority 20. `weakref.finalize` cannot
    guarantee that order.
    """
    return multiprocessing.util.Finalize(owner, close, exitpriority=30)


def clear_in_main_thread(marker: set[Any]) -> None:
    """Has the main thread clear a set the next time that it runs Python code.

    The caller must keep the set alive. The pending call is a C function, because a Python function
    would itself receive any pending KeyboardInterrupt.
    """
    if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PySet_Clear, ctypes.py_object(marker)):
        marker.clear()
