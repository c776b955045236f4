"""The generators behind the iterators, for host batches, device batches and resident data.

After an error or a seek, an iterator drops its generator and makes a new one.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.requests import Series
from hybrid_loader._device import transfer
from hybrid_loader._engine.results import Result
from hybrid_loader._loader.components import Components

_SENT_AHEAD = 2
"""How many later batches are sent to the device early, if they have been read already."""


class Steps(NamedTuple):
    """The steps that an iterator has yet to yield."""

    components: Components
    series: Series
    start: int
    stop: int
    owner: object
    """A token for the iterator. Giving the engine the iterator would make a reference cycle."""


def masked_batches(steps: Steps) -> Iterator[tuple[Any, Any]]:
    """`(batch, mask)` for each step."""
    components = steps.components
    if not components.on_device:
        for *leaves, masks in (result.arrays for result in _host_results(steps)):
            yield from zip(_batches(components, leaves), masks, strict=True)
        return
    for step, (arrays, _) in enumerate(_on_device(steps), steps.start):
        taken = components.compiled.finish(arrays, components.device_seed(steps.series), step)
        yield components.placement.deliver(taken)


def plain_batches(steps: Steps) -> Iterator[Any]:
    """Each step's batch without its masked rows, or None if all of its rows are masked."""
    components = steps.components
    if components.on_device:
        for step, (arrays, mask) in enumerate(_on_device(steps), steps.start):
            yield arrays if steps.series.loose else _without_padding(steps, step, arrays, mask)
        return
    for result in _host_results(steps):
        if steps.series.loose:
            yield from result.loose
            continue
        *leaves, masks = result.arrays
        start = 0
        # Searching the bytes is the quickest way to see that no row is masked.
        for short in np.flatnonzero(~masks.all(1)).tolist() if 0 in masks.tobytes() else ():
            yield from _batches(components, [x[start:short] for x in leaves])
            mask, start = masks[short], short + 1
            batch = [x[short][mask] for x in leaves]
            yield components.schema.treedef.unflatten(batch) if mask.any() else None
        yield from _batches(components, [x[start:] for x in leaves] if start else leaves)


def stacks(steps: Steps, size: int) -> Iterator[tuple[Any, Any]]:
    """`(batches, masks)` of `size` steps, or of fewer at the end."""
    components, seed = steps.components, steps.components.device_seed(steps.series)
    compiled = components.compiled
    arrays: list[Any]
    for start in range(steps.start, steps.stop, size):
        stop = min(start + size, steps.stop)
        if not components.engine:
            arrays = compiled.gather(seed, start, stop - start)
        elif results := components.engine.lend(steps.series, start, stop, stop, steps.owner):
            for result in results:
                components.engine.report(result)
            arrays = [np.concatenate(x) for x in zip(*(x.arrays for x in results), strict=True)]
            arrays = (
                transfer.send(compiled.placement, arrays, 1) if components.on_device else arrays
            )
        else:
            return
        yield components.placement.deliver(compiled.finish_stack(arrays, seed, start), 1)
        if len(arrays[-1]) < stop - start:
            return


def unshardable(components: Components, how: str) -> ValueError:
    return ValueError(
        f"`for batch in loader` has no mask, so its batch {how}, which cannot be split into "
        f"{components.placement.row_shards} shards. Use loader.iterate(), which pads and "
        "gives a mask; or remainder='drop' or 'wrap', with no filter and no on_error='skip'."
    )


def _host_results(steps: Steps) -> Iterator[Result]:
    engine, step = steps.components.engine, steps.start
    assert engine
    # Own only one step of a stream at a time. If the loop stops, any other step could be recovered
    # only by rereading the stream.
    by_step = steps.components.stream is not None
    while step < steps.stop:
        if (results := engine.take(steps.series, step, steps.stop, steps.owner, by_step)) is None:
            return
        while True:
            try:
                result = results.popleft()
            except IndexError:
                break
            step = result.steps.stop
            engine.report(result)
            yield result


def _batches(components: Components, leaves: list[np.ndarray]) -> Iterator[Any]:
    return map(components.schema.treedef.unflatten, zip(*leaves, strict=True))


def _on_device(steps: Steps) -> Iterator[tuple[Any, np.ndarray | None]]:
    """Each step's arrays on the device, and this process's rows of its mask on the host."""
    components, (_, series, start, stop, owner) = steps.components, steps
    if not (engine := components.engine):
        rows = np.arange(components.order.batch_size)
        for step in range(start, stop):
            yield (
                components.compiled.gather(series.seed, step),
                rows < components.order.real_rows(step),
            )
        return

    sent: collections.deque[tuple[Result, Any]] = collections.deque()
    for step in range(start, stop):
        results = engine.lend(series, step, step + 1, min(stop, step + 1 + _SENT_AHEAD), owner)
        ready = [x.cut(later, later + 1) for x in results for later in x.steps]
        if not ready:
            return
        if not sent:
            sent.append(_send(components, ready[0]))
        with contextlib.suppress(ValueError):  # The error is raised again at that batch's own step.
            for result in ready[len(sent) :]:
                sent.append(_send(components, result))
        result, arrays = sent.popleft()
        engine.report(result)
        yield arrays, None if series.loose else result.arrays[-1][0]


def _send(components: Components, result: Result) -> tuple[Result, Any]:
    if result.loose:
        return result, transfer.send_tree(components.placement, result.loose[0])
    return result, transfer.send(components.placement, [array[0, ...] for array in result.arrays])


def _without_padding(steps: Steps, step: int, arrays: list[Any], mask: Any) -> Any:
    components = steps.components
    rows = _real_rows(components, step, mask)
    if rows is not None and not len(rows):
        return None
    batch, _ = components.compiled.finish(arrays, components.device_seed(steps.series), step)
    rowless = len(components.plan.schemas.rowless)
    if rows is not None and not rowless:
        batch = components.compiled.pick(batch, rows)
    elif rows is not None and rowless < len(arrays) - 1:
        raise ValueError(
            f"the batch of step {step} is short, but only some leaves from collate have a row "
            "axis, so its padding cannot be removed on the device. Use loader.iterate(), which "
            "gives a mask."
        )
    return components.placement.deliver(batch)


def _real_rows(components: Components, step: int, mask: np.ndarray) -> np.ndarray | None:
    """The rows of the global batch that hold a record, or None if all of them do."""
    placement, order = components.placement, components.order
    if placement.most_rows < placement.batch_size:
        # This process sees only its own rows of the mask, so it must rely on the order.
        count = order.real_rows(step) if order.pads else placement.batch_size
        held = sum(len(range(r.start, min(r.stop, count))) for r in placement.row_ranges)
        if mask.sum() < held:
            raise unshardable(components, f"is short at step {step}")
        return None if count == placement.batch_size else np.arange(count)
    if 0 not in mask.tobytes():
        return None
    rows = np.flatnonzero(mask)
    if len(rows) % placement.row_shards:
        raise unshardable(components, f"has {len(rows)} rows at step {step}")
    return rows
