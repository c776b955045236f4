"""Anything with a length that gives one record for each index."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import grain

from hybrid_loader._core import internals
from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import FILTERED, Raised, pass_on_interrupt
from hybrid_loader._formats import hugging_face
from hybrid_loader._sources.old import Source

_RECORDS_AT_ONCE = 256


class Records(Source):
    """A list, or a PyTorch, Hugging Face or Grain dataset."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._is_grain = isinstance(dataset, grain.MapDataset)
        endless = self._is_grain and internals.is_endless(dataset)
        # Unlike `len`, this does not overflow before the limit can be checked.
        self.num_records = None if endless else int(dataset.__len__())
        self.in_memory = type(dataset) in (list, tuple)
        self.filters = self._is_grain and internals.has_filter(dataset)
        self._has_getitems = _has_sound_getitems(dataset)
        # Hugging Face's own takes any number, and each call costs as much as 20 records.
        self.reads_batches = (
            self._has_getitems and type(dataset) is not hugging_face.dataset_class()
        )
        self._gives_records = False

    def listed(self) -> Sequence[Any] | None:
        return self._dataset if self.in_memory else None

    def read_copies(self, indices: Sequence[int]) -> Iterator[Any]:
        if self.in_memory:
            return map(copy_record, self.read_each(indices), itertools.repeat(math.inf))
        return super().read_copies(indices)

    def read_each(self, indices: Sequence[int]) -> Iterator[Any]:
        if self._has_getitems and not self.reads_batches and len(indices) > _RECORDS_AT_ONCE:
            for start in range(0, len(indices), _RECORDS_AT_ONCE):
                yield from self.read_each(indices[start : start + _RECORDS_AT_ONCE])
            return
        if self._has_getitems and not self._gives_records and len(indices) > 1:
            # One index shows whether it collates. Two might pass for a pair of columns.
            yield from self.read_each(indices[:1])
            indices = indices[1:]
        if self._has_getitems and (records := self._read_together(indices)) is not None:
            yield from records
            return
        for index in indices:
            try:
                record = self._dataset[index]
            except BaseException as error:
                pass_on_interrupt(error)
                record = Raised(error)
            yield FILTERED if record is None and self._is_grain else record

    def _read_together(self, indices: Sequence[int]) -> Sequence[Any] | None:
        try:
            records = self._dataset.__getitems__(list(indices))
        except BaseException as error:
            pass_on_interrupt(error)
            return None  # Reading one by one finds the culprit.
        is_sequence = isinstance(records, list) or type(records) is tuple
        if not is_sequence or len(records) != len(indices):
            self._has_getitems = False  # It gives a collated batch.
            return None
        self._gives_records = True
        # A collated tuple of one column looks just like one record.
        unclear = type(records) is tuple and getattr(records[0], "shape", ())[:1] == (1,)
        return None if unclear and len(records) == 1 else records


def _has_sound_getitems(dataset: Any) -> bool:
    """True if it has a `__getitems__` that was written to match its `__getitem__`.

    A wrapper's `__getattr__`, or a base class, may offer one that passes its own by.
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
