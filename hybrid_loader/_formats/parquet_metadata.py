"""What a Parquet footer tells of a row group's columns: where they lie and how large they are."""

from typing import Any, NamedTuple

from hybrid_loader._storage.files import ByteRange

GAP = 2**13
"""Fetching this many unwanted bytes is cheaper than making another request."""
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
"""The fewest bytes that a decoded value of each type takes. For the other types it is 8."""


class StoredColumn(NamedTuple):
    """Parquet stores each field of a struct as a column of its own."""

    number: int
    path: str
    physical_type: str
    width: int


def stored_columns(metadata: Any, names: set[str]) -> list[StoredColumn]:
    """The stored columns that make up the named ones."""
    return [
        StoredColumn(number, x.path, x.physical_type, _width(x))
        for number, x in enumerate(metadata.schema)
        if lies_in(x.path, names)
    ]


def lies_in(path: str, names: set[str]) -> bool:
    """True if the path leads into one of these columns, whose names may have dots too."""
    while path not in names and "." in path:
        path = path.rpartition(".")[0]
    return path in names


def _width(leaf: Any) -> int:
    is_fixed = leaf.physical_type == "FIXED_LEN_BYTE_ARRAY"
    return leaf.length if is_fixed else _WIDTHS.get(leaf.physical_type, 8)


def decoded_size(group: Any, leaves: list[StoredColumn]) -> int:
    size = 0
    for leaf in leaves:
        column = group.column(leaf.number)
        size += max(column.total_uncompressed_size, column.num_values * leaf.width)
    return size or 8 * group.num_rows


def is_all_null(column: Any) -> bool:
    counts = column.statistics
    return not column.num_values or (counts is not None and counts.null_count == column.num_values)


def may_exceed(column: Any, limit: int) -> bool:
    """True for a column of strings that could exceed the limit once its repeats are expanded."""
    most = column.num_values * column.total_uncompressed_size
    return most > limit and column.physical_type == "BYTE_ARRAY"


def holds_only_codes(column: Any) -> bool:
    """True if it is fully dictionary-encoded. Arrow is slow to read others as dictionaries."""
    if not column.has_dictionary_page or "DELTA_BYTE_ARRAY" in column.encodings:
        return False
    return _byte_range(column)[1] - column.data_page_offset <= 4 * column.num_values + GAP


def _byte_range(column: Any) -> ByteRange:
    start = min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset)
    return start, start + column.total_compressed_size


def byte_ranges(group: Any, leaves: list[StoredColumn]) -> list[ByteRange]:
    """Where these columns lie. Those that are close together make one range."""
    joined: list[ByteRange] = []
    for start, stop in sorted(_byte_range(group.column(leaf.number)) for leaf in leaves):
        if joined and start - joined[-1][1] <= GAP:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined
