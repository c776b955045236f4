"""From paths, folders, globs and URLs to files.

We walk the folders ourselves, since a library's glob can silently repeat or miss files.
`glob.glob` follows a circular link again and again, fsspec's follows no link to a folder, and both
leave out a folder whose listing fails.
"""

import fnmatch
import itertools
import math
import os
import pathlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hybrid_loader._storage import errors, urls
from hybrid_loader._storage.files import File, FolderEntry, LocalFile
from hybrid_loader._storage.threads import at_once

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
ListFolder = Callable[[str], list[FolderEntry]]

MOST_NAMES = 10**6
"""The most names that the braces of one path may stand for."""
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{},]*(?:,[^{},]*)+)\}")
_WILDCARD = re.compile(r"[*?\[]")
_MARKER = re.compile(
    r"_(SUCCESS|FAILURE|DONE|(common_)?metadata|(started|committed)_\w+|temporary|tmp(\..*)?|logs"
    r"|delta_log|change_data|spark_metadata|symlink_format_manifest|impala_insert_staging"
    r"|_MACOSX|_pycache__|_?magic(_job.*)?)|.*_\$folder\$"
)
"""The names of the marker files and working folders that Spark, Hadoop and others leave."""
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|(md5|sha\d+|check)sums?)"
    r"(\.(txt|rst|cff))?|.*\.(md|md5|sha\d+|crc)"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant)\.json",
    re.IGNORECASE,
)
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,6}$")


def find(
    paths: Paths, storage_options: Mapping[str, Any] | None = None, *, what: str
) -> list[File]:
    """The files in the order given, with those of each folder or glob sorted.

    `what` names the caller in errors, such as "hl.parquet".
    """
    patterns = [name for path in listed(paths, what) for name in expand_braces(path)]
    remote = [pattern for pattern in patterns if urls.is_url(pattern)]
    shared: dict[str, Any] = {}
    found = at_once(
        lambda url: _find_remote(urls.Store(url, storage_options, what, shared), url), remote
    )
    at_url = dict(zip(remote, found, strict=True))
    return [file for x in patterns for file in at_url.get(x) or find_local(x)]


def listed(paths: Paths, what: str) -> list[str]:
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    if not given:
        raise ValueError(f"paths is an empty list. Give {what} at least one file.")
    names = [os.path.expanduser(os.fsdecode(path).removeprefix("file://")) for path in given]
    if "" in names:
        raise FileNotFoundError(f"a path given to {what} is an empty string.")
    return names


def expand_braces(path: str) -> list[str]:
    """The names that "{08..11}" or "{train,test}" stand for, unless a file has that very name.

    The `braceexpand` package builds a whole range before it gives a name, so a mistyped one would
    fill the memory before any limit could refuse it.
    """
    if os.path.exists(path):
        return [path]
    texts = _BRACES.split(path)  # Every second text lay between braces.
    choices = [_choices(text) if place % 2 else [text] for place, text in enumerate(texts)]
    if not 0 < math.prod(map(len, choices)) <= MOST_NAMES:
        raise ValueError(
            f"the braces in {urls.shown(path)} must count upwards, to at most {MOST_NAMES:,} names."
        )
    return list(map("".join, itertools.product(*choices)))


def _choices(text: str) -> list[str]:
    if "," in text:
        return text.split(",")
    first, last = text.split("..")
    numbers = range(int(first), int(last) + 1)[: MOST_NAMES + 1]
    return [str(number).zfill(len(first)) for number in numbers]


def find_local(pattern: str) -> list[File]:
    if os.path.isdir(pattern):
        matches = [x.path for x in _match(local_entries, os.path.abspath(pattern), ["**"])]
    elif os.path.lexists(pattern):
        matches = [os.path.abspath(pattern)]
    else:
        folder, parts = _split(pattern)
        # A folder that exists is taken literally, even if its name looks like a pattern.
        while len(parts) > 1 and os.path.isdir(os.path.join(folder, parts[0])):
            folder = os.path.join(folder, parts.pop(0))
        folder = os.path.abspath(folder)
        entries = _match(local_entries, folder, parts) if os.path.isdir(folder) else []
        matches = [entry.path for entry in entries]
    if not matches and os.path.isdir(pattern):
        raise FileNotFoundError(f"the folder {pattern} holds no files, except any hidden ones.")
    if not matches:
        raise FileNotFoundError(f"no file matches {pattern}. Check the path, from {os.getcwd()}.")
    files: list[File] = [LocalFile.at(path) for path in matches]
    if len(files) > 1:
        _refuse_repeats(files)
    return files


