"""Building one batch from its records."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import MismatchError, ShapeError
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._schema.loose import NEEDS_ONE_FORM, loosen
from hybrid_loader._schema.values import leaf_name, refuse_masked
from hybrid_loader._streams.flat_records import FlatRecords

_CONTAINERS = frozenset({dict, list})


class CollateError(MismatchError):
    """The batch as a whole is invalid, so no single record can be blamed."""


def from_records(plan: ReadPlan, records: Sequence[Any]) -> list[np.ndarray] | None:
    """Builds a batch and returns its leaves, or None if it has no rows."""
    schemas = plan.schemas
    if plan.transforms.collate:
        batch = _collate(plan, records)
        try:
            return schemas.conform_collated(batch, len(records))
        except ShapeError as error:
            raise CollateError(
                "collate gave a different shape or structure to the batch that starts with this "
                f"record: {error.finding} when collated alone. {NEEDS_ONE_FORM}"
            ) from None
    if type(records) is FlatRecords:
        return map_batch(plan, records.stack(schemas.stacked))
    if schemas.rows is None:
        return map_batch(plan, schemas.stacked.stack(records))

    leaves = schemas.stacked.conform(records[0], None)
    if len(leaves[0]) > schemas.rows:
        raise MismatchError(
            f"it has {len(leaves[0])} rows, but the first batch has {schemas.rows}. With "
            "batch_size=None, no batch may be longer than the first."
        )
    # Copy first: a `BatchMap` may change its arrays, and is retried after an error.
    if plan.transforms.batch:
        leaves = [leaf.copy() for leaf in leaves]
    return map_batch(plan, leaves) if len(leaves[0]) else None


def loose_batch(plan: ReadPlan, records: Sequence[Any]) -> tuple[Any, int]:
    """Collates a loose batch, and returns it together with its size in bytes."""
    schemas = plan.schemas
    return loosen(_collate(plan, records), None if schemas.formless else schemas.batch, schemas.x64)


def map_batch(plan: ReadPlan, leaves: list[np.ndarray]) -> list[np.ndarray]:
    """Runs the `BatchMap`s on stacked records."""
    if not plan.transforms.batch:
        return leaves
    batch = plan.transforms.map_batch(plan.schemas.stacked.treedef.unflatten(leaves))
    return plan.schemas.batch.conform(batch, len(leaves[0]))


def padded(plan: ReadPlan, leaves: list[np.ndarray] | None, rows: np.ndarray) -> list[np.ndarray]:
    """The leaves and mask of one step, with `leaves` placed at `rows` and padding elsewhere.

    If `leaves` is None, every row is masked. The arrays are always new, because the user's code may
    have returned an array that it still uses.
    """
    *targets, mask = arrays = plan.empty(1)
    if leaves is None:
        plan.pad(targets, 0)
        return arrays
    if plan.schemas.rowless:
        # These leaves refer to records by their place in the list that `collate` received, so the
        # real rows must come first, with no gaps.
        rows = np.arange(len(rows))
    mask[0, rows] = True
    is_full = len(rows) == mask.size
    for number, (target, leaf) in enumerate(zip(targets, leaves, strict=True)):
        if is_full or number in plan.schemas.rowless:
            target[0, ...] = leaf
        else:
            target[0, rows], target[~mask] = leaf, plan.pad_values[number]
    return arrays


def padded_element(
    plan: ReadPlan, leaves: list[np.ndarray] | None, repeats: bool
) -> list[np.ndarray]:
    """The leaves and mask of one step, for a source whose elements are already batches.

    If `leaves` is None, every row is masked.
    """
    *targets, mask = arrays = plan.empty(1)
    count = len(leaves[0]) if leaves else 0
    mask[0] = plan.rows < count
    for number, target in enumerate(targets):
        target[0] = leaves[number][plan.rows % count] if leaves else plan.schemas.first_row[number]
    if not repeats:
        plan.pad(targets, ~mask)
    return arrays


def _collate(plan: ReadPlan, records: Sequence[Any]) -> Any:
    assert plan.transforms.collate
    if plan.has_arrays:  # `np.stack` in `collate` would silently drop a masked array's mask.
        for record in records:
            for path, value in jax.tree.leaves_with_path(record, lambda x: type(x) is list):
                if isinstance(value, np.ma.MaskedArray):
                    refuse_masked(value, leaf_name(path))
    # Copy first: `collate` may change its records, and is retried after an error. With "skip" the
    # result of the retry is used, so the copies must be deep. Otherwise the retry only looks for
    # the bad record, and shallow copies are enough.
    if plan.skip:
        copies = list(map(copy_record, records))
    elif _CONTAINERS.isdisjoint(map(type, records)):
        copies = list(records)
    else:
        copies = [x.copy() if type(x) in _CONTAINERS else x for x in records]
    return plan.transforms.map_batch(plan.transforms.collate(copies))
