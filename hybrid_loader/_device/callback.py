"""Calling the host from a trace with NumPy arrays, without narrowing 64-bit values."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from hybrid_loader._device.tracing import vary_like


def call_host(fn: Callable[[Any], Any], result: Any, argument: Any, *, pure: bool = False) -> Any:
    """Calls `fn(argument)` on the host. `result` gives the shapes and dtypes that it returns."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        raise RuntimeError(
            f"this needs a callback to the host, which JAX runs on its CPU backend, but "
            f"JAX_PLATFORMS is {platforms!r}. Set it to '{platforms},cpu', or use an iterator "
            "or loader.scan outside jit, which need none."
        )
    if any(map(_is_wide, jax.tree.leaves((result, argument)))) and not _x64_everywhere():
        return _call_in_words(fn, result, argument, pure)

    def on_host(argument: Any) -> Any:
        # JAX passes `jax.Array`s, and an operation on them inside a callback can deadlock.
        return fn(jax.tree.map(np.asarray, argument))

    if pure:
        values = jax.pure_callback(on_host, result, argument, vmap_method="sequential")
    else:
        values = io_callback(on_host, result, argument)
    if jax.sharding.get_abstract_mesh().explicit_axes:  # Otherwise their types lack the mesh.
        values = jax.sharding.reshard(values, jax.P())
    return vary_like(values, argument)


def _is_wide(array: Any) -> bool:
    return array.dtype.kind in "iuf" and array.dtype.itemsize == 8


def _x64_everywhere() -> bool:
    """True if x64 is on globally. `with jax.enable_x64()` does not affect XLA's threads."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: jax.config.values["jax_enable_x64"]).result()


def _call_in_words(fn: Callable[[Any], Any], result: Any, argument: Any, pure: bool) -> Any:
    """Sends 64-bit values as pairs of uint32, which survive on a thread that has x64 off."""
    given = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), argument)

    def on_wide(change: Callable[[Any, Any], Any], tree: Any, specs: Any) -> Any:
        return jax.tree.map(lambda x, s: change(x, s.dtype) if _is_wide(s) else x, tree, specs)

    def on_host(words: Any) -> Any:
        values = fn(on_wide(lambda x, dtype: x.view(dtype)[..., 0], words, given))
        return on_wide(lambda x, _: np.asarray(x, order="C")[..., None].view("u4"), values, result)

    cast = jax.lax.bitcast_convert_type
    shapes = on_wide(lambda x, _: jax.ShapeDtypeStruct((*x.shape, 2), np.uint32), result, result)
    words = on_wide(lambda x, _: cast(x, np.uint32), argument, given)
    return on_wide(cast, call_host(on_host, shapes, words, pure=pure), result)
