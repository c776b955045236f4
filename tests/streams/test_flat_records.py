"""Small dicts and tuples, which a stream stacks without copying each of them."""

import itertools
import marshal
import tracemalloc
import zlib

import jax
import numpy as np
import pytest

import hybrid_loader as hl

COUNT, BATCH = 11, 4
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def reused():
    record = {"x": np.zeros(2, np.int32), "total": np.zeros((), np.float32)}
    for number in range(COUNT):
        record["x"][:], record["total"][()], record["label"] = number, -number, number
        yield record


def of(record_at):
    return lambda: map(record_at, range(COUNT))


STREAMS = {
    "one dict and its arrays, filled again": reused,
    "tuples": of(lambda n: (GRID + n, np.int16(n), n / 2, f"text {n}", n > 3, np.bool_(n % 2))),
    "keys in changing order": of(lambda n: {"a": n, "b": -n} if n % 3 else {"b": -n, "a": n}),
    "transposed and strided": of(lambda n: {"t": (GRID + n).T, "s": (GRID * n)[:, ::2]}),
    "wide, swapped and empty": of(
        lambda n: (np.full(2, n, np.int64), np.full(2, n, ">i4"), np.zeros((0, 2), np.int32))
    ),
    "dtypes that vary": of(lambda n: {"n": n, "x": np.full(2, n, "i8" if n in (2, 4) else "i4")}),
    "types that vary": of(lambda n: (n, [n / 2, np.float32(n), np.array(n, "f4"), n][n // 3])),
    "a long text among short ones": of(lambda n: {"n": n, "text": "a" * (5000 if n == 5 else n)}),
    "a list among arrays": of(lambda n: {"x": [n, 1] if n == 6 else np.array([n, 1], "i4")}),
}


def leaves_of(stream):
    """A copy of each record's leaves."""
    is_list = list.__instancecheck__
    return [[np.array(x) for x in jax.tree.leaves(record, is_list)] for record in stream()]


def checksum_of(records):
    checksum = 0
    for record in records:
        for value in record if type(record) is tuple else map(record.get, sorted(record)):
            is_numpy = isinstance(value, np.ndarray | np.generic)
            data = value.tobytes() if is_numpy else marshal.dumps(value, 2)
            checksum = zlib.crc32(data, checksum)
    return checksum


def rows_of(batches):
    return [row for batch in batches for row in zip(*jax.tree.leaves(batch), strict=True)]


def assert_rows(found, expected):
    assert len(found) == len(expected)
    for row, leaves in zip(found, expected, strict=True):
        assert [np.asarray(x).tolist() for x in row] == [x.tolist() for x in leaves]


@pytest.mark.parametrize("threads", [0, 1, 2])
@pytest.mark.parametrize("name", STREAMS)
def test_the_batches_hold_the_records_and_are_the_users_own(name, threads):
    batches = list(hl.Loader(STREAMS[name], BATCH, num_threads=threads))
    assert_rows(rows_of(batches), leaves_of(STREAMS[name]))
    for leaf in jax.tree.leaves(batches):
        assert leaf.flags.writeable and leaf.dtype.isnative
        assert leaf.dtype == object or leaf.itemsize <= 4


@pytest.mark.parametrize("name", STREAMS)
def test_a_checkpoint_has_the_records_checksum_and_resumes(name):
    stream, batches = STREAMS[name], iter(hl.Loader(STREAMS[name], BATCH))
    next(batches), next(batches)
    saved = batches.get_state()
    assert saved["stream"]["records"][1:] == [8, checksum_of(itertools.islice(stream(), 8))]
    for size, transforms in (BATCH, []), (BATCH, [lambda record: record]), (2, []), (8, []):
        rest = iter(hl.Loader(stream, size, transforms=transforms))
        rest.set_state(saved, rebatch=True)
        assert_rows(rows_of(rest), leaves_of(stream)[8:])


def test_a_buffer_is_copied_under_a_key_that_the_checksum_ignores():
    def stream():
        for record in reused():
            yield {"__url__": record["x"], "label": record["label"]}

    assert_rows(rows_of(hl.Loader(stream, BATCH)), leaves_of(stream))


def test_long_texts_are_not_copied():
    texts = [letter * 2**20 for letter in "abcdefgh"]
    loader = hl.Loader(lambda: ({"text": x} for x in texts * 40), 64, num_threads=0)
    batches = iter(loader)
    tracemalloc.start()
    try:
        batch, (_, peak) = next(batches), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert batch["text"].tolist() == texts * 8
    assert peak < 16 * 2**20  # The batch refers to 64 MiB.


@pytest.mark.parametrize("kind", [np.longdouble, np.clongdouble])
def test_a_long_double_has_the_checksum_that_it_has_with_a_transform(kind):
    def checkpoint(**options):
        batches = iter(hl.Loader(of(lambda n: (kind(n),)), BATCH, **options))
        next(batches)
        return batches.get_state()["stream"]

    assert checkpoint() == checkpoint(transforms=[lambda record: record])


BAD = {
    "has shape": {"n": 0, "x": np.zeros((1, 2), np.int32)},
    "has dtype": {"n": 0, "x": np.zeros(2, np.float32)},
    "does not fit": {"n": 2**40, "x": np.zeros(2, np.int32)},
    "has the structure": {"n": 0, "y": np.zeros(2, np.int32)},
    "has masked values": {"n": 0, "x": np.ma.masked_all(2, np.int32)},
}


@pytest.mark.parametrize("bad", [[4], [6], [4, 5, 6, 7]], ids=str)
@pytest.mark.parametrize("message", BAD)
def test_a_bad_record_is_named_after_the_good_batches(message, bad):
    stream = of(lambda n: BAD[message] if n in bad else {"n": n, "x": np.full(2, n, np.int32)})
    batches = iter(hl.Loader(stream, BATCH))
    assert next(batches)["n"].tolist() == [0, 1, 2, 3]
    with pytest.raises(hl.RecordError, match=f"record {bad[0]}: .*{message}"):
        next(batches)


def test_an_error_of_the_stream_names_its_record():
    stream = of(lambda n: {"n": n, "x": {}[n] if n == 6 else 0})
    batches = iter(hl.Loader(stream, BATCH))
    next(batches)
    with pytest.raises(hl.RecordError, match="record 6 raised KeyError"):
        next(batches)


@pytest.mark.parametrize("threads", [0, 1])
def test_what_an_iterator_has_not_handed_out_is_never_read_again(threads):
    made = itertools.count()
    stream = lambda: ({"n": next(made)} for _ in range(60))  # noqa: E731
    loader = hl.Loader(stream, 2, cache_size=8, num_threads=threads)
    state, found = loader.init_state(), []
    for _ in range(4):
        batches = loader.iterate(state)
        found += [next(batches)[0]["n"] for _ in range(3)]
        batches.set_state(batches.get_state())
        found += [next(batches)[0]["n"] for _ in range(2)]
        batch, _, state = loader.next(batches.state)
        found.append(batch["n"])
    assert np.concatenate(found).tolist() == list(range(48))


@pytest.mark.slow
def test_a_worker_gets_them_too():
    with hl.Loader(STREAMS["tuples"], BATCH, num_workers=1) as loader:
        assert_rows(rows_of(loader), leaves_of(STREAMS["tuples"]))
