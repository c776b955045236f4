"""Deciding what the masked rows of a loader hold."""

import contextlib
from typing import Any

import numpy as np

from hybrid_loader._combine.pack import Packed
from hybrid_loader._core import notices
from hybrid_loader._engine.schemas import Schemas, learn_schemas
from hybrid_loader._loader.options import Options
from hybrid_loader._schema.leaf import Leaf
from hybrid_loader._schema.padding import resolve_pad_values
from hybrid_loader._sources.source import Source, walk
from hybrid_loader._transforms.host import jax_on_cpu


def masked_rows(
    source: Source | None, schemas: Schemas, options: Options
) -> tuple[tuple[Any, ...], bool]:
    """Returns each leaf's padding, and whether masked rows hold real records in its place.

    A leaf's padding is a scalar or a whole row. `source` is None for a stream.
    """
    if schemas.formless:
        return (0,), False
    is_given = options.pad_value is not None
    values = resolve_pad_values(options.pad_value if is_given else 0, schemas.batch)
    packs = [] if source is None else [x for x in walk(source) if isinstance(x, Packed)]
    if not packs:
        is_shuffled = bool(options.shuffle or options.replace or options.sampler)
        return values, is_shuffled and not is_given

    # A loss over packed rows ignores the mask. It skips tokens whose segment id is 0 or whose label
    # is a value such as -100, so masked rows must hold the pack's own padding.
    row = packs[0].padding_row()
    if not is_given and (transformed := _transformed(row, schemas, options)):
        return transformed, False
    by_key = {key: 0 for pack in packs for key in pack.segment_keys}
    if not is_given:
        by_key |= {key: x.flat[0] for key, x in row.items() if x.size}
    pairs = zip(schemas.batch.leaves, values, strict=True)
    return tuple(_by_key(leaf, by_key, value) for leaf, value in pairs), False


def _transformed(row: Any, schemas: Schemas, options: Options) -> tuple[Any, ...] | None:
    """What the transforms make of a row of padding. None if they cannot take it."""
    if not options.host:
        return None
    with (
        contextlib.suppress(Exception),
        jax_on_cpu(),
        notices.collected(),
        np.errstate(all="raise"),
    ):
        record = options.host.apply({key: x.copy() for key, x in row.items()}, 0, 0, (0, 0))
        found = learn_schemas(record, 0, options.host, options.batch_size, schemas.x64, None)
        if found.batch.treedef == schemas.batch.treedef and found.specs(1) == schemas.specs(1):
            return tuple(found.first_row)
    return None


def _by_key(leaf: Leaf, by_key: dict[str, Any], default: Any) -> Any:
    key = getattr(leaf.path[-1], "key", None) if leaf.path else None
    return np.asarray(by_key[key]).astype(leaf.dtype)[()] if key in by_key else default
