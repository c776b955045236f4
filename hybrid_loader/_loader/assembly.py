"""Building a loader's components from its source and its options."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.mix import Mixture
from hybrid_loader._core.limits import MAX_NARROW_RECORDS
from hybrid_loader._core.requests import BlockRequest, BlockStart
from hybrid_loader._device import agreement
from hybrid_loader._device.callback_errors import CallbackErrors
from hybrid_loader._device.compiled import Compiled
from hybrid_loader._device.host_supply import HostSupply
from hybrid_loader._device.resident import ResidentSupply
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._device.transforms import make_stages
from hybrid_loader._engine.engine import Engine
from hybrid_loader._engine.read_limit import ReadLimit
from hybrid_loader._formats.detection import open_source
from hybrid_loader._loader import chunk_costs, engines, planning, sampling
from hybrid_loader._loader.checkpoint import Checkpoints, with_all_keys
from hybrid_loader._loader.checkpoint_data import DataCheck
from hybrid_loader._loader.components import Components
from hybrid_loader._loader.first_record import FirstRecordSearch
from hybrid_loader._loader.identity import Identities
from hybrid_loader._loader.options import Options
from hybrid_loader._sources.source import Source
from hybrid_loader._streams.resuming import Resumer
from hybrid_loader._streams.stream import Stream


def assemble(given: Any, options: Options) -> Components:
    columns = _resident_columns(given, options)
    mixture = given if isinstance(given, Mixture) else None
    given = mixture.source if mixture else given
    # Resident data stays on the device. The host gets a placeholder with its shapes and dtypes.
    opened = open_source(jax.tree.map(_placeholder, given) if columns else given)
    source, stream = (None, opened) if isinstance(opened, Stream) else (opened, None)
    order = sampling.make_order(options, source, mixture)
    description = sampling.describe_order(options, order, source)
    if columns and not order.traceable:
        return assemble(jax.device_get(given), options)

    with contextlib.ExitStack() as on_error:
        on_error.callback(opened.close)
        # Do this before the search for the first record, which decodes a chunk.
        if source is not None and chunk_costs.has_chunks(source):
            devices: Any = options.sharding.device_set if options.sharding else ()
            processes = len({device.process_index for device in devices}) or 1
            chunk_costs.check(source, order, options, 1 / processes)
        user_code = None
        if options.num_workers and not columns:
            # Pickle now, before the first read can open files in the source.
            user_code = engines.pickle_user_code(source, options, on_error)
        search = FirstRecordSearch(options)
        schemas = search.run(opened)
        data_check = DataCheck.of(source, search.digest, options)
        agreement.require_agreement(
            options.sharding, with_all_keys(description) | {"the data": data_check.data}
        )
        plan, placement, cache_size = planning.make_plan(search, schemas, source, order, options)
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
                identities=Identities(options, description, plan, search.digest, source is None),
            )
        stages = make_stages(options.device, placement, errors)
        stepper = Stepper(supply, schemas.batch.treedef, specs, stages, placement)
        compiled = Compiled(stepper, errors)
        on_error.pop_all()

    def host_source() -> Source:
        return open_source(jax.device_get(given)) if columns else source  # type: ignore[return-value]

    resumer = Resumer(stream.bookmarks, stream.repeats) if stream else None
    checkpoints = Checkpoints(description, data_check, order, resumer)
    may_mask_any_row = planning.may_mask_any_row(source, order, plan, options)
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
    engine: Engine, stream: Stream, block: BlockRequest, starts: Sequence[BlockStart]
) -> Any:
    """Removes the salt from the device's seeds before fetching. See `Stream.salt_of`."""
    return engine.fetch(block, [x._replace(seed=x.seed ^ stream.salt_of(x.origin)) for x in starts])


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
