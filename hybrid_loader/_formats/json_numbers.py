"""Giving each numeric field of JSON lines one type, since writers often print 1.0 as 1.

Indexing notes which fields hold floats, integers and nulls. If a field holds a float in any line,
reading then turns its integers into floats and its nulls into NaN.
"""

import math
from collections.abc import Sequence
from typing import Any

MOST_FIELDS = 4096
"""The most fields of each type that are noted for a file, whose keys might be ids or words."""
FLOAT32_BITS, FLOAT64_BITS = 24, 53
"""The most significant bits of an integer that each type holds exactly."""

_MOST_PLACES, _MOST_LISTS = 8, 2
"""Each position of a list is its own field if the list is this short, and nested less deeply."""
_VARIES = -1

Field = tuple[str | int | None, ...]
"""The keys and list positions that lead to a value. None stands for every position."""
MixedField = tuple[Field, type]
"""A field that holds floats, and the type of its other values: `int`, or that of None."""

_NULL = type(None)


class Survey:
    """Which fields of one file hold floats, which integers and which nulls.

    A short list that has the same length in every line may be a row such as `[label, weight]`,
    so each of its positions is a field of its own.
    """

    def __init__(self) -> None:
        self._fields: dict[type, set[Field]] = {float: set(), int: set(), _NULL: set()}
        self._lengths: dict[Field, int] = {}

    def add(self, value: Any, field: Field = (), lists: int = 0) -> None:
        """Notes the types in a value. `lists` is the number of lists that enclose it."""
        kind = type(value)
        if kind is dict:
            for key, item in value.items():
                if type(item) is not str:
                    self.add(item, (*field, key), lists)
        elif kind is list:
            self._add_list(value, field, lists)
        else:
            self._note(kind, field)

    def notes(self) -> dict[str, Any]:
        floats, integers, nulls = map(list, self._fields.values())
        lengths = list(self._lengths.items())
        return {"floats": floats, "integers": integers, "nulls": nulls, "lengths": lengths}

    def _add_list(self, items: list[Any], field: Field, lists: int) -> None:
        if lists < _MOST_LISTS and (field in self._lengths or len(self._lengths) < MOST_FIELDS):
            _note_length(self._lengths, field, len(items))
        kinds = set(map(type, items))
        is_nested = dict in kinds or list in kinds
        if (is_nested or float in kinds) and 0 < self._lengths.get(field, _VARIES) <= _MOST_PLACES:
            for place, item in enumerate(items):
                self.add(item, (*field, place), lists + 1)
            return
        field = (*field, None)
        # A list with a float in it becomes an array of floats as it is.
        for kind in kinds - {int} if float in kinds else kinds:
            self._note(kind, field)
        for item in items if is_nested else ():
            if type(item) is dict or type(item) is list:
                self.add(item, field, lists + 1)

    def _note(self, kind: type, field: Field) -> None:
        fields = self._fields.get(kind)
        if fields is not None and len(fields) < MOST_FIELDS:
            fields.add(field)


def mixed_fields(notes: list[dict[str, Any]]) -> list[MixedField]:
    """The fields that hold floats and also integers or nulls, by the surveys of all the files."""
    lengths: dict[Field, int] = {}
    for field, length in (pair for x in notes for pair in x["lengths"]):
        _note_length(lengths, tuple(field), length)

    def is_row(field: Field) -> bool:
        """Whether the list in this field has the same length in every line of every file."""
        return _VARIES != lengths[field] == lengths.get(_in_every_place(field), lengths[field])

    floats: set[Field] = set()
    for field in {tuple(field) for x in notes for field in x["floats"]}:
        floats.add(
            tuple(
                None if type(key) is int and not is_row(field[:depth]) else key
                for depth, key in enumerate(field)
            )
        )
    integers = {_in_every_place(field) for x in notes for field in x["integers"]}
    nulls = {_in_every_place(field) for x in notes for field in x["nulls"]}
    mixed: list[MixedField] = [(x, int) for x in floats if _in_every_place(x) in integers]
    return mixed + [(x, _NULL) for x in nulls.intersection(map(_in_every_place, floats))]


def make_floats(value: Any, field: Field, kind: type, bits: int) -> Any:
    """Turns the field's values of type `kind` into floats, in place where that is possible.

    An integer that a float of `bits` would round stays an integer, so that batching refuses it.
    """
    if not field:
        if kind is _NULL:
            return math.nan if value is None else value
        return float(value) if type(value) is int and _is_exact(value, bits) else value
    key, rest = field[0], field[1:]
    if type(value) is list and key is None:
        kinds = set(map(type, value))
        if rest or (kind in kinds and (kind is _NULL or float not in kinds)):
            return [make_floats(item, rest, kind, bits) for item in value]
    elif key in (
        value if type(value) is dict else range(len(value)) if type(value) is list else ()
    ):
        value[key] = make_floats(value[key], rest, kind, bits)
    return value


def _note_length(lengths: dict[Field, int], field: Field, length: int) -> None:
    if lengths.setdefault(field, length) != length:
        lengths[field] = _VARIES


def _in_every_place(field: Sequence[Any]) -> Field:
    return tuple(None if type(key) is int else key for key in field)


def _is_exact(value: int, bits: int) -> bool:
    if abs(value) <= 2**bits:
        return True
    lowest_bit = value & -value
    return value.bit_length() < 128 and abs(value) // lowest_bit < 2**bits
