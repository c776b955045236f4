"""Where an iterator gets the arrays of a step: from the host's spans, or a gather."""

from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.requests import Series
from hybrid_loader._engine.prefetch.span import Piece, Span
from hybrid_loader._engine.server import BlockServer
from hybrid_loader._loader.components import Components

_BUILT_STEPS = 128
_SENT_STEPS = 2
"""How many batches are kept on their way to the device, if they have been read."""


class Taken(NamedTuple):
    """The arrays of a step, which are the user's to keep."""

    arrays: list[Any]
    """The leaves, and then the mask."""
    holes: np.ndarray | None
    """This process's rows of the mask, on the host, unless they are all true."""
    loose: Any = None
    """The batch, if `collate` gave it a form of its own."""


class HostFeed:
    """Takes steps out of spans: as views, or as copies if a device reads the span too."""

    def __init__(self, components: Components, server: BlockServer) -> None:
        self._server, self._transfer = server, components.compiled.transfer
        self._on_device = components.on_device
        self._treedef = components.schema.treedef
        self._builds = not self._on_device and _is_built_in(self._treedef)
        self._span: Span | None = None
        self._sent: dict[tuple[Series, int], tuple[Span, Taken]] = {}

    def one(self, series: Series, step: int, stop: int) -> Taken | None:
        """None past the end of a stream. The transfers of the next steps before `stop` start."""
        sent = self._sent
        if not (found := sent.pop((series, step), None)):
            sent.clear()
            if not (found := self._take(series, step)):
                return None
        span, taken = found
        self._server.delivered(span, step, step + 1)
        if step + 1 >= stop:
            self._span = None
        elif self._on_device:
            for later in range(step + 1 + len(sent), min(step + 1 + _SENT_STEPS, stop)):
                if not self._server.is_ready(series, later) or not (
                    found := self._take(series, later)
                ):
                    break
                sent[series, later] = found
        return taken

    def build(self, step: int, stop: int, masks: bool) -> tuple[Span, dict[int, Any]] | None:
        """The results of the full steps after `step`, which need only `Span.hand_over`.

        Between two training steps the CPU's caches are cold, so to build each by itself makes
        a loop of short steps take 1.2 times as long. `step`, which was just taken, must be
        full too, for the host to know that not all records fail.
        """
        span = self._span
        if span is None or span.lent or span.notices or span.series.loose or not self._builds:
            return None
        stop = min(stop, span.ready, step + _BUILT_STEPS)
        if stop <= step + 2:
            return None
        *leaves, mask = Piece(span, step, stop).arrays
        hole = mask.tobytes().find(0)
        count = len(mask) if hole < 0 else hole // mask.shape[1]
        batches = map(self._treedef.unflatten, zip(*[x[1:count] for x in leaves], strict=True))
        results = zip(batches, mask[1:count], strict=True) if masks else batches
        return span, dict(enumerate(results, step + 1))

    def stack(self, series: Series, step: int, count: int) -> list[Any] | None:
        """The arrays of `count` steps, or of fewer at the end of a stream."""
        pieces, stop = [], step + count
        while step < stop and (span := self._load(series, step)):
            with self._server.lock:
                if step >= span.given:
                    span.lent = True
                    pieces.append(Piece(span, step, min(stop, span.ready, span.end or stop)))
                    step = pieces[-1].stop
        for piece in pieces:
            self._server.delivered(*piece)
        arrays = [np.concatenate(x) for x in zip(*(x.arrays for x in pieces), strict=True)]
        return (self._transfer.send(arrays, 1) if self._on_device else arrays) if pieces else None

    def seek(self, series: Series, step: int) -> None:
        span = self._span
        if span and not (span.series == series and span.given <= step <= span.stop):
            self.close()

    def close(self) -> None:
        span, self._span, self._sent = self._span, None, {}
        if span:
            self._server.abandon(span)

    def _take(self, series: Series, step: int) -> tuple[Span, Taken] | None:
        while span := self._load(series, step):
            with self._server.lock:
                if step < span.given:
                    continue  # Another iterator was quicker.
                span.lent |= self._on_device
                is_own = span.hand_over(step)
            arrays = [array[step - span.start] for array in span.arrays]
            mask = arrays[-1]
            holes = mask if 0 in mask.tobytes() else None
            if self._on_device:
                return span, Taken(self._transfer.send(arrays), holes)
            arrays = arrays if is_own else [array.copy() for array in arrays]
            return span, Taken(arrays, holes, span.loose.pop(step, None))
        return None

    def _load(self, series: Series, step: int) -> Span | None:
        span = self._span
        if not (span and span.given <= step < span.ready and span.series == series):
            if span and step >= span.stop:
                span = self._span = None  # Its memory may serve for what is read next.
            span = self._span = self._server.span(series, step, span)
        return None if span.end is not None and step >= span.end else span


def _is_built_in(treedef: Any) -> bool:
    """False if to build a batch runs the user's code, which must wait for its step."""
    node = treedef.node_data()
    return not node or (
        node[0] in (dict, list, tuple) and all(map(_is_built_in, treedef.children()))
    )


class ResidentFeed:
    """Gathers each step on the device."""

    def __init__(self, components: Components) -> None:
        self._compiled, self._order = components.compiled, components.order

    def one(self, series: Series, step: int, stop: int) -> Taken:
        real, size = self._order.real_rows(step), self._order.batch_size
        holes = None if real == size else np.arange(size) < real
        return Taken(self._compiled.gather(series.seed, step), holes)

    def stack(self, series: Series, step: int, count: int) -> list[Any]:
        return self._compiled.gather(series.seed, step, count)

    def seek(self, series: Series, step: int) -> None:
        pass

    def close(self) -> None:
        pass
