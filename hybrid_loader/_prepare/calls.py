"""Calling the user's function, and finding the record that made it raise."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.empty_packs import may_pack_nothing
from hybrid_loader._combine.pack import Packed
from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import StorageError
from hybrid_loader._formats.detection import open_source
from hybrid_loader._prepare.encoding import snapshot
from hybrid_loader._schema.tables import is_table
from hybrid_loader._sources.results import as_records
from hybrid_loader._sources.source import Source
from hybrid_loader._transforms.host import jax_on_cpu

_JAX_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "jax_enable_x64": jax.enable_x64,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_threefry_partitionable": jax.threefry_partitionable,
}
"""Options that change a function's results, so workers must use the caller's values."""


class ReturnError(TypeError):
    """A batched function has not returned records. No record is to blame."""


NOT_THE_RECORD = StorageError, MemoryError, ReturnError
"""These errors are never blamed on a record, and never skipped."""


def _jax_options() -> dict[str, Any]:
    return {name: getattr(jax.config, name) for name in _JAX_OPTIONS}


@dataclasses.dataclass(frozen=True)
class Function:
    """The user's function, with what it needs to give the same results in any process."""

    fn: Callable[[Any], Any]
    batched: bool
    jax_options: dict[str, Any] = dataclasses.field(default_factory=_jax_options)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context in which the function must be called, with the caller's JAX options."""
        with contextlib.ExitStack() as stack, jax_on_cpu(), may_pack_nothing():
            for name, value in self.jax_options.items():
                stack.enter_context(_JAX_OPTIONS[name](value))
            yield

    def __call__(self, records: list[Any]) -> list[Any]:
        """The results, with None for a dropped record. It copies both inputs and results."""
        if not self.batched:
            return [snapshot(self.fn(copy_record(record))) for record in records]
        return _listed(self._call_batched(records)) if records else []

    def count_kept(self, records: list[Any]) -> int:
        """How many records a batched function gives for these, or has packed into its rows."""
        result = self._call_batched(records)
        if isinstance(result, Packed):
            return len(result.sources[0]) - len(result.dropped)
        return sum(record is not None for record in _listed(result))

    def culprits(self, records: list[Any], first: int = 0) -> Iterator[tuple[int, Exception]]:
        """The place and the error of each record that raises alone, found by halving."""
        try:
            self(records)
            return
        except NOT_THE_RECORD:
            raise
        except Exception as error:
            if len(records) == 1:
                yield first, error
                return
        half = len(records) // 2
        yield from self.culprits(records[:half], first)
        yield from self.culprits(records[half:], first + half)

    def _call_batched(self, records: list[Any]) -> Any:
        result = self.fn(list(map(copy_record, records)))
        if isinstance(result, tuple) and any(
            type(x) is list or getattr(x, "shape", ()) for x in result
        ):
            raise ReturnError(
                "with batched=True, fn returned a tuple of arrays or lists, which may be columns "
                "or records. Return columns as a dict or as zip(*columns), and records as a list."
            )
        return result


def _listed(result: Any) -> list[Any]:
    """Converts what a batched function has returned to a list of copies of its records."""
    if isinstance(result, Mapping):  # To iterate over it would give its keys.
        return _rows(result)
    if is_table(result):
        result = open_source(result)
    if isinstance(result, Source):
        count = len(result)
        return list(as_records(result.read(np.arange(count)), count, copy=True)) if count else []
    is_iterable = isinstance(result, Iterable) or hasattr(result, "__getitem__")
    if not is_iterable or isinstance(result, str | bytes | set | frozenset):
        raise ReturnError(
            f"with batched=True, fn must return records in order, such as a list or a generator "
            f"of them, but it returned a {type(result).__name__}."
        )
    return [snapshot(record) for record in result]


def _rows(columns: Mapping[Any, Any]) -> list[Any]:
    """The records of a dict of columns, which is what Hugging Face's tokenisers return."""
    try:
        values = [_listed(column) for column in columns.values()]
        return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
    except (TypeError, ValueError):
        raise ReturnError(
            "with batched=True, a dict that fn returns must hold columns of one length, with a "
            "row for each record. To return one record, put it in a list."
        ) from None
