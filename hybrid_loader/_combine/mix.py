"""`hl.mix`: several sources and their weights, from which a loader makes an order."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from hybrid_loader._combine.base import Endless, Provenance, is_ordered
from hybrid_loader._combine.concat import Concat, open_parts
from hybrid_loader._core.arguments import fraction, integer
from hybrid_loader._order.mixture import MAX_ROWS, Stage


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture(Endless):
    source: Concat
    stages: tuple[Stage, ...]
    """Sorted by their first row. The first stage starts at row 0."""

    def provenance(self, indices: Any) -> list[Provenance]:
        """Where the records at these indices come from, as for `concat` of its sources."""
        return self.source.provenance(indices)


def mix(
    sources: Sequence[Any] | Mapping[Any, Any],
    weights: Iterable[float] | Mapping[Any, float],
    *,
    stages: Mapping[int, Any] | None = None,
) -> Mixture:
    """An endless mixture of finite sources, for a `Loader`.

    Among the first n rows, each source's count is within 3 of n times its fraction of the weights,
    for up to 64 sources. Each source goes through its own epochs, with the loader's `shuffle` and
    `seed`. Record indices are those of `concat(sources)`, and
    `.provenance(loader.indices(step))` tells which files they come from.

    Args:
        sources: A list or a dict. All their records must have the same keys, shapes and dtypes.
        weights: How often each source is drawn, in any unit. It is a list, or a dict with the same
            keys. To mix by tokens, `pack` first.
        stages: `{row: weights}`, to change the weights at those rows of the run.
    """
    parts, keys = open_parts(sources, "hl.mix")
    source = Concat(parts, keys, mixed=True)
    if stages is not None and not isinstance(stages, Mapping):
        raise TypeError(f"stages must be a dict, as in {{1000: weights}}, but is {stages!r}.")
    by_row = {0: _proportions("weights", weights, keys, source)}
    for row, given in (stages or {}).items():
        row = integer("the row of a stage", row, 0, MAX_ROWS)
        by_row[row] = _proportions(f"stages[{row}]", given, keys, source)
    return Mixture(source, tuple(Stage(*item) for item in sorted(by_row.items())))


def _proportions(name: str, weights: Any, keys: list[Any], source: Concat) -> tuple[Fraction, ...]:
    """Checks the weights, and scales them to sum to 1, in the order of `keys`."""
    if not is_ordered(weights):
        raise TypeError(f"{name} must be a list or a dict of numbers, but is {weights!r}.")
    given = dict(weights if isinstance(weights, Mapping) else enumerate(weights))
    if set(given) != set(keys):
        raise ValueError(
            f"{name} has the keys {list(given)}, but the sources have {keys}. Give one weight "
            "for each source, in a list for a list and in a dict for a dict."
        )
    exact = [fraction(f"{name}[{key!r}]", given[key]) for key in keys]
    if not any(exact):
        raise ValueError(f"{name} are all zero. At least one must be positive.")
    for key, weight, part in zip(keys, exact, source.sources, strict=True):
        if weight and not len(part):
            raise ValueError(
                f"part {key!r} of hl.mix is empty, but {name}[{key!r}] is {given[key]}. Leave it "
                "out, or give it a weight of 0."
            )
    total = sum(exact)
    return tuple(weight / total for weight in exact)
