"""The checkpoint format. What a released version wrote, every later one must read."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid_loader._host.sources.bookmarks import Bookmarks
from hybrid_loader._order.base import MAX_STEPS

VERSION = 1
_OPTIONAL = "packing", "subset", "sizes", "stages", "window", "chunks"
"""Only some loaders have these."""
_CAUSES = "packing", "subset", "sizes"
"""Compared first, since other keys differ because of them."""


def with_all_keys(order: dict[str, Any]) -> dict[str, Any]:
    """The same keys for every loader, in the order in which to compare them."""
    names = [*_CAUSES, *(name for name in order if name not in _OPTIONAL), *_OPTIONAL]
    return {name: order.get(name) for name in names}


class Checkpoints:
    """Turns seeds and steps, for one chain or an array of them, into a dict and back."""

    def __init__(self, order: dict[str, Any], stream: Bookmarks | None, per_step: int) -> None:
        self._order = order
        self._stream = stream
        self._per_step = per_step

    def save(self, seed: Any, step: Any, origin: Any) -> dict[str, Any]:
        """`seed`, `step` and `origin` are ints, or nested lists of them."""
        saved = {"version": VERSION, "seed": seed, "step": step, **copy.deepcopy(self._order)}
        if self._stream:
            earliest = np.argmin(step)
            position = int(np.ravel(step)[earliest]) * self._per_step
            saved["stream"] = self._stream.save(int(np.ravel(origin)[earliest]), position)
        return saved

    def load(self, saved: Any) -> tuple[np.ndarray, np.ndarray, int]:
        """The seeds as uint64 and the steps as int32, in arrays of one shape, and the origin."""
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
        seeds, steps = _integers(saved, "seed", 2**64 - 1), _integers(saved, "step", MAX_STEPS)
        for name, own in with_all_keys(self._order).items():
            found = saved.get(name) if name in _OPTIONAL else _field(saved, name)
            if name == "stages":
                found, own = (_begun(x, int(steps.max()) * self._per_step) for x in (found, own))
            if found != own:
                raise ValueError(
                    f"the checkpoint was made with another order: {name} was {found!r}, but is "
                    f"{own!r} here. Make the loader with the same {name}, or start afresh."
                )
        if seeds.shape != steps.shape:
            raise _damaged(f"its seed has shape {seeds.shape}, but its step has {steps.shape}")
        if ("stream" in saved) != bool(self._stream):
            raise ValueError(
                "the checkpoint and the loader differ in their source: only one has a stream. "
                "Build the pipeline that it was saved from."
            )
        origin = 0
        if self._stream:
            origin = self._stream.restore(self._bookmark(saved["stream"], int(steps.min())))
        return seeds, steps.astype(np.int32), origin

    def _bookmark(self, bookmark: Any, step: int) -> dict[str, Any]:
        if not isinstance(bookmark, Mapping):
            raise _damaged("its stream is not a dict")
        position, state = _field(bookmark, "position"), _field(bookmark, "state")
        places = range(0, step * self._per_step + 1, self._per_step)
        if not _is_integer(position) or int(position) not in places:
            raise _damaged(f"its stream position is {position!r}, at step {step}")
        if not (isinstance(state, Mapping) if position else state is None):
            raise _damaged(f"its stream state is {state!r}, at position {position}")
        if not isinstance(bookmark.get("start", {}), Mapping):
            raise _damaged(f"its stream's first state is {bookmark['start']!r}")
        return {**bookmark, "position": int(position)}


def _begun(stages: Any, rows: int) -> Any:
    """Those of a mixture's stages that bear on its first rows. Later ones may change."""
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
