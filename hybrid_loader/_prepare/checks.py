"""Refusing a folder that was prepared from other data, or with another function."""

import functools
from collections.abc import Iterable
from typing import Any

from hybrid_loader._core.errors import FILTERED, Raised, describe
from hybrid_loader._formats.indexed_files import IndexedFiles
from hybrid_loader._prepare import forms, identity
from hybrid_loader._prepare.calls import Function
from hybrid_loader._prepare.json_values import from_json
from hybrid_loader._prepare.layout import Layout
from hybrid_loader._prepare.reading import Inputs
from hybrid_loader._prepare.samples import RAISED, Sample, stored_inputs, try_function
from hybrid_loader._sources.source import Source

_FIRST_RECORDS = 12
"""How many first records are checked in one call, which shows how a batched `fn` combines them."""


class Checker:
    """Compares this call's source and function with those that a folder was prepared from."""

    def __init__(self, layout: Layout, source: Source, function: Function) -> None:
        self.source = source
        self._layout, self._function = layout, function

    def describe_call(self) -> dict[str, Any]:
        """The description of this call that the plan and the manifest store."""
        return {
            "source": self._digest,
            "files": identity.file_versions(self.source),
            "batched": self._function.batched,
        }

    def keep_indexes_in_folder(self) -> None:
        """Lets all who work on the folder share the indexes, unless the user gave `index_dir`."""
        if isinstance(self.source, IndexedFiles) and self.source.index_folder is None:
            self.source = self.source.with_index_folder(self._layout.indexes)

    def check_call(self, stored: dict[str, Any]) -> None:
        """Raises unless this call matches `stored`, an earlier call's `describe_call()`."""
        if stored["batched"] != self._function.batched:
            raise self._layout.refusal(f"was prepared with batched={stored['batched']}")
        if stored["files"] and stored["files"] == identity.file_versions(self.source):
            self.keep_indexes_in_folder()
        elif stored["source"] != self._digest:
            raise self._layout.refusal(
                f"was prepared from other data than {repr(self.source)[:200]}: the records, the "
                "files or their order differ"
            )

    def check_samples(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            indices, stored = sample["indices"], sample["inputs"]
            if len(indices) > 1 and sample["outcome"] == RAISED:
                continue  # Nothing was stored for them, and the user may have fixed the error.
            # The first records are read again, since options such as `columns` change them.
            # Indexed files have no such options, and to read one record they load every index.
            is_first = indices[0] == 0 and not isinstance(self.source, IndexedFiles)
            if stored is None or is_first or not self._is_known_by_digest:
                inputs = self._read(range(indices[0], indices[-1] + 1))
            else:
                inputs = from_json(stored)
            with self._function.running():
                outcome, _, error = try_function(self._function, inputs)
            if outcome != sample["outcome"]:
                which = f"record {indices[0]}" if len(indices) == 1 else "the first records"
                now = "raises an error" if error else "gives another result"
                refusal = self._layout.refusal(
                    f"was prepared with another function or from other data: fn now {now} for "
                    f"{which}. If you have changed neither, fn is random, keeps state, or gives "
                    "other results on other machines"
                )
                if error:
                    refusal.add_note(f"\n{describe(error)}")
                raise refusal

    def first_sample(self) -> tuple[Sample, forms.Form]:
        """The sample of the first records, and the form of their results.

        It refuses a function whose results cannot be repeated, before the long work begins.
        """
        indices = range(min(_FIRST_RECORDS, len(self.source)))
        inputs = self._read(indices)
        with self._function.running():
            trial, again = (try_function(self._function, inputs) for _ in range(2))
        if trial.outcome != again.outcome:
            raise ValueError(
                "fn gave two different results for the same records, so no later call could tell "
                "whether the folder is up to date. Keep state out of fn, and seed any randomness "
                "from the record itself."
            )
        stored = stored_inputs(inputs) if self._is_known_by_digest else None
        return {"indices": list(indices), "inputs": stored, "outcome": trial.outcome}, trial.form

    @functools.cached_property
    def _digest(self) -> str:
        return identity.source_digest(self.source)

    @functools.cached_property
    def _is_known_by_digest(self) -> bool:
        return identity.is_known_by_digest(self.source)

    @functools.cached_property
    def inputs(self) -> Inputs:
        """Units that are done in this process use it too, so the first chunk is decoded once."""
        return Inputs(self.source)

    def _read(self, indices: range) -> list[Any]:
        with self._function.running():  # The source may run the user's code too.
            found = list(self.inputs.read(indices))
        return [x for _, x, _ in found if x is not FILTERED and type(x) is not Raised]
