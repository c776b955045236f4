"""`hl.parquet`, which imports pyarrow only when called, since that is slow."""

from collections.abc import Iterable, Mapping
from typing import Any

from hybrid_loader._formats.parquet_logs import refuse_logged_tables
from hybrid_loader._sources.source import Source
from hybrid_loader._storage.paths import Paths, find, listed


def parquet(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    fill: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    """Parquet files as a source whose records are dicts, and whose chunks are row groups.

    A struct is a dict and a list is an array. A null float is NaN, and a null string None.

    Args:
        paths: A path, a folder, a glob, a URL or a list of those. Folders such as `year=2024`
            give a column.
        columns: The columns to read. By default, all but the unnamed index that pandas writes.
        fill: For some columns, the value to take the place of a null. A null integer, boolean
            or list that has none is None in a record, and an error in a batch.
        storage_options: For fsspec, with URLs.
    """
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names. Pass columns=[{columns!r}].")
    if fill is not None and not isinstance(fill, Mapping):
        raise TypeError(f"fill must be a dict by column, as in fill={{'label': {fill!r}}}.")
    from hybrid_loader._formats.parquet_rows import Parquet

    names = listed(paths, "hl.parquet")
    files = find(names, storage_options, what="hl.parquet")
    refuse_logged_tables(names, files)
    return Parquet(files, None if columns is None else list(columns), fill or {})
