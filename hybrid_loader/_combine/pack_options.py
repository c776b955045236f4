"""The options of `hl.pack`, and their checks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hybrid_loader._combine.pack_records import Keys
from hybrid_loader._core.arguments import integer

_MAX_LENGTH = 2**24
_TOO_LONG = "split", "truncate", "drop", "error"


class PackOptions(NamedTuple):
    keys: Keys
    capacities: list[int]
    """The length of a row for each of `keys`. If `keys` is None, it has one entry."""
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
        """The option in the form in which the user passes it."""
        keys, capacities = self.keys, self.capacities
        return dict(zip(keys, capacities, strict=True)) if keys else capacities[0]
