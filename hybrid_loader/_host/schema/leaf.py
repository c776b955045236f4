"""What counts as one leaf of a record, and how it becomes an array of one dtype."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._host.errors import MismatchError

TEXT = np.dtype(object)
"""The dtype of `str` and `bytes` leaves. NumPy's own would drop trailing NULs."""

_NUMBERS = frozenset({bool, int, float, complex})
_SCALARS = (*_NUMBERS, str, bytes, np.generic)
_NARROWED = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in [("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8")]
}


def is_leaf(node: Any) -> bool:
    """True for a list of scalars, nested or not, and for None, which JAX would hide."""
    if type(node) is list:
        return all(isinstance(item, _SCALARS) for item in node) or all(
            type(item) is list and is_leaf(item) for item in node
        )
    return node is None


def is_python_number(value: Any) -> bool:
    """True for numbers, and lists of them, that bring no dtype of their own."""
    while type(value) is list and value:
        value = value[0]
    return type(value) in _NUMBERS


def to_array(value: Any, name: str) -> np.ndarray:
    """The leaf as an array of numbers or of `TEXT`, with no copy if it is one."""
    if value is None:
        raise MismatchError(
            f"{name} is None. Fill it in or drop it in a record transform, and check "
            "that each transform returns its result."
        )
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise MismatchError(f"{name} has masked values. Give them one, with its .filled(value).")
    if hasattr(value, "detach"):
        value = _from_torch(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise MismatchError(
            f"{name} is a ragged list. Pad or crop it in a record transform."
        ) from None
    if array.dtype.kind in "OSUT":
        return _to_text(np.array(value, TEXT), name)
    if array.dtype.kind in "mM" or array.dtype.names:
        raise MismatchError(
            f"{name} has dtype {array.dtype}, which JAX does not have. Convert it to "
            "plain numbers, with one leaf for each field."
        )
    return array


def _from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(jax.dtypes.bfloat16)
    return tensor.numpy()


def _to_text(array: np.ndarray, name: str) -> np.ndarray:
    others = [item for item in array.flat if not isinstance(item, str | bytes)]
    if not others:
        return array
    if huge := [item for item in others if type(item) is int and abs(item) >= 2**63]:
        raise MismatchError(
            f"{name} holds {huge[0]}, which does not fit 64 bits. Turn it into a float "
            "or a string in a record transform."
        )
    kinds = ", ".join(sorted({type(item).__name__ for item in array.flat}))
    raise MismatchError(
        f"{name} holds {kinds}, but a leaf is an array, a number or a string. Convert "
        "it in a record transform, or put its fields in a dict."
    )


def jax_dtype(dtype: np.dtype, x64: bool) -> np.dtype:
    """The dtype that JAX would give an array of this one."""
    dtype = dtype.newbyteorder("=") if not dtype.isnative else dtype
    return dtype if x64 else _NARROWED.get(dtype, dtype)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The form that one leaf has in every record, as learnt from the record `origin`."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    origin: int
    x64: bool

    @functools.cached_property
    def name(self) -> str:
        return leaf_name(self.path)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def stack(self, values: Sequence[Any]) -> np.ndarray:
        """This leaf of several records, as one new array."""
        kinds = set(map(type, values))
        if kinds <= _NUMBERS or kinds == {list}:
            return self.conform(list(values))
        plain = all(kind is np.ndarray or issubclass(kind, np.number) for kind in kinds)
        if plain and len({(value.dtype, value.shape) for value in values}) == 1:
            return self.conform(np.array(values))
        return np.stack([self._conform(value, lead=0) for value in values])

    def conform(self, rows: Any) -> np.ndarray:
        """This leaf of a batch, checked and cast."""
        return self._conform(rows, lead=1)

    def _conform(self, value: Any, lead: int) -> np.ndarray:
        array = to_array(value, self.name)
        if array.ndim < lead or array.shape[lead:] != self.shape:
            raise MismatchError(
                f"{self.name} has shape {array.shape[lead:]}, but record {self.origin} "
                f"has {self.shape}. Pad or crop it in a record transform."
            )
        if array.dtype == self.dtype:
            return array
        if array.size and not self._accepts(array, is_python_number(value)):
            raise MismatchError(
                f"{self.name} has dtype {array.dtype}, but record {self.origin} made it "
                f"{self.dtype}. Give it one dtype in a record transform, as in "
                "np.float32(x)."
            )
        if self.dtype.kind in "iu" and array.size:
            self._check_range(array)
        with np.errstate(over="ignore"):
            return array.astype(self.dtype)

    def _accepts(self, array: np.ndarray, untyped: bool) -> bool:
        if jax_dtype(array.dtype, self.x64) == jax_dtype(self.dtype, self.x64):
            return True
        if not untyped or self.dtype.kind in "bO":
            return False
        if array.dtype.kind == "f" and self.dtype.kind in "iu":
            return bool((array == np.floor(array)).all())
        return array.dtype.kind in "biuf"

    def _check_range(self, array: np.ndarray) -> None:
        limits = np.iinfo(self.dtype)
        for value in array.min().item(), array.max().item():
            if not limits.min <= value <= limits.max:
                raise MismatchError(
                    f"{self.name} holds {value}, which does not fit {self.dtype}. Turn "
                    "on jax_enable_x64, or convert it in a transform."
                )


def leaf_name(path: tuple[Any, ...]) -> str:
    """How messages name the leaf at a pytree path."""
    return f"leaf {jax.tree_util.keystr(path)}" if path else "the value"
