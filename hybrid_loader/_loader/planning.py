"""Working out, from the first record, how batches are read and where they are placed."""

import math

import numpy as np

from hybrid_loader._device import agreement
from hybrid_loader._device.placement import Placement, place
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.schemas import Schemas
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._loader import chunking, inspection, sizing
from hybrid_loader._loader.components import check_one_form, loops_are_loose
from hybrid_loader._loader.first_record import FirstRecordSearch
from hybrid_loader._loader.masked_rows import masked_rows
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order
from hybrid_loader._sources.source import Source, walk


def make_plan(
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
    if order.steps_per_epoch == 0:
        raise ValueError(
            f"remainder='drop' leaves no batch: the source has {order.num_records} records, and "
            f"batch_size is {order.batch_size}. Use 'pad' or 'wrap', or a smaller batch_size."
        )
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


def may_mask_any_row(source: Source | None, order: Order, plan: ReadPlan, options: Options) -> bool:
    if options.skip or options.host.filters or order.has_short_batches:
        return True
    if source is None:
        return options.remainder == "pad" and plan.schemas.rows is None
    return inspection.may_filter(source)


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
    is_split = placement.sharding is not None and placement.sharding.num_devices > 1
    try:
        schemas.batch.refuse_host_only("sharding or a device transform")
        specs = schemas.specs(placement.batch_size)
        for number, leaf in enumerate(schemas.batch.leaves):
            # For a `for` loop, `collate` may pad a leaf to the batch size, however few the records.
            is_padded = is_loose and specs[number][0][:1] == (placement.batch_size,)
            if is_split and number in schemas.rowless and not is_padded:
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
