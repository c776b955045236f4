"""Joining the order, the host and the device into the parts of one loader."""

import dataclasses
import itertools
import secrets
from typing import Any

import jax
import numpy as np

from hybrid_loader._device import agreement
from hybrid_loader._device.cache import HostSupply
from hybrid_loader._device.compiled import Compiled
from hybrid_loader._device.faults import Faults
from hybrid_loader._device.placement import Placement, place
from hybrid_loader._device.resident import ResidentSupply
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._device.transforms import make_stages
from hybrid_loader._host.host import Host
from hybrid_loader._host.layout import Layout
from hybrid_loader._host.leaves import TEXT
from hybrid_loader._host.padding import resolve_pad_values
from hybrid_loader._host.pool import Pool
from hybrid_loader._host.reader import IndexedReader, Reader
from hybrid_loader._host.recipe import Recipe
from hybrid_loader._host.sources.kinds import Source, open_source
from hybrid_loader._host.sources.records import Records
from hybrid_loader._host.sources.stream import Stream
from hybrid_loader._host.stream_reader import StreamReader
from hybrid_loader._host.threads import CallerPool, ThreadPool
from hybrid_loader._host.workers.pool import WorkerPool
from hybrid_loader._loader import sampling, sizing
from hybrid_loader._loader.advice import make_counters
from hybrid_loader._loader.checkpoint import Checkpoints
from hybrid_loader._loader.first_record import learn_form
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import MAX_NARROW_RECORDS, Order

_identities = itertools.count(1 + secrets.randbits(30))
"""From a random start, since a user may carry a whole state to another process."""


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """What the loader and its iterators work with."""

    options: Options
    order: Order
    layout: Layout
    host: Host
    compiled: Compiled
    checkpoints: Checkpoints
    resident: bool
    has_holes: bool
    """Rows other than those after an epoch's last record are known to get masked."""

    @property
    def placement(self) -> Placement:
        return self.compiled.placement

    @property
    def on_device(self) -> bool:
        """True if the iterators give `jax.Array`s."""
        return bool(self.resident or self.options.device or self.options.sharding is not None)

    def agree_on_position(self, seed: Any, step: Any) -> None:
        """Raises in every process if they are about to take different batches."""
        agreement.require_agreement(self.options.sharding, {"seed": seed, "step": step})


def refuse_text(layout: Layout, where: str) -> None:
    for leaf in layout.leaves:
        if leaf.dtype == TEXT:
            raise TypeError(
                f"{leaf.name} holds str or bytes, which {where} cannot put on a device. Decode, "
                "tokenise or drop it in a record transform."
            )


def assemble(given: Any, options: Options) -> Parts:
    columns = _resident_columns(given, options)
    # Resident data stays where it is. The host gets a stand-in that only has its form.
    source = open_source(jax.tree.map(_stand_in, given) if columns else given)
    sampling.check_length(options, source.num_records, isinstance(source, Stream))
    order = sampling.make_order(options, source.num_records)
    workers = None
    if options.num_workers and not columns:
        workers = WorkerPool(source, options.host, options.num_workers, max(1, options.num_threads))
    try:
        return _assemble(source, columns, workers, order, options)
    except BaseException:
        (workers or source).close()
        raise