def _refuse_repeats(files: list[File]) -> None:
    """Raises if two paths are one file. Empty files pass, since a cache may link them all."""
    seen: dict[str, str] = {}
    for path in (file.path for file in files if file.size):
        if (first := seen.setdefault(os.path.realpath(path), path)) != path:
            raise ValueError(
                f"{first} and {path} are one file, which a link would have read twice. Give a "
                "folder or glob that holds it once, or to read it twice, a list of the files."
            )


def _find_remote(store: urls.Store, url: str) -> list[File]:
    folder, parts = _split(store.root, is_http=store.is_http)
    try:
        if file := store.lookup(store.root, fresh=False):
            return [file]
        folder, parts = store.root, ["**"]
    except (FileNotFoundError, PermissionError):
        if not parts:
            raise
    files: list[File] = [*store.files_of(_match(store.entries, folder, parts, at_once))]
    if not files:
        raise errors.MissingFileError(f"no file matches {urls.shown(url)}. Check the URL.")
    return files


def _split(pattern: str, is_http: bool = False) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the names after it."""
    start = pattern.find("/", pattern.find("://") + 3) if is_http else 0
    wildcard = _WILDCARD.search(pattern, start)
    if not wildcard or (is_http and wildcard[0] == "?"):
        return pattern, []
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    return pattern[:cut], [part for part in pattern[cut:].split("/") if part not in ("", ".")]


def _match(
    entries: ListFolder, folder: str, parts: list[str], each: Callable[..., Iterable[Any]] = map
) -> list[FolderEntry]:
    """The files that match, and those inside the folders that match.

    It lists one level of folders at a time, so that `each` can list them side by side.
    """
    parts = parts if parts[-1] == "**" else [*parts, "**"]
    last = len(parts) - 1

    files: dict[str, FolderEntry] = {}
    level = {folder: {0}}  # For each folder, the places of the parts that a name in it may match.
    while level:
        below: dict[str, set[int]] = {}
        for places, found in zip(level.values(), each(entries, list(level)), strict=True):
            # "**" may stand for no folder at all.
            places |= {x + 1 for x in places if parts[x] == "**" and x < last}
            for entry, place in itertools.product(found, places):
                if _fits(entry.name, parts[place]):
                    following = place + (parts[place] != "**")
                    if entry.is_folder:
                        below.setdefault(entry.path, set()).add(following)
                    elif following == last:
                        files[entry.path] = entry
                    elif may_be_lost_folder(entry):
                        raise errors.link_to_nothing(entry.path)
        level = below
    return [files[path] for path in _only_data(sorted(files), folder)]


def _only_data(paths: list[str], folder: str) -> list[str]:
    """Leaves out files that describe the data, such as a README, unless there are no others.

    A name that starts with "_" may be an id or a tool's note. It is data if its file has a suffix
    that the other files have.
    """

    def is_set_apart(path: str) -> bool:
        names = path.removeprefix(folder).split("/")
        return any(name.startswith("_") and "=" not in name for name in names)

    def suffixes(path: str) -> list[str]:
        return re.sub(r"\d", "", path.rpartition("/")[2]).split(".")[1:] or [""]

    paths = [x for x in paths if not _DESCRIPTION.fullmatch(x.rpartition("/")[2])] or paths
    usual = {suffix for path in paths if not is_set_apart(path) for suffix in suffixes(path)}
    return [path for path in paths if not usual or usual.intersection(suffixes(path))]


def _fits(name: str, part: str) -> bool:
    if (name.startswith(".") or _MARKER.fullmatch(name)) and not part.startswith(name[0]):
        return False
    return name == part or fnmatch.fnmatchcase(name, part)


def local_entries(folder: str) -> list[FolderEntry]:
    try:
        with os.scandir(folder) as found:
            return [
                FolderEntry(x.name, x.path, x.is_dir(), x.is_symlink())
                for x in found
                if not _leads_back(x)
            ]
    except OSError as error:
        raise errors.unreadable(folder, error) from None


def may_be_lost_folder(entry: FolderEntry) -> bool:
    """Whether it is a link to nothing, whose name is not plainly that of a file."""
    return entry.is_link and not _FILE_SUFFIX.search(entry.name) and not os.path.exists(entry.path)


def _leads_back(entry: os.DirEntry[str]) -> bool:
    """Whether it is a link to a folder on its own path, which a walk would never leave."""
    if not (entry.is_symlink() and entry.is_dir()):
        return False
    return any(parent.samefile(entry) for parent in pathlib.Path(entry).parents)
