"""Timing contestants in turn, and comparing the results with targets."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

Run = Callable[[], Any]
"""Does the work once, and returns the checksum of what it delivered."""


@dataclasses.dataclass(frozen=True)
class Target:
    """A measured value that must be at least (or, with `at_most`, at most) `must`."""

    name: str
    value: float
    must: float | None
    aim: float | None = None
    at_most: bool = False

    def reaches(self, bound: float | None) -> bool:
        if bound is None:
            return True
        return self.value <= bound if self.at_most else self.value >= bound


@dataclasses.dataclass
class Race:
    """The seconds that each contestant took in each round."""

    seconds: dict[str, list[float]]

    @property
    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.seconds.items()}

    def ratio(self, name: str, other: str) -> float:
        """One time over another, taken round by round, since the machine's speed drifts."""
        return float(np.median(np.divide(self.seconds[name], self.seconds[other])))


@dataclasses.dataclass
class Results:
    """Collects what the benchmarks measure. `quick` shrinks the work to a smoke test."""

    quick: bool
    races: dict[str, Race] = dataclasses.field(default_factory=dict)
    targets: list[Target] = dataclasses.field(default_factory=list)
    facts: dict[str, str] = dataclasses.field(default_factory=dict)

    def race(
        self, work: str, runs: Mapping[str, Run], checksum: int, rounds: int = 7, repeat: int = 1
    ) -> Race:
        """Adds rounds to the race for this work, after a warm-up. Each round runs everyone.

        A round times `repeat` runs on end, so that little of it was read ahead for free.
        """
        race = self.races.setdefault(work, Race({name: [] for name in runs}))
        for number in range(2 if self.quick else rounds + 1):
            for name, run in runs.items():
                wait_until_idle()
                started = time.perf_counter()
                sums = [int(run()) for _ in range(repeat)]
                if number:
                    race.seconds[name].append((time.perf_counter() - started) / repeat)
                if any(found % 2**32 != checksum % 2**32 for found in sums):
                    raise AssertionError(f"{work}: {name} delivered {sums}, not {checksum}.")
        print(work, {name: f"{1000 * x:.1f} ms" for name, x in race.medians.items()}, flush=True)
        return race

    def at_least(self, name: str, value: float, must: float, aim: float | None = None) -> None:
        self.targets.append(Target(name, value, must, aim))

    def at_most(
        self, name: str, value: float, must: float | None, aim: float | None = None
    ) -> None:
        self.targets.append(Target(name, value, must, aim, at_most=True))


def wait_until_idle() -> None:
    """Lets the last contestant's read-ahead end, so that it does not slow the next."""
    children = psutil.Process().children()

    def busy_seconds() -> float:
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)

    for _ in range(50):
        before = busy_seconds()
        time.sleep(0.03)
        if busy_seconds() - before < 0.004:
            return


def checksum(tree: Any) -> int:
    """What `add` comes to over all the records of these arrays."""
    return sum(int(np.sum(leaf, dtype=np.uint64)) for leaf in jax.tree.leaves(tree))


def add(total: jax.Array, batch: Any) -> jax.Array:
    """The cheapest step that must look at all of a batch."""
    return total + sum(leaf.ravel().sum(dtype=jnp.uint32) for leaf in jax.tree.leaves(batch))


def scan_step(total: jax.Array, batch: Any, mask: jax.Array) -> tuple[jax.Array, None]:
    return add(total, batch), None


ZERO = np.uint32(0)
_add = jax.jit(add)


def loop(batches: Any) -> jax.Array:
    """A Python loop with a jitted step."""
    total = ZERO
    for batch in batches:
        total = _add(total, batch)
    return total


def scanned(loader: Any, step: Any = scan_step, carry: Any = ZERO, **options: Any) -> Run:
    """Each call scans the loader's next epoch."""
    state = loader.init_state()

    def run() -> Any:
        nonlocal state
        result, _, state = loader.scan(step, carry, state, **options)
        return jax.tree.leaves(result)[0]

    return run
