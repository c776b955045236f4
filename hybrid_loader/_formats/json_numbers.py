"""Finding the fields of JSON records that hold integers in some lines and floats in others."""

from collections.abc import Iterable
from typing import Any, NamedTuple

MOST_FIELDS = 4096
"""Of one file. Past so many, its keys are data, which no batch has a leaf for."""
FLOAT32, FLOAT64 = 24, 53
"""The bits of an integer that each holds."""

Field = tuple[str, ...]
"""The keys that lead to a value, through any lists on the way."""


class Rounded(NamedTuple):
    """An integer among floats, which a float of so many bits would round."""

    bits: int
    field: Field
    value: int
    line: int
    path: str


class Survey:
    """The numbers of one file. A list with any float in it counts as floats."""

    def __init__(self) -> None:
        self._floats: set[Field] = set()
        self._integers: set[Field] = set()
        self._large: dict[tuple[int, Field], tuple[int, int]] = {}

    def add(self, value: Any, line: int, field: Field = ()) -> None:
        kind = type(value)
        if kind is dict:
            for key, item in value.items():
                if type(item) is not str:
                    self.add(item, line, (*field, key))
            return
        items, kinds = (value, set(map(type, value))) if kind is list else ((value,), {kind})
        if float in kinds or int in kinds:
            fields = self._floats if float in kinds else self._integers
            if len(fields) < MOST_FIELDS:
                fields.add(field)
            if int in kinds and field in fields:
                whole = items if len(kinds) == 1 else [x for x in items if type(x) is int]
                if (largest := max(max(whole), -min(whole))) > 2**FLOAT32:
                    self._add_large(whole, largest, line, field)
        if dict in kinds or list in kinds:
            for item in items:
                if type(item) is dict or type(item) is list:
                    self.add(item, line, field)

    def notes(self) -> dict[str, Any]:
        large = [[*key, *example] for key, example in self._large.items()]
        return {"floats": list(self._floats), "integers": list(self._integers), "large": large}

    def _add_large(self, whole: Iterable[int], largest: int, line: int, field: Field) -> None:
        for bits in FLOAT32, FLOAT64:
            if largest > 2**bits and (bits, field) not in self._large:
                for value in whole:
                    if not _is_exact(value, bits):
                        self._large[bits, field] = value, line
                        break


def combine(
    notes: list[dict[str, Any]], paths: list[str]
) -> tuple[list[Field], dict[int, Rounded]]:
    """The fields of several files that are of both kinds, and by bits the first rounded integer."""
    floats = {tuple(field) for x in notes for field in x["floats"]}
    integers = {tuple(field) for x in notes for field in x["integers"]}
    rounded: dict[int, Rounded] = {}
    for path, x in zip(paths, notes, strict=True):
        for bits, field, value, line in x["large"]:
            if tuple(field) in floats:
                rounded.setdefault(bits, Rounded(bits, tuple(field), value, line, path))
    return sorted(floats & integers), rounded


def promote(value: Any, field: Field) -> Any:
    """Makes floats of the field's integers, in place where it can, unless that would round one."""
    kind = type(value)
    if kind is int and not field:
        return float(value) if abs(value) < 2**FLOAT64 or _is_exact(value, FLOAT64) else value
    if kind is dict and field and field[0] in value:
        value[field[0]] = promote(value[field[0]], field[1:])
    elif kind is list:
        kinds = set(map(type, value))
        if list in kinds or dict in kinds or not (field or float in kinds):
            return [promote(item, field) for item in value]
    return value


def _is_exact(value: int, bits: int) -> bool:
    return value.bit_length() < 128 and (not value or abs(value) // (value & -value) < 2**bits)