def _assemble(
    source: Source,
    columns: list[jax.Array],
    workers: WorkerPool | None,
    order: Order,
    options: Options,
) -> Parts:
    form = learn_form(source, options)
    layout, batch_size = form.layout, form.rows or order.batch_size
    description = sampling.describe_order(options, order)
    shapes = [(leaf.shape, leaf.dtype.name) for leaf in layout.leaves]
    shared = {"seed": options.seed, "the shapes": (batch_size, shapes)}
    agreement.require_agreement(options.sharding, description | shared)
    sampling.check_has_steps(order)

    placement = place(options.sharding, batch_size)
    for leaf in layout.leaves:
        placement.check(leaf.name, (batch_size, *leaf.shape))
    if options.device or options.sharding is not None:
        refuse_text(layout, "sharding or a device transform")
    cost = sizing.cost_of(source, options)
    cache_size = sizing.cache_size(
        options, placement.most_rows, layout.row_bytes, order.steps_per_epoch, cost
    )
    agreement.require_agreement(options.sharding, {"cache_size": cache_size})
    rows = np.concatenate(
        [np.arange(r.start, r.stop, dtype=np.uint32) for r in placement.row_ranges]
    )
    pad_values = resolve_pad_values(options.pad_value, layout)
    recipe = Recipe(options.host, form, pad_values, rows, options.skip)

    pool = _pool(source, workers, order, recipe, options)
    pace = sizing.pace(options, cache_size, recipe.slots_per_step)
    host = Host(pool, recipe, order, pace, make_counters(source, cost, options))
    faults = Faults()
    supply: HostSupply | ResidentSupply
    if columns:
        supply = ResidentSupply(
            columns, order, pad_values, placement, cache_size=cache_size, pure=options.pure
        )
    else:
        supply = HostSupply(
            host.fetch,
            array_specs(layout, batch_size),
            placement,
            faults,
            cache_size=cache_size,
            pure=options.pure,
            identity=_identity(placement),
        )
    stages = make_stages(options.device, placement, faults)
    compiled = Compiled(Stepper(supply, layout.treedef, stages, placement), faults)
    stream = source if isinstance(source, Stream) else None
    has_holes = (
        options.skip
        or options.host.filters
        or (isinstance(source, Records) and source.filters)
        or (stream is not None and options.remainder == "pad" and form.rows is None)
    )
    checkpoints = Checkpoints(description, stream, order.batch_size)
    return Parts(options, order, layout, host, compiled, checkpoints, bool(columns), has_holes)


def array_specs(layout: Layout, batch_size: int) -> list[jax.ShapeDtypeStruct]:
    """The leaves of a batch before the device transforms, and then its mask."""
    leaves = [jax.ShapeDtypeStruct((batch_size, *x.shape), x.dtype) for x in layout.leaves]
    return [*leaves, jax.ShapeDtypeStruct((batch_size,), np.dtype(bool))]


def _resident_columns(source: Any, options: Options) -> list[jax.Array]:
    """The source's arrays, if batches can be gathered from them on the device."""
    if (
        options.host
        or options.batch_size is None
        or not isinstance(source, jax.Array | dict | tuple)
    ):
        return []
    leaves = jax.tree.leaves(source, lambda node: type(node) is list)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "the source is being traced. Make the loader outside jit, and close over it."
        )
    if any(isinstance(x, jax.Array) and not isinstance(x.dtype, np.dtype) for x in leaves):
        raise TypeError("a column holds PRNG keys. Pass jax.random.key_data(keys).")
    fits = (isinstance(x, jax.Array) and x.ndim and len(x) <= MAX_NARROW_RECORDS for x in leaves)
    return leaves if all(fits) else []


def _stand_in(column: jax.Array) -> np.ndarray:
    return np.broadcast_to(np.zeros((), column.dtype), column.shape)


def _pool(
    source: Source, workers: WorkerPool | None, order: Order, recipe: Recipe, options: Options
) -> Pool:
    if workers:
        source.close()
        workers.start(order, recipe)
        return workers
    reader: Reader
    if isinstance(source, Stream):
        reader = StreamReader(source, order, recipe, options.remainder == "pad")
    else:
        reader = IndexedReader(source, order, recipe)
    return ThreadPool(reader, options.num_threads) if options.num_threads else CallerPool(reader)


def _identity(placement: Placement) -> int:
    """Marks the caches that this loader fills, so that it never uses another's."""
    identity = next(_identities)
    if placement.spans_processes:  # All must compile the same program.
        by_process = agreement.gather(placement.sharding, {"identity": identity})["identity"]
        return -int(by_process[min(by_process)])
    return identity
