"""A folder in version 1 of the format, which every later release must open."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import hybrid_loader as hl
from tests.helpers import ROOT
from tests.prepare.tools import assert_same, records_of

STORED = ROOT / "tests/data/prepared_v1"


def fn(record):
    """Neither this nor the source in the stored folder may ever change."""
    n = record["n"]
    if n == 7:
        raise ValueError("seven")
    if n % 5 == 0:
        return None
    return {
        "tokens": np.arange(n % 4, dtype=np.uint16) + n,
        "boxes": np.full((n % 4, 2), n, jnp.bfloat16),
        "text": record["text"],
        "n": np.int64(n),
    }


def prepare(folder):
    with pytest.warns(UserWarning, match="record 7 raised ValueError: seven"):
        source = hl.json_lines(folder / "source.jsonl")
        return hl.prepare(source, fn, folder / "prepared", on_error="skip")


@pytest.mark.parametrize("lost", [[], ["manifest.json", "check.json", "units/0000001.json"]])
def test_the_stored_folder_opens_and_can_be_finished(tmp_path, lost):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    for name in lost:
        (folder / "prepared/_prepare" / name).unlink()
    prepared = prepare(folder)
    wanted = [fn({"n": n, "text": f"é{n}"}) for n in range(120) if n % 5 and n != 7]
    assert_same(records_of(prepared), wanted)
    assert prepared.skipped == [7]
    assert prepared.lengths_of(np.arange(95)).tolist() == [len(x["tokens"]) for x in wanted]
    # Checkpoints depend on these two.
    assert prepared.chunk_edges().tolist() == [0, 47, 95]
    assert prepared.fingerprint() == "e3b66108dfdd5c247b125d6f1c8712ad"
