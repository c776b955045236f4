"""The shape and dtype of one leaf, and casting values to them without silent changes."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import MismatchError, ShapeError
from hybrid_loader._schema.values import (
    FILL_NULLS,
    NUMBERS,
    OBJECT,
    is_null,
    is_python_number,
    leaf_name,
    refuse_rounding,
    to_array,
)

_dtype = operator.attrgetter("dtype")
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
    """The shape and dtype of one leaf in every record, as the record `learnt_from` has them."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    learnt_from: int
    x64: bool
    was_none: bool = dataclasses.field(default=False, compare=False)
    """True if that record has None here. It is assumed to be text, but may be a null number."""
    rounded: int | None = dataclasses.field(default=None, compare=False, repr=False)
    """An integer in that record's leaf that JAX's default float would round, if there is one."""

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

    @functools.cached_property
    def _floats(self) -> np.dtype | None:
        """Its dtype once JAX has narrowed it, if it holds floats."""
        is_float = jax.dtypes.issubdtype(self.dtype, np.inexact)
        return jax_dtype(self.dtype, self.x64) if is_float else None

    def stack(self, values: Sequence[Any]) -> np.ndarray:
        """Stacks this leaf's values from several records into one new array."""
        kinds = set(map(type, values))
        if self.dtype == OBJECT and kinds <= {str, bytes}:
            return self.conform(np.fromiter(values, OBJECT, len(values)))
        if kinds == {int} and self.dtype.kind in "iu" and not self.shape:
            # NumPy checks the range ten times as fast as `_cast`, which only words the error.
            with contextlib.suppress(OverflowError):
                return np.array(values, self.dtype)
        if kinds <= NUMBERS or kinds == {list}:
            return self.conform(list(values))
        plain = all(issubclass(kind, np.number) for kind in kinds - {np.ndarray})
        if plain and len(set(map(_dtype, values))) == 1:
            try:
                stacked = np.array(values)
            except ValueError:
                pass  # Their shapes differ.
            else:
                return self.conform(stacked)
        return np.stack([self._conform(value, lead=0) for value in values])

    def conform(self, rows: Any) -> np.ndarray:
        """Checks and casts this leaf's value in a batch."""
        return self._conform(rows, lead=1)

    def _conform(self, value: Any, lead: int) -> np.ndarray:
        # For an integer leaf, whole floats in a list only pass through float64, so check against
        # that.
        floats = np.dtype(float) if self._floats is None else self._floats
        array = to_array(value, self.name, floats)
        # Check this before the shape, since a null list has no shape to compare.
        if array.dtype == OBJECT and self._refuses_none(array, lead):
            raise MismatchError(f"{self.name} {'holds' if array.ndim else 'is'} None. {FILL_NULLS}")
        if self.was_none and array.dtype != OBJECT and not all(map(is_null, array.flat)):
            raise MismatchError(
                f"{self.name} has dtype {array.dtype}, but is None in record {self.learnt_from}. "
                + FILL_NULLS
            ).against(self.learnt_from)
        if array.ndim < lead or array.shape[lead:] != self.shape:
            raise ShapeError(
                f"{self.name} has shape {array.shape[lead:]}, but record {self.learnt_from} "
                f"has {self.shape}",
                "Pad or crop it in a record transform.",
            ).against(self.learnt_from)
        if array.dtype != self.dtype:
            return self._cast(array, is_python_number(value))
        # Pillow stores true as the byte 255, which XLA would take for -1.
        return np.asarray(array.view(np.uint8) != 0) if self.dtype.kind == "b" else array

    def _refuses_none(self, array: np.ndarray, lead: int) -> bool:
        """True if None takes the place of a number or of a whole list. It may replace only text."""
        is_text = self.dtype == OBJECT and array.ndim - lead >= len(self.shape)
        return not is_text and any(item is None for item in array.flat)

    def _cast(self, array: np.ndarray, untyped: bool) -> np.ndarray:
        if self.dtype == OBJECT and all(map(is_null, array.flat)):
            return np.full(array.shape, None)
        if array.size and not self._accepts(array, untyped):
            raise self._dtype_error(array.dtype).against(self.learnt_from)
        if self.dtype.kind in "iu" and array.size:
            self._check_range(array)
        if self._floats is not None and array.dtype.kind in "iu":
            refuse_rounding(array, self._floats, self.name)
        overflows: list[Any] = []
        with np.errstate(over="call", call=lambda *event: overflows.append(event)):
            cast = array.astype(self.dtype)
        if overflows:
            value = array[np.isfinite(array) & ~np.isfinite(cast)][:1].tolist()
            raise MismatchError(
                f"{self.name} holds {value[0] if value else 'a value'}, which is too large for "
                f"{self.dtype} and would become inf. Turn on jax_enable_x64, or scale, clip or "
                "cast it in a transform."
            )
        return cast

    def _dtype_error(self, dtype: np.dtype) -> MismatchError:
        if self.rounded is not None and dtype.kind == "f":
            return MismatchError(
                f"{self.name} holds a float, but record {self.learnt_from} has the integer "
                f"{self.rounded} there, which {jax_dtype(np.dtype(float), self.x64)} cannot hold "
                "exactly. Make it a float yourself, or keep it apart from the floats."
            )
        held = " (text, a time or None)" if self.dtype == OBJECT else ""
        is_numeric = not self.host_only and dtype != OBJECT
        return MismatchError(
            f"{self.name} has dtype {dtype}, but record {self.learnt_from} set it to "
            f"{self.dtype}{held}. Give it the same dtype everywhere with a record transform"
            + (", as in np.float32(x)." if is_numeric else ", and fill in any nulls.")
        )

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
