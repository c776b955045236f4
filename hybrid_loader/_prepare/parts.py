"""Writing the records of one unit as Parquet files, a row group at a time."""

import hashlib
import io
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._core.limits import RECORD_LIMIT
from hybrid_loader._prepare import forms
from hybrid_loader._prepare.digests import digest_of
from hybrid_loader._prepare.encoding import EmptyShapes, Encoded, encode
from hybrid_loader._prepare.forms import Form
from hybrid_loader._prepare.layout import NAME_KEY, Layout, lengths_name, part_name, unit_name
from hybrid_loader._schema.arrow_values import lengths
from hybrid_loader._storage.threads import in_thread

GROUP_BYTES = 2**22
"""A row group ends at this size. `ChunkShuffle` holds a few dozen of them."""
GROUP_RECORDS = 2**14
"""It also ends at this many records, since small ones take much memory until they are encoded."""
PART_BYTES = 2**26
"""A file ends at this size, since it is built in memory."""
_MOST_BYTES = RECORD_LIMIT // 2
"""The largest record. Parquet widens each byte to four, and that must still fit in a chunk."""

Blame = Callable[[MismatchError], Exception]
"""Makes the error that names the input from which a record came."""


class PartWriter:
    """Takes records one at a time, and checks them against `form`, which it widens as it goes."""

    def __init__(self, layout: Layout, unit: int, form: Form) -> None:
        self.form = form
        self._layout, self._unit = layout, unit
        self._records: list[Any] = []
        self._blames: list[Blame] = []
        self._nbytes = 0
        self._part: _Part | None = None
        self._entries: list[dict[str, Any]] = []

    def add(self, record: Any, nbytes: int, blame: Blame) -> None:
        if nbytes > _MOST_BYTES:
            raise blame(
                MismatchError(
                    f"it takes {nbytes:,} bytes, past the limit of {_MOST_BYTES:,}. Cut it into "
                    "several records, with batched=True."
                )
            )
        self._records.append(record)
        self._blames.append(blame)
        self._nbytes += nbytes
        if self._nbytes >= GROUP_BYTES or len(self._records) >= GROUP_RECORDS:
            self._write_group(self._encode_group())

    def finish(self) -> Future[list[dict[str, Any]]]:
        """Writes what is left on another thread. The future has the manifest's entry for each file.

        The records are encoded in this thread, since that may call the user's objects.
        """
        encoded = self._encode_group() if self._records else None

        def write() -> list[dict[str, Any]]:
            if encoded:
                self._write_group(encoded)
            self._end_part()
            return self._entries

        return in_thread(write)

    def _encode_group(self) -> Encoded:
        encoded, self.form = _encode_within(self._records, self._blames, self.form)
        return encoded

    def _write_group(self, encoded: Encoded) -> None:
        # A file has one schema. It changes if a column that held only None gets a value.
        if self._part and self._part.type != forms.arrow_type(self.form):
            self._end_part()
        self._part = self._part or _Part(self.form)
        self._part.add(encoded, self._nbytes)
        self._records, self._blames, self._nbytes = [], [], 0
        if self._part.nbytes >= PART_BYTES:
            self._end_part()

    def _end_part(self) -> None:
        if part := self._part:
            self._part = None
            self._entries.append(part.store(self._layout, self._unit, len(self._entries)))


def _encode_within(records: list[Any], blames: list[Blame], form: Form) -> tuple[Encoded, Form]:
    """The encoded records, and the form that covers them too. An error names the first bad one."""
    try:
        encoded = encode(records)
        return encoded, forms.merged(form, encoded.form)
    except MismatchError:
        for record, blame in zip(records, blames, strict=True):
            try:
                form = forms.merged(form, encode([record]).form)
            except MismatchError as error:
                raise blame(error) from None
        raise


class _Part:
    """One Parquet file, in memory."""

    def __init__(self, form: Form) -> None:
        self.type, self.nbytes = forms.arrow_type(form), 0
        self._form, self._data = form, io.BytesIO()
        self._schema = pa.schema(
            {key: forms.arrow_type(x) for key, x in forms.column_forms(form).items()}
        )
        self._writer = pq.ParquetWriter(self._data, self._schema, write_page_checksum=True)
        self._digest = hashlib.sha256()
        self._rows: list[int] = []
        self._lengths: list[np.ndarray | None] = []
        self._empty_shapes: dict[str, EmptyShapes] = {}

    def add(self, encoded: Encoded, nbytes: int) -> None:
        array = forms.cast(encoded.array, self._form)
        columns = array.flatten() if "fields" in self._form else [array]
        self._writer.write_table(pa.table(columns, schema=self._schema), len(array))
        if encoded.empty_shapes:
            self._empty_shapes[str(len(self._rows))] = encoded.empty_shapes
        self._digest.update(digest_of(encoded).encode())
        self._rows.append(len(array))
        self._lengths.append(_shared_lengths(columns))
        self.nbytes += nbytes

    def store(self, layout: Layout, unit: int, number: int) -> dict[str, Any]:
        name = part_name(unit, number, self._digest.hexdigest())
        self._writer.add_key_value_metadata({NAME_KEY: name})
        self._writer.close()
        data, existing = self._data.getbuffer(), layout.root.file(name)
        # Keep a file that another process has written, since a loader may be reading it. But if
        # the unit is unfinished and the bytes differ, a broken copy may have left it.
        is_unfinished = existing and not layout.units.file(unit_name(unit))
        if is_unfinished and layout.root.read(name) != data:
            existing = None
        if existing is None:
            layout.root.write(name, data)
        return {
            "name": name,
            "size": existing.size if existing else len(data),
            "rows": self._rows,
            "decoded": self.nbytes,
            **self._store_lengths(layout, name),
            **({"empty_shapes": self._empty_shapes} if self._empty_shapes else {}),
        }

    def _store_lengths(self, layout: Layout, name: str) -> dict[str, Any]:
        """The manifest's "lengths": one number for all records, a file's name, or None."""
        known = [x for x in self._lengths if x is not None]
        if len(known) < len(self._lengths):
            return {"lengths": None}
        found = np.concatenate(known)
        if found.min() == found.max():
            return {"lengths": int(found[0])}
        np.save(file := io.BytesIO(), found.astype(np.min_scalar_type(found.max())))
        layout.lengths.write(lengths_name(name), file.getbuffer())
        return {"lengths": lengths_name(name), "lengths_crc32": zlib.crc32(file.getbuffer())}


def _shared_lengths(columns: list[Any]) -> np.ndarray | None:
    """The length of each record as `hl.pack` counts it, if all its arrays have the same."""
    if any(x.null_count or pa.types.is_struct(x.type) for x in columns):
        return None
    found = [lengths(x) for x in columns if pa.types.is_list(x.type)]
    return found[0] if found and all(np.array_equal(x, found[0]) for x in found) else None
