"""Treating dataclasses that are not registered with JAX as pytrees.

A batch is an instance of a subclass, which is registered instead. Registering the user's own class
would make their later `register_dataclass` fail, and change how JAX treats it everywhere.
"""

import dataclasses
import operator
import threading
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

_OF_ARRAYS = "__array__", "__array_interface__", "detach"
_lock = threading.RLock()
_subclasses: dict[type, type] = {}


def is_unregistered(value: Any) -> bool:
    """True if this pytree leaf is a dataclass instance that NumPy would not take for an array."""
    kind = type(value)
    if not dataclasses.is_dataclass(kind) or any(hasattr(kind, x) for x in _OF_ARRAYS):
        return False
    return not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__"))


def as_node(value: Any) -> Any:
    return _build(type(value), _children(value))


def columns(example: Any, records: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Yields each leaf's values in all the records, without building a node for each record.

    It raises ValueError or TypeError unless the records have the structure of `example`. They may
    hold the user's classes where `example` holds the registered subclasses.
    """
    outer: Any
    parts, outer = jax.tree.flatten(example, lambda node: type(node) in _subclasses.values())
    found = zip(*map(outer.flatten_up_to, records), strict=True)
    for part, values in zip(parts, found, strict=True):
        if not dataclasses.is_dataclass(part):
            yield values
            continue
        if not set(map(type, values)) <= {type(part), type(part).__base__}:
            raise TypeError
        for field in dataclasses.fields(part):
            children = list(map(operator.attrgetter(field.name), values))
            yield from columns(getattr(part, field.name), children)


def occur_in(treedef: Any) -> bool:
    node = treedef.node_data()
    is_ours = node is not None and node[0] in _subclasses.values()
    return is_ours or any(map(occur_in, treedef.children()))


def _children(value: Any) -> list[Any]:
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def _build(kind: type, children: Iterable[Any]) -> Any:
    """Builds a node without calling `__init__`, whose checks expect a single record."""
    node: Any = object.__new__(_subclasses.get(kind) or _register(kind))
    for field, child in zip(dataclasses.fields(kind), children, strict=True):
        object.__setattr__(node, field.name, child)
    return node


def _register(kind: type) -> type:
    keys = [jax.tree_util.GetAttrKey(field.name) for field in dataclasses.fields(kind)]
    members = {
        "__slots__": (),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        # Another process cannot import the subclass by name, so it has to rebuild it.
        "__reduce_ex__": lambda node, _: (_build, (kind, _children(node))),
    }
    with _lock:
        if kind not in _subclasses:
            subclass = types.new_class(kind.__name__, (kind,), None, lambda x: x.update(members))
            jax.tree_util.register_pytree_with_keys(
                subclass,
                lambda node: (list(zip(keys, _children(node), strict=True)), None),
                lambda _, children: _build(kind, children),
                lambda node: (_children(node), None),
            )
            _subclasses[kind] = subclass
        return _subclasses[kind]
