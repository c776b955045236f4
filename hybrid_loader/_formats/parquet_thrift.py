"""Cutting a stored Parquet footer down to one of its row groups.

pyarrow can only parse a footer as a whole, which takes time and memory for each column of each
row group. A footer is a struct in Thrift's compact protocol, and its row groups are a list in it.
So a footer for one of them is the same bytes, less the others.
"""

import array
from collections.abc import Sequence

_ROW_GROUPS = 4
"""The number of that list among the footer's fields."""
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_WIDTHS = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}


def group_offsets(footer: bytes) -> Sequence[int]:
    """Where the list of row groups starts, then where each row group does, then where it ends."""
    at = field = 0
    while True:
        step, kind = divmod(footer[at], 16)
        if step:
            field, at = field + step, at + 1
        else:
            doubled, at = _varint(footer, at + 1)
            field = doubled // 2
        if field == _ROW_GROUPS:
            break
        if kind > _FALSE:
            at = _skip(footer, at, kind)
    count, _, first = _list_header(footer, at)
    offsets = array.array("q", [at, first])
    for _ in range(count):
        offsets.append(_skip_struct(footer, offsets[-1]))
    return offsets


def with_one_group(footer: bytes, offsets: Sequence[int], number: int) -> bytes:
    """The footer of a file whose only row group is this one."""
    group = footer[offsets[number + 1] : offsets[number + 2]]
    return footer[: offsets[0]] + bytes([1 << 4 | _STRUCT]) + group + footer[offsets[-1] :]


def _skip(data: bytes, at: int, kind: int) -> int:
    """The offset after the value that starts here."""
    if kind == _STRUCT:
        return _skip_struct(data, at)
    if _I16 <= kind <= _I64:
        return _varint(data, at)[1]
    if kind == _BINARY:
        return sum(_varint(data, at))
    if kind in (_LIST, _SET):
        count, inner, at = _list_header(data, at)
        for _ in range(count):
            at = _skip(data, at, inner)
        return at
    return at + _WIDTHS[kind]  # Parquet's footer has no maps.


def _skip_struct(data: bytes, at: int) -> int:
    while header := data[at]:
        at = at + 1 if header > 15 else _varint(data, at + 1)[1]
        kind = header & 15
        if _I16 <= kind <= _I64:  # Most fields are, so this spares a call.
            while data[at] > 127:
                at += 1
            at += 1
        elif kind > _FALSE:  # A boolean field has its value in the header.
            at = _skip(data, at, kind)
    return at + 1


def _list_header(data: bytes, at: int) -> tuple[int, int, int]:
    """The number of items, their kind, and the offset of the first."""
    count, kind = divmod(data[at], 16)
    count, at = (count, at + 1) if count < 15 else _varint(data, at + 1)
    return count, kind, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and the offset after it."""
    value = shift = 0
    while (byte := data[at]) > 127:
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1
