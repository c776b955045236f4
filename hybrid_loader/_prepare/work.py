"""Doing one unit: reading its records, calling the function, and storing the results."""

import dataclasses
import functools
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from hybrid_loader._core.errors import FILTERED, MismatchError, Raised, describe
from hybrid_loader._core.failures import is_skippable
from hybrid_loader._prepare.calls import NOT_THE_RECORD, Function
from hybrid_loader._prepare.encoding import size_of
from hybrid_loader._prepare.forms import Form
from hybrid_loader._prepare.layout import Layout, unit_name
from hybrid_loader._prepare.parts import PartWriter
from hybrid_loader._prepare.reading import Inputs
from hybrid_loader._prepare.samples import SPREAD, Sample, SampleChooser
from hybrid_loader._prepare.units import BATCH_RECORDS
from hybrid_loader._prepare.workers import Sent
from hybrid_loader._storage.threads import in_thread
from hybrid_loader._storage.url_errors import shown

_BATCH_BYTES = 2**26

Batch = list[tuple[int, Any, int]]
"""For each record, its index, the record itself and its size."""


@dataclasses.dataclass(frozen=True)
class UnitSettings:
    """What all the units of one call have in common."""

    layout: Layout
    function: Function
    skips: bool
    stores_inputs: bool
    plan: str
    """The digest of the folder's plan."""
    form: Form
    """The form of the first results. Each unit starts from it, so that a mismatch shows early."""
    num_units: int


def do_unit(settings: Sent, inputs: Sent, number: int, indices: range) -> None:
    """Stores a unit's results, and then the summary that marks it as done."""
    start_unit(settings.value, inputs.value, number, indices).result()


def start_unit(settings: UnitSettings, inputs: Inputs, number: int, indices: range) -> Future[None]:
    """Like `do_unit`, but it leaves the last writes to another thread, and returns their future."""
    with settings.function.running():
        return _Unit(settings, inputs, number, indices).run()


def _unstorable(inputs: Inputs, first: int, last: int, error: MismatchError) -> Exception:
    """The error for a result of the records from `first` to `last`."""
    what = "its result" if first == last else f"a result of the batch from here to record {last}"
    return inputs.error(MismatchError(f"{what} cannot be stored: {error}"), first)


class _Unit:
    def __init__(self, settings: UnitSettings, inputs: Inputs, number: int, indices: range) -> None:
        self._settings, self._function = settings, settings.function
        self._inputs, self._number, self._indices = inputs, number, indices
        self._writer = PartWriter(settings.layout, number, settings.form)
        count = -(-SPREAD // settings.num_units)
        middles = (len(indices) * (2 * x + 1) // (2 * count) for x in range(count))
        self._chooser = SampleChooser(indices[x] for x in middles)
        self._seeks_dropped = number == 0
        self._skipped: list[int] = []
        self._first_error: str | None = None

    def run(self) -> Future[None]:
        if self._function.batched:
            for batch in self._batches():
                self._do_batch(batch)
        else:
            for index, record, size in self._records():
                self._do_record(index, record, size)
        parts = self._writer.finish()
        try:  # A sample is one record, which keeps only one core busy. The write has another.
            samples = self._chooser.samples(self._function, self._settings.stores_inputs)
        except Exception:
            parts.result()
            raise
        return in_thread(lambda: self._write_summary(parts.result(), samples))

    def _write_summary(self, parts: list[dict[str, Any]], samples: list[Sample]) -> None:
        summary = {
            "plan": self._settings.plan,
            "parts": parts,
            "form": self._writer.form,
            "skipped": sorted(self._skipped),
            "error": self._first_error,
            "samples": samples,
        }
        self._settings.layout.write(self._settings.layout.units, unit_name(self._number), summary)

    def _records(self) -> Iterator[tuple[int, Any, int]]:
        for index, record, size in self._inputs.read(self._indices):
            if type(record) is Raised:
                self._skip(index, record.error)
            elif record is not FILTERED:
                yield index, record, size

    def _batches(self) -> Iterator[Batch]:
        """Divides the records into batches of about equal size, so that the last is not tiny."""
        count = -(-len(self._indices) // BATCH_RECORDS)
        most, batch, nbytes = -(-len(self._indices) // count), [], 0
        for item in self._records():
            batch.append(item)
            nbytes += item[2]
            if len(batch) == most or nbytes >= _BATCH_BYTES:
                yield batch
                batch, nbytes = [], 0
        if batch:
            yield batch

    def _do_record(self, index: int, record: Any, size: int) -> None:
        try:
            results = self._function([record])
        except MemoryError:
            raise
        except Exception as error:
            self._skip(index, error)
            self._chooser.offer(index, record, None, None)
            return
        (nbytes,) = self._store(results, index, index)
        self._chooser.offer(index, record, (nbytes, size), results)

    def _do_batch(self, batch: Batch) -> None:
        try:
            results = self._function([record for _, record, _ in batch])
        except NOT_THE_RECORD:
            raise
        except Exception as error:
            if rest := self._without_culprits(batch, error):
                self._do_batch(rest)
            return
        sizes = self._store(results, batch[0][0], batch[-1][0])
        if len(sizes) != len(batch):
            sizes = [0] * len(batch)  # The results cannot be matched to their records.
            if len(results) < len(batch) and self._seeks_dropped:
                self._seeks_dropped = False
                self._find_dropped(batch, sizes)
        for (index, record, size), nbytes in zip(batch, sizes, strict=True):
            self._chooser.offer(index, record, (nbytes, size), None)

    def _find_dropped(self, batch: Batch, sizes: list[int]) -> None:
        """Bisects for a record that is dropped, and sets its size to -1. It costs about a batch."""
        places = range(len(batch))
        while len(places) > 1:
            half = places[: len(places) // 2]
            places = half if self._drops([batch[x][1] for x in half]) else places[len(half) :]
        if self._drops([batch[places[0]][1]]):
            sizes[places[0]] = -1

    def _drops(self, records: list[Any]) -> bool:
        try:
            return self._function.count_kept(records) < len(records)
        except NOT_THE_RECORD:
            raise
        except Exception:  # For example, `np.stack` raises if every record was dropped.
            return True

    def _without_culprits(self, batch: Batch, error: Exception) -> Batch:
        bad = set()
        for place, own_error in self._function.culprits([record for _, record, _ in batch]):
            index, record, _ = batch[place]
            self._skip(index, own_error)
            self._chooser.offer(index, record, None, None)
            bad.add(place)
        if not bad:
            raise RuntimeError(
                f"fn raised on the batch of records {batch[0][0]} to {batch[-1][0]}, but on none "
                f"of them alone, so no record is to blame.\n\n{describe(error)}"
            ) from error
        return [item for place, item in enumerate(batch) if place not in bad]

    def _store(self, results: list[Any], first: int, last: int) -> list[int]:
        """Gives the results to the writer. Returns the size of each, or -1 if it is None."""
        blame = functools.partial(_unstorable, self._inputs, first, last)
        sizes = [-1 if result is None else size_of(result) for result in results]
        for result, nbytes in zip(results, sizes, strict=True):
            if result is not None:
                self._writer.add(result, nbytes, blame)
        return sizes

    def _skip(self, index: int, error: BaseException) -> None:
        if not (self._settings.skips and is_skippable(error)):
            raise self._inputs.error(error, index) from error
        self._skipped.append(index)
        if self._first_error is None:
            summary = "".join(traceback.format_exception_only(error)).strip()
            self._first_error = f"record {index} raised {shown(summary)[:500]}"
