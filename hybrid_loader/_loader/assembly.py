"""Joining the order, the host and the device into the components of one loader."""

import contextlib
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.mix import Mixture
from hybrid_loader._core.limits import MAX_NARROW_RECORDS
from hybrid_loader._device import agreement
from hybrid_loader._device.cache import HostSupply
from hybrid_loader._device.callback_errors import CallbackErrors
from hybrid_loader._device.compiled import Compiled
from hybrid_loader._device.placement import Placement, place
from hybrid_loader._device.resident import ResidentSupply
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._device.transfer import Transfer
from hybrid_loader._device.transforms import make_stages
from hybrid_loader._engine.executors.base import Executor
from hybrid_loader._engine.executors.caller import CallerExecutor
from hybrid_loader._engine.executors.processes.executor import ProcessExecutor
from hybrid_loader._engine.executors.processes.shared_pickles import Packed, SharedPickles
from hybrid_loader._engine.executors.threads import ThreadExecutor
from hybrid_loader._engine.reading.indexed import IndexedReader
from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._engine.reading.stream import StreamReader
from hybrid_loader._engine.reading.task import Reader
from hybrid_loader._engine.schemas import Schemas
from hybrid_loader._engine.server import BlockServer
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._formats.detection import open_source
from hybrid_loader._loader import chunking, inspection, sampling, sizing
from hybrid_loader._loader.advice import make_counters
from hybrid_loader._loader.checkpoint import Checkpoints, with_all_keys
from hybrid_loader._loader.components import Components, check_one_form
from hybrid_loader._loader.first_record import Search
from hybrid_loader._loader.identity import Identities, name_of
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order
from hybrid_loader._schema.padding import resolve_pad_values
from hybrid_loader._schema.schema import Schema
from hybrid_loader._sources.chunk_cache import ChunkCache
from hybrid_loader._sources.old import Source
from hybrid_loader._streams.resuming import Resumer
from hybrid_loader._streams.stream import Stream


def assemble(given: Any, options: Options) -> Components:
    columns = _resident_columns(given, options)
    # Resident data stays where it is. The host gets a stand-in that only has its form.
    mixture = given if isinstance(given, Mixture) else None
    given = mixture.source if mixture else given
    opened = open_source(jax.tree.map(_stand_in, given) if columns else given)
    source, stream = (None, opened) if isinstance(opened, Stream) else (opened, None)
    old = None if source is None else Source(source, inspection)
    sampling.check_length(options, old.num_records if old else None, stream is not None)
    order = (
        sampling.make_mixed_order(options, mixture)
        if mixture
        else sampling.make_order(options, source)
    )
    description = sampling.describe_order(options, order, source)
    if columns and not order.traceable:
        return assemble(jax.device_get(given), options)

    with contextlib.ExitStack() as on_error:
        on_error.callback(opened.close)
        for_workers = None
        if options.num_workers and not columns:
            # At once, before the first read can open files in the source.
            pickles = on_error.enter_context(contextlib.closing(SharedPickles()))
            for_workers = pickles, pickles.pack((old, options.host), "the source or a transform")
        cache = ChunkCache(options.chunk_memory)
        search = _search(options, cache)
        schemas = search.run(opened, on_thread=options.num_threads > 0)
        if old:
            old.can_gather = old.columnar = search.gives_columns
        plan, placement, cache_size = _plan(schemas, old, order, description, options, cache)
        schema, errors = schemas.batch, CallbackErrors()
        specs = _array_specs(schema, placement.batch_size)

        server, indexed = None, None
        supply: HostSupply | ResidentSupply
        if columns:
            indexed = lambda: IndexedReader(  # noqa: E731
                Source(Columns(jax.device_get(given)), inspection), plan, 1
            )
            supply = ResidentSupply(
                columns, order, plan.pad_values, placement, cache_size=cache_size, pure=options.pure
            )
        else:
            reader: Reader
            if stream:
                reader = StreamReader(stream, plan, order.batch_size, options.remainder == "pad")
            else:
                assert old
                reader = shared = IndexedReader(old, plan, max(1, options.num_threads))
                indexed = lambda: shared  # noqa: E731
            server = _server(reader, for_workers, old or opened, plan, order, cache_size, options)
            on_error.callback(server.close)
            supply = HostSupply(
                server.fetch,
                specs,
                placement,
                errors,
                cache_size=cache_size,
                pure=options.pure,
                identities=_identities(
                    options, description, plan, search.digest, stream is not None
                ),
            )
        transfer = Transfer(placement)
        stages = make_stages(options.device, placement, transfer, errors)
        stepper = Stepper(supply, schema.treedef, specs, stages, placement, transfer)
        compiled = Compiled(stepper, errors)
        on_error.pop_all()

    resumer = Resumer(stream.bookmarks, stream.repeats) if stream else None
    checkpoints = Checkpoints(description, order, resumer)
    ends_short = options.remainder == "pad" and plan.schemas.rows is None
    has_holes = options.skip or options.host.filters or (ends_short if old is None else old.filters)
    has_holes |= order.has_short_batches
    return Components(
        options,
        order,
        schema,
        server,
        indexed,
        compiled,
        checkpoints,
        has_holes,
        stream,
        schemas.formless,
    )


