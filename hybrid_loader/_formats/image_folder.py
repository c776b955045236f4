"""A folder of images, with one class in each subfolder."""

import collections
import functools
import hashlib
import os
import reprlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid_loader._core.limits import RECORD_LIMIT
from hybrid_loader._formats.image_listing import (
    SUFFIXES,
    UNKNOWN_VERSION,
    class_folders,
    list_class,
    refuse_repeats,
    short_version,
)
from hybrid_loader._sources.source import Source
from hybrid_loader._storage import errors, urls
from hybrid_loader._storage.files import LocalFile
from hybrid_loader._storage.paths import listed, local_entries
from hybrid_loader._storage.threads import at_once

_FETCHES_AT_ONCE = 32


class ImageFolder(Source):
    """Records of `{"image": bytes, "label": int32}`. Each read opens the image's file.

    Attributes:
        classes: The names of the classes. A label is a position in this list.
        labels: Each record's label, as a read-only `int32` array.
    """

    def __init__(
        self,
        root: str,
        store: urls.Store | None,
        counts: dict[str, int],
        packed: bytes,
        versions: np.ndarray,
        fingerprint: str,
    ) -> None:
        """`packed` is the images' paths after `root`, each ended by a NUL, compressed."""
        self._root, self._store, self._counts, self._packed = root, store, counts, packed
        self._versions, self._fingerprint = versions.copy(), fingerprint
        self.classes = list(counts)
        self.labels = np.repeat(np.arange(len(counts), dtype=np.int32), list(counts.values()))
        self.labels.flags.writeable = False
        self._names = zlib.decompress(packed)
        self._ends = np.flatnonzero(np.frombuffer(self._names, np.uint8) == 0)

    def __reduce__(self) -> tuple[Any, ...]:
        listing = self._counts, self._packed, self._versions, self._fingerprint
        return ImageFolder, (self._root, self._store, *listing)

    def __repr__(self) -> str:
        return f"image_folder({_shown(self._root, self._store)!r})"

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray) -> Iterator[Any]:
        """Yields them lazily, so that a transform can shrink an image before many more are read."""
        wanted = indices.tolist()
        if self._store is None:
            yield from map(self._record, wanted)
            return
        for start in range(0, len(wanted), _FETCHES_AT_ONCE):
            yield from at_once(self._record, wanted[start : start + _FETCHES_AT_ONCE])

    def fingerprint(self) -> str:
        return self._fingerprint

    def file_of(self, index: int) -> str:
        return _shown(self._path(index), self._store)

    def _path(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return self._root + os.fsdecode(self._names[start : self._ends[index]])

    def _record(self, index: int) -> dict[str, Any]:
        return {"image": self._bytes(index), "label": self.labels[index]}

    def _bytes(self, index: int) -> bytes:
        path, store = self._path(index), self._store
        file = store.lookup(path, fresh=False) if store else LocalFile.at(path)
        version = file and short_version(file.version or str(file.size))
        if version and self._versions[index] == UNKNOWN_VERSION:
            self._versions[index] = version
        if file is None or self._versions[index] != version:
            raise errors.changed(self.file_of(index))
        if not file.size:
            raise OSError(f"{self.file_of(index)} is empty. Restore or remove it.")
        if file.size > RECORD_LIMIT:
            raise OSError(
                f"{file.path} has {file.size:,} bytes, but a record may have at most "
                f"{RECORD_LIMIT:,}. Store a smaller copy, or cut it into tiles."
            )
        return file.read(0, file.size)


def image_folder(
    folder: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ImageFolder:
    """The images under a folder, as `{"image": bytes, "label": int32}`, for `hl.DecodeImage`.

    Each subfolder is a class, with its images at any depth. Classes and images are sorted as
    torchvision's `ImageFolder` sorts them. The source has `.classes` and `.labels`.

    Args:
        folder: A path or a URL.
        classes: The names of all the classes, in the order of their labels, such as another
            folder's `.classes`. A class may then have no image, or no subfolder.
        storage_options: For fsspec, with a URL.
    """
    if not isinstance(folder, str | bytes | os.PathLike):
        raise TypeError(f"hl.image_folder takes one path or URL, not a {type(folder).__name__}.")
    classes = None if classes is None else _checked_classes(classes)
    (path,) = listed(folder, "hl.image_folder")
    store = urls.Store(path, storage_options, "hl.image_folder") if urls.is_url(path) else None
    root = store.root if store else os.path.abspath(path)
    if store is None and not os.path.isdir(root):
        raise (NotADirectoryError if os.path.exists(root) else FileNotFoundError)(
            f"{root} is not a folder. Check the path, and unpack an archive first."
        )
    entries, each = (store.entries, at_once) if store else (local_entries, map)
    folders = class_folders(entries, root, _shown(root, store))
    list_one = functools.partial(list_class, entries, root, not store)
    counts, packer, packed = {}, zlib.compressobj(1), []
    digest, versions, real_paths = hashlib.sha256(), [], []
    all_names = list(dict.fromkeys([*(classes or ()), *folders]))
    listings = each(list_one, list(map(folders.get, all_names)))
    for label, (name, listing) in enumerate(zip(all_names, listings, strict=True)):
        names = listing.paths
        if classes is None and not names:
            raise FileNotFoundError(
                f"the class folder {_shown(folders[name], store)} holds no image "
                f"({' '.join(SUFFIXES)}). Add its images, or pass classes= to keep its label. To "
                "move it away would lower the labels of the later classes."
            )
        if classes is not None and label >= len(classes):
            if not names:
                continue
            raise ValueError(
                f"{_shown(folders[name], store)} holds images, but classes lacks {name!r}. Add it. "
                "To leave its images out, take an hl.subset by the source's .labels."
            )
        counts[name] = names.count(0)
        packed.append(packer.compress(names))
        digest.update(name.encode(errors="surrogateescape") + b"\0" + listing.digest)
        versions.append(listing.versions)
        real_paths += listing.real_paths
    if not any(counts.values()):
        raise FileNotFoundError(
            f"no subfolder of {_shown(root, store)} holds an image ({' '.join(SUFFIXES)})."
        )
    refuse_repeats(real_paths)
    all_packed = b"".join([*packed, packer.flush()])
    return ImageFolder(
        root, store, counts, all_packed, np.concatenate(versions), digest.hexdigest()
    )


def _shown(path: str, store: urls.Store | None) -> str:
    return store.url_of(path) if store else path


def _checked_classes(classes: Any) -> list[str]:
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | Mapping)
    names = list(classes) if is_ordered and not isinstance(classes, frozenset) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            "classes must be a list of the subfolders' names, in the order of their labels, but is "
            f"{reprlib.repr(classes)}."
        )
    name, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"classes has {name!r} {count} times, but a class has only one label.")
    return list(map(str, names))
