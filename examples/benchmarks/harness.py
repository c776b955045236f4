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

    def describe(self, bound: float | None) -> str:
        return "" if bound is None else f"{'≤' if self.at_most else '≥'} {bound:g}x"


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
    """Collects what one part measures. With `smoke`, the part does only tiny work."""

    smoke: bool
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
        warm_up: bool = True,
    ) -> Race:
        """Adds rounds to the race for this work. Each round runs and checks every contestant.

        A round times `repeat` runs in a row, so that little of it was read ahead off the clock.
        One untimed run comes first, unless `warm_up` is false, as for slow work that compiles
        nothing.

        `in_order` is the checksum of the batches in storage order. It is a list if the contestants
        cut their batches differently, and a dict by name if they read different records. Only the
        baselines in `unshuffled` may give those batches. Those in `unchecked` load no records.
        """

        def seconds(name: str, times: int) -> float:
            if not self.smoke:
                wait_until_idle()
            started = time.perf_counter()
            checksums = [np.asarray(runs[name]()) for _ in range(times)]
            taken = time.perf_counter() - started
            for found in () if name in unchecked else checksums:
                expected = in_order[name] if isinstance(in_order, dict) else in_order
                check(f"{work}: {name}", found, expected, must_shuffle=name not in unshuffled)
            return taken / times

        race = self.races.setdefault(work, Race({name: [] for name in runs}))
        if self.smoke:
            rounds = repeat = 1
        elif warm_up:
            for name in runs:
                seconds(name, 1)
        for _ in range(rounds):
            for name in runs:
                race.seconds[name].append(seconds(name, repeat))
        times = ", ".join(f"{name}: {1000 * x:,.1f} ms" for name, x in race.medians.items())
        print(f"  {work}. {times}", flush=True)
        return race

    def fastest(self, work: str, runs: Mapping[str, Run], in_order: Any, **options: Any) -> str:
        """Races several settings of one peer, and returns the name of the best."""
        medians = self.race(work, runs, in_order, **options).medians
        return min(medians, key=medians.__getitem__)

    def at_least(self, name: str, value: float, must: float, aim: float | None = None) -> None:
        self.targets.append(Target(name, float(value), must, aim))

    def at_most(
        self, name: str, value: float, must: float | None, aim: float | None = None
    ) -> None:
        self.targets.append(Target(name, float(value), must, aim, at_most=True))


def check(who: str, found: np.ndarray, in_order: Any, *, must_shuffle: bool) -> None:
    total, squares = found.astype(np.uint32)
    totals, unshuffled = np.atleast_2d(in_order).astype(np.uint32).T
    if (total != totals).any():
        raise AssertionError(f"{who} lost or repeated records: its total is {total}, not {totals}.")
    if must_shuffle and squares in unshuffled:
        raise AssertionError(f"{who} did not shuffle: it gave the batches of the storage order.")


def check_numbers(
    who: str, numbers: Any, count: int, *, shuffled: bool, whole: bool = True
) -> None:
    """Checks the numbers of the records that came, in their order, out of `range(count)`.

    With `whole=False` they are only a part of an epoch, so some may be missing.
    """
    numbers = np.ravel(numbers).astype(np.int64)
    distinct = np.unique(numbers[(numbers >= 0) & (numbers < count)])
    if len(distinct) < max(len(numbers), count if whole else 1):
        raise AssertionError(
            f"{who} lost or repeated records: it gave {len(numbers):,}, "
            f"which are {len(distinct):,} of the {count:,} that there are."
        )
    if shuffled:
        check_mixed(who, numbers)


def check_mixed(who: str, numbers: np.ndarray) -> None:
    if (abs(np.diff(numbers.astype(np.int64))) == 1).mean() > 0.5:
        raise AssertionError(f"{who} did not shuffle: most records follow their neighbour.")


def wait_until_idle() -> None:
    """Lets the last contestant's read-ahead end, so that it does not slow the next."""
    children = psutil.Process().children()

    def busy_seconds() -> float:
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)

    for _ in range(50):
        before = busy_seconds()
        time.sleep(0.02)  # Two ticks of the clock that counts a child's CPU time.
        if busy_seconds() - before < 0.003:
            return


def checksum(sums: Iterable[Any]) -> np.ndarray:
    """The checksum of batches that have these sums."""
    words = np.fromiter(sums, np.int64).astype(np.uint32)
    return np.sum([words, words * words], axis=1, dtype=np.uint32)


def mixed_checksum(batches: Iterable[np.ndarray]) -> np.ndarray:
    """The checksum of batches of record numbers. Raises if only whole files were shuffled."""
    numbers = list(batches)
    check_mixed("a contestant", np.concatenate(numbers))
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
