"""Finding the classes of an image folder, and the images of each class."""

import hashlib
import os
import warnings
import zlib
from typing import NamedTuple

import numpy as np

from hybrid_loader._storage import errors
from hybrid_loader._storage.files import FolderEntry, version_of
from hybrid_loader._storage.paths import ListFolder, may_be_lost_folder

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".heic", ".heif", ".jxl"),
)
_NOT_DATA = frozenset({"__MACOSX", "__pycache__", "@eaDir", "lost+found"})
UNKNOWN_VERSION = 0
"""An image's version if the listing gives none. The first read then sets it."""


def class_folders(entries: ListFolder, root: str, shown: str) -> dict[str, str]:
    """The path of each class, by name."""
    found = sorted(entry for entry in entries(root) if _is_data(entry.name))
    classes = {name: path for name, path, is_folder, *_ in found if is_folder}
    for entry in found:
        if entry.is_link and not os.path.exists(entry.path):
            raise errors.link_to_nothing(entry.path)
    if not classes:
        raise FileNotFoundError(
            f"{shown} has no subfolders. hl.image_folder needs one for each class, as in "
            "folder/cat/1.jpg. Images with no labels can all go in one."
        )
    if strays := [x.name for x in found if not x.is_folder and _is_image(x.name)]:
        warnings.warn(
            f"{shown} has images in no class folder, which are left out: {len(strays):,}, such as "
            f"{strays[0]}. Move them into a subfolder.",
            stacklevel=3,
        )
    return classes


class _RealPath(NamedTuple):
    """Where a folder, or an image that is a link, really lies."""

    path: str
    real: str
    is_folder: bool


class _Listing(NamedTuple):
    """The images of one class, sorted by folder and then by name."""

    paths: bytes
    """The paths relative to the root, each ended by a NUL."""
    versions: np.ndarray
    digest: bytes
    """A digest of the names, which are not quoted as a URL's are. Checkpoints depend on it."""
    real_paths: list[_RealPath]


def list_class(entries: ListFolder, root: str, is_local: bool, top: str | None) -> _Listing:
    """Lists the images at any depth under `top`, which is None for a class with no folder."""
    waiting, real_paths = [("", top)] if top else [], []
    by_folder: dict[str, list[FolderEntry]] = {}
    while waiting:
        place, folder = waiting.pop()
        by_folder[place] = []
        if is_local:
            real_paths.append(_RealPath(folder, os.path.realpath(folder), True))
        for entry in sorted(x for x in entries(folder) if _is_data(x.name)):
            if entry.is_folder:
                waiting.append((f"{place}/{entry.name}", entry.path))
            elif _is_image(entry.name):
                by_folder[place].append(entry)
                if entry.is_link:
                    real_paths.append(_RealPath(entry.path, os.path.realpath(entry.path), False))
            elif may_be_lost_folder(entry):
                raise errors.link_to_nothing(entry.path)
    images = [(place, entry) for place in sorted(by_folder) for entry in by_folder[place]]
    names = "".join([f"{place}/{entry.name}\0" for place, entry in images])
    paths = "".join([entry.path.removeprefix(root) + "\0" for _, entry in images])
    found = [_local_version(entry.path) if is_local else entry.version for _, entry in images]
    versions = np.array([short_version(x) if x else UNKNOWN_VERSION for x in found], np.uint32)
    digest = hashlib.sha256(names.encode(errors="surrogateescape")).digest()
    return _Listing(os.fsencode(paths), versions, digest, real_paths)


def refuse_repeats(real_paths: list[_RealPath]) -> None:
    """Raises if a link makes a folder or an image appear twice.

    Several links to one file outside the folder are allowed, since that is how Hugging Face's
    cache stores equal images.
    """
    folders: dict[str, str] = {}
    for path, real, is_folder in sorted(real_paths, key=lambda x: not x.is_folder):
        parent, name = os.path.split(real)
        if is_folder:
            first = folders.setdefault(real, path)
        elif parent in folders and _is_data(name) and _is_image(name):
            first = os.path.join(folders[parent], name)
        else:
            continue
        if first != path:
            raise ValueError(
                f"a link makes {first} and {path} the same, so images would be read twice. Remove "
                "the link, or if that is meant, put a copy in its place."
            )


def _local_version(path: str) -> str | None:
    try:
        found = os.stat(path)
    except OSError:  # The error is raised when the image is read.
        return None
    return version_of(found.st_size, str(found.st_mtime_ns))


def short_version(version: str) -> int:
    """A `File.version` in four bytes, since one is kept for every image."""
    return zlib.crc32(version.encode()) or 1


def _is_data(name: str) -> bool:
    return not name.startswith(".") and name not in _NOT_DATA


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)
