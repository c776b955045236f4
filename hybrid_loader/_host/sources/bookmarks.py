"""The places in a stream to which its iterator can go back."""

import bisect
import collections
import contextlib
import hashlib
import json
import threading
from collections.abc import Mapping
from typing import Any, TypeAlias

from hybrid_loader._host.sources import stream_state
from hybrid_loader._order.base import MAX_ORIGINS

_RECENT = 64
_LEFT_OFF = 4096

_Place: TypeAlias = tuple[int, int]
"""An origin and a position."""


class Bookmarks:
    """Grain's iterator states by origin and position. Any thread may use them.

    Origin 0 is this loader's own reading of the stream. Each checkpoint from elsewhere
    starts another, so that a wrong one spoils nothing but the run that was given it.
    """

    def __init__(self, first_state: Any) -> None:
        self._lock = threading.Lock()
        self._first_states = [first_state]
        self._restored: dict[_Place, Any] = {}
        self._recent: collections.OrderedDict[_Place, Any] = collections.OrderedDict()
        self._left_off: collections.OrderedDict[_Place, Any] = collections.OrderedDict()
        self._places: list[_Place] = []
        """The keys of those three, sorted."""
        self._origins: collections.OrderedDict[str, int] = collections.OrderedDict()
        """By the digest of each bookmark that was given out or restored."""

    def before(self, origin: int, position: int) -> tuple[int, Any]:
        """The nearest remembered position at or before this one, and the state there."""
        with self._lock:
            if origin >= len(self._first_states):
                raise ValueError(
                    "the state goes on from a checkpoint that another loader has restored. Carry "
                    "it over with save_state and load_state."
                )
            after = bisect.bisect(self._places, (origin, position))
            if not after or (place := self._places[after - 1])[0] != origin:
                return 0, self._first_states[origin]
            return place[1], next(x[place] for x in self._tables if place in x)

    def remember(self, origin: int, position: int, state: Any, *, left_off: bool = False) -> None:
        """`left_off` is for where one of many chains will go on, and is kept for longer."""
        with self._lock:
            self._left_off.pop((origin, position), None)
            table, most = (self._left_off, _LEFT_OFF) if left_off else (self._recent, _RECENT)
            self._add(table, (origin, position), state)
            table.move_to_end((origin, position))
            if len(table) > most:
                place, _ = table.popitem(last=False)
                if not any(place in x for x in self._tables):
                    del self._places[bisect.bisect_left(self._places, place)]

    def save(self, origin: int, position: int) -> dict[str, Any]:
        """The nearest remembered place at or before `position`, ready for JSON."""
        start, state = self.before(origin, position)
        saved: dict[str, Any] = {"position": start, "state": None}
        if start:
            saved["state"] = stream_state.encode(state)
            saved["check"] = _digest(saved)
        else:
            with contextlib.suppress(TypeError):  # Most streams start alike without it.
                saved["start"] = stream_state.encode(state)
        with self._lock:
            self._note_origin(_digest(saved), origin)
        return saved

    def restore(self, saved: Mapping[str, Any]) -> int:
        """The origin from which to read on after a bookmark that `save` gave, anywhere."""
        position, digest, own = saved["position"], _digest(saved), self._first_states[0]
        if position and saved.get("check", digest) != digest:
            raise ValueError(
                f"the checkpoint is damaged: its stream position {position} and its stream "
                "state are not the pair that was saved. Restore an earlier one."
            )
        state = stream_state.decode(saved["state"] if position else saved.get("start"))
        if state is None:
            return 0
        if set(state) != set(own):
            raise ValueError(
                f"the checkpoint's stream state has the keys {list(state)}, but this "
                f"stream's has {list(own)}. Build the same pipeline."
            )
        with contextlib.suppress(TypeError):
            self.save(0, position)  # This loader may have the very same one.
        with self._lock:
            origin = self._origins.get(digest)
            if origin is None:
                origin = self._new_origin(own if position else state)
                if position:
                    self._add(self._restored, (origin, position), state)
            self._note_origin(digest, origin)
        if position:
            self.remember(origin, position, state, left_off=True)
        return origin

    @property
    def _tables(self) -> tuple[Mapping[_Place, Any], ...]:
        return self._recent, self._left_off, self._restored

    def _add(self, table: dict[_Place, Any], place: _Place, state: Any) -> None:
        table[place] = state
        at = bisect.bisect_left(self._places, place)
        if self._places[at : at + 1] != [place]:
            self._places.insert(at, place)

    def _new_origin(self, first_state: Any) -> int:
        if len(self._first_states) >= MAX_ORIGINS:
            raise ValueError(
                f"this loader has reached its limit of {MAX_ORIGINS - 1} different checkpoints "
                "of a stream from other loaders. Make a new one."
            )
        self._first_states.append(first_state)
        return len(self._first_states) - 1

    def _note_origin(self, digest: str, origin: int) -> None:
        self._origins[digest] = origin
        self._origins.move_to_end(digest)
        if len(self._origins) > MAX_ORIGINS:
            self._origins.popitem(last=False)


def _digest(saved: Mapping[str, Any]) -> str:
    state = saved["state"] if saved["position"] else saved.get("start")
    text = json.dumps([saved["position"], stream_state.encode(state)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
