"""A loop's carry, split into the leaves that JAX traces and those that pass through unchanged."""

import dataclasses
import sys
from collections.abc import Set
from typing import Any

import jax
import numpy as np

_SCALARS = bool, int, float, complex


class TraceScalarsError(Exception):
    """Asks for a retry in which these Python scalars of an Equinox module are traced.

    It is raised if the step changes such a scalar, or fails while any is left untraced.
    """

    def __init__(self, numbers: Set[int]) -> None:
        self.numbers = numbers


@dataclasses.dataclass(frozen=True, eq=False)
class _Fixed:
    """Wraps an untraced leaf, so that it can be part of a pytree's hashable structure."""

    value: Any

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Fixed) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (self.value == other.value) is True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Carry:
    traced: list[Any]
    treedef: Any = dataclasses.field(metadata={"static": True})
    fixed: tuple[_Fixed | None, ...] = dataclasses.field(metadata={"static": True})
    """For each leaf of the user's carry, its value if it is untraced, and otherwise None."""

    @classmethod
    def of(cls, tree: Any, changing: Set[int]) -> "Carry":
        """Splits a carry. `changing` has the numbers of the scalars to trace inside modules too."""
        leaves, treedef = jax.tree.flatten(tree)
        module = getattr(sys.modules.get("equinox"), "Module", ())
        in_module = [
            isinstance(node, module)
            for node in jax.tree.leaves(tree, lambda node: isinstance(node, module))
            for _ in jax.tree.leaves(node)
        ]
        fixed = tuple(
            None if _is_traced(leaf, not is_inside or number in changing) else _Fixed(leaf)
            for number, (leaf, is_inside) in enumerate(zip(leaves, in_module, strict=True))
        )
        return cls([x for x, f in zip(leaves, fixed, strict=True) if not f], treedef, fixed)

    @property
    def tree(self) -> Any:
        traced = iter(self.traced)
        return self.treedef.unflatten(x.value if x else next(traced) for x in self.fixed)

    @property
    def fixed_scalars(self) -> set[int]:
        return {n for n, x in enumerate(self.fixed) if x and type(x.value) in _SCALARS}

    def followed_by(self, tree: Any) -> "Carry":
        """Checks the `tree` that a step returned for this carry, and makes it the next carry."""
        pairs, treedef = jax.tree.flatten_with_path(tree)
        if treedef != self.treedef:
            raise TypeError(
                f"fn must return a carry with the same structure as its input, {self.treedef}, but "
                f"returned {treedef}."
            )
        changed = {}
        for number, ((path, leaf), fixed) in enumerate(zip(pairs, self.fixed, strict=True)):
            if fixed and fixed != _Fixed(leaf):
                if type(fixed.value) not in _SCALARS:
                    raise TypeError(
                        f"fn changed carry{jax.tree_util.keystr(path)} from {fixed.value!r} to "
                        f"{leaf!r}, but JAX cannot trace it. Return it as it is, or use an array."
                    )
                changed[number] = path
        if changed:
            raise TraceScalarsError(changed.keys())
        traced = [leaf for (_, leaf), fixed in zip(pairs, self.fixed, strict=True) if not fixed]
        return dataclasses.replace(self, traced=traced)


def _is_traced(leaf: Any, scalars: bool) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUTmM"
    if isinstance(leaf, _SCALARS):
        return scalars
    return isinstance(leaf, jax.Array | jax.core.Tracer) or hasattr(leaf, "__jax_array__")
