"""Building a loader's components from its source and its options."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.mix import Mixture
from hybrid_loader._core.limits import MAX_NARROW_RECORDS
from hybrid_loader._core.requests import BlockRequest, BlockStart
from hybrid_loader._device import agreement
from hybrid_loader._device.cache import HostSupply
from hybrid_loader._device.callback_errors import CallbackErrors
from hybrid_loader._device.compiled import Compiled
from hybrid_loader._device.placement import Placement, place
from hybrid_loader._device.resident import ResidentSupply
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._device.transfer import Transfer
from hybrid_loader._device.transforms import make_stages
from hybrid_loader._engine.engine import Engine
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.read_limit import ReadLimit
from hybrid_loader._engine.schemas import Schemas
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._formats.detection import open_source
from hybrid_loader._loader import chunk_costs, chunking, engines, inspection, sampling, sizing
from hybrid_loader._loader.checkpoint import Checkpoints, with_all_keys
from hybrid_loader._loader.checkpoint_data import DataCheck
from hybrid_loader._loader.components import Components, check_one_form, loops_are_loose
from hybrid_loader._loader.first_record import FirstRecordSearch
from hybrid_loader._loader.identity import Identities, name_of
from hybrid_loader._loader.masked_rows import masked_rows
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order
from hybrid_loader._sources.chunk_cache import ChunkCache
from hybrid_loader._sources.source import Source, walk
from hybrid_loader._streams.resuming import Resumer
from hybrid_loader._streams.stream import Stream


def assemble(given: Any, options: Options) -> Components:
    columns = _resident_columns(given, options)
    # Resident data stays on the device. The host gets a placeholder with its shapes and dtypes.
    mixture = given if isinstance(given, Mixture) else None
    given = mixture.source if mixture else given
    opened = open_source(jax.tree.map(_placeholder, given) if columns else given)
    source, stream = (None, opened) if isinstance(opened, Stream) else (opened, None)
    is_finite = source is not None and not inspection.is_endless(source)
    sampling.check_length(
        options, source.__len__() if source is not None and is_finite else None, stream is not None
    )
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
        # Check before decoding any chunk.
        if source is not None and chunk_costs.has_chunks(source):
            devices: Any = options.sharding.device_set if options.sharding else ()
            processes = len({device.process_index for device in devices}) or 1
            chunk_costs.check(source, order, options, 1 / processes)
        user_code = None
        if options.num_workers and not columns:
            # Pickle now, before the first read can open files in the source.
            user_code = engines.pickle_user_code(source, options, on_error)
        search = _search(options)
        schemas = search.run(opened, on_thread=options.num_threads > 0)
        data_check = DataCheck.of(source, search.digest, options)
        agreement.require_agreement(
            options.sharding, with_all_keys(description) | {"the data": data_check.data}
        )
        plan, placement, cache_size = _plan(search, schemas, source, order, options)
        schemas = plan.schemas
        specs = [jax.ShapeDtypeStruct(*spec) for spec in schemas.specs(placement.batch_size)]
        errors, limit, engine = CallbackErrors(), ReadLimit(max(1, options.num_threads)), None

        supply: HostSupply | ResidentSupply
        if columns:
            supply = ResidentSupply(
                columns,
                order,
                plan.pad_values,
                placement,
                cache_size=cache_size,
                pure=options.pure,
                repeats=plan.repeats,
            )
        else:
            engine = engines.start_engine(
                opened, plan, order, cache_size, options, limit, user_code
            )
            on_error.callback(engine.close)
            supply = HostSupply(
                functools.partial(_fetch_from_stream, engine, stream) if stream else engine.fetch,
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
        stepper = Stepper(supply, schemas.batch.treedef, specs, stages, placement, transfer)
        compiled = Compiled(stepper, errors)
        on_error.pop_all()

    def host_source() -> Source:
        return open_source(jax.device_get(given)) if columns else source  # type: ignore[return-value]

    resumer = Resumer(stream.bookmarks, stream.repeats) if stream else None
    checkpoints = Checkpoints(description, data_check, order, resumer)
    may_mask_any_row = _may_mask_any_row(source, order, plan, options)
    return Components(
        options,
        order,
        plan,
        engine,
        stream,
        host_source,
        limit,
        compiled,
        checkpoints,
        may_mask_any_row,
    )


def _fetch_from_stream(
    engine: Engine, stream: Stream, block: BlockRequest, positions: Sequence[BlockStart]
) -> Any:
    """Removes the salt from the device's seeds before fetching. See `Stream.salt_of`."""
    return engine.fetch(
        block, [x._replace(seed=x.seed ^ stream.salt_of(x.origin)) for x in positions]
    )


