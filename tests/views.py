"""The ways to take batches, each giving `(batches, masks)` stacked in NumPy."""

import jax
import numpy as np


def stack(items):
    return jax.tree.map(lambda *leaves: np.stack(jax.device_get(leaves)), *items)


def iterator(loader, steps, state=None):
    return stack(list(loader.iterate(state, steps=steps)))


def jit(loader, steps, state=None):
    state = loader.init_state() if state is None else state
    take, taken = jax.jit(loader.next), []
    for _ in range(steps):
        batch, mask, state = take(state)
        taken.append((batch, mask))
    return stack(taken)


def scan(loader, steps, state=None):
    state = loader.init_state() if state is None else state
    return jax.device_get(loader.scan(emit, None, state, steps=steps)[1])


def emit(carry, batch, mask):
    return carry, (batch, mask)


ALL = iterator, jit, scan


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)
