"""Telling what kind of source the user has passed."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import grain
import jax

from hybrid_loader._core import internals
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._formats.datasets import RecordList, Records
from hybrid_loader._formats.tables import open_arrow
from hybrid_loader._formats.xarrays import is_xarray
from hybrid_loader._schema.tables import is_column, is_table
from hybrid_loader._sources.arrays import LazyArray, by_rows, is_array, is_sequence
from hybrid_loader._sources.source import Source
from hybrid_loader._streams.openers import GrainOpener, IterableOpener
from hybrid_loader._streams.stream import Stream


def open_source(source: Any) -> Source | Stream:
    """Wraps the user's object as a `Source` if it has random access, and else as a `Stream`."""
    if isinstance(source, Source):
        return source
    if isinstance(source, grain.IterDataset):
        generate = internals.generator_of(source)
        return Stream(IterableOpener(source, generate) if generate else GrainOpener(source))
    if is_xarray(source):
        return Columns(source)
    if isinstance(source, str | bytes | os.PathLike):
        if re.search(r"\.[ct]sv(\.\w+)?$", os.fsdecode(source), re.IGNORECASE):
            raise TypeError(
                f"source is the path {source!r}. Read it with pandas.read_csv or polars.read_csv, "
                "and pass the frame. If it does not fit memory, convert it to Parquet."
            )
        raise TypeError(
            f"source is the path {source!r}. Open it first, with hl.parquet, hl.json_lines, "
            "hl.tar_shards, hl.image_folder, hl.array_records, hl.megatron, hl.datasets.mnist or "
            "np.load(..., mmap_mode='r')."
        )
    if (opened := open_arrow(source)) is not None:
        return opened
    if is_table(source) or is_column(source):
        return Columns(source)
    if is_group(source):
        # A group is a mapping in HDF5 and in zarr-python 2, but not in zarr-python 3.
        members = source if isinstance(source, Mapping) else _zarr_members(source)
        return Columns(_as_dicts(members))
    if is_array(source) or (isinstance(source, tuple) and _are_columns(source)):
        return Columns(source)
    if type(source) in (list, tuple):
        return RecordList(source)
    if hasattr(source, "__len__") and _has_getitem(source):
        return Records(source)
    if isinstance(source, Iterator):
        raise TypeError(
            f"source is a {type(source).__name__}, which can be iterated only once. Pass the "
            "function that makes it, as in `lambda: read_records(path)`."
        )
    if isinstance(source, Iterable) or callable(source):
        return Stream(IterableOpener(source))
    raise TypeError(
        f"source is a {type(source).__name__}, which has no __len__ and __getitem__, and no "
        "__iter__. Pass arrays, a list, a dataset or a generator function."
    )


def is_group(source: Any) -> bool:
    """True for a mapping, and for a zarr or HDF5 group."""
    kinds = Mapping, getattr(sys.modules.get("zarr"), "Group", ())
    return isinstance(source, kinds) and not is_array(source)  # SciPy's `dok_matrix` is a dict.


def _is_list(node: Any) -> bool:
    return type(node) is list


def _as_dicts(group: Any) -> Any:
    """Converts mappings, which JAX treats as leaves, to dicts. xarray's are checked later."""

    def convert(node: Any) -> Any:
        node = by_rows(node)
        return _as_dicts(dict(node)) if isinstance(node, Mapping) and not is_xarray(node) else node

    return jax.tree.map(convert, group, is_leaf=_is_list)


def _zarr_members(group: Any) -> dict[str, Any]:
    return {name: x if is_array(x) else _zarr_members(x) for name, x in group.members()}


def _has_getitem(source: Any) -> bool:
    """False for PyTorch's `IterableDataset`, which inherits a `__getitem__` that only raises."""
    inherited = getattr(
        getattr(sys.modules.get("torch.utils.data"), "Dataset", None), "__getitem__", ()
    )
    is_stream = (
        isinstance(source, Iterable) and getattr(type(source), "__getitem__", None) is inherited
    )
    return hasattr(source, "__getitem__") and not is_stream


def _are_columns(source: tuple[Any, ...]) -> bool:
    leaves = jax.tree.leaves(source, _is_list)
    if any(is_column(leaf) or is_xarray(leaf) or isinstance(leaf, LazyArray) for leaf in leaves):
        return True
    return any(map(is_array, source)) or all(is_array(leaf) or is_sequence(leaf) for leaf in leaves)
