"""Version-1 checkpoints and the batches that follow them. Never edit the data files."""

import json
from pathlib import Path

import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import Numbers

FILES = sorted((Path(__file__).parent.parent / "data").glob("checkpoints_v1*.json"))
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
    return hl.Loader(Numbers(size), batch_size, shuffle=shuffle, **options)


def packed(method, **options):
    """Each token is its record's index. There are several neighbourhoods."""
    records = [np.full(index**2 % 23 % 14, index) for index in range(3000)]
    rows = hl.mapped(hl.pack(records, 8, method=method, **options), lambda row: row["tokens"])
    return hl.Loader(rows, 4, shuffle=hl.ChunkShuffle(size=500))


def mixed(**options):
    sources = [Numbers(7), range(100, 150), range(200, 203)]
    mixture = hl.mix(sources, [0.5, 0.3, 0.2], stages={10: [1, 1, 1], 10**9 + 8: [1, 0, 2]})
    return hl.Loader(mixture, 4, **options)


LOADERS = {
    "pad": lambda: hl.Loader(np.arange(10), 4, shuffle=True),
    "drop": lambda: hl.Loader(np.arange(60_000), 4, shuffle=True, remainder="drop"),
    "wrap": lambda: hl.Loader(np.arange(7), 4, shuffle=True, remainder="wrap"),
    "huge": lambda: hl.Loader(Numbers(10**12), 4, shuffle=True),
    "replace": lambda: hl.Loader(np.arange(1000), 4, replace=True),
    "huge replace": lambda: hl.Loader(Numbers(10**12), 4, replace=True),
    "weights": lambda: hl.Loader(np.arange(50), 4, weights=np.arange(50) % 7 / 3),
    "random map": lambda: hl.Loader(range(10), 4, shuffle=True, transforms=[abs, RandomWord()]),
    "random map of draws": lambda: hl.Loader(range(10), 4, replace=True, transforms=[RandomWord()]),
    "device map": lambda: hl.Loader(range(10), 4, transforms=[abs, hl.DeviceMap(key_words)]),
    "stream": lambda: hl.Loader(stream(), 4, cache_size=2, transforms=[RandomWord()]),
    "chunks": lambda: by_chunks(103, 4, 6, 10),
    "chunks, wrap": lambda: by_chunks(13, 6, 4, 3, remainder="wrap", transforms=[RandomWord()]),
    "huge chunks": lambda: by_chunks(10**13, 4, 16, 10**10),
    "split": lambda: hl.Loader(hl.split(range(1000), [0.9, 0.1], seed=3)[1], 4),
    "fit": lambda: packed("fit"),
    "fit, 2 records": lambda: packed("fit", max_records=2),
    "concat, 2 records": lambda: packed("concat", max_records=2),
    "mix": lambda: mixed(shuffle=True, transforms=[RandomWord()]),
    "mix of chunks": lambda: mixed(shuffle=hl.ChunkShuffle(2, size=3)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_version_1_checkpoint_resumes_the_same_batches(name):
    case, loader = GOLDEN[name], LOADERS[name]()
    for view in views.iterator, views.scan:
        batches, masks = view(loader, 4, loader.load_state(case["checkpoint"]))
        assert (batches.tolist(), masks.tolist()) == (case["batches"], case["masks"])
