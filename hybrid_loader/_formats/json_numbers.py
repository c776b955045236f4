"""Making floats of the integers and nulls of a JSON field that holds a float in some line."""

import math
from typing import Any

MOST_FIELDS = 4096
"""The most fields of each kind that are noted for a file. Past so many, its keys are data."""
FLOAT32_BITS, FLOAT64_BITS = 24, 53
"""The most significant bits of an integer that each type holds exactly."""

Field = tuple[str | None, ...]
"""The keys that lead to a value. None stands for every item of a list."""

_NULL = type(None)


class Survey:
    """Which fields of one file hold floats, which integers and which nulls."""

    def __init__(self) -> None:
        self._fields: dict[type, set[Field]] = {float: set(), int: set(), _NULL: set()}

    def add(self, value: Any, field: Field = ()) -> None:
        kind = type(value)
        if kind is dict:
            for key, item in value.items():
                if type(item) is not str:
                    self.add(item, (*field, key))
        elif kind is list:
            self._add_list(value, (*field, None))
        else:
            self._note(kind, field)

    def notes(self) -> dict[str, Any]:
        floats, integers, nulls = self._fields.values()
        return {"floats": list(floats), "integers or nulls": list(integers | nulls)}

    def _add_list(self, items: list[Any], field: Field) -> None:
        kinds = set(map(type, items))
        # A list with a float in it becomes an array of floats as it is.
        for kind in kinds - {int} if float in kinds else kinds:
            self._note(kind, field)
        if dict in kinds or list in kinds:
            for item in items:
                if type(item) is dict or type(item) is list:
                    self.add(item, field)

    def _note(self, kind: type, field: Field) -> None:
        fields = self._fields.get(kind)
        if fields is not None and len(fields) < MOST_FIELDS:
            fields.add(field)


def mixed_fields(notes: list[dict[str, Any]]) -> list[Field]:
    """The fields that hold both floats and integers or nulls, by the surveys of all the files."""
    floats = {tuple(field) for x in notes for field in x["floats"]}
    others = {tuple(field) for x in notes for field in x["integers or nulls"]}
    return list(floats & others)


def make_floats(value: Any, field: Field, bits: int) -> Any:
    """The value with floats in this field, changed in place where that is possible.

    An integer that a float of `bits` would round stays an integer, so that no batch takes it.
    """
    if not field:
        if value is None:
            return math.nan
        return float(value) if type(value) is int and _is_exact(value, bits) else value
    key, rest = field[0], field[1:]
    if type(value) is dict and key in value:
        value[key] = make_floats(value[key], rest, bits)
    elif type(value) is list and key is None:
        kinds = set(map(type, value))
        if rest or _NULL in kinds or float not in kinds:
            return [make_floats(item, rest, bits) for item in value]
    return value


def _is_exact(value: int, bits: int) -> bool:
    if abs(value) <= 2**bits:
        return True
    lowest_bit = value & -value
    return value.bit_length() < 128 and abs(value) // lowest_bit < 2**bits
