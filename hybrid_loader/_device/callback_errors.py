"""Raising a callback's own error to a caller outside `jit`, instead of JAX's wrapper of it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from hybrid_loader._device.state import State, has_failed
from hybrid_loader._device.tracing import is_concrete


class CallbackErrors:
    """Passes errors from callbacks, which run on XLA's threads, to the calls that wait for them."""

    def __init__(self) -> None:
        self._listeners: dict[int, list[BaseException]] = {}
        self._last = "it was in another process."

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Wraps the body of a callback."""
        try:
            yield
        except BaseException as error:
            self._last = f"{type(error).__name__}: {error}"
            for errors in list(self._listeners.values()):
                errors.append(error)
            raise

    def carried_on(self) -> RuntimeError:
        """The error for a state whose program continued after a callback raised, as a TPU may."""
        return RuntimeError(
            "reading a batch failed in the program that made this state, and the device carried "
            f"on with masked batches. Go back to an earlier state. The last failure: {self._last}"
        )

    def call(self, compiled: Callable[..., Any], *args: Any, wait: bool) -> Any:
        """Runs a compiled function. Without `wait`, an error that comes later is left to JAX."""
        errors: list[BaseException] = []
        self._listeners[id(errors)] = errors
        try:
            result = compiled(*args)
            if (wait or errors) and is_concrete(*jax.tree.leaves(result)):
                jax.block_until_ready(result)
                if errors and _holds_failure(result[-1]):
                    raise errors[0]
            return result
        except Exception as wrapper:
            # Match by text, since the list may also hold errors from other threads' calls.
            own = [error for error in errors if str(error).split("\n")[0] in str(wrapper)]
            if not own:
                raise
        finally:
            del self._listeners[id(errors)]
        raise own[0]


def _holds_failure(state: Any) -> bool:
    cache = state.cache if isinstance(state, State) else None
    return bool(cache and has_failed(jax.device_get(cache.header)).any())
