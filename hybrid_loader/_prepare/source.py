"""A finished folder as a source."""

import contextlib
import io
import zlib
from typing import Any

import numpy as np

from hybrid_loader._core.errors import StorageError
from hybrid_loader._formats.parquet_files import Footer
from hybrid_loader._formats.parquet_footers import Footers
from hybrid_loader._prepare import forms
from hybrid_loader._prepare.decoding import decode
from hybrid_loader._prepare.layout import MANIFEST, NAME_KEY, Layout, unit_name
from hybrid_loader._sources import chunks
from hybrid_loader._sources.chunked import ChunkedSource
from hybrid_loader._storage.files import FetchedRanges, File
from hybrid_loader._storage.threads import at_once

_LENGTHS_AT_ONCE = 64
"""`hl.pack` asks for the lengths in order, so those of the next files are fetched side by side."""


class Prepared(ChunkedSource):
    """What `hl.prepare` returns. Its chunks are the row groups of the folder's files.

    The manifest lists them, so a file's footer is not read until one of its records is.

    Attributes:
        skipped: The indices, in the source that was prepared, of the records that raised.
    """

    _hl_copies_chunks = False  # Arrow decodes each row group into new memory.

    def __init__(self, layout: Layout, manifest: dict[str, Any]) -> None:
        self._layout, self._form, self._parts = layout, manifest["form"], manifest["parts"]
        self._fingerprint: str = manifest["fingerprint"]
        self.skipped: list[int] = manifest["skipped"]
        self._files = _find_parts(layout, self._parts)
        self._footers = Footers(self._files)
        self._columns = set(forms.column_forms(self._form))
        self.chunk_sizes = [rows for part in self._parts for rows in part["rows"]]
        self._first_groups = np.cumsum([0, *(len(part["rows"]) for part in self._parts)])
        self._first_rows = np.cumsum([0, *(sum(part["rows"]) for part in self._parts)])
        self._lengths: dict[int, np.ndarray] = {}
        if self._files[0].is_remote:
            self._hl_remote_bytes = self._for_each_group("size")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lengths": {}}

    def __repr__(self) -> str:
        return f"prepare({self._layout.root.path!r})"

    def fingerprint(self) -> str:
        return self._fingerprint

    def chunk_bytes(self) -> np.ndarray:
        return self._for_each_group("decoded")

    def read_chunk(self, number: int) -> Any:
        place, group = chunks.locate(self._first_groups, number)
        columns = self._footer(place, group).read(group, self._columns)
        shapes = self._parts[place].get("empty_shapes", {}).get(str(group), {})
        return decode(columns, self._form, shapes)

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        found = np.empty(len(indices), np.int64)
        for place, places, rows in chunks.split(self._first_rows, indices):
            if (lengths := self._parts[place]["lengths"]) is None:
                return None
            found[places] = lengths if isinstance(lengths, int) else self._listed(place)[rows]
        return found

    def file_of(self, index: int) -> str:
        return self._files[chunks.locate(self._first_rows, index)[0]].path

    def place_of(self, index: int) -> str:
        return f"row {chunks.locate(self._first_rows, index)[1]}"

    def close(self) -> None:
        super().close()
        self._lengths = {}

    def _hl_fetch(self, number: int) -> FetchedRanges:
        place, group = chunks.locate(self._first_groups, number)
        return self._footer(place, group).fetch(group, self._columns)

    def _footer(self, place: int, group: int) -> Footer:
        footer, name = self._footers.of_group(place, group), self._parts[place]["name"]
        if footer.note(NAME_KEY) not in (None, name.encode()):
            finding = f"{self._files[place].path} has been replaced by another Parquet file"
            raise StorageError(_lost(self._layout, name, finding))
        return footer

    def _for_each_group(self, key: str) -> np.ndarray:
        """A size that the manifest gives for each file, divided among its row groups."""
        counts = np.diff(self._first_groups)
        return (np.array([part[key] for part in self._parts]) // counts).repeat(counts)

    def _listed(self, place: int) -> np.ndarray:
        """The lengths of the records of one file."""
        known, folder = self._lengths, self._layout.lengths
        if place not in known:
            ahead = enumerate(self._parts[place : place + _LENGTHS_AT_ONCE], place)
            names = {x: y["lengths"] for x, y in ahead if isinstance(y["lengths"], str)}
            contents = at_once(folder.read, names.values(), folder.is_remote)
            for (number, name), data in zip(names.items(), contents, strict=True):
                if (lengths := _load_lengths(data or b"", self._parts[number])) is None:
                    finding = f"{folder.path}/{name} is missing or damaged"
                    raise StorageError(_lost(self._layout, name, finding))
                known[number] = lengths
        return known[place]


def _load_lengths(data: bytes, part: dict[str, Any]) -> np.ndarray | None:
    if part.get("lengths_crc32") in (None, zlib.crc32(data)):
        with contextlib.suppress(ValueError, EOFError):
            return np.load(io.BytesIO(data), allow_pickle=False).reshape(sum(part["rows"]))
    return None


def _find_parts(layout: Layout, parts: list[dict[str, Any]]) -> list[File]:
    """The files that the manifest names, from one listing."""
    files = layout.root.files()
    for name, size in ((part["name"], part["size"]) for part in parts):
        path = f"{layout.root.path}/{name}"
        if name not in files:
            raise ValueError(_lost(layout, name, f"{path} is missing"))
        if files[name].size != size:
            finding = f"{path} has {files[name].size:,} bytes, but was written with {size:,}"
            raise ValueError(_lost(layout, name, finding))
    own = [files.pop(part["name"]) for part in parts]
    layout.refuse_foreign(x for x in files if x.endswith(".parquet"))  # `hl.parquet` reads them.
    return own


def _lost(layout: Layout, name: str, finding: str) -> str:
    unit = unit_name(int(name.partition("-")[0]))
    return (
        f"{finding}. Restore it, use another folder, or delete this one. To make only this file "
        f"again, delete what is left of it, {layout.units.path}/{unit} and "
        f"{layout.own.path}/{MANIFEST}, and call hl.prepare again."
    )
