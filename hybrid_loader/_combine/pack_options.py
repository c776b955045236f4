"""The options of `hl.pack`, checked, and what `too_long` makes of the records' lengths."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._combine import empty_packs
from hybrid_loader._combine.documents import DocumentForm
from hybrid_loader._combine.integers import compact
from hybrid_loader._combine.pack_records import Keys
from hybrid_loader._core.arguments import integer
from hybrid_loader._core.errors import Failure, MismatchError
from hybrid_loader._sources.source import Source

_MAX_LENGTH = 2**24
_TOO_LONG = "split", "truncate", "drop", "error"


class PackOptions(NamedTuple):
    keys: Keys
    capacities: list[int]
    """The length of a row, for each of the keys or for all."""
    method: str
    too_long: str | None
    max_records: int

    @classmethod
    def checked(cls, length: Any, method: Any, too_long: Any, max_records: Any) -> "PackOptions":
        keys = None
        if not isinstance(length, Mapping):
            capacities = [integer("length", length, 1, _MAX_LENGTH)]
        elif length and all(isinstance(key, str) for key in length):
            keys = sorted(map(str, length))
            capacities = [integer(f"length[{x!r}]", length[x], 1, _MAX_LENGTH) for x in keys]
        else:
            raise ValueError(
                f"length is {length!r}, but a dict needs the names of a record's arrays as its "
                "keys, as in {'inputs': 512, 'targets': 128}."
            )
        if method not in ("fit", "concat"):
            raise ValueError(f"method must be 'fit' or 'concat', but is {method!r}.")
        if too_long not in (None, *_TOO_LONG):
            raise ValueError(f"too_long must be one of {_TOO_LONG}, but is {too_long!r}.")
        if method == "concat" and (keys or too_long not in (None, "split")):
            option = "a length for each key" if keys else f"too_long={too_long!r}"
            raise ValueError(
                f"{option} needs method='fit', since 'concat' cuts records wherever a row ends."
            )
        most = sum(capacities)
        if max_records is not None:
            most = min(most, integer("max_records", max_records, 1))
        return cls(keys, capacities, method, "split" if method == "concat" else too_long, most)

    @property
    def length(self) -> int | dict[str, int]:
        """As the user would write it."""
        keys, capacities = self.keys, self.capacities
        return dict(zip(keys, capacities, strict=True)) if keys else capacities[0]


class Kept(NamedTuple):
    lengths: np.ndarray
    """How many tokens of each record go into the rows."""
    truncated: np.ndarray
    dropped: np.ndarray


def apply_too_long(
    source: Source, lengths: np.ndarray, form: DocumentForm, options: PackOptions
) -> Kept:
    capacities, none = np.array(options.capacities)[:, None], compact(np.zeros(0))
    has_one_array = len(form.keys) - len(form.scalars) == 1
    choice = options.too_long or ("split" if has_one_array else "error")
    if choice == "split" or not len(long := compact(np.flatnonzero((lengths > capacities).any(0)))):
        return Kept(lengths, none, none)
    if choice == "truncate":
        return Kept(compact(np.minimum(lengths, capacities)), long, none)
    if choice == "drop":
        kept = lengths.copy()
        kept[:, long] = 0
        if kept.any():
            return Kept(compact(kept), none, long)
        if empty_packs.is_allowed.get():
            raise empty_packs.NothingToPackError
    row = int((lengths[:, long[0]] > capacities[:, 0]).argmax())
    finding = (
        f"{f'its {options.keys[row]!r}' if options.keys else 'it'} has {lengths[row, long[0]]} "
        f"tokens, but a row has room for {capacities[row, 0]}. Of the {len(source):,} records, "
        f"{len(long):,} {'is' if len(long) == 1 else 'are'} too long"
    )
    remedy = (
        ", so too_long='drop' leaves nothing to pack. Raise length."
        if choice == "drop"
        else ". Raise length, or pass too_long='truncate' or 'drop'. With too_long='split', each "
        "piece of such a record is a segment of its own, which may be an answer with no prompt."
    )
    error = MismatchError(finding + remedy)
    raise MismatchError(Failure.of_record(error, int(long[0]), source).message)
