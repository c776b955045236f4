"""The columns that a set of Parquet files have in common, and the type of each."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from hybrid_loader._formats.hive import Keys
from hybrid_loader._schema import arrow_types

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class Header(NamedTuple):
    """What the footer and the folders of one file say of its columns."""

    path: str
    schema: Any
    keys: Keys
    all_null: frozenset[str]
    """The columns that hold only nulls."""


def column_types(headers: Sequence[Header], columns: Sequence[str] | None) -> dict[str, Any]:
    """The type of each of `columns`, or of all. A file's own column hides a folder's key."""
    headers = _distinct(headers)
    tables = {header.path: _types(header) for header in headers}
    owners = {name: path for path, kinds in reversed(tables.items()) for name in kinds}
    known = list(dict.fromkeys(name for kinds in tables.values() for name in kinds))
    if columns is None:
        columns = [name for name in known if not _PANDAS_INDEX.fullmatch(name)]
    if not columns:
        raise ValueError(f"there is no column to read in {headers[0].path}. Name one in columns.")
    found = {}
    for name in columns:
        if name not in owners:
            raise ValueError(f"{headers[0].path} has no column {name!r}. It has {known}.")
        if lacking := [path for path, kinds in tables.items() if name not in kinds]:
            raise ValueError(
                f"column {name!r} is in {owners[name]}, but not in {lacking[0]}. Name only the "
                "columns that all files have, with columns=[...]."
            )
        try:
            found[name] = _common_type(name, {path: kinds[name] for path, kinds in tables.items()})
        except ValueError:
            # With no value to go by, a writer guesses the type: pandas makes floats of NaNs.
            full = [x for x in headers if name not in x.all_null] or headers[:1]
            found[name] = _common_type(name, {x.path: tables[x.path][name] for x in full})
    return found


def _distinct(headers: Sequence[Header]) -> list[Header]:
    """Drops each header that differs from the one before it only in its path, as most do."""
    kept = [headers[0]]
    for header in headers[1:]:
        if header[1:] != kept[-1][1:]:
            kept.append(header)
    return kept


def _types(header: Header) -> dict[str, Any]:
    kinds = dict(zip(header.schema.names, header.schema.types, strict=True))
    if len(kinds) < len(header.schema):
        raise ValueError(f"{header.path} has two columns of one name. Rename one of them.")
    for key, value in header.keys.items():
        is_small = isinstance(value, int) and abs(value) < 2**31
        kinds.setdefault(key, pa.int32() if is_small else pa.scalar(value).type)
    return kinds


def _common_type(name: str, kinds: dict[str, Any]) -> Any:
    shared, owner = pa.null(), next(iter(kinds))
    for path, kind in kinds.items():
        try:
            wider = arrow_types.common(shared, kind)
        except TypeError:
            raise ValueError(
                f"column {name!r} holds {kinds[owner]} in {owner}, but {kind} in {path}. Write "
                "both with one type, or leave it out with columns=[...]."
            ) from None
        if wider != shared:
            shared, owner = wider, path
    arrow_types.check_readable(shared, f"column {name!r} of {owner}")
    return shared
