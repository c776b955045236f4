"""The constructor's options, which are validated once so that later code can trust them."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding

from hybrid_loader._core.arguments import integer
from hybrid_loader._core.limits import MAX_RECORDS
from hybrid_loader._device.transforms import DeviceMap, HostCallback
from hybrid_loader._order.chunks import MAX_WINDOW, ChunkShuffle
from hybrid_loader._order.epochs import Remainder
from hybrid_loader._order.sampled import Sampler
from hybrid_loader._transforms.host import GRAIN_TRANSFORMS, BatchMap, HostTransforms


@dataclasses.dataclass(frozen=True)
class Options:
    batch_size: int | None
    shuffle: bool
    chunk_shuffle: ChunkShuffle | None
    replace: bool
    weights: Any
    sampler: Sampler | None
    seed: int
    remainder: Remainder
    pad_value: Any
    host: HostTransforms
    device: tuple[tuple[int, DeviceMap | HostCallback], ...]
    """The device transforms, each with its position in `transforms`."""
    sharding: jax.sharding.Sharding | None
    cache_size: int | None
    chunk_memory: int
    num_workers: int
    num_threads: int
    pure: bool
    skip: bool
    timeout: float | None

    @property
    def readers(self) -> int:
        """How many threads can read at once, in all workers together."""
        return max(1, self.num_workers) * max(1, self.num_threads)

    @property
    def spans_processes(self) -> bool:
        """True if the sharding includes devices of other processes."""
        return self.sharding is not None and not self.sharding.is_fully_addressable

    @property
    def has_random_transforms(self) -> bool:
        random = (x for x in self.host.record if isinstance(x, grain.transforms.RandomMap))
        keyed = (x for _, x in self.device if isinstance(x, DeviceMap))
        return any(getattr(x, "is_random", True) for x in (*random, *keyed))

    def refuse_host_callback(self, where: str) -> None:
        if any(isinstance(transform, HostCallback) for _, transform in self.device):
            raise ValueError(
                f"{where} refuses a HostCallback, since it cannot run one exactly once for each "
                "batch that is taken. Use a BatchMap or a DeviceMap, or a loader without the "
                "HostCallback."
            )


def check_options(given: Mapping[str, Any]) -> Options:
    """Validates the arguments of `Loader`. Checks that need the source come later."""
    host, device = _split_transforms(given["transforms"], given["collate"])
    batch_size, cache_size = given["batch_size"], given["cache_size"]
    by_chunks = _chunk_shuffle(given["shuffle"])
    options = Options(
        batch_size=None if batch_size is None else integer("batch_size", batch_size, 1),
        shuffle=by_chunks is not None or _flag("shuffle", given["shuffle"]),
        chunk_shuffle=by_chunks,
        replace=_flag("replace", given["replace"]) or given["weights"] is not None,
        weights=given["weights"],
        sampler=_sampler(given),
        seed=integer("seed", given["seed"], 0, 2**32 - 1),
        remainder=_choice("remainder", given["remainder"], "pad", "drop", "wrap"),
        pad_value=given["pad_value"],
        host=host,
        device=device,
        sharding=_sharding(given["sharding"]),
        cache_size=None if cache_size is None else integer("cache_size", cache_size, 1),
        chunk_memory=_bytes("chunk_memory", given["chunk_memory"]),
        num_workers=integer("num_workers", given["num_workers"], 0, 1024),
        num_threads=integer("num_threads", given["num_threads"], 0, 4096),
        pure=_choice("callback", given["callback"], "io", "pure") == "pure",
        skip=_choice("on_error", given["on_error"], "raise", "skip") == "skip",
        timeout=_timeout(given["timeout"]),
    )
    if by_chunks and options.replace:
        raise ValueError(
            "ChunkShuffle gives each record once an epoch, so it refuses replace and weights."
        )
    if options.pure:
        options.refuse_host_callback("callback='pure'")
    if options.spans_processes:
        options.refuse_host_callback("a sharding over several processes")
    if batch_size is None and host.collate:
        raise ValueError(
            "collate needs a batch_size. With batch_size=None the elements are batches "
            "already: change them with a transform."
        )
    return options


def _bytes(name: str, value: Any) -> int:
    """Accepts whole floats too, since sizes are often written as 4e9."""
    is_whole = isinstance(value, float) and value.is_integer()
    return integer(name, int(value) if is_whole else value, 0, 2**63 - 1)


def _chunk_shuffle(shuffle: Any) -> ChunkShuffle | None:
    if shuffle is ChunkShuffle:
        raise TypeError("shuffle is a class. Pass hl.ChunkShuffle().")
    if not isinstance(shuffle, ChunkShuffle):
        return None
    size = shuffle.size
    return ChunkShuffle(
        integer("ChunkShuffle's window", shuffle.window, 1, MAX_WINDOW),
        size=None if size is None else integer("ChunkShuffle's size", size, 1, MAX_RECORDS),
    )


def _sampler(given: Mapping[str, Any]) -> Sampler | None:
    if (sampler := given["sampler"]) is None:
        return None
    if not callable(sampler):
        raise TypeError(
            f"sampler must be a function (rng, epoch) -> batches, but is a "
            f"{type(sampler).__name__}. For a list of batches or PyTorch's BatchSampler, pass "
            "`lambda rng, epoch: batches`."
        )
    others = {
        "shuffle": given["shuffle"],
        "replace": given["replace"],
        "weights": given["weights"] is not None,
        "remainder": given["remainder"] != "pad",
    }
    for name in filter(others.get, others):
        raise ValueError(f"a sampler decides the batches, so it refuses {name}. Leave that out.")
    return sampler


def _sharding(sharding: Any) -> jax.sharding.Sharding | None:
    """The `sharding` option as None, a sharding of one device or a `NamedSharding`."""
    if isinstance(sharding, jax.Device):
        return jax.sharding.make_single_device_sharding(sharding)
    if isinstance(sharding, NamedSharding):
        if isinstance(sharding.mesh, jax.sharding.Mesh):
            return sharding
    elif sharding is None or (
        isinstance(sharding, jax.sharding.Sharding) and sharding.num_devices == 1
    ):
        return sharding
    raise TypeError(
        f"sharding must be a jax.Device or a Sharding on real devices, but is {sharding!r}. "
        "Try NamedSharding(mesh, PartitionSpec('data'))."
    )


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def _choice(name: str, value: Any, *choices: str) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}."
        )
    return str(value)


def _timeout(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, but is {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"timeout must be above 0 seconds, or None for no limit, but is {value}.")
    return float(value)


def _split_transforms(
    transforms: Any, collate: Any
) -> tuple[HostTransforms, tuple[tuple[int, DeviceMap | HostCallback], ...]]:
    if collate is not None and not callable(collate):
        raise TypeError(f"collate must be a function of a list of records, but is {collate!r}.")
    items = list(transforms) if isinstance(transforms, Iterable) else [transforms]
    stages = [_stage(position, item) for position, item in enumerate(items)]
    names = "record transform", "BatchMap", "DeviceMap or HostCallback"
    for position in range(1, len(items)):
        if stages[position] < stages[position - 1]:
            raise ValueError(
                f"transforms[{position}] is a {names[stages[position]]}, but follows a "
                f"{names[stages[position - 1]]}. Put record transforms first, then BatchMaps, "
                "then DeviceMaps and HostCallbacks."
            )
    records, batches = stages.count(0), stages.count(1)
    host = HostTransforms(
        tuple(items[:records]), collate, tuple(items[records : records + batches])
    )
    return host, tuple(enumerate(items))[records + batches :]


def _stage(position: int, transform: Any) -> int:
    """0 for a record transform, 1 for a `BatchMap`, and 2 for a device transform."""
    if isinstance(transform, BatchMap | DeviceMap | HostCallback):
        if callable(transform.fn):
            return 1 if isinstance(transform, BatchMap) else 2
    elif isinstance(transform, type) and issubclass(transform, GRAIN_TRANSFORMS):
        raise TypeError(f"transforms[{position}] is a class. Pass {transform.__name__}().")
    elif isinstance(transform, GRAIN_TRANSFORMS) or callable(transform):
        return 0
    hint = " The loader makes the batches." if isinstance(transform, grain.transforms.Batch) else ""
    raise TypeError(
        f"transforms[{position}] is {transform!r}, but must be a function; Grain's Map, RandomMap, "
        f"MapWithIndex or Filter; or a BatchMap, DeviceMap or HostCallback of a function.{hint}"
    )
