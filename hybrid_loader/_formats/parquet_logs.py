"""Refusing the folders in which a log says which Parquet files are the data.

Such a table keeps the files that it has replaced, and those of writes that failed. To read all
would bring back deleted rows, and give others twice.
"""

import os
import re
from collections.abc import Sequence
from urllib.parse import unquote

from hybrid_loader._storage import urls
from hybrid_loader._storage.files import File
from hybrid_loader._storage.paths import expand_braces, local_entries
from hybrid_loader._storage.threads import at_once

_LOGS = {
    "_delta_log": "a Delta table",
    "_spark_metadata": "the output of a Spark stream",
    ".hoodie": "a Hudi table",
    ".hoodie_partition_metadata": "a Hudi table",
}
_ICEBERG_LOG = re.compile(r".*\.metadata\.json(\.gz)?")
_TRANSACTION = re.compile(r"-tid-(\d+)-")
"""Databricks names each file for the write that made it."""


def refuse_logged_tables(paths: Sequence[str], files: Sequence[File]) -> None:
    """Raises if a folder or glob led into such a table. A file that is given by name passes."""
    given = (urls.shown(x) for path in paths for x in expand_braces(path))
    named = {unquote(_name(path)) for path in given if "*" not in path}
    found = [file for file in files if unquote(_name(file.path)) not in named]
    places = list({x: (x, file) for file in found for x in _places_of_logs(file)}.values())
    listings = dict(zip(dict(places), at_once(_names_in, places), strict=True))
    for folder, file in places:
        kinds = [kind for name, kind in _LOGS.items() if name in listings[folder]]
        if _name(folder) == "metadata" and any(map(_ICEBERG_LOG.fullmatch, listings[folder])):
            kinds.append("an Iceberg table")
        if kinds:
            raise ValueError(
                f"{file.path} lies in {kinds[0]}, whose log says which files and rows still count. "
                "Have the table's own library write its rows as plain Parquet. Or, if it deletes "
                "rows only by replacing files, pass a list of its current files, such as "
                "deltalake's DeltaTable(path).file_uris()."
            )
    for file in found:
        if match := _TRANSACTION.search(_name(file.path)):
            names = listings[_folder(file)]
            if f"_started_{match[1]}" in names and f"_committed_{match[1]}" not in names:
                raise ValueError(
                    f"{file.path} is from a Spark job that has not finished. Wait for the job, "
                    "delete its files, or pass a list of the others."
                )


def _places_of_logs(file: File) -> tuple[str, ...]:
    """The folders that may hold this file's log. Listing every parent could take too long."""
    own = (_folder(file),) if _TRANSACTION.search(_name(file.path)) else ()
    root = re.sub(r"(/[^/=]+=[^/]*)+$", "", _folder(file))
    # Delta may spread its files over folders with random names of two characters.
    spread = (root[:-3],) if re.search(r"[^/]/\w\w$", root) else ()
    iceberg = (f"{root[: x.start()]}/metadata" for x in re.finditer(r"(?<!/)/data(?=/|$)", root))
    return root, *own, *spread, *iceberg


def _names_in(place: tuple[str, File]) -> set[str]:
    folder, file = place
    try:
        if isinstance(file, urls.RemoteFile):
            return {entry.name for entry in file.store.entries(folder)}
        return {entry.name for entry in local_entries(folder)} if os.path.isdir(folder) else set()
    except (FileNotFoundError, PermissionError):  # It lies outside what the user asked for.
        return set()


def _folder(file: File) -> str:
    path = file.location if isinstance(file, urls.RemoteFile) else file.path
    return path.rpartition("/")[0]


def _name(path: str) -> str:
    return path.rpartition("/")[2]
