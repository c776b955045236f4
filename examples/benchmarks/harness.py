"""Timing contestants in turn, and comparing the results with targets."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

Run = Callable[[], Any]
"""Does the work once, and returns the checksum of what it delivered.

A checksum is the total of the batches' sums, which shows a lost record, and the total of their
squares, which shows which records came together. Both are modulo 2^32.
"""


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
        self,
        work: str,
        runs: Mapping[str, Run],
        in_order: Any,
        rounds: int = 7,
        repeat: int = 1,
        unshuffled: Collection[str] = (),
        unchecked: Collection[str] = (),
    ) -> Race:
        """Adds rounds to the race for this work, after a warm-up. Each round runs everyone.

        A round times `repeat` runs on end, so that little of it was read ahead for free.
        `in_order` is the checksum of the batches in storage order, or a list of them if the
        contestants would differ in that. Only the baselines in `unshuffled` may give those batches.
        Those in `unchecked` run no step, and so have no checksum.
        """
        race = self.races.setdefault(work, Race({name: [] for name in runs}))
        for number in range(2 if self.quick else rounds + 1):
            for name, run in runs.items():
                wait_until_idle()
                started = time.perf_counter()
                checksums = [np.asarray(run()) for _ in range(repeat)]
                if number:
                    race.seconds[name].append((time.perf_counter() - started) / repeat)
                for found in () if name in unchecked else checksums:
                    check(f"{work}: {name}", found, in_order, must_shuffle=name not in unshuffled)
        print(work, {name: f"{1000 * x:.1f} ms" for name, x in race.medians.items()}, flush=True)
        return race

    def at_least(self, name: str, value: float, must: float, aim: float | None = None) -> None:
        self.targets.append(Target(name, value, must, aim))

    def at_most(
        self, name: str, value: float, must: float | None, aim: float | None = None
    ) -> None:
        self.targets.append(Target(name, value, must, aim, at_most=True))


def check(who: str, found: np.ndarray, in_order: Any, *, must_shuffle: bool) -> None:
    total, squares = found.astype(np.uint32)
    totals, unshuffled = np.atleast_2d(in_order).astype(np.uint32).T
    if (total != totals).any():
        raise AssertionError(f"{who} lost or repeated records: its total is {total}, not {totals}.")
    if must_shuffle and squares in unshuffled:
        raise AssertionError(f"{who} did not shuffle: it gave the batches of the storage order.")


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


def checksum(sums: Iterable[Any]) -> np.ndarray:
    """From the sum of each batch."""
    words = np.fromiter(sums, np.int64).astype(np.uint32)
    return np.sum([words, words * words], axis=1, dtype=np.uint32)


def mixed_checksum(batches: Iterable[np.ndarray]) -> np.ndarray:
    """From batches of the records' numbers, which show a shuffle of whole files or chunks too."""
    numbers = list(batches)
    if (abs(np.diff(np.concatenate(numbers))) == 1).mean() > 0.5:
        raise AssertionError("a contestant did not shuffle: most records follow their neighbour.")
    return checksum(batch.sum() for batch in numbers)


def stored(columns: Any, batch_size: int) -> np.ndarray:
    """The checksum of these arrays' rows, in batches as they are stored."""
    rows = sum(x.reshape(len(x), -1).sum(1, dtype=np.int64) for x in jax.tree.leaves(columns))
    return checksum(np.add.reduceat(rows, range(0, len(rows), batch_size)))


def add(total: jax.Array, batch: Any) -> jax.Array:
    """The cheapest step that must look at all of a batch."""
    found = sum(leaf.ravel().sum(dtype=jnp.uint32) for leaf in jax.tree.leaves(batch))
    return total + jnp.stack([found, found * found])


def scan_step(total: jax.Array, batch: Any, mask: jax.Array) -> tuple[jax.Array, None]:
    return add(total, batch), None


ZERO = np.zeros(2, np.uint32)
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
