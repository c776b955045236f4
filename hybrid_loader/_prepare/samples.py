"""The few input records with which a later call tells whether its function is the same.

A sample is a dict that JSON can hold. It has the "indices" of some records in the source, those
"inputs" if they are stored, and the "outcome" of the function on them.
"""

import contextlib
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from hybrid_loader._prepare.calls import NOT_THE_RECORD, Function
from hybrid_loader._prepare.digests import digest_of
from hybrid_loader._prepare.encoding import encode
from hybrid_loader._prepare.forms import UNKNOWN, Form
from hybrid_loader._prepare.json_values import to_json

Sample = dict[str, Any]

SPREAD = 16
"""How many samples are spread evenly over the source."""
RAISED = "raised"
_MOST_BYTES = 2**24
"""A larger input is not stored, but read from the source for each check."""


class Trial(NamedTuple):
    outcome: str
    """A digest of the results, or `RAISED`."""
    form: Form
    error: Exception | None = None


def try_function(function: Function, inputs: list[Any]) -> Trial:
    try:
        return _trial_of(function(inputs))
    except NOT_THE_RECORD:
        raise
    except Exception as error:
        return Trial(RAISED, UNKNOWN, error)


def _trial_of(results: list[Any]) -> Trial:
    encoded = encode([result for result in results if result is not None])
    return Trial(digest_of(encoded), encoded.form)


def stored_inputs(inputs: list[Any]) -> Any:
    """The inputs as JSON, or None if they must be read from the source again."""
    with contextlib.suppress(TypeError, RecursionError):
        if len(json.dumps(stored := to_json(inputs))) <= _MOST_BYTES:
            return stored
    return None


class _Candidate(NamedTuple):
    rank: tuple[int, ...]
    number: int
    """The record's index in the source."""
    record: Any
    results: list[Any] | None
    """None if the function has not been called on this record alone."""


class SampleChooser:
    """Picks the samples of one unit as its records go by.

    A changed limit, filter or padding shows at the extremes, so beside the records at `spread` it
    keeps the longest and the shortest result, the longest and the shortest record that was
    dropped, and one that raised.
    """

    def __init__(self, spread: Iterable[int]) -> None:
        self._spread = set(spread)
        self._best: dict[str, _Candidate] = {}

    def offer(
        self, index: int, record: Any, rank: tuple[int, int] | None, results: list[Any] | None
    ) -> None:
        """`rank` is the size of the result, or -1 if it was dropped, and the size of the record.

        It is None for a record that raised.
        """
        if index in self._spread:
            self._best[f"spread {index}"] = _Candidate((), index, record, results)
        if rank is None:
            self._best.setdefault("raised", _Candidate((), index, record, results))
            return
        kind = "dropped" if rank[0] < 0 else "result"
        for role, own in (f"longest {kind}", rank), (f"shortest {kind}", (-rank[0], -rank[1])):
            if (best := self._best.get(role)) is None or own > best.rank:
                self._best[role] = _Candidate(own, index, record, results)

    def samples(self, function: Function, stores_inputs: bool) -> list[Sample]:
        made: dict[int, Sample] = {}
        for _, index, record, results in self._best.values():
            if index not in made:
                trial = try_function(function, [record]) if results is None else _trial_of(results)
                made[index] = {
                    "indices": [index],
                    "inputs": stored_inputs([record]) if stores_inputs else None,
                    "outcome": trial.outcome,
                    "ranks": {},
                }
        for role, best in self._best.items():
            made[best.number]["ranks"][role.rstrip("0123456789 ")] = best.rank
        return list(made.values())


class SampleMerger:
    """Picks the samples of the whole source from those of `count` units, which come in order."""

    def __init__(self, count: int) -> None:
        self._count, self._seen = count, 0
        self._spread: list[Sample] = []
        self._best: dict[str, Sample] = {}

    def add(self, samples: list[Sample]) -> None:
        before, after = (SPREAD * x // self._count for x in (self._seen, self._seen + 1))
        self._seen += 1
        self._spread += [x for x in samples if "spread" in x["ranks"]][: after - before]
        for sample in samples:
            for role, rank in sample["ranks"].items():
                if role not in self._best or rank > self._best[role]["ranks"][role]:
                    self._best[role] = sample

    def samples(self) -> list[Sample]:
        by_index = {x["indices"][0]: x for x in [*self._spread, *self._best.values()]}
        return [by_index[index] for index in sorted(by_index)]
