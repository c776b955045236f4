"""Converting a loose batch: one from `collate` whose structure and shapes may vary."""

import contextlib
import copy
import dataclasses
import operator
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._schema.leaf import Leaf, jax_dtype
from hybrid_loader._schema.schema import Schema
from hybrid_loader._schema.values import leaf_name, to_array

NEEDS_ONE_FORM = (
    "Only `for batch in loader`, with no device transform, accepts batches whose shapes vary. For "
    "any other use, have collate pad its arrays to the same shapes each time."
)
_SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_KEPT = frozenset(map(np.dtype, ["i1", "i2", "i4", "u1", "u2", "u4", "f2", "f4"]))
_nbytes = operator.attrgetter("nbytes")


def loosen(batch: Any, schema: Schema | None, x64: bool) -> tuple[Any, int]:
    """Copies the batch's arrays to NumPy arrays of JAX's dtypes, and keeps its other values.

    A list becomes an array too if `schema` has a leaf there, as it does in a batch of fixed shape.
    It returns the batch, and the size of its arrays and text in bytes.
    """
    if batch is None:
        raise MismatchError("collate returned None. Check that it returns its result.")
    if type(batch) is dict and all(map(_is_kept, batch.values())):
        copied = {key: array.copy() for key, array in batch.items()}
        return copied, sum(map(_nbytes, copied.values()))
    converter = _Converter(x64)
    if schema is not None and not _is_flat(batch):
        with contextlib.suppress(MismatchError):
            batch = schema.treedef.unflatten(map(_stacked, schema.flatten(batch)))
    return converter.convert(batch, ()), converter.nbytes


def _is_kept(node: Any) -> bool:
    """True for an array that needs no conversion."""
    return type(node) is np.ndarray and node.dtype in _KEPT


def _is_flat(batch: Any) -> bool:
    values = batch.values() if type(batch) is dict else (batch,)
    return set(map(type, values)) == {np.ndarray}


def _stacked(value: Any) -> Any:
    if type(value) in (list, tuple):
        with contextlib.suppress(MismatchError):  # It is ragged, or holds other objects.
            return to_array(value, "")
    return value


class _Converter:
    def __init__(self, x64: bool) -> None:
        self._x64, self.nbytes = x64, 0

    def convert(self, node: Any, path: tuple[Any, ...]) -> Any:
        if _is_kept(node):
            self.nbytes += node.nbytes
            return node.copy()

        def inner(key: Any, item: Any) -> Any:
            return self.convert(item, (*path, jax.tree_util.DictKey(key)))

        if type(node) in _SCALARS:
            self.nbytes += sys.getsizeof(node)
            return node
        if _is_array(node):
            return self._array(node, path)
        if isinstance(node, Mapping):
            return {key: inner(key, item) for key, item in node.items()}
        if type(node) in (list, tuple):
            if set(map(type, node)) <= _SCALARS:
                self.nbytes += sum(map(sys.getsizeof, node))
                return node[:]
            return type(node)(inner(*pair) for pair in enumerate(node))
        if not jax.tree_util.all_leaves([node]):
            return jax.tree.map_with_path(
                lambda keys, item: self.convert(item, path + keys),
                node,
                is_leaf=lambda x: x is not node,
            )
        if dataclasses.is_dataclass(type(node)):
            node = copy.copy(node)
            for field in dataclasses.fields(node):
                if hasattr(node, field.name):
                    object.__setattr__(
                        node, field.name, inner(field.name, getattr(node, field.name))
                    )
        return node

    def _array(self, value: Any, path: tuple[Any, ...]) -> np.ndarray:
        is_numpy = isinstance(value, np.ndarray | np.generic)
        array = value if is_numpy and value.dtype.kind in "OV" else to_array(value, leaf_name(path))
        dtype = jax_dtype(array.dtype, self._x64)
        if dtype == array.dtype and dtype.kind != "b":
            array = array.copy()
        else:
            array = Leaf(path, array.shape, dtype, 0, self._x64).conform(array[None])[0, ...]
        self.nbytes += array.nbytes
        return array


def _is_array(node: Any) -> bool:
    if (torch := sys.modules.get("torch")) and isinstance(node, torch.Tensor):
        return node.layout == torch.strided and not node.is_nested
    is_plain = isinstance(getattr(node, "dtype", None), np.dtype)
    return is_plain and isinstance(node, np.ndarray | np.generic | jax.Array)
