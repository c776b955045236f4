"""Anything with a length that gives one record for each index."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import grain
import numpy as np

from hybrid_loader._core import internals
from hybrid_loader._core.errors import FILTERED
from hybrid_loader._formats import hugging_face
from hybrid_loader._formats.listed_images import decode_images, holds_images
from hybrid_loader._formats.tables import open_arrow
from hybrid_loader._sources.source import Source


class RecordList(Source):
    """A plain list or tuple of records."""

    def __init__(self, records: Sequence[Any]) -> None:
        self.records, self._length = records, len(records)
        self._has_images = holds_images(records[:1])

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Records({len(self)} records)"  # Grain's checkpoints hold this text.

    def read(self, indices: np.ndarray) -> list[Any]:
        records = list(map(self.records.__getitem__, indices.tolist()))
        if self._has_images:
            decode_images(records)
        return records


class Records(Source):
    """A dataset with `__getitem__`, such as PyTorch's, Hugging Face's or Grain's."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._is_grain = isinstance(dataset, grain.MapDataset)
        self.is_endless = self._is_grain and internals.is_endless(dataset)
        # Unlike `len`, this does not overflow before the limit can be checked.
        self._length = 0 if self.is_endless else int(dataset.__len__())
        self._uses_getitems = _has_sound_getitems(dataset)
        self._has_tried_getitems = False

    def __len__(self) -> int:
        if self.is_endless:
            raise TypeError("an endless dataset has no len().")
        return self._length

    def __repr__(self) -> str:
        return f"Records({None if self.is_endless else self._length} records)"

    @property
    def has_filter(self) -> bool:
        return self._is_grain and internals.has_filter(self._dataset)

    @property
    def needs_whole_batches(self) -> bool:
        """True if `__getitems__` expects exactly one batch. Hugging Face's takes any number."""
        return self._uses_getitems and type(self._dataset) is not hugging_face.dataset_class()

    def read(self, indices: np.ndarray) -> list[Any] | Iterator[Any]:
        wanted = indices.tolist()
        if self._uses_getitems and not self._has_tried_getitems and len(wanted) > 1:
            # Find out with one index whether it collates. Two records look like two columns.
            self._read_together(wanted[:1])
        records = self._read_together(wanted) if self._uses_getitems else None
        return self._read_each(wanted) if records is None else records

    def _hl_only_key(self, key: Any) -> Source | None:
        """Selects one column of a Hugging Face dataset, so that the others are not decoded."""
        if (narrowed := hugging_face.only_column(self._dataset, key)) is None:
            return None
        return open_arrow(narrowed) or Records(narrowed)

    def _read_each(self, indices: list[int]) -> Iterator[Any]:
        for index in indices:
            record = self._dataset[index]
            yield FILTERED if record is None and self._is_grain else record

    def _read_together(self, indices: list[int]) -> list[Any] | None:
        """The records from `__getitems__`, or None if its result may be a collated batch."""
        records = self._dataset.__getitems__(list(indices))
        is_sequence = isinstance(records, list) or type(records) is tuple
        if not is_sequence or len(records) != len(indices):
            self._uses_getitems = False
            return None
        self._has_tried_getitems = True
        # A collated tuple of one column looks just like one record.
        unclear = type(records) is tuple and getattr(records[0], "shape", ())[:1] == (1,)
        return None if unclear and len(records) == 1 else list(records)


def _has_sound_getitems(dataset: Any) -> bool:
    """True if it has a `__getitems__` that was written to match its `__getitem__`.

    One that comes from a base class, or through `__getattr__`, would bypass its `__getitem__`.
    """
    owners = getattr(dataset, "__dict__", {}), *map(vars, type(dataset).__mro__)
    owner = next((x for x in owners if "__getitems__" in x or "__getitem__" in x), {})
    if not owner.get("__getitems__") or hugging_face.mixes_records(dataset):
        return False
    # PyTorch's `Subset` and `StackDataset` call those of their datasets.
    inner = owners[0].get("datasets", [owners[0].get("dataset")])
    inner = inner.values() if isinstance(inner, dict) else inner
    inner = inner if isinstance(inner, Collection) else ()
    return all(_has_sound_getitems(x) for x in inner if hasattr(x, "__getitems__"))
