"""The structure, shapes and dtypes that all records share."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import MismatchError, ShapeError
from hybrid_loader._schema import dataclass_nodes
from hybrid_loader._schema.leaf import Leaf, jax_dtype
from hybrid_loader._schema.values import (
    OBJECT,
    first_rounded,
    is_batch_leaf,
    is_leaf,
    is_python_number,
    leaf_name,
    to_array,
)

_RECORDS_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Schema:
    """Turns records or batches into flat lists of checked arrays."""

    treedef: Any
    leaves: tuple[Leaf, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._has_dataclasses:
            return Schema, (self.treedef, self.leaves)
        return _from_example, (self._example, self.leaves)

    @classmethod
    def learn(cls, tree: Any, *, batched: bool, learnt_from: int, x64: bool) -> "Schema":
        """Learns the schema of a record, or of one row of a batch. The dtypes are not narrowed."""
        _refuse_none(tree)
        pairs, treedef = jax.tree.flatten_with_path(
            plain(tree), is_batch_leaf if batched else is_leaf
        )
        if not pairs:
            raise MismatchError("it has no leaves. A record needs at least one array.")
        leaves = []
        for path, value in pairs:
            array = to_array(value, leaf_name(path), jax_dtype(np.dtype(float), x64))
            if batched and value is None:
                raise MismatchError(f"{leaf_name(path)} is None, but a batch needs a row there.")
            if batched and not array.ndim:
                raise MismatchError(
                    f"{leaf_name(path)} is a scalar, but every leaf of a batch needs a "
                    "first axis of rows. If the elements are records, give a batch_size."
                )
            dtype = jax_dtype(array.dtype, x64=True)
            was_none = dtype == OBJECT and array.size > 0 and all(x is None for x in array.flat)
            is_whole = dtype.kind in "iu" and is_python_number(value)
            rounded = first_rounded(array, jax_dtype(np.dtype(float), x64)) if is_whole else None
            leaves.append(
                Leaf(path, array.shape[batched:], dtype, learnt_from, x64, was_none, rounded)
            )
        return cls(treedef, tuple(leaves))

    @property
    def row_bytes(self) -> int:
        """The size of one row, with its byte of the mask."""
        return sum(leaf.nbytes for leaf in self.leaves) + 1

    @functools.cached_property
    def _is_one_leaf(self) -> bool:
        return self.treedef.node_data() is None

    @functools.cached_property
    def _has_dataclasses(self) -> bool:
        return dataclass_nodes.occur_in(self.treedef)

    @functools.cached_property
    def _example(self) -> Any:
        return self.treedef.unflatten([0] * len(self.leaves))

    @functools.cached_property
    def _keys(self) -> list[Any] | None:
        """The key of each leaf, if a record is a dict with no nesting."""
        # `_example` will not do here, since a user's own pytree node may refuse its zeros.
        node, values = self.treedef.node_data(), self.treedef.children()
        is_flat = node and node[0] is dict and all(x.node_data() is None for x in values)
        return [leaf.path[0].key for leaf in self.leaves] if is_flat else None

    def refuse_host_only(self, where: str) -> None:
        for leaf in self.leaves:
            if leaf.host_only:
                held = "str or bytes, a time or None" if leaf.dtype == OBJECT else leaf.dtype
                raise TypeError(
                    f"{leaf.name} holds {held}, which {where} cannot put on a device. Decode, "
                    "tokenise, convert or drop it in a transform."
                )

    def narrowed(self) -> "Schema":
        """The same schema in the dtypes that JAX would give."""
        return self._with_dtypes(jax_dtype(leaf.dtype, leaf.x64) for leaf in self.leaves)

    def promoted(self, records: Sequence[Any]) -> "Schema":
        """Widens the dtypes that the first record alone cannot settle, by looking at all records.

        A Python int becomes a float if any record has a float in that leaf. A NaN becomes text if
        any record has text there.
        """
        dtypes = [leaf.dtype for leaf in self.leaves]
        first = self.flatten(records[self.leaves[0].learnt_from])
        whole = [
            number
            for number, value in enumerate(first)
            if is_python_number(value) and dtypes[number].kind in "ib"
        ]
        null = [number for number, x in enumerate(first) if type(x) is float and x != x]
        for values in self._rows(records) if whole or null else ():
            for number in whole:
                if _holds_float(values[number]):
                    dtypes[number] = np.dtype(float)
            for number in null:
                if isinstance(values[number], str | bytes):
                    dtypes[number] = OBJECT
        return self._with_dtypes(dtypes)

    def _rows(self, records: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Yields the leaves of each record of this structure. The others fail when read."""
        size = _RECORDS_AT_ONCE if self._has_dataclasses else 1
        for start in range(0, len(records), size):
            try:
                if self._has_dataclasses:
                    yield from zip(*self._columns(records[start : start + size]), strict=True)
                else:
                    yield self.treedef.flatten_up_to(records[start])
            except (ValueError, TypeError):
                continue

    def _with_dtypes(self, dtypes: Iterable[np.dtype]) -> "Schema":
        pairs = zip(self.leaves, dtypes, strict=True)
        leaves = (dataclasses.replace(leaf, dtype=dtype) for leaf, dtype in pairs)
        return Schema(self.treedef, tuple(leaves))

    def stack(self, records: Sequence[Any]) -> list[np.ndarray]:
        """The leaves of `records`, stacked into new arrays."""
        if self._is_one_leaf:
            if self.leaves[0].host_only:
                for record in records:
                    _refuse_none(record)
            return [self.leaves[0].stack(records)]
        pairs = zip(self.leaves, self._columns(records), strict=True)
        return [leaf.stack(values) for leaf, values in pairs]

    def _columns(self, records: Sequence[Any]) -> Iterable[Sequence[Any]]:
        try:
            if self._has_dataclasses:
                return list(dataclass_nodes.columns(self._example, records))
            if self._keys and _are_dicts(records, len(self._keys)):
                return [[record[key] for record in records] for key in self._keys]
            flat = list(map(self.treedef.flatten_up_to, records))
        except (ValueError, TypeError, KeyError):
            flat = list(map(self.flatten, records))
        return zip(*flat, strict=True)

    def conform(self, batch: Any, rows: int | None) -> list[np.ndarray]:
        """Checks and casts a batch's leaves. Each needs `rows` rows, or the same number if None."""
        pairs = zip(self.leaves, self.flatten(batch), strict=True)
        arrays = [leaf.conform(value) for leaf, value in pairs]
        rows = len(arrays[0]) if rows is None else rows
        for leaf, array in zip(self.leaves, arrays, strict=True):
            if len(array) != rows:
                raise MismatchError(
                    f"{leaf.name} has {len(array)} rows, but the batch has {rows}. Every "
                    "leaf needs one row for each record, after collate and BatchMap too."
                )
        return arrays

    def flatten(self, tree: Any) -> list[Any]:
        try:
            return self.treedef.flatten_up_to(tree)
        except (ValueError, TypeError):
            pairs, treedef = jax.tree.flatten_with_path(plain(tree), is_leaf)
        by_path = dict(pairs)  # The order of an `OrderedDict`'s keys is part of its structure.
        if by_path.keys() == {leaf.path for leaf in self.leaves}:
            return [by_path[leaf.path] for leaf in self.leaves]
        _refuse_none(tree)
        raise ShapeError(
            f"it has the structure {treedef}, but record {self.leaves[0].learnt_from} has "
            f"{self.treedef}",
            "Give every record the same keys in a record transform.",
        ).against(self.leaves[0].learnt_from)


