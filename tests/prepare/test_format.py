"""A folder in version 1 of the format, which every later release must open."""

import shutil

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

import hybrid_loader as hl
from hybrid_loader._formats.detection import open_source
from hybrid_loader._prepare.digests import digest_of
from hybrid_loader._prepare.encoding import encode
from hybrid_loader._prepare.identity import source_digest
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


def test_the_digests_that_folders_hold_do_not_change(tmp_path):
    """If one changed, every folder that was prepared from such data would be refused."""
    numbers = np.arange(20_000, dtype=np.int32)
    np.save(tmp_path / "x.npy", numbers)
    record = {
        "python": (True, 1, 2**40, 0.5, 1j, "é", b"\0", None),
        "lists": ([1, 2], [], [[0.5], []], ["a"], [{"x": np.ones((0, 2), jnp.bfloat16)}]),
        "times": np.array(["NaT", "2024-02-29"], "M8[D]"),
    }
    sources = {
        "array": numbers,
        "memmap": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "list": [record] * 20,
        "table": pa.table({"n": numbers, "text": numbers.astype(str)}),
        "windows": hl.subset(hl.windows(numbers, 3), slice(9)),
    }
    found = {name: source_digest(open_source(x))[:8] for name, x in sources.items()}
    found["results"] = digest_of(encode([record] * 2))[:8]
    assert found == {
        "array": "952722bd",
        "memmap": "952722bd",
        "list": "a6a8d1f4",
        "table": "f5f589a5",
        "windows": "098865d7",
        "results": "9f1efeab",
    }
