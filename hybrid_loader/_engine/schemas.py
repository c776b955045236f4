"""The schemas of records and of batches, which are learnt from the first record."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._core.limits import BLOCK_LIMIT
from hybrid_loader._schema.leaf import Leaf, jax_dtype
from hybrid_loader._schema.loose import loosen
from hybrid_loader._schema.schema import Schema, plain
from hybrid_loader._schema.values import is_batch_leaf, leaf_name, to_array
from hybrid_loader._transforms.host import HostTransforms


@dataclasses.dataclass(frozen=True)
class Schemas:
    """The structure, shapes and dtypes that every record and every batch must have."""

    stacked: Schema
    """The schema of the first `BatchMap`'s input. With no `BatchMap`, it equals `batch`."""
    batch: Schema
    x64: bool
    first_row: Sequence[np.ndarray]
    """Each leaf of the first record, as a row of a batch."""
    rows: int | None = None
    """The number of rows in a batch if the source's elements are already batches, or None."""
    rowless: frozenset[int] = frozenset()
    """The numbers of the leaves from `collate` that have no row axis, as in a padded graph."""
    formless: str | None = None
    """Why the batches from `collate` have no fixed schema. If set, the schemas are placeholders."""

    @classmethod
    def without_form(cls, why: str, x64: bool) -> "Schemas":
        placeholder = Schema.learn(np.zeros((1, 0), np.uint8), batched=True, learnt_from=0, x64=x64)
        return cls(placeholder, placeholder, x64, (), formless=why)

    def specs(self, rows: int) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each leaf of a batch of `rows` rows, and then of its mask."""
        leaves = [
            (leaf.shape if number in self.rowless else (rows, *leaf.shape), leaf.dtype)
            for number, leaf in enumerate(self.batch.leaves)
        ]
        return [*leaves, ((rows,), np.dtype(bool))]

    def conform_collated(self, batch: Any, rows: int) -> list[np.ndarray]:
        """Checks and casts what `collate` made from `rows` records, and returns its leaves."""
        if not self.rowless:
            return self.batch.conform(batch, rows)
        arrays = []
        pairs = zip(self.batch.leaves, self.batch.flatten(plain(batch)), strict=True)
        for number, (leaf, value) in enumerate(pairs):
            if number in self.rowless:
                arrays.append(leaf.stack([value])[0, ...])
            elif len(array := leaf.conform(value)) == rows:
                arrays.append(array)
            else:
                raise MismatchError(f"{leaf.name} has {len(array)} rows for {rows} records.")
        return arrays


def learn_schemas(
    record: Any,
    index: int,
    transforms: HostTransforms,
    batch_size: int | None,
    x64: bool,
    listed: Sequence[Any] | None,
) -> Schemas:
    """Learns the schemas from a transformed record. `listed` is all the records, if in memory."""
    if transforms.collate:
        return _learn_collated(record, index, transforms, batch_size or 1, x64)

    stacked, rows = (
        Schema.learn(record, batched=batch_size is None, learnt_from=index, x64=x64),
        None,
    )
    if listed:
        stacked = stacked.promoted(listed)
    if batch_size is None:
        rows = len(stacked.conform(record, None)[0])
        if not rows:
            raise MismatchError("it has no rows, but the first batch sets the batch size.")
    narrowed = stacked.narrowed()
    if narrowed.row_bytes > BLOCK_LIMIT and not transforms.batch:
        # The loader will refuse a record this large, so do not copy it.
        return Schemas(narrowed, narrowed, x64, [], rows)
    leaves = stacked.conform(record, rows) if rows else stacked.stack([record])
    if not transforms.batch:
        return Schemas(narrowed, narrowed, x64, _first_row(narrowed, leaves), rows)

    batch = transforms.map_batch(stacked.treedef.unflatten(map(np.array, leaves)))
    schema = Schema.learn(batch, batched=True, learnt_from=index, x64=x64)
    first_row = _first_row(schema.narrowed(), schema.conform(batch, rows or 1))
    return Schemas(stacked, schema.narrowed(), x64, first_row, rows)


def _first_row(schema: Schema, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Casts without a range check. A value that does not fit raises later, at its own step."""
    with np.errstate(all="ignore"):
        return [x[0, ...].astype(leaf.dtype) for x, leaf in zip(leaves, schema.leaves, strict=True)]


def _learn_collated(
    record: Any, index: int, transforms: HostTransforms, batch_size: int, x64: bool
) -> Schemas:
    """Collates the record at two batch sizes, to see which leaves have one row for each record."""
    assert transforms.collate
    batches: dict[int, Any] = {}
    errors = []
    for rows in sorted({1, min(2, batch_size), batch_size}):
        if len(batches) < 2:
            try:
                copies = [copy_record(record) for _ in range(rows)]
                batches[rows] = transforms.map_batch(transforms.collate(copies))
            except Exception as error:
                # A `collate` may need several records, or may have a size limit.
                errors.append(error)
    if not batches:
        raise errors[0]
    for batch in batches.values():
        loosen(batch, None, x64)  # Raises if even a `for` loop could not use the batch.
    try:
        return _common_form(batches, index, x64)
    except (MismatchError, TypeError, ValueError) as error:
        return Schemas.without_form(str(error), x64)


def _common_form(batches: dict[int, Any], index: int, x64: bool) -> Schemas:
    """The schemas that fit all of `batches`, whose keys are their numbers of records."""
    treedef: Any
    pairs, treedef = jax.tree.flatten_with_path(plain(batches[max(batches)]), _is_collated_leaf)
    if not pairs:
        raise MismatchError("it has no arrays.")
    values = {rows: treedef.flatten_up_to(plain(batch)) for rows, batch in batches.items()}
    leaves, first_row, rowless = [], [], set()
    for number, (path, _) in enumerate(pairs):
        name = leaf_name(path)
        shapes = {rows: to_array(x[number], name).shape for rows, x in values.items()}
        shape = shapes[max(shapes)]
        if all(found == (rows, *shape[1:]) for rows, found in shapes.items()):
            shape = shape[1:]
        elif len(set(shapes.values())) == 1:
            rowless.add(number)
        else:
            found = " and ".join(f"{x} for {rows}" for rows, x in shapes.items())
            raise MismatchError(f"{name} has the shape {found} copies of a record.")
        first = to_array(values[min(values)][number], name)
        leaves.append(Leaf(path, shape, jax_dtype(first.dtype, x64), index, x64))
        first_row.append(first[None] if number in rowless else first)
    schema = Schema(treedef, tuple(leaves))
    return Schemas(schema, schema, x64, _first_row(schema, first_row), rowless=frozenset(rowless))


def _is_collated_leaf(node: Any) -> bool:
    """In the output of `collate`, None is an empty node, as in any pytree."""
    return node is not None and is_batch_leaf(node)
