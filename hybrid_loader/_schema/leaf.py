"""The shape and dtype of one leaf, and bringing values to them without changing any."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid_loader._core import notices
from hybrid_loader._core.errors import MismatchError, ShapeError
from hybrid_loader._schema.values import (
    NUMBERS,
    OBJECT,
    is_null,
    is_python_number,
    leaf_name,
    to_array,
)

_dtype, _shape = operator.attrgetter("dtype"), operator.attrgetter("shape")
_NARROWED = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in [("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8")]
}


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
    unroundable: np.ndarray | None = dataclasses.field(default=None, compare=False)
    """Integers of the source that come as floats because of nulls, and that float32 lacks."""

    @functools.cached_property
    def name(self) -> str:
        return leaf_name(self.path)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def host_only(self) -> bool:
        """True if JAX has no dtype for it."""
        return self.dtype.kind in "OmM" or self.dtype.type in (np.longdouble, np.clongdouble)

    def stack(self, values: Sequence[Any]) -> np.ndarray:
        """This leaf of several records, as one new array."""
        kinds = set(map(type, values))
        if self.dtype == OBJECT and kinds <= {str, bytes}:
            return self.conform(np.fromiter(values, OBJECT, len(values)))
        if kinds <= NUMBERS or kinds == {list}:
            return self.conform(list(values))
        plain = all(kind is np.ndarray or issubclass(kind, np.number) for kind in kinds)
        if plain and len(set(map(_dtype, values))) == len(set(map(_shape, values))) == 1:
            return self.conform(np.array(values))
        return np.stack([self._conform(value, lead=0) for value in values])

    def conform(self, rows: Any) -> np.ndarray:
        """This leaf of a batch, checked and cast."""
        return self._conform(rows, lead=1)

    def _conform(self, value: Any, lead: int) -> np.ndarray:
        if value is None and self.dtype != OBJECT:
            raise MismatchError(
                f"{self.name} is None. Fill it in or drop it in a record transform, and check "
                "that each transform returns its result. For nulls, hl.parquet has fill=."
            )
        array = to_array(value, self.name)
        if array.ndim < lead or array.shape[lead:] != self.shape:
            raise ShapeError(
                f"{self.name} has shape {array.shape[lead:]}, but record {self.origin} "
                f"has {self.shape}",
                "Pad or crop it in a record transform.",
            )
        if array.dtype != self.dtype:
            return self._cast(array, is_python_number(value))
        # Pillow stores true as the byte 255, which XLA would take for -1.
        return np.asarray(array.view(np.uint8) != 0) if self.dtype.kind == "b" else array

    def _cast(self, array: np.ndarray, untyped: bool) -> np.ndarray:
        if self.dtype == OBJECT and all(map(is_null, array.flat)):
            return np.full(array.shape, None)
        if array.size and not self._accepts(array, untyped):
            held = " (text, a time or None)" if self.dtype == OBJECT else ""
            is_numeric = not self.host_only and array.dtype != OBJECT
            raise MismatchError(
                f"{self.name} has dtype {array.dtype}, but record {self.origin} made it "
                f"{self.dtype}{held}. Give it one dtype in a record transform"
                + (", as in np.float32(x)." if is_numeric else ", and fill in any nulls.")
            )
        if self.dtype.kind in "iu" and array.size:
            self._check_range(array)
        overflows: list[Any] = []
        with np.errstate(over="call", call=lambda *event: overflows.append(event)):
            cast = array.astype(self.dtype)
        if overflows:
            notices.warn(
                f"{self.name} holds a value too large for {self.dtype}, which has become inf. "
                "Turn on jax_enable_x64, or scale it in a transform."
            )
        if self.unroundable is not None and self.dtype.kind == "f":
            changed = array[(array != cast) & ~np.isnan(cast)]
            if (rounded := changed[np.isin(changed, self.unroundable)]).size:
                raise MismatchError(rounding_message(self.name, int(rounded[0]), self.dtype))
        return cast

    def _accepts(self, array: np.ndarray, untyped: bool) -> bool:
        if jax_dtype(array.dtype, self.x64) == jax_dtype(self.dtype, self.x64):
            return True
        if array.dtype.kind == self.dtype.kind and self.dtype.kind in "mM":  # Another unit.
            back = array.astype(self.dtype).astype(array.dtype)
            return bool(((back == array) | np.isnat(array)).all())
        if not untyped or self.dtype.kind in "bOmM":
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


def rounding_message(name: str, value: int, dtype: np.dtype) -> str:
    return (
        f"{name} holds integers and nulls, which become floats, but {dtype} cannot hold {value} "
        "exactly. Fill the nulls, as with pandas' fillna, or make the column a float yourself."
    )
