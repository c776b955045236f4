"""Getting the indexes of many files, with the building shared among processes."""

import concurrent.futures
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from hybrid_loader._core.errors import StorageError
from hybrid_loader._formats.file_index import FileIndex, Indexed, Scanner
from hybrid_loader._storage.files import File
from hybrid_loader._storage.folders import Folder
from hybrid_loader._storage.index_cache import CacheEntry, own_folder
from hybrid_loader._storage.shared_work import share_work
from hybrid_loader._storage.threads import at_once, in_thread

_THREADS, _PARSING_THREADS = 16, 2
"""How many remote files a process scans at once. More threads do not parse any faster, so for
large files that must be parsed it uses the smaller number, and leaves the rest to other hosts."""
_LARGE = 2**22


def index_files(
    files: Sequence[File],
    scanner: Scanner,
    shared: Folder | None,
    executor: concurrent.futures.Executor | None = None,
    in_flight: int = 1,
    progress: Callable[[int], None] = lambda done: None,
) -> list[Indexed]:
    """Loads each file's index. Any that is missing is built here or by another process."""
    is_remote = any(x.is_remote for x in [*files, shared] if x)
    found: list[Any] = at_once(lambda x: FileIndex.load(x, scanner, shared), files, is_remote)
    entries = {x: CacheEntry(files[x], scanner.name, shared) for x, y in enumerate(found) if not y}
    places = {entry.name: place for place, entry in entries.items() if entry.can_be_stored}
    failures: list[Exception] = []

    def build(name: str) -> None:
        try:
            found[places[name]] = FileIndex.build(files[places[name]], scanner, shared)
        except StorageError as error:
            failures.append(error)
            raise

    def start(name: str) -> Future[None] | None:
        if executor:
            return executor.submit(_store_index, files[places[name]], scanner, shared)
        if is_remote:
            return in_thread(lambda: build(name))
        build(name)
        return None

    if is_remote and not executor:
        are_large = sum(files[x].size for x in entries) > _LARGE * len(entries)
        in_flight = _PARSING_THREADS if are_large and scanner.parses_everything else _THREADS
    try:
        share_work(
            shared or own_folder(),
            list(places),
            start,
            in_flight=in_flight,
            progress=lambda done: progress(len(files) - len(places) + done),
        )
    except StorageError as error:
        if shared or error in failures:  # A failure of the user's own cache is ignored.
            raise

    def finish(place: int) -> None:
        arguments = files[place], scanner, shared
        found[place] = FileIndex.load(*arguments) or FileIndex.build(*arguments)

    at_once(finish, [place for place in entries if not found[place]], is_remote)
    return found


def _store_index(file: File, scanner: Scanner, shared: Folder | None) -> None:
    FileIndex.build(file, scanner, shared)
