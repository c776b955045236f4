"""Pickling sources for other processes. Files are sent as paths, and arrays without a copy."""

import bisect
import contextlib
import functools
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

_OUT_OF_BAND_BYTES = 2**16
"""An array of at least this size is passed to pickle as a buffer, which avoids a copy."""

_Reduced = tuple[Callable[..., Any], tuple[Any, ...]] | None


def dumps(value: Any, buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=buffer_callback).dump(value)
    return file.getvalue()


def by_path(array: Any) -> Any:
    """Wraps a memmap or an HDF5 array so that any pickler stores its path and not its data."""
    reduced = _reduce_memmap(array, _Mappings()) or _reduce_hdf5(array)
    return _Reduction(reduced) if reduced else array


class _Reduction:
    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class _Pickler(cloudpickle.Pickler):
    @functools.cached_property
    def _mappings(self) -> "_Mappings":
        return _Mappings()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            # cloudpickle would drop the file name, and with it the lines of a traceback.
            return marshal.loads, (marshal.dumps(value),)
        return (
            _reduce_memmap(value, self._mappings)
            or _reduce_array(value)
            or _reduce_tensor(value)
            or _reduce_hdf5(value)
            or super().reducer_override(value)
        )


class _Mappings:
    """Finds the file that a memmap has mapped, since its `filename` may now name another."""

    @functools.cached_property
    def _paths(self) -> list[tuple[int, str]]:
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
            fields = (os.fsdecode(line).rstrip("\n").split(maxsplit=5) for line in lines)
            return [(int(x[0].split("-")[0], 16), x[-1]) for x in fields]
        return []

    def path_of(self, array: np.memmap) -> str | None:
        """The path of the mapped file, or None if it has been deleted or replaced."""
        path = os.fspath(array.filename or "")
        if self._paths:
            after = bisect.bisect(self._paths, array.ctypes.data, key=lambda item: item[0])
            _, path = self._paths[after - 1]  # It ends in " (deleted)" if it was replaced.
        return path if os.path.isfile(path) else None


def _reduce_memmap(array: Any, mappings: _Mappings) -> _Reduced:
    if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject:
        return None
    root = _whole_memmap(array)
    # In mode "c" the file lacks what this process has written.
    if root is None or root.mode == "c" or not (path := mappings.path_of(root)):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _map_file, (path, os.stat(path).st_ino, offset, array.shape, array.strides, array.dtype)


def _whole_memmap(array: Any) -> np.memmap | None:
    """The whole memmap of which `array` is a view, if it is one."""
    while array is not None:
        base = getattr(array, "base", None)
        if isinstance(array, np.memmap) and not isinstance(base, np.ndarray):
            return array if array.filename else None
        array = base
    return None


def _map_file(
    path: str,
    inode: int,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    _check_same_file(path, inode)
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def _check_same_file(path: str, inode: int) -> None:
    if os.stat(path).st_ino != inode:
        raise OSError(f"{path} was replaced after it was opened. Open it again, for a new loader.")


def _reduce_array(array: Any) -> _Reduced:
    if (
        type(array) not in (np.ndarray, np.memmap)
        or array.dtype.hasobject
        or array.nbytes < _OUT_OF_BAND_BYTES
    ):
        return None
    # A broadcast axis is sent once. NumPy would copy any strided array into the pickle.
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    data = np.ascontiguousarray(distinct).reshape(-1).view(np.uint8)
    return _from_buffer, (pickle.PickleBuffer(data.data), array.dtype, distinct.shape, array.shape)


def _from_buffer(
    buffer: Any, dtype: np.dtype, distinct: tuple[int, ...], shape: tuple[int, ...]
) -> np.ndarray:
    array = np.ndarray(distinct, dtype, buffer)
    return array if distinct == shape else np.broadcast_to(array, shape)


def _reduce_tensor(tensor: Any) -> _Reduced:
    torch = sys.modules.get("torch")
    if torch is None or type(tensor) is not torch.Tensor or tensor.nbytes < _OUT_OF_BAND_BYTES:
        return None
    try:
        return torch.from_numpy, (tensor.numpy(),)
    except (TypeError, RuntimeError):
        return None  # NumPy has no such dtype, layout or device.


def _reduce_hdf5(node: Any) -> _Reduced:
    h5py = sys.modules.get("h5py")
    if h5py is None or not isinstance(node, h5py.Dataset | h5py.Group):
        return None
    file = node.file
    if file.driver != "sec2" and not os.path.isfile(file.filename):
        raise ValueError("an HDF5 file that lies in memory or in a file object has no path")
    file.flush()
    path, access = os.path.abspath(file.filename), file.id.get_access_plist()
    descriptor = file.id.get_vfd_handle() if file.driver == "sec2" else None
    if os.path.isfile(actual := os.path.realpath(f"/proc/self/fd/{descriptor}")):
        path = actual  # A relative `filename` may date from before a `chdir`.
    inode = os.stat(path if descriptor is None else descriptor).st_ino
    _, slots, nbytes, w0 = access.get_cache()
    locks, lenient = access.get_file_locking()
    # A file that is open for writing here would refuse another process's lock.
    locking = file.mode == "r" and bool(locks) and ("best-effort" if lenient else True)
    options = {"rdcc_nslots": slots, "rdcc_nbytes": nbytes, "rdcc_w0": w0, "locking": locking}
    return _open_hdf5, (h5py.File, path, inode, options | {"swmr": file.swmr_mode}, node.name)


def _open_hdf5(open_file: Any, path: str, inode: int, options: dict[str, Any], name: str) -> Any:
    _check_same_file(path, inode)
    return open_file(path, "r", **options)[name]
