"""The forms of records and batches, as learnt from the first record."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._schema.loose import loosen
from hybrid_loader._schema.schema import Schema
from hybrid_loader._transforms.host import HostTransforms


@dataclasses.dataclass(frozen=True)
class Schemas:
    """What the first record says about all the others."""

    stacked: Schema
    """Stacked records, as the first `BatchMap` gets them. Else the same as `batch`."""
    batch: Schema
    rows: int | None
    """The rows of a batch, if the source's elements are batches already."""
    formless: str | None = None
    """Why what `collate` returns has no form that all batches could share. Then the schemas are
    only placeholders."""
    x64: bool = False


def learn_schemas(
    record: Any,
    index: int,
    transforms: HostTransforms,
    batch_size: int | None,
    x64: bool,
    listed: Sequence[Any] | None,
) -> Schemas:
    prebatched = batch_size is None

    def learn(tree: Any, batched: bool) -> Schema:
        return Schema.learn(tree, batched=batched, origin=index, x64=x64)

    if transforms.collate:
        return _learn_collated(transforms, record, learn, batch_size, x64)

    stacked, rows = learn(record, prebatched), None
    if listed:
        stacked = stacked.promoted(listed)
    if prebatched:
        rows = len(stacked.conform(record, None)[0])
        if not rows:
            raise MismatchError("it has no rows, but the first batch sets the batch size.")
    if not transforms.batch:
        return Schemas(stacked.narrowed(), stacked.narrowed(), rows)

    leaves = stacked.conform(record, rows) if prebatched else stacked.stack([record])
    batch = transforms.map_batch(stacked.treedef.unflatten(map(np.array, leaves)))
    schema = learn(batch, True)
    schema.conform(batch, rows or 1)
    return Schemas(stacked, schema.narrowed(), rows)


def _learn_collated(
    transforms: Any, record: Any, learn: Any, batch_size: int | None, x64: bool
) -> Schemas:
    """From the record alone, or else from a batch of its copies: some need more than one."""
    failure, formless = None, None
    for rows in sorted({1, batch_size or 1}):
        try:
            batch = transforms.collate([copy_record(record) for _ in range(rows)])
            batch = transforms.map_batch(batch)
        except Exception as error:
            failure = failure or error
            continue
        try:
            schema = learn(batch, True)
            schema.conform(batch, rows)
            return Schemas(schema.narrowed(), schema.narrowed(), None, x64=x64)
        except Exception as error:
            loosen(batch, None, x64)
            formless = formless or str(error)
    if failure and not formless:
        raise failure
    placeholder = learn(np.zeros((1, 0), np.uint8), True)
    return Schemas(placeholder, placeholder, None, formless, x64)
