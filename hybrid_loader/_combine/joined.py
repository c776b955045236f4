"""One batch from the rows that several parts gather."""

from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import ShapeError
from hybrid_loader._schema.schema import plain
from hybrid_loader._sources.old import Empty

_REMEDY = "Give them one form with hl.mapped."


class Joined:
    """It takes one part's rows at a time, so that the next part reuses their memory."""

    def __init__(self, count: int, empty: Empty) -> None:
        self._filled, self._empty = np.zeros(count, bool), empty
        self._treedef: Any = None
        self._leaves: dict[Any, np.ndarray] = {}

    def add(self, places: np.ndarray, batch: Any) -> None:
        pairs, treedef = jax.tree.flatten_with_path(plain(batch))
        if self._treedef is None:
            self._treedef = treedef
            for number, (path, x) in enumerate(pairs):
                self._leaves[path] = self._empty(number, self._filled.shape + x.shape[1:], x.dtype)
        if self._leaves.keys() != dict(pairs).keys():
            raise ShapeError("the parts differ in their keys", _REMEDY)
        for path, piece in pairs:
            self._leaves[path] = rows = self._able_to_hold(self._leaves[path], piece)
            rows[places] = piece
        self._filled[places] = True

    def batch(self) -> Any:
        return self._treedef.unflatten(self._leaves.values())

    def _able_to_hold(self, rows: np.ndarray, piece: np.ndarray) -> np.ndarray:
        if rows.shape[1:] != piece.shape[1:]:
            raise ShapeError("the parts differ in shape", _REMEDY)
        if rows.dtype != (dtype := np.result_type(rows, piece)):
            narrow, rows = rows, np.empty_like(rows, dtype)
            rows[self._filled] = narrow[self._filled]
        return np.ma.asarray(rows) if np.ma.is_masked(piece) else rows
