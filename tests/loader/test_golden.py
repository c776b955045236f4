"""Version-1 checkpoints and the batches that follow them. Never edit the data file."""

import json
from pathlib import Path

import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import Numbers

GOLDEN = Path(__file__).parent.parent / "data" / "checkpoints_v1.json"


class RandomWord(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        # NumPy keeps the raw bits of a generator stable, but not its distributions.
        return np.array([element, rng.bit_generator.random_raw() % 2**31])


def key_words(batch, mask, key):
    return jax.numpy.tile(jax.random.key_data(key), 2)


def stream():
    odd = grain.MapDataset.range(200).filter(lambda i: i % 2)
    return odd.to_iter_dataset(grain.ReadOptions(0, 0))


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
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_version_1_checkpoint_resumes_the_same_batches(name):
    case, loader = json.loads(GOLDEN.read_text())[name], LOADERS[name]()
    for view in views.iterator, views.scan:
        batches, masks = view(loader, 4, loader.load_state(case["checkpoint"]))
        assert (batches.tolist(), masks.tolist()) == (case["batches"], case["masks"])
