"""A stream's part of a checkpoint."""

import collections
import contextlib
import hashlib
import json
import threading
from collections.abc import Mapping
from typing import Any

from hybrid_loader._core.limits import MAX_ORIGINS
from hybrid_loader._streams import state_json
from hybrid_loader._streams.bookmarks import MARGIN, Bookmark, Bookmarks, ResumePoint


class Resumer:
    """Saves a position in a stream as JSON values, and restores an origin from such values.

    A `number` is an origin's. The saved dict has these keys, of which only the first two are always
    present:

    - "position" and "state": the bookmark from which reading resumes.
    - "check": a hash of those two, if the position is not 0.
    - "start": the iterator's first state, if the position is 0.
    - "records": the checksum at the bookmark, then a later position, then the checksum there.
    - "pass": the number of the pass. A Grain stream has none.
    - "own_keys": `Origin.has_own_keys`, in a pass other than the first.
    """

    def __init__(self, bookmarks: Bookmarks, repeats: bool) -> None:
        self._bookmarks, self._repeats = bookmarks, repeats
        self._lock = threading.Lock()
        self._origins: collections.OrderedDict[str, int] = collections.OrderedDict()
        """The origin of each checkpoint that was saved or restored, by its `_identity`."""

    def save(self, number: int, position: int) -> dict[str, Any]:
        """Encodes a bookmark before `position`, and the checksum of the records up to there."""
        origin = self._bookmarks.origin(number)
        checked = min(position, origin.checksums.furthest)
        checksum = origin.checksums.at(checked)
        bookmark = self._bookmarks.before(
            number, position if checksum is None else checked - MARGIN
        )
        try:
            saved = _encode(bookmark)
        except TypeError:
            if self._repeats:
                raise
            # The state cannot be stored, so a resume will reread from the start.
            saved = _encode(bookmark := Bookmark(0, None, 0))
        if checksum is not None and bookmark.checksum is not None:
            saved["records"] = [bookmark.checksum, checked, checksum]
        if not self._repeats:
            saved["pass"] = origin.epoch
        if origin.epoch and origin.has_own_keys:
            saved["own_keys"] = True
        self._register(_identity(saved), number)
        return saved

    def restore(self, saved: Mapping[str, Any]) -> int:
        """Takes what any loader's `save` returned. Returns the origin that continues from it."""
        bookmark = self._decode(saved)
        if self._repeats and bookmark.state is None and "records" not in saved:
            return 0
        if self._repeats:
            # If origin 0 gives the same checkpoint, this call registers it for the lookup below.
            with contextlib.suppress(TypeError):
                self.save(0, saved["records"][1] if "records" in saved else bookmark.position)
        resumed = ResumePoint(*saved["records"][1:]) if "records" in saved else None
        number = self._origins.get(_identity(saved))
        number = number if self._bookmarks.has_origin(number) else None
        if number is not None and resumed:  # A later pass may have given other records.
            checksum = self._bookmarks.origin(number).checksums.at(resumed.position)
            number = number if checksum == resumed.checksum else None
        if number is None:
            own = self._bookmarks.origin(0).first_state
            first_state = own if bookmark.position or bookmark.state is None else bookmark.state
            kept = bookmark if bookmark.position else None
            epoch, has_own_keys = saved.get("pass", 0), bool(saved.get("own_keys"))
            number = self._bookmarks.new_origin(epoch, first_state, kept, has_own_keys)
        self._register(_identity(saved), number)
        if resumed:
            origin = self._bookmarks.origin(number)
            origin.resumed = resumed
            origin.checksums.put(*resumed)
        if bookmark.position:
            self._bookmarks.remember(number, bookmark, left_off=True)
        return number

    def _decode(self, saved: Mapping[str, Any]) -> Bookmark:
        position, own = saved["position"], self._bookmarks.origin(0).first_state
        if ("pass" in saved) == self._repeats:
            raise ValueError(
                "the checkpoint and the loader differ in their source: only one has a Grain "
                "stream. Build the pipeline that it was saved from."
            )
        if position and saved.get("check", _pair_hash(saved)) != _pair_hash(saved):
            raise ValueError(
                f"the checkpoint is damaged: its stream position {position} and its stream "
                "state are not the pair that was saved. Restore an earlier one."
            )
        state = state_json.decode(saved["state"] if position else saved.get("start"))
        if self._repeats and state is not None and set(state) != set(own):
            raise ValueError(
                f"the checkpoint's stream state has the keys {list(state)}, but this "
                f"stream's has {list(own)}. Build the same pipeline."
            )
        return Bookmark(position, state, saved["records"][0] if "records" in saved else None)

    def _register(self, identity: str, number: int) -> None:
        with self._lock:
            self._origins[identity] = number
            self._origins.move_to_end(identity)
            if len(self._origins) > MAX_ORIGINS:
                self._origins.popitem(last=False)


def _encode(bookmark: Bookmark) -> dict[str, Any]:
    saved: dict[str, Any] = {"position": bookmark.position, "state": None}
    if bookmark.position:
        saved["state"] = state_json.encode(bookmark.state)
        saved["check"] = _pair_hash(saved)
    elif bookmark.state is not None:
        with contextlib.suppress(TypeError):  # Most streams start the same way without it.
            saved["start"] = state_json.encode(bookmark.state)
    return saved


def _pair_hash(saved: Mapping[str, Any]) -> str:
    """A hash of the position and the iterator's state, which detects a mismatched pair."""
    state = saved["state"] if saved["position"] else saved.get("start")
    text = json.dumps([saved["position"], state_json.encode(state)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _identity(saved: Mapping[str, Any]) -> str:
    """A key that is equal for two checkpoints if they resume the same origin at one place."""
    records = list(saved.get("records", ()))
    return f"{_pair_hash(saved)} {saved.get('pass')} {saved.get('own_keys')} {records}"
