"""Telling what kind of source the user has passed."""

import os
from collections.abc import Mapping
from typing import Any

import grain
import jax

from hybrid_loader._host.schema.schema import plain
from hybrid_loader._host.sources.arrays import is_array, is_sequence
from hybrid_loader._host.sources.base import Source
from hybrid_loader._host.sources.columns import Columns
from hybrid_loader._host.sources.frames import is_frame
from hybrid_loader._host.sources.records import Records
from hybrid_loader._host.sources.stream import Stream


def open_source(source: Any) -> Source | Stream:
    """The user's object behind one of the two interfaces."""
    if isinstance(source, Source):
        return source
    if isinstance(source, grain.IterDataset):
        return Stream(source)
    if isinstance(source, str | bytes | os.PathLike):
        raise TypeError(
            f"source is the path {source!r}. Open it first, with hl.array_records, "
            "hl.datasets.mnist or np.load(..., mmap_mode='r')."
        )
    if is_frame(source):
        if len({isinstance(name, str) for name in source.columns}) > 1:
            raise TypeError(
                "some of the frame's column names are strings and some are not, so JAX cannot "
                "sort them. Pass frame.rename(columns=str)."
            )
        source = {name: source[name] for name in source.columns}
    if isinstance(source, Mapping):
        return Columns(plain(source))
    if is_array(source) or (isinstance(source, tuple) and _are_columns(source)):
        return Columns(source)
    if hasattr(source, "__len__") and hasattr(source, "__getitem__"):
        return Records(source)
    raise TypeError(
        f"source is a {type(source).__name__}, which has no __len__ and __getitem__. Pass "
        "arrays, a list or an indexable dataset, or make it a grain.IterDataset."
    )


def _are_columns(source: tuple[Any, ...]) -> bool:
    leaves = jax.tree.leaves(source, lambda node: type(node) is list)
    return any(map(is_array, source)) or all(is_array(leaf) or is_sequence(leaf) for leaf in leaves)
