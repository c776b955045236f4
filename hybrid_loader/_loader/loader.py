"""The loader: two views of the same batches."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

import grain
import jax
import numpy as np

from hybrid_loader._core.arguments import integer
from hybrid_loader._core.limits import MAX_STEPS
from hybrid_loader._core.requests import BlockStart, Purpose, Series
from hybrid_loader._device.agreement import require_agreement
from hybrid_loader._device.scans import Scans
from hybrid_loader._device.state import State
from hybrid_loader._device.tracing import is_concrete, is_tracing
from hybrid_loader._engine.stats import Stats
from hybrid_loader._loader import in_jit
from hybrid_loader._loader.assembly import assemble
from hybrid_loader._loader.components import NO_EPOCHS, check_one_form
from hybrid_loader._loader.dataset import make_dataset
from hybrid_loader._loader.iterators import (
    EpochIterator,
    Epochs,
    StackIterator,
    StepIterator,
    step_range,
)
from hybrid_loader._loader.options import check_options
from hybrid_loader._loader.sampling import warn_of_unused_seed
from hybrid_loader._order.chunks import ChunkShuffle
from hybrid_loader._order.sampled import Sampler
from hybrid_loader._order.words import join_seed
from hybrid_loader._sources.chunk_cache import DEFAULT_MEMORY


class Loader:
    """Batches of a source, as a Python iterator and as a state machine for `jit`.

    A batch is a pure function of the seed and the step, and the same in both views.

    >>> loader = Loader({"x": np.arange(5)}, 2)
    >>> [batch["x"].tolist() for batch in loader]
    [[0, 1], [2, 3], [4]]
    >>> batch, mask, state = jax.jit(loader.next)(loader.init_state(step=2))
    >>> batch["x"].tolist(), mask.tolist()
    ([4, 0], [True, False])

    Args:
        source: Arrays (alone, or in a dict or tuple), any object with `__len__` and
            `__getitem__`, a source such as `hl.parquet(...)`, an iterable or a generator function.
        batch_size: The number of rows in the global batch, or None if each of the source's
            elements is already a batch.
        shuffle: If True, each epoch is a new permutation of the records. For data that does not
            fit in memory, pass a `ChunkShuffle`.
        replace: If True, records are drawn independently, with replacement.
        weights: One number for each record. Records are drawn in proportion to their weights,
            with replacement.
        sampler: A function `sampler(rng, epoch)` that returns an epoch's batches as lists of
            indices. It cannot be combined with `shuffle`, `replace`, `weights` or `remainder`.
        seed: The seed of the order and of random transforms, from 0 to 2^32 - 1.
        remainder: What to do with an epoch's short last batch: "pad" it with masked rows, "drop"
            it, or "wrap", which fills it from the next epoch.
        pad_value: The value of masked rows: one scalar, or scalars by key, as in `{"label": -1}`.
            By default they hold real records in a shuffled loader, and zeros in any other.
        transforms: The transforms to apply, in this order: record transforms, then `BatchMap`s,
            then `DeviceMap`s and `HostCallback`s.
        collate: A function `collate(records) -> batch` to use instead of stacking the records. For
            `for batch in loader`, its batches may have any structure and shapes.
        sharding: The `Device` or `Sharding` on which to put each batch and its mask.
        cache_size: The number of batches in a block, which compiled loops send to the device at
            once and cache there.
        chunk_memory: How many bytes of decoded chunks, such as row groups, each process may keep.
        num_workers: The number of Grain worker processes. With 0, this process does the reading.
        num_threads: The number of reading threads, in this process or in each worker. With 0, the
            calling thread reads, and nothing is read in the background.
        callback: How code inside `jit` fetches a block: "io" uses `io_callback`, and "pure" uses
            `pure_callback`, for transformations in which JAX refuses `io_callback`.
        on_error: With "raise", a record that fails raises a `RecordError`. With "skip", its row is
            masked, and it is counted in `stats()`.
        timeout: How many seconds to wait for a batch, or for a block in a compiled loop, before
            raising `TimeoutError`.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None,
        *,
        shuffle: bool | ChunkShuffle = False,
        replace: bool = False,
        weights: Any = None,
        sampler: Sampler | None = None,
        seed: int = 0,
        remainder: Literal["pad", "drop", "wrap"] = "pad",
        pad_value: Any = None,
        transforms: Iterable[Any] = (),
        collate: Callable[[list[Any]], Any] | None = None,
        sharding: Any = None,
        cache_size: int | None = None,
        chunk_memory: int = DEFAULT_MEMORY,
        num_workers: int = 0,
        num_threads: int = 1,
        callback: Literal["io", "pure"] = "io",
        on_error: Literal["raise", "skip"] = "raise",
        timeout: float | None = None,
    ) -> None:
        options = check_options(locals())
        self._components = components = assemble(source, options)
        self._scans = Scans(components.compiled)
        self._epochs = Epochs(options.seed)
        try:
            self._spec = components.compiled.batch_spec()
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return (
            f"Loader(num_records={self.num_records}, batch_size={self.batch_size}, "
            f"cache_size={self.cache_size})"
        )

    @property
    def num_records(self) -> int | None:
        """The length of the source, or None for a stream, a mixture or an endless dataset."""
        return self._components.order.num_records

    @property
    def batch_size(self) -> int:
        """The number of rows in a global batch."""
        return self._components.placement.batch_size

    @property
    def cache_size(self) -> int:
        """The number of batches in a block."""
        return self._components.compiled.stepper.supply.cache_size

    @property
    def steps_per_epoch(self) -> int | None:
        """`len(loader)`, or None for a source without epochs."""
        return self._components.order.steps_per_epoch

    def __len__(self) -> int:
        if self.steps_per_epoch is None:
            raise TypeError(f"{NO_EPOCHS} has no len(). Count steps instead.")
        return self.steps_per_epoch

    def __bool__(self) -> bool:
        return True

    @property
    def element_spec(self) -> Any:
        """The shapes and dtypes of a batch after all transforms, as `jax.ShapeDtypeStruct`s."""
        check_one_form(self._components.formless)
        return jax.tree.map(lambda spec: spec, self._spec)  # A copy, which the user may change.

    def zeros(self) -> Any:
        """A batch of zeros, shaped like those of `iterate`, for initialising a model."""
        placement = self._components.placement

        def zeros(spec: jax.ShapeDtypeStruct) -> Any:
            if not self._components.on_device:
                return np.full(spec.shape, "" if spec.dtype.hasobject else 0, spec.dtype)
            sharding = placement.sharding_of(spec.ndim)
            with jax.transfer_guard("allow"):  # JAX sends the scalar zero from the host.
                return placement.deliver(jax.numpy.zeros(spec.shape, spec.dtype, device=sharding))

        return jax.tree.map(zeros, self.element_spec)

    def stats(self) -> Stats:
        """Counts and times so far. Print it to see whether input is the bottleneck."""
        engine = self._components.engine
        return engine.counters.snapshot() if engine else Stats()

    def close(self) -> None:
        """Stops the threads and workers promptly. Batches that you already have stay valid."""
        self._components.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def epoch(self) -> int:
        """The epoch that the next `for` loop will run through. You can assign to it."""
        return self._epochs.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        last = MAX_STEPS // (self.steps_per_epoch or 1)
        epoch = integer("epoch", epoch, 0, last)
        require_agreement(self._components.options.sharding, {"epoch": epoch})
        self._epochs.epoch = epoch

    def __iter__(self) -> EpochIterator:
        """Iterates over epoch `self.epoch` without padding, and adds one to `self.epoch`."""
        self._components.check_open()
        return EpochIterator(self._components, self._epochs)

    def iterate(self, state: State | None = None, *, steps: int | None = None) -> StepIterator:
        """Iterates over `(batch, mask)` pairs, all of the same shapes.

        It starts at `state`, or at step 0. It stops after `steps` steps, or else runs on through
        the epochs.
        """
        return StepIterator(self._components, *step_range(self._components, state, steps))

    def stacks(
        self, size: int, state: State | None = None, *, steps: int | None = None
    ) -> StepIterator:
        """Like `iterate`, but stacks `size` steps on a new first axis. The last may have fewer."""
        self._components.options.refuse_host_callback("stacks")
        where = step_range(self._components, state, steps)
        return StackIterator(self._components, *where, integer("size", size, 1))

    def dataset(self) -> grain.MapDataset[tuple[Any, np.ndarray]]:
        """One epoch as a Grain dataset, whose element s is the `(batch, mask)` of step s.

        It is read by Grain's threads and workers, not by the loader's. With `.repeat()`, it
        continues through the later epochs.
        """
        return make_dataset(self._components)

    def indices(self, step: Any, key: Any = None) -> np.ndarray:
        """The record index in each row of a step's global batch, as int64, or -1 for padding.

        It reads no data. If you passed a `key` to `init_state`, pass the same one here.
        """
        components = self._components
        if components.stream:
            raise ValueError("a stream's records have no indices. Count its elements instead.")
        seed = in_jit.seed_words(key, components.options.seed)
        steps = np.array([integer("step", step, 0, MAX_STEPS - 1)], np.uint32)
        rows = np.arange(components.order.batch_size, dtype=np.uint32)
        located = components.order.locate(np.asarray(seed), steps, rows)
        return np.where(located.mask, located.indices.astype(np.int64), -1)[0]

    def init_state(self, key: Any = None, *, step: Any = 0) -> State:
        """Makes a state at `step`. If a PRNG `key` is given, it replaces the loader's seed.

        It reads no data, and works under `jit` and `vmap`.
        """
        components = self._components
        in_jit.begin(components)
        if components.stream and key is not None:
            warn_of_unused_seed("key", components.options, stacklevel=3)
        step = in_jit.first_step(step)
        seed = in_jit.seed_words(key, components.options.seed)
        if is_concrete(seed, step):
            components.agree_on_position(int(join_seed(seed)), int(step))
        return components.compiled.init(seed, step)

    def next(self, state: State) -> tuple[Any, jax.Array, State]:
        """Returns the state's `(batch, mask)` and the next state. It is pure, and works in `jit`.

        When you call it from a Python loop, donate the state, or every call will copy the cache:
        `jax.jit(loader.next, donate_argnums=0)`.
        """
        in_jit.begin_steps(self._components, state, 1)
        return self._components.compiled.next(state)

    def scan(
        self,
        fn: Callable[[Any, Any, jax.Array], tuple[Any, Any]],
        carry: Any,
        state: State,
        *,
        steps: int | None = None,
        progress: bool = False,
        donate: bool = False,
        unroll: int | bool = 1,
    ) -> tuple[Any, Any, State]:
        """Runs `fn(carry, batch, mask) -> (carry, y)` in a compiled loop, block by block.

        Args:
            fn: The step function. As with `jit`, what it closes over is fixed when it is traced.
            carry: The initial carry. Leaves that JAX cannot trace are passed through unchanged.
            state: The state to start from.
            steps: The number of steps to run. The default is `len(loader)`.
            progress: If True, shows a tqdm progress bar.
            donate: If True, donates the carry's arrays, so that they are not copied. If the
                loop fails, the error's `carry` and `state` are those after the last step that ran.
                Inside a trace it has no effect: donate to your own `jit` instead.
            unroll: As in `lax.scan`, for the loop over a block's steps.

        Returns:
            The last carry, the stacked `y`s, and the state after the last step.
        """
        if steps is None and self.steps_per_epoch is None:
            raise ValueError(f"{NO_EPOCHS} has no epochs, so scan needs steps=.")
        steps = integer("steps", self.steps_per_epoch if steps is None else steps, 0)
        options = in_jit.loop_options(progress, donate, unroll)
        in_jit.begin_steps(self._components, state, steps)
        return self._scans.scan(fn, carry, state, steps, options)

    def map(self, fn: Callable[[Any], Any]) -> Any:
        """Applies `fn(batch)` to all the records in order, and concatenates the results.

        `fn` must return one result for each row, and the output has exactly `num_records` rows.
        Outside `jit`, every call compiles again, as it does for `reduce`. To call it often, wrap
        it: `jax.jit(lambda params: loader.map(...))`.
        """
        components = self._components
        steps = in_jit.pass_steps(components, "map")
        components.options.refuse_host_callback("map")
        in_jit.begin(components)
        if components.options.batch_size is None:
            raise ValueError("map needs a batch_size, to know how many rows there are. Use reduce.")
        return self._scans.map(fn, self.num_records or 0, steps, components.options.seed)

    def reduce(self, fn: Callable[[Any, Any, jax.Array], Any], init: Any) -> Any:
        """Folds `fn(carry, batch, mask) -> carry` over all the records once, in order.

        Outside `jit` it also accepts a stream, which it reads to the end.
        """
        components, seed = self._components, self._components.options.seed
        in_jit.begin(components)
        components.options.refuse_host_callback("reduce")
        if components.stream and components.engine and not is_tracing():
            origin = components.stream.new_pass(0)
            _kept = components.stream.bookmarks.origin(origin)  # Or the stream would forget it.
            series = Series(Purpose.REDUCE, seed, origin)
            steps_left = functools.partial(components.engine.steps_left, series)
            return self._scans.reduce(fn, init, BlockStart(seed, 0, origin), MAX_STEPS, steps_left)
        steps = in_jit.pass_steps(components, "reduce")
        return self._scans.reduce(fn, init, BlockStart(seed, 0), steps)

    def save_state(self, state: State) -> dict[str, Any]:
        """Returns a small, JSON-serialisable checkpoint of a state or of stacked states."""
        in_jit.check_state(self._components, state, chains=True)
        return self._components.checkpoints.save(*self._components.position_of(state))

    def load_state(
        self, saved: dict[str, Any], *, rebatch: bool = False, check_data: bool = True
    ) -> State:
        """Returns the state for a checkpoint from either view. It uses the checkpoint's seed.

        With `rebatch=True`, a checkpoint of another `batch_size` continues from the same record.
        With `check_data=False`, a checkpoint is accepted even if it was made on other data or by
        another process.
        """
        components = self._components
        components.check_open()
        components.check_for_device()
        seed, step, origin = components.checkpoints.load(saved, rebatch, check_data)
        components.agree_on_position(seed.tolist(), step.tolist())
        return components.state_at(seed, step, origin)
