"""Giving a caller outside `jit` the error that a callback raised, and not JAX's wrapper."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from hybrid_loader._device.state import State, has_failed, is_concrete


class CallbackErrors:
    """Passes errors from callbacks, on XLA's threads, to the calls that are waiting."""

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
        """For a state from a program that went on after a callback had raised, as a TPU may."""
        return RuntimeError(
            "a refill failed in the program that made this state, and the device carried on with "
            f"masked batches. Go back to an earlier state. The last failure: {self._last}"
        )

    def call(self, compiled: Callable[..., Any], *args: Any, wait: bool) -> Any:
        """Runs a compiled function. Unless it is to `wait`, a late error is JAX's."""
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
            # The text tells this call's error from that of another thread's.
            own = [error for error in errors if str(error).split("\n")[0] in str(wrapper)]
            if not own:
                raise
        finally:
            del self._listeners[id(errors)]
        raise own[0]


def _holds_failure(state: Any) -> bool:
    cache = state.cache if isinstance(state, State) else None
    return bool(cache and has_failed(jax.device_get(cache.header)).any())