def plain(tree: Any) -> Any:
    """Turns the containers that JAX would treat as leaves into pytree nodes.

    These are other mappings such as HDF5 groups, structured arrays and their rows, and dataclasses.
    """

    def convert(node: Any) -> Any:
        if isinstance(node, np.ndarray | np.void):
            names = node.dtype.names
            return plain({name: node[name] for name in names}) if names else node
        if isinstance(node, Mapping):
            return plain(dict(node))
        if dataclass_nodes.is_unregistered(node):
            return plain(dataclass_nodes.as_node(node))
        return node

    return jax.tree.map(convert, tree, is_leaf=is_leaf)


def plain_columns(tree: Any) -> Any:
    """Like `plain`, but a structured array stays whole, so that its rows keep their type."""

    def convert(node: Any) -> Any:
        return plain_columns(dict(node)) if isinstance(node, Mapping) else node

    return jax.tree.map(convert, tree, is_leaf=is_leaf)


def _from_example(example: Any, leaves: tuple[Leaf, ...]) -> Schema:
    return Schema(jax.tree.structure(example), leaves)


def _are_dicts(records: Sequence[Any], length: int) -> bool:
    return set(map(type, records)) == {dict} and set(map(len, records)) == {length}


def _refuse_none(tree: Any) -> None:
    if tree is None:
        raise MismatchError("the value is None. Check that each transform returns its result.")


def _holds_float(value: Any) -> bool:
    if type(value) is not list:
        return isinstance(value, float)
    kinds = set(map(type, value))
    return float in kinds or (list in kinds and any(map(_holds_float, value)))
