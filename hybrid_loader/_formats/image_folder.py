"""A folder of images, with one class in each subfolder."""

import functools
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hybrid_loader._core.limits import RECORD_LIMIT
from hybrid_loader._sources.source import Source
from hybrid_loader._storage import urls
from hybrid_loader._storage.files import LocalFile
from hybrid_loader._storage.paths import ListFolder, listed, local_entries

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".heic", ".heif", ".jxl"),
)
_NOT_DATA = frozenset({"__MACOSX", "__pycache__", "@eaDir", "lost+found"})
_FETCHES_AT_ONCE = 32


class ImageFolder(Source):
    """Records of `{"image": bytes, "label": int32}`. Each read opens the image's file.

    Attributes:
        classes: The names of the subfolders, sorted. A label is a position in this list.
        labels: Each record's label, as a read-only `int32` array.
    """

    def __init__(
        self, root: str, store: urls.Store | None, counts: dict[str, int], packed: bytes
    ) -> None:
        """`packed` is the images' paths after `root`, each ended by a NUL, compressed."""
        self._root, self._store, self._counts, self._packed = root, store, counts, packed
        self.classes = list(counts)
        self.labels = np.repeat(np.arange(len(counts), dtype=np.int32), list(counts.values()))
        self.labels.flags.writeable = False
        self._names = zlib.decompress(packed)
        self._ends = np.flatnonzero(np.frombuffer(self._names, np.uint8) == 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageFolder, (self._root, self._store, self._counts, self._packed)

    def __repr__(self) -> str:
        return f"image_folder({_shown(self._root, self._store)!r})"

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray) -> Iterator[Any]:
        """It is lazy, so that a transform can shrink an image before many more are read."""
        wanted = indices.tolist()
        if self._store is None:
            yield from map(self._record, wanted)
            return
        for start in range(0, len(wanted), _FETCHES_AT_ONCE):
            yield from urls.at_once(self._record, wanted[start : start + _FETCHES_AT_ONCE])

    def file_of(self, index: int) -> str:
        return _shown(self._path(index), self._store)

    def _path(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return self._root + os.fsdecode(self._names[start : self._ends[index]])

    def _record(self, index: int) -> dict[str, Any]:
        return {"image": self._bytes(index), "label": self.labels[index]}

    def _bytes(self, index: int) -> bytes:
        path, store = self._path(index), self._store
        file = store.lookup(path) if store else LocalFile.at(path)
        if file is None or not file.size:
            raise OSError(f"{self.file_of(index)} is empty. Restore or remove it.")
        if file.size > RECORD_LIMIT:
            raise OSError(
                f"{file.path} has {file.size:,} bytes, but a record may have at most "
                f"{RECORD_LIMIT:,}. Store a smaller copy, or cut it into tiles."
            )
        # This takes one request fewer than `file.read`, which looks a URL up again afterwards.
        return store.fetch(path, 0, file.size, file.size) if store else file.read(0, file.size)


def image_folder(
    folder: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> ImageFolder:
    """The images under a folder, as `{"image": bytes, "label": int32}`, for `hl.DecodeImage`.

    Each subfolder is a class, with its images at any depth. Classes and images are sorted as
    torchvision's `ImageFolder` sorts them. The source has `.classes` and `.labels`.

    Args:
        folder: A path or a URL.
        storage_options: For fsspec, with a URL.
    """
    if not isinstance(folder, str | bytes | os.PathLike):
        raise TypeError(f"hl.image_folder takes one path or URL, not a {type(folder).__name__}.")
    (path,) = listed(folder, "hl.image_folder")
    store = urls.Store(path, storage_options, "hl.image_folder") if urls.is_url(path) else None
    root = store.root if store else os.path.abspath(path)
    if store is None and not os.path.isdir(root):
        raise (NotADirectoryError if os.path.exists(root) else FileNotFoundError)(
            f"{root} is not a folder. Check the path, and unpack an archive first."
        )
    entries, each = (store.entries, urls.at_once) if store else (local_entries, map)
    classes = _classes(entries, root, _shown(root, store))
    counts, packer, packed = {}, zlib.compressobj(1), []
    listings = each(functools.partial(_images_under, entries, root), list(classes.values()))
    for (name, path), names in zip(classes.items(), listings, strict=True):
        if not names:
            raise FileNotFoundError(
                f"the class folder {_shown(path, store)} holds no image ({' '.join(_SUFFIXES)}). "
                "Add its images, or move it away, which lowers the labels of the later classes."
            )
        counts[name] = names.count(0)
        packed.append(packer.compress(names))
    return ImageFolder(root, store, counts, b"".join([*packed, packer.flush()]))


def _shown(path: str, store: urls.Store | None) -> str:
    return store.url_of(path) if store else path


def _is_data(name: str) -> bool:
    return not name.startswith(".") and name not in _NOT_DATA


def _is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _classes(entries: ListFolder, root: str, shown: str) -> dict[str, str]:
    """The path of each class, by name."""
    found = sorted(entry for entry in entries(root) if _is_data(entry.name))
    classes = {name: path for name, path, is_folder in found if is_folder}
    if not classes:
        raise FileNotFoundError(
            f"{shown} has no subfolders. hl.image_folder needs one for each class, as in "
            "folder/cat/1.jpg. Images with no labels can all go in one."
        )
    if loose := [name for name, _, is_folder in found if not is_folder and _is_image(name)]:
        warnings.warn(
            f"{shown} has images in no class folder, which are left out: {len(loose):,}, such as "
            f"{loose[0]}. Move them into a subfolder.",
            stacklevel=3,
        )
    if broken := [x for _, x, _ in found if os.path.islink(x) and not os.path.exists(x)]:
        warnings.warn(
            f"{broken[0]} is a link to nothing. If it was a class, the later labels are now lower.",
            stacklevel=3,
        )
    return classes


def _images_under(entries: ListFolder, root: str, folder: str) -> bytes:
    """Their paths after `root`, each ended by a NUL, sorted by folder and then by name."""
    waiting, by_folder = [("", folder)], {}
    while waiting:
        place, folder = waiting.pop()
        images = []
        for name, path, is_folder in sorted(entries(folder)):
            if is_folder and _is_data(name):
                waiting.append((f"{place}/{name}", path))
            elif _is_data(name) and _is_image(name):
                images.append(path.removeprefix(root))
        by_folder[place] = os.fsencode("\0".join([*images, ""]))
    return b"".join(by_folder[place] for place in sorted(by_folder))
