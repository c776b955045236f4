"""Giving a caller outside `jit` the error that a callback raised, and not JAX's wrapper."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from hybrid_loader._device.state import is_concrete


class CallbackErrors:
    """Passes errors from callbacks, on XLA's threads, to the calls that are waiting."""

    def __init__(self) -> None:
        self._listeners: dict[int, list[BaseException]] = {}

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Wraps the body of a callback."""
        try:
            yield
        except BaseException as error:
            for errors in list(self._listeners.values()):
                errors.append(error)
            raise

    def call(self, compiled: Callable[..., Any], *args: Any, wait: bool) -> Any:
        """Runs a compiled function. Unless it is to `wait`, a late error is JAX's."""
        errors: list[BaseException] = []
        self._listeners[id(errors)] = errors
        try:
            result = compiled(*args)
            if (wait or errors) and is_concrete(*jax.tree.leaves(result)):
                jax.block_until_ready(result)
            return result
        except Exception as wrapper:
            # The text tells this call's error from that of another thread's.
            own = [error for error in errors if str(error).split("\n")[0] in str(wrapper)]
            if not own:
                raise
        finally:
            del self._listeners[id(errors)]
        raise own[0]
