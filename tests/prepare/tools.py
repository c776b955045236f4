"""What the tests of `hl.prepare` share. Workers import this module too."""

import gzip
import json
from pathlib import Path

import numpy as np

WORDS = ["a", "of", "the", "data", "loader", "prepare", "tokenise", "größe"]


def documents(count, seed=0):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 30, count)
    return [{"id": i, "text": " ".join(rng.choice(WORDS, x))} for i, x in enumerate(sizes)]


def as_gzip(records):
    return gzip.compress("".join(json.dumps(x) + "\n" for x in records).encode())


def write_shards(folder, records, count):
    folder.mkdir(exist_ok=True)
    for number, places in enumerate(np.array_split(range(len(records)), count)):
        (folder / f"{number:02}.jsonl.gz").write_bytes(as_gzip(records[x] for x in places))
    return str(folder / "*.jsonl.gz")


def tokenize(record):
    """Drops short documents."""
    tokens = np.frombuffer(record["text"].encode(), np.uint8)
    return {"id": np.int32(record["id"]), "tokens": tokens} if len(tokens) >= 10 else None


def expected(records, fn=tokenize):
    return [x for x in map(fn, records) if x is not None]


class Counting:
    """Calls a function, and lists the ids of the records that it gets."""

    def __init__(self, fn=tokenize):
        self.fn, self.ids = fn, []

    def __call__(self, record):
        self.ids.append(record["id"])
        return self.fn(record)


def assert_same(found, wanted):
    """The same structure, types, shapes, dtypes and bits."""
    assert type(found) is type(wanted), (found, wanted)
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        assert_same([found[key] for key in wanted], list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        assert len(found) == len(wanted), (found, wanted)
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, np.ndarray | np.generic):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype == object:
            assert_same(found.tolist(), wanted.tolist())
        else:
            assert found.tobytes() == wanted.tobytes(), (found, wanted)
    else:
        assert found == wanted


def records_of(source):
    return source.__getitems__(range(len(source)))


def contents(folder):
    files = (x for x in sorted(Path(folder).rglob("*")) if x.is_file())
    return {str(x.relative_to(folder)): x.read_bytes() for x in files}
