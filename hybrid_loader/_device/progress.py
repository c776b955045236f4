"""A tqdm bar that moves during a compiled loop."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._core.extras import require
from hybrid_loader._device.callback import call_host

_INTERVAL_SECONDS = 0.2
_GROWTH = 32
"""Limits how fast the interval grows, since the first steps look too fast if the cache is full."""


def open_bar(steps: int) -> Any:
    return _tqdm()(total=steps, unit="step")


def _tqdm() -> Any:
    return require("tqdm.auto", "progress", "progress=True").tqdm


class Progress:
    """A bar that a traced loop updates through callbacks, a few times a second."""

    def __init__(self, steps: int) -> None:
        _tqdm()
        self._steps = steps
        self._bar: Any = None
        self._time = 0.0

    def start(self) -> tuple[jax.Array, jax.Array]:
        """The part of a loop's carry that the bar needs: the steps done, and when to report."""
        return jnp.int32(0), jnp.int32(1)

    def advance(self, carry: tuple[Any, Any], count: int) -> tuple[jax.Array, jax.Array]:
        done, due = carry[0] + count, carry[1]
        spec = jax.ShapeDtypeStruct((), jnp.int32)
        return done, lax.cond(done >= due, lambda: call_host(self._report, spec, done), lambda: due)

    def _report(self, array: Any) -> np.int32:
        """Updates the bar, and returns the step at which the loop should next call this."""
        done, now = int(array), time.monotonic()
        if self._bar is None or done <= self._bar.n:
            if self._bar is not None:
                self._bar.close()  # The previous run ended in an error.
            self._bar, self._time = open_bar(self._steps), now
        bar, elapsed, self._time = self._bar, now - self._time, now
        advanced = done - bar.n
        bar.update(advanced)
        if done == self._steps:
            bar.close()
            self._bar = None
        stride = advanced * min(_GROWTH, _INTERVAL_SECONDS / elapsed) if elapsed else 4
        return np.int32(min(self._steps, done + max(1, int(stride))))
