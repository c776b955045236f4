"""Sending the source and transforms to workers, without a copy of the data for each."""

import io
import marshal
import mmap
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from hybrid_loader._host.sources.columns import mapped_file

_LARGE = 2**16
_ALIGNMENT = 64


class Packed(NamedTuple):
    """Where a pickle, and then each of its buffers, lies in a parcel's file."""

    spans: list[tuple[int, int]]


class SharedPickles:
    """Pickles in one unnamed file, which each worker maps. No exit can leave it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def pack(self, value: Any, what: str) -> Packed:
        buffers: list[pickle.PickleBuffer] = []
        head = io.BytesIO()
        try:
            _Pickler(head, protocol=5, buffer_callback=buffers.append).dump(value)
        except Exception as error:
            raise TypeError(
                f"{what} cannot be pickled, so it cannot be sent to workers: {error}. Open "
                "files and locks on first use, or read on threads, with num_workers=0."
            ) from error
        spans = []
        for data in head.getbuffer(), *(buffer.raw() for buffer in buffers):
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            spans.append((self._file.tell(), data.nbytes))
            self._file.write(data)
        self._file.flush()
        return Packed(spans)

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()


def unpack(descriptor: int, packed: Packed) -> Any:
    """The value, whose arrays share their memory with all workers until written to."""
    view = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    head, *buffers = (view[start : start + size] for start, size in packed.spans)
    return pickle.loads(head, buffers=buffers)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        for reduce in _reduce_code, _reduce_array, _reduce_tensor, _reduce_hdf5:
            if reduced := reduce(value):
                return reduced
        return super().reducer_override(value)


_Reduced = tuple[Callable[..., Any], tuple[Any, ...]] | None


def _reduce_code(code: Any) -> _Reduced:
    """cloudpickle would drop the file name, and with it the lines of a traceback."""
    return (marshal.loads, (marshal.dumps(code),)) if type(code) is types.CodeType else None


def _reduce_array(array: Any) -> _Reduced:
    if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject:
        return None
    root = mapped_file(array)
    # In mode "c" the file lacks what this process has written.
    if root is not None and root.mode != "c" and os.path.exists(root.filename or ""):
        offset = root.offset + array.ctypes.data - root.ctypes.data
        inode = os.stat(root.filename or "").st_ino
        return _map_file, (root.filename, inode, offset, array.shape, array.strides, array.dtype)
    if array.nbytes < _LARGE:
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


def _map_file(
    path: str,
    inode: int,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    if os.stat(path).st_ino != inode:
        raise OSError(f"{path} was replaced after the loader was made. Make a new loader.")
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def _reduce_tensor(tensor: Any) -> _Reduced:
    torch = sys.modules.get("torch")
    if torch is None or type(tensor) is not torch.Tensor or tensor.nbytes < _LARGE:
        return None
    try:
        return torch.from_numpy, (tensor.numpy(),)
    except (TypeError, RuntimeError):
        return None  # NumPy has no such dtype, schema or device.


def _reduce_hdf5(node: Any) -> _Reduced:
    h5py = sys.modules.get("h5py")
    if h5py is None or not isinstance(node, h5py.Dataset | h5py.Group):
        return None
    node.file.flush()
    return _open_hdf5, (h5py.File, os.path.abspath(node.file.filename), node.name)


def _open_hdf5(open_file: Any, path: str, name: str) -> Any:
    # Without a lock, the parent may have the file open for writing.
    return open_file(path, "r", locking=False)[name]
