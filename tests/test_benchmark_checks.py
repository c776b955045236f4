import numpy as np
import pytest

import hybrid_loader as hl
from examples.benchmarks import harness

DATA = np.random.default_rng(0).integers(0, 256, (100, 3))


def race(run):
    return harness.Results(quick=True).race("work", {"it": run}, harness.stored(DATA, 8))


def test_a_race_fails_if_a_contestant_loses_a_record_or_does_not_shuffle():
    shuffled = hl.Loader(DATA, 8, shuffle=True, pad_value=0)
    assert len(race(harness.scanned(shuffled)).seconds["it"]) == 1
    with pytest.raises(AssertionError, match="it lost or repeated"):
        race(lambda: harness.loop(hl.Loader(DATA, 8, shuffle=True, remainder="drop")))
    with pytest.raises(AssertionError, match="it did not shuffle"):
        race(harness.scanned(hl.Loader(DATA, 8)))
    with pytest.raises(AssertionError, match="it did not shuffle"):
        race(lambda: harness.loop(reversed(list(hl.Loader(DATA, 8)))))


def test_numbered_records_show_a_shuffle_of_whole_files():
    files = np.split(np.arange(1, 101), 10)
    assert harness.mixed_checksum(hl.Loader(np.concatenate(files), 8, shuffle=True))[0] == 5050
    with pytest.raises(AssertionError, match="did not shuffle"):
        harness.mixed_checksum(hl.Loader(np.concatenate(files[::-1]), 8))