def _array_specs(schema: Schema, batch_size: int) -> list[jax.ShapeDtypeStruct]:
    """The leaves of a batch before the device transforms, and then its mask."""
    leaves = [jax.ShapeDtypeStruct((batch_size, *x.shape), x.dtype) for x in schema.leaves]
    return [*leaves, jax.ShapeDtypeStruct((batch_size,), np.dtype(bool))]


def _search(options: Options, cache: ChunkCache) -> Search:
    x64 = bool(jax.dtypes.canonicalize_dtype(np.int64) == np.int64)
    return Search(
        options.host, options.batch_size, options.seed, x64, options.skip, options.timeout, cache
    )


def _plan(
    schemas: Schemas,
    source: Source | None,
    order: Order,
    description: dict[str, Any],
    options: Options,
    cache: ChunkCache,
) -> tuple[ReadPlan, Placement, int]:
    """Settles this process's rows and the `cache_size`."""
    schema, batch_size = schemas.batch, schemas.rows or order.batch_size
    shapes = [(leaf.shape, leaf.dtype.name) for leaf in schema.leaves]
    shared = {"seed": options.seed, "the shapes": (batch_size, shapes)}
    agreement.require_agreement(options.sharding, with_all_keys(description) | shared)
    sampling.check_has_steps(order)

    if options.device or options.sharding is not None:
        check_one_form(schemas.formless)
    placement = place(options.sharding, batch_size)
    for leaf in schema.leaves:
        placement.check(leaf.name, (batch_size, *leaf.shape))
    if options.device or options.sharding is not None:
        schema.refuse_host_only("sharding or a device transform")
    cost = sizing.cost_of(source, options)
    if options.sampler:  # Or a block of a small source would run it for thousands of epochs.
        cost = min(cost, sizing.Cost.BULK)
    cache_size = sizing.cache_size(
        options, placement.most_rows, schema.row_bytes, order.steps_per_epoch, cost
    )
    agreement.require_agreement(options.sharding, {"cache_size": cache_size})
    rows = np.concatenate(
        [np.arange(r.start, r.stop, dtype=np.uint32) for r in placement.row_ranges]
    )
    pad_values = resolve_pad_values(0 if schemas.formless else options.pad_value, schema)
    chunks = chunking.chunk_use(
        cache, source.inner if source else None, order, options, len(rows) / batch_size
    )
    plan = ReadPlan(
        options.host,
        schemas,
        pad_values,
        rows,
        options.skip,
        chunks,
        bool(source and source.can_gather),
    )
    return plan, placement, cache_size


def _server(
    reader: Reader,
    for_workers: tuple[SharedPickles, Packed] | None,
    opened: Any,
    plan: ReadPlan,
    order: Order,
    cache_size: int,
    options: Options,
) -> BlockServer:
    source, stream = (None, opened) if isinstance(opened, Stream) else (opened, None)
    reads_once = stream is not None and not stream.repeats
    sizes = sizing.read_sizes(options, source, plan, cache_size, order.steps_per_epoch, reads_once)
    counters = make_counters(source, options)
    executor: Executor
    if for_workers:
        sharing, in_parent = None, reader if isinstance(reader, StreamReader) else None
        if source is not None:
            reader.close()
            sharing = chunking.sharing(source.inner, order, options)
        executor = ProcessExecutor(
            *for_workers, plan, options.num_workers, sharing, sizes, counters, in_parent
        )
    elif options.num_threads:
        executor = ThreadExecutor(reader, sizes, counters)
    else:
        executor = CallerExecutor(reader, sizes, counters)
    return BlockServer(
        executor, plan, order, sizes, counters, options.timeout, stream.epoch_of if stream else None
    )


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


def _identities(
    options: Options,
    description: dict[str, Any],
    plan: ReadPlan,
    first_record: str,
    is_stream: bool,
) -> Identities:
    host = options.host
    settings = (
        description,
        [(leaf.name, leaf.shape, leaf.dtype.name) for leaf in plan.schemas.batch.leaves],
        [name_of(x) for x in (*host.record, host.collate, *host.batch)],
        (str(plan.pad_values), options.skip, options.cache_size),
        # Loaders that all processes make count apart from those that only some may.
        options.sharding is not None and not options.sharding.is_fully_addressable,
    )
    return Identities(settings, first_record, is_stream)
