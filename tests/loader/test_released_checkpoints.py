"""Checkpoints of each kind of source and order resume the batches that they did when released.

Commit 492fbca wrote the data file, by running `released_cases.py`. Never edit that file, and never
write it again with later code: a failure here means that users' runs would lose or repeat records.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests import views
from tests.loader import released_cases as cases

pytestmark = pytest.mark.filterwarnings("ignore:.*group_size", "ignore:.*null_placement")

STORED = json.loads((Path(__file__).parent.parent / "data/released_492fbca.json").read_text())
IN_SCAN = [
    "array, shuffle",
    "resident, weights",
    "Parquet, own chunks",
    "random map, by_length",
    "mix, shuffle",
    "device map",
    "iterable with a state, later pass",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("released")


def assert_agrees(saved, stored):
    """A checkpoint may gain keys, and a stream's bookmark may lie at another position."""
    saved, stored = dict(saved), dict(stored)
    if bookmark := stored.pop("stream", None):
        assert saved["stream"].get("pass") == bookmark.get("pass")
        assert saved["stream"]["records"][1:] == bookmark["records"][1:]
    assert {key: saved[key] for key in stored} == stored


def test_each_stored_checkpoint_has_its_case():
    assert set(STORED) == {*cases.CASES, *cases.CHAINS}


@pytest.mark.parametrize("name", cases.CASES)
def test_a_released_checkpoint_resumes_the_same_batches(name, folder):
    case, stored = cases.CASES[name], STORED[name]
    with case.loader(folder) as loader:
        found = cases.next_batches(loader, stored["checkpoint"])
        saved = cases.checkpoint(case, loader)
    expected = dict(stored["batches"])
    if name == "image folder":  # Resizing may round otherwise in another library or on another CPU.
        pixels = found["batches"].pop("['image']"), expected.pop("['image']")
        np.testing.assert_allclose(*pixels, rtol=0, atol=2)
    assert found == {"batches": expected, "masks": stored["masks"]}
    assert_agrees(saved, stored["checkpoint"])


@pytest.mark.parametrize("name", IN_SCAN)
def test_a_released_checkpoint_resumes_in_scan(name, folder):
    stored = STORED[name]
    with cases.CASES[name].loader(folder) as loader:
        state = loader.load_state(stored["checkpoint"])
        found = cases.as_lists(*views.scan(loader, len(stored["masks"]), state))
    assert found == {"batches": stored["batches"], "masks": stored["masks"]}


@pytest.mark.parametrize("name", cases.CHAINS)
def test_a_released_checkpoint_resumes_each_chain(name, folder):
    stored = STORED[name]
    with cases.CHAINS[name].loader(folder) as loader:
        states = loader.load_state(stored["checkpoint"])
        found, _ = cases.next_of_chains(loader, states, len(stored["masks"]))
        saved = cases.checkpoint_of_chains(loader)
    assert found == {"batches": stored["batches"], "masks": stored["masks"]}
    assert_agrees(saved, stored["checkpoint"])