def _may_mask_any_row(
    source: Source | None, order: Order, plan: ReadPlan, options: Options
) -> bool:
    if options.skip or options.host.filters or order.has_short_batches:
        return True
    if source is None:
        return options.remainder == "pad" and plan.schemas.rows is None
    return inspection.may_filter(source)


def _search(options: Options) -> FirstRecordSearch:
    cache = ChunkCache(options.chunk_memory)
    x64 = bool(jax.dtypes.canonicalize_dtype(np.int64) == np.int64)
    return FirstRecordSearch(
        options.host, options.batch_size, x64, options.skip, options.timeout, cache
    )


def _plan(
    search: FirstRecordSearch,
    schemas: Schemas,
    source: Source | None,
    order: Order,
    options: Options,
) -> tuple[ReadPlan, Placement, int]:
    """Works out the read plan, the placement of batches, and the `cache_size`."""
    batch_size, host = schemas.rows or order.batch_size, options.host
    shared = {
        "seed": options.seed,
        "the shapes": [(x, y.name) for x, y in schemas.specs(batch_size)],
    }
    agreement.require_agreement(options.sharding, shared)
    sampling.check_has_steps(order)
    placement = place(options.sharding, batch_size)
    schemas = _checked_for_device(schemas, placement, options)

    reads_columns = search.gives_columns and not host.by_record and schemas.rows is None
    batch_bytes = sum(math.prod(x) * y.itemsize for x, y in schemas.specs(placement.most_rows))
    cache_size = sizing.cache_size(
        options, source, reads_columns, placement.most_rows, batch_bytes, order.steps_per_epoch
    )
    agreement.require_agreement(options.sharding, {"cache_size": cache_size})
    rows = np.concatenate(
        [np.arange(r.start, r.stop, dtype=np.uint32) for r in placement.row_ranges]
    )
    whole_batches = bool(host.collate or host.batch or schemas.rows) or (
        source is not None and inspection.needs_whole_batches(source)
    )
    pad_values, repeats = masked_rows(source, schemas, options)
    plan = ReadPlan(
        transforms=host,
        schemas=schemas,
        pad_values=pad_values,
        repeats=repeats,
        rows=rows,
        skip=options.skip,
        chunks=chunking.chunk_use(search.cache, source, order, options, len(rows) / batch_size),
        reads_columns=reads_columns,
        whole_batches=whole_batches,
        is_in_memory=source is not None and inspection.is_in_memory(source),
        has_arrays=source is not None and any(isinstance(x, Columns) for x in walk(source)),
    )
    return plan, placement, cache_size


def _checked_for_device(schemas: Schemas, placement: Placement, options: Options) -> Schemas:
    """Refuses batches that cannot go to the devices.

    If a `for` loop could still use them, it marks the schemas as formless instead, and the other
    views raise when they are used.
    """
    if not options.device and options.sharding is None:
        return schemas
    is_loose = loops_are_loose(options, placement)
    if not is_loose:
        check_one_form(schemas.formless)
    if schemas.formless:
        return schemas
    try:
        schemas.batch.refuse_host_only("sharding or a device transform")
        specs = schemas.specs(placement.batch_size)
        for number, leaf in enumerate(schemas.batch.leaves):
            has_rows = specs[number][0][:1] == (placement.batch_size,) and is_loose
            if (
                number in schemas.rowless
                and placement.sharding
                and placement.sharding.num_devices > 1
                and not has_rows
            ):
                raise ValueError(
                    f"{leaf.name} does not have one row for each record, so it cannot be split "
                    "among devices."
                )
            placement.check(leaf.name, specs[number][0])
    except (TypeError, ValueError) as error:
        if not is_loose:
            raise
        return Schemas.without_form(str(error), schemas.x64)
    return schemas


def _resident_columns(source: Any, options: Options) -> list[jax.Array]:
    """The source's arrays if batches can be gathered from them on the device, or else []."""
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


def _placeholder(column: jax.Array) -> np.ndarray:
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
        (str(plan.pad_values), plan.repeats, options.skip, options.cache_size),
        # Count the loaders that span processes separately, since only some processes may make the
        # others.
        options.spans_processes,
    )
    return Identities(settings, first_record, is_stream)
