"""Version-1 checkpoints and the batches that follow them. Never edit the data files."""

import functools
import json
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import Numbers

FILES = sorted((Path(__file__).parent.parent / "data").glob("checkpoints_v1*.json"))
make = functools.partial(hl.Loader, pad_value=0)  # The upgrade step for masked rows.
GOLDEN = {name: case for path in FILES for name, case in json.loads(path.read_text()).items()}


class RandomWord(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        # NumPy keeps the raw bits of a generator stable, but not its distributions.
        return np.array([element, rng.bit_generator.random_raw() % 2**31])


def key_words(batch, mask, key):
    return jax.numpy.tile(jax.random.key_data(key), 2)


def stream():
    odd = grain.MapDataset.range(200).filter(lambda i: i % 2)
    return odd.to_iter_dataset(grain.ReadOptions(0, 0))


def by_chunks(size, batch_size, window, chunk, **options):
    shuffle = hl.ChunkShuffle(window, size=chunk)
    return make(Numbers(size), batch_size, shuffle=shuffle, **options)


def packed(method, **options):
    """Each token is its record's index. There are several neighbourhoods."""
    records = [np.full(index**2 % 23 % 14, index) for index in range(3000)]
    rows = hl.mapped(hl.pack(records, 8, method=method, **options), lambda row: row["tokens"])
    return make(rows, 4, shuffle=hl.ChunkShuffle(size=500))


def mixed(**options):
    sources = [Numbers(7), range(100, 150), range(200, 203)]
    mixture = hl.mix(sources, [0.5, 0.3, 0.2], stages={10: [1, 1, 1], 10**9 + 8: [1, 0, 2]})
    return make(mixture, 4, **options)


def by_length(**options):
    lengths = np.arange(40) ** 2 % 37 + 100 * (np.arange(40) % 3)
    return make(np.arange(40), 4, sampler=hl.by_length(lengths, 4, **options))


def raw_sampler(rng, epoch):
    return np.split(rng.bit_generator.random_raw(9) % 1000, [4, 5])


def varied_records():
    """Each kind that a checksum sees in its own way."""
    for number in range(60):
        values = [number / 3, str(number), None, True], b"x" * number, np.int16(number)
        others = Path(f"/data/{number}"), SimpleNamespace(x=number), {number, "a"}, range(number)
        arrays = np.arange(number, dtype="<i2"), np.broadcast_to(np.uint8(number), 2**22 + 1)
        yield {"x": number, "__url__": "anywhere", "rest": (values, others, arrays)}


class Stateful:
    epoch = place = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.place < 200:
            self.place += 1
            yield 1000 * self.epoch + self.place
        self.place = 0

    def state_dict(self):
        return {"place": (self.place,)}

    def load_state_dict(self, state):
        (self.place,) = state["place"]


LOADERS = {
    "pad": lambda: make(np.arange(10), 4, shuffle=True),
    "drop": lambda: make(np.arange(60_000), 4, shuffle=True, remainder="drop"),
    "wrap": lambda: make(np.arange(7), 4, shuffle=True, remainder="wrap"),
    "huge": lambda: make(Numbers(10**12), 4, shuffle=True),
    "replace": lambda: make(np.arange(1000), 4, replace=True),
    "huge replace": lambda: make(Numbers(10**12), 4, replace=True),
    "weights": lambda: make(np.arange(50), 4, weights=np.arange(50) % 7 / 3),
    "random map": lambda: make(range(10), 4, shuffle=True, transforms=[abs, RandomWord()]),
    "random map of draws": lambda: make(range(10), 4, replace=True, transforms=[RandomWord()]),
    "device map": lambda: make(range(10), 4, transforms=[abs, hl.DeviceMap(key_words)]),
    "stream": lambda: make(stream(), 4, cache_size=2, transforms=[RandomWord()]),
    "chunks": lambda: by_chunks(103, 4, 6, 10),
    "chunks, wrap": lambda: by_chunks(13, 6, 4, 3, remainder="wrap", transforms=[RandomWord()]),
    "huge chunks": lambda: by_chunks(10**13, 4, 16, 10**10),
    "split": lambda: make(hl.split(range(1000), [0.9, 0.1], seed=3)[1], 4),
    "fit": lambda: packed("fit"),
    "fit, 2 records": lambda: packed("fit", max_records=2),
    "concat, 2 records": lambda: packed("concat", max_records=2),
    "mix": lambda: mixed(shuffle=True, transforms=[RandomWord()]),
    "mix of chunks": lambda: mixed(shuffle=hl.ChunkShuffle(2, size=3)),
    "by length": by_length,
    "by length, max_tokens": lambda: by_length(max_tokens=500),
    "sampler": lambda: make(range(1000), 4, sampler=raw_sampler, transforms=[RandomWord()]),
    "checked stream": lambda: make(stream(), 4, cache_size=2),
    "generator": lambda: make(varied_records, 4, transforms=[itemgetter("x"), RandomWord()]),
    "iterable with a state": lambda: make(Stateful(), 4, cache_size=2),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_version_1_checkpoint_resumes_the_same_batches(name):
    case, loader = GOLDEN[name], LOADERS[name]()
    for view in views.iterator, views.scan:
        batches, masks = view(loader, 4, loader.load_state(case["checkpoint"]))
        assert (batches.tolist(), masks.tolist()) == (case["batches"], case["masks"])
