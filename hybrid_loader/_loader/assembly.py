"""Joining the order, the host and the device into the parts of one loader."""

import dataclasses
import itertools
import secrets
from typing import Any

import jax
import numpy as np

from hybrid_loader._device import agreement
from hybrid_loader._device.cache import HostSupply
from hybrid_loader._device.callback_errors import CallbackErrors
from hybrid_loader._device.compiled import Compiled
from hybrid_loader._device.placement import Placement, place
from hybrid_loader._device.resident import ResidentSupply
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._device.transforms import make_stages
from hybrid_loader._host.executors.base import Executor
from hybrid_loader._host.executors.processes.executor import ProcessExecutor
from hybrid_loader._host.executors.threads import CallerExecutor, ThreadExecutor
from hybrid_loader._host.reading.indexed import IndexedReader, Reader
from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.stream import StreamReader
from hybrid_loader._host.schema.leaf import TEXT
from hybrid_loader._host.schema.padding import resolve_pad_values
from hybrid_loader._host.schema.schema import Schema
from hybrid_loader._host.server import BlockServer
from hybrid_loader._host.sources.detection import Source, open_source
from hybrid_loader._host.sources.records import Records
from hybrid_loader._host.sources.stream import Stream
from hybrid_loader._loader import sampling, sizing
from hybrid_loader._loader.advice import make_counters
from hybrid_loader._loader.checkpoint import Checkpoints
from hybrid_loader._loader.first_record import learn_form
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import MAX_NARROW_RECORDS, Order

_identities = itertools.count(1 + secrets.randbits(30))
"""From a random start, since a user may carry a whole state to another process."""


@dataclasses.dataclass(frozen=True, eq=False)
class Components:
    """What the loader and its iterators work with."""

    options: Options
    order: Order
    schema: Schema
    host: BlockServer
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


def refuse_text(schema: Schema, where: str) -> None:
    for leaf in schema.leaves:
        if leaf.dtype == TEXT:
            raise TypeError(
                f"{leaf.name} holds str or bytes, which {where} cannot put on a device. Decode, "
                "tokenise or drop it in a record transform."
            )


def assemble(given: Any, options: Options) -> Components:
    columns = _resident_columns(given, options)
    # Resident data stays where it is. The host gets a stand-in that only has its form.
    source = open_source(jax.tree.map(_stand_in, given) if columns else given)
    sampling.check_length(options, source.num_records, isinstance(source, Stream))
    order = sampling.make_order(options, source.num_records)
    workers = None
    if options.num_workers and not columns:
        workers = ProcessExecutor(
            source, options.host, options.num_workers, max(1, options.num_threads)
        )
    try:
        return _assemble(source, columns, workers, order, options)
    except BaseException:
        (workers or source).close()
        raise


def _assemble(
    source: Source,
    columns: list[jax.Array],
    workers: ProcessExecutor | None,
    order: Order,
    options: Options,
) -> Components:
    form = learn_form(source, options)
    schema, batch_size = form.schema, form.rows or order.batch_size
    description = sampling.describe_order(options, order)
    shapes = [(leaf.shape, leaf.dtype.name) for leaf in schema.leaves]
    shared = {"seed": options.seed, "the shapes": (batch_size, shapes)}
    agreement.require_agreement(options.sharding, description | shared)
    sampling.check_has_steps(order)

    placement = place(options.sharding, batch_size)
    for leaf in schema.leaves:
        placement.check(leaf.name, (batch_size, *leaf.shape))
    if options.device or options.sharding is not None:
        refuse_text(schema, "sharding or a device transform")
    cost = sizing.cost_of(source, options)
    cache_size = sizing.cache_size(
        options, placement.most_rows, schema.row_bytes, order.steps_per_epoch, cost
    )
    agreement.require_agreement(options.sharding, {"cache_size": cache_size})
    rows = np.concatenate(
        [np.arange(r.start, r.stop, dtype=np.uint32) for r in placement.row_ranges]
    )
    pad_values = resolve_pad_values(options.pad_value, schema)
    plan = ReadPlan(options.host, form, pad_values, rows, options.skip)

    pool = _pool(source, workers, order, plan, options)
    pace = sizing.pace(options, cache_size, plan.slots_per_step)
    host = BlockServer(pool, plan, order, pace, make_counters(source, cost, options))
    callback_errors = CallbackErrors()
    supply: HostSupply | ResidentSupply
    if columns:
        supply = ResidentSupply(
            columns, order, pad_values, placement, cache_size=cache_size, pure=options.pure
        )
    else:
        supply = HostSupply(
            host.fetch,
            array_specs(schema, batch_size),
            placement,
            callback_errors,
            cache_size=cache_size,
            pure=options.pure,
            identity=_identity(placement),
        )
    stages = make_stages(options.device, placement, callback_errors)
    compiled = Compiled(Stepper(supply, schema.treedef, stages, placement), callback_errors)
    stream = source if isinstance(source, Stream) else None
    has_holes = (
        options.skip
        or options.host.filters
        or (isinstance(source, Records) and source.filters)
        or (stream is not None and options.remainder == "pad" and form.rows is None)
    )
    checkpoints = Checkpoints(description, stream, order.batch_size)
    return Components(options, order, schema, host, compiled, checkpoints, bool(columns), has_holes)


def array_specs(schema: Schema, batch_size: int) -> list[jax.ShapeDtypeStruct]:
    """The leaves of a batch before the device transforms, and then its mask."""
    leaves = [jax.ShapeDtypeStruct((batch_size, *x.shape), x.dtype) for x in schema.leaves]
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
    source: Source, workers: ProcessExecutor | None, order: Order, plan: ReadPlan, options: Options
) -> Executor:
    if workers:
        source.close()
        workers.start(order, plan)
        return workers
    reader: Reader
    if isinstance(source, Stream):
        reader = StreamReader(source, order, plan, options.remainder == "pad")
    else:
        reader = IndexedReader(source, order, plan)
    return (
        ThreadExecutor(reader, options.num_threads)
        if options.num_threads
        else CallerExecutor(reader)
    )


def _identity(placement: Placement) -> int:
    """Marks the caches that this loader fills, so that it never uses another's."""
    identity = next(_identities)
    if placement.spans_processes:  # All must compile the same program.
        by_process = agreement.gather(placement.sharding, {"identity": identity})["identity"]
        return -int(by_process[min(by_process)])
    return identity
