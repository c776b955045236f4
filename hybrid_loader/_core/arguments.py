"""Validating the numbers that users pass as arguments."""

import fractions
import operator
from typing import Any

import numpy as np

from hybrid_loader._core.limits import MAX_RECORDS, MAX_STEPS


def integer(name: str, value: Any, least: int, most: int = MAX_STEPS) -> int:
    """Checks that `value` is a Python or NumPy integer in a range, and returns it as an int."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}.") from None
    if not least <= number <= most:
        limit = "2^31 - 1" if most == MAX_STEPS else most
        raise ValueError(f"{name} must be from {least} to the limit of {limit}, but is {number}.")
    return number


def fraction(name: str, value: Any) -> fractions.Fraction:
    """Converts a non-negative number to the fraction that it prints as: 0.7 is exactly 7/10."""
    if not isinstance(value, fractions.Fraction | int):
        array = np.asarray(value)
        if array.ndim or array.dtype.kind not in "iuf":
            raise TypeError(f"{name} must be a number, but is {value!r}.")
        value = array[()]
    if not 0 <= value < float("inf"):
        raise ValueError(f"{name} is {value}, but must be finite and not negative.")
    return fractions.Fraction(value if isinstance(value, int) else str(value))


def checked_lengths(given: Any, count: int | None) -> np.ndarray:
    """Checks that `given` holds non-negative whole numbers, and `count` of them unless None."""
    lengths = np.asarray(given)
    if lengths.ndim != 1 or count not in (None, len(lengths)):
        records = "record" if count is None else f"of the {count} records"
        raise ValueError(f"lengths has shape {lengths.shape}, but needs one for each {records}.")
    if lengths.dtype.kind not in "iuf":
        raise TypeError(f"lengths must be integers, but are {lengths.dtype}.")
    if len(bad := np.flatnonzero(~(lengths >= 0) | (lengths != np.floor(lengths)))):
        raise ValueError(
            f"lengths[{bad[0]}] is {lengths[bad[0]]}, but a length must be a whole number that is "
            "not negative."
        )
    if lengths.sum(dtype=float) > MAX_RECORDS:
        raise ValueError("the lengths add up to more than the limit of 2^48 tokens.")
    return lengths
