"""The checkpoint format. Every release must read the checkpoints of all earlier releases."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid_loader._core.limits import MAX_STEPS, step_limit_error
from hybrid_loader._loader.checkpoint_data import DataCheck
from hybrid_loader._order.base import Order
from hybrid_loader._streams.resuming import Resumer

VERSION = 1
_OPTIONAL = "packing", "subset", "sampler", "sizes", "stages", "window", "chunks"
"""The keys that only some loaders write."""
_CAUSES = "packing", "subset", "sizes"
"""These keys are compared first, since a difference in them also changes other keys."""


def with_all_keys(order: dict[str, Any]) -> dict[str, Any]:
    """An order's description with None for each optional key that it lacks, in comparison order."""
    names = [*_CAUSES, *(name for name in order if name not in _OPTIONAL), *_OPTIONAL]
    return {name: order.get(name) for name in names}


class Checkpoints:
    """Converts the seed and step of one chain, or of an array of chains, to a dict and back."""

    def __init__(
        self,
        description: dict[str, Any],
        data_check: DataCheck,
        order: Order,
        stream: Resumer | None,
    ) -> None:
        self._data_check = data_check
        self._description, self._order, self._stream = description, order, stream

    def save(self, seed: Any, step: Any, origin: Any) -> dict[str, Any]:
        """`seed`, `step` and `origin` are ints, or nested lists of them."""
        saved = {"version": VERSION, "seed": seed, "step": step, **copy.deepcopy(self._description)}
        saved |= self._data_check.keys()
        if digest := self._sampler_epoch(seed, step):
            saved["sampler_epoch"] = digest
        if self._stream:
            earliest = np.argmin(step)
            position = int(np.ravel(step)[earliest]) * self._order.batch_size
            saved["stream"] = self._stream.save(int(np.ravel(origin)[earliest]), position)
        return saved

    def load(
        self, saved: Any, rebatch: bool, check_data: bool
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Validates a checkpoint. Returns its uint64 seeds, its int32 steps and its origin."""
        _check_version(saved)
        seeds, steps = _integers(saved, "seed", 2**64 - 1), _integers(saved, "step", MAX_STEPS)
        if seeds.shape != steps.shape:
            raise _damaged(f"its seed has shape {seeds.shape}, but its step has {steps.shape}")
        own, per_step = self._description | self._order.describe_like(saved), self._order.batch_size
        if rebatch and own["batch_size"] and _is_integer(size := _field(saved, "batch_size")):
            own["batch_size"] = per_step = max(1, int(size))
        _compare(saved, own, int(steps.max()) * per_step)
        if check_data:
            self._data_check.check(saved)
        if ("stream" in saved) != bool(self._stream):
            raise ValueError(
                "the checkpoint and the loader differ in their source: only one has a stream. "
                "Build the pipeline that it was saved from."
            )
        place = self._stream and _stream_place(saved["stream"], int(steps.min()), per_step)
        if per_step != self._order.batch_size:
            steps = np.reshape([self._rebatched(int(x), per_step) for x in steps.flat], steps.shape)
        digest = saved.get("sampler_epoch") and self._sampler_epoch(seeds, steps)
        if digest and digest != saved["sampler_epoch"]:
            raise ValueError(
                "the sampler gives different batches for the checkpoint's epoch than when it was "
                "saved, so continuing would lose or repeat records. Take all of its randomness "
                "from rng. To resume anyway, delete ['sampler_epoch'] from the checkpoint."
            )
        origin = self._stream.restore(place) if self._stream and place else 0
        return seeds, steps.astype(np.int32), origin

    def _sampler_epoch(self, seed: Any, step: Any) -> str | None:
        """A digest of the sampler's current epoch, for the first chain.

        Checking the first epoch is not enough: a sampler that uses a global generator may reproduce
        that one and not a later one.
        """
        first_chain = (int(np.array(x, object).flat[0]) for x in (seed, step))
        return self._order.digest_at(*first_chain)

    def _rebatched(self, step: int, batch_size: int) -> int:
        if (found := self._order.rebatched(step, batch_size)) is None:
            raise ValueError(
                "the order of a ChunkShuffle, a sampler, replace or weights depends on "
                f"batch_size, so rebatch cannot be used. Keep batch_size={batch_size}, or start "
                "from step 0."
            )
        if found[1]:
            raise ValueError(
                f"rebatch cannot continue from step {step} of batch_size {batch_size}: with "
                f"batch_size {self._order.batch_size}, the next record would be in row {found[1]}, "
                "not at the start of a batch. Save after a number of records that both sizes "
                "divide."
            )
        if found[0] > MAX_STEPS:
            raise step_limit_error(found[0])
        return found[0]


def _check_version(saved: Any) -> None:
    if not isinstance(saved, Mapping):
        raise _damaged(f"it is a {type(saved).__name__}, not a dict")
    version = _field(saved, "version")
    if not _is_integer(version) or version < 1:
        raise _damaged(f"its version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, but this hybrid-loader reads up "
            f"to {VERSION}. Upgrade hybrid-loader."
        )


def _compare(saved: Mapping[str, Any], description: dict[str, Any], rows: int) -> None:
    for name, own in with_all_keys(description).items():
        found = saved.get(name) if name in _OPTIONAL else _field(saved, name)
        if name == "stages":
            found, own = _begun(found, rows), _begun(own, rows)
        if found != own:
            other = (
                "pass rebatch=True" if name == "batch_size" and found and own else "start afresh"
            )
            raise ValueError(
                f"the checkpoint was made with another order: {name} was {found!r}, but is "
                f"{own!r} here. Make the loader with the same {name}, or {other}."
            )


def _stream_place(place: Any, step: int, per_step: int) -> dict[str, Any]:
    """Validates the stream's part of a checkpoint, and returns it."""
    if not isinstance(place, Mapping):
        raise _damaged("its stream is not a dict")
    position, state = _field(place, "position"), _field(place, "state")
    # After a rebatch the position may be inside a batch. It then has its own "check".
    places = range(0, step * per_step + 1, 1 if "check" in place else per_step)
    if not _is_integer(position) or int(position) not in places:
        raise _damaged(f"its stream position is {position!r}, at step {step}")
    is_state = isinstance(state, Mapping) or ("pass" in place and state is not None)
    if not (is_state if position else state is None):
        raise _damaged(f"its stream state is {state!r}, at position {position}")
    if not isinstance(place.get("start", {}), Mapping):
        raise _damaged(f"its stream's first state is {place['start']!r}")
    records, epoch = place.get("records", [0, 0, 0]), place.get("pass", 0)
    if np.shape(records) != (3,) or not all(_is_integer(x) and x >= 0 for x in [*records, epoch]):
        raise _damaged(f"its stream's records are {records!r}, in pass {epoch!r}")
    return {**place, "position": int(position)}


def _begun(stages: Any, rows: int) -> Any:
    """The stages of a mixture that start within its first `rows`. Later stages may change."""
    try:
        return [stage for stage in stages or () if stage[0] < rows]
    except (TypeError, LookupError):
        raise _damaged(f"its stages are {stages!r}") from None


def _damaged(why: str) -> ValueError:
    return ValueError(
        f"the checkpoint is damaged, or is not from save_state or get_state: {why}. Restore an "
        "earlier one."
    )


def _field(saved: Mapping[str, Any], name: str) -> Any:
    if name not in saved:
        raise _damaged(f"it has no {name!r}")
    return saved[name]


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _integers(saved: Mapping[str, Any], name: str, most: int) -> np.ndarray:
    values = np.array(_field(saved, name), object)
    if not values.size or not all(_is_integer(x) and 0 <= x <= most for x in values.flat):
        raise _damaged(f"its {name} is {saved[name]!r}, not integers from 0 to the limit of {most}")
    return values.astype(np.uint64)
