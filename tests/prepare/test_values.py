"""Records come back as they were stored, or are refused by name."""

import collections
import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from hybrid_loader._prepare import parts
from tests import views
from tests.prepare.tools import assert_same, contents, records_of

DTYPES = [*"?bBhHiIlLefdFD", "M8[ns]", "M8[s]", "M8[D]", "m8[us]", "m8[h]"]
DTYPES += [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4]


def stored(records, folder):
    return records_of(hl.prepare(range(len(records)), records.__getitem__, folder))


def random_array(rng, dtype, shape):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind in "mMb":
        return rng.integers(0, 2 if dtype.kind == "b" else 10**5, shape).astype(dtype)
    values = rng.normal(size=shape)
    return np.asarray(values * (1 + 2j) if dtype.kind == "c" else values).astype(dtype)


@pytest.mark.parametrize("ragged", [False, True])
def test_every_dtype_and_shape_comes_back(tmp_path, monkeypatch, ragged):
    monkeypatch.setattr(parts, "GROUP_RECORDS", 13)
    monkeypatch.setattr(parts, "PART_BYTES", 10_000)
    rng = np.random.default_rng(0)

    def value(dtype, ndim):
        shape = rng.integers(0, 3, ndim) if ragged else (2, 1, 3)[:ndim]
        return random_array(rng, dtype, shape)[()]

    records = [
        {f"{np.dtype(x)} {ndim}": value(x, ndim) for x in DTYPES for ndim in (0, 1, 3)}
        for _ in range(40)
    ]
    assert_same(stored(records, tmp_path), records)
    assert len(list(tmp_path.glob("*.parquet"))) > 1


AS_THEY_ARE = {
    "bare arrays": [np.arange(3), np.arange(0), np.arange(1)],
    "bare text": ["", "größe\0", "b"],
    "tuples": [(np.float32(x), (b"\0\xff\0", {"a.b": np.ones(x)})) for x in range(1, 4)],
    "special floats": [np.array([np.nan, -0.0, np.inf], x) for x in ["f4", "f4"]],
    "times": [np.array(["NaT", "2024-02-29"], "M8[D]"), np.array(["1200-01-01"], "M8[D]")],
    "no boxes": [np.zeros((0, 4), "f4")] * 3,
    "messages": [{"chat": [{"role": "user", "ids": np.arange(x + 1)}] * x} for x in range(3)],
    "lists of arrays": [[np.ones((1, 2), "i1")] * 2, [], [np.ones((0, 5), "i1")]],
    "nulls": [
        {"n": None, "t": "a", "d": None, "never": None},
        {"n": np.int8(1), "t": None, "d": {"x": np.ones(2)}, "never": None},
    ],
}


@pytest.mark.parametrize("name", AS_THEY_ARE)
def test_structures_come_back(tmp_path, name):
    assert_same(stored(AS_THEY_ARE[name], tmp_path), AS_THEY_ARE[name])


def test_values_with_no_dtype_get_the_one_that_numpy_gives(tmp_path):
    pairs = {
        "int": ([1, 2**62], [np.int64(1), np.int64(2**62)]),
        "signed and wide": (
            [[1, 2**32 - 1], [1, -100], [1, 2**32]],
            list(np.int64([[1, 2**32 - 1], [1, -100], [1, 2**32]])),
        ),
        "bool": ([True, False], [np.True_, np.False_]),
        "mixed": ([1, 0.5], [np.float64(1), np.float64(0.5)]),
        "tokens": ([[], [1, 2]], [np.zeros(0, int), np.array([1, 2])]),
        "no tokens": ([np.array([]), np.int8([1])], [np.int8([]), np.int8([1])]),
        "grid": (
            [[[1], [2]], [[1], []]],
            [np.array([[1], [2]]), [np.array([1]), np.zeros(0, int)]],
        ),
        "halves": ([[1, 2], [1, 0.5]], [np.array([1.0, 2.0]), np.array([1, 0.5])]),
        "gaps": ([[1, None], [2]], [[np.int64(1), None], np.array([2])]),
        "words": (
            [["a"], np.array(["b", "c"])],
            [np.array(x, object) for x in (["a"], ["b", "c"])],
        ),
        "jax": ([jnp.ones(1), np.ones(2, ">f4")], [np.ones(1, "f4"), np.ones(2, "f4")]),
    }
    given, wanted = ([{k: x[i][n] for k, x in pairs.items()} for n in (0, 1)] for i in (0, 1))
    assert_same(stored(given, tmp_path), wanted)


def test_a_value_does_not_depend_on_the_file_that_it_lies_in(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "GROUP_RECORDS", 20)
    early = {"x": 1, "ids": [], "note": None, "meta": None}
    late = {"x": 0.5, "ids": np.int16([1]), "note": "a", "meta": {"k": np.ones((1, 1))}}
    wanted = early | {"x": np.float64(1), "ids": np.int16([])}, late | {"x": np.float64(0.5)}
    found = stored([early] * 150 + [late] * 150, tmp_path)
    assert_same(found, [wanted[0]] * 150 + [wanted[1]] * 150)


def test_a_function_may_change_its_input_and_reuse_its_output(tmp_path):
    source, buffer = [{"x": np.full(2, i)} for i in range(5)], np.zeros(2, int)

    def fn(record):
        record["x"] += 1
        buffer[:] = record.pop("x")
        return buffer

    for _ in range(2):
        assert_same(
            records_of(hl.prepare(source, fn, tmp_path)), [np.full(2, i + 1) for i in range(5)]
        )
    assert source[0]["x"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"x": np.ones(2, "f8")}, r"\['x'\] is an array with 1 axis of float64, but .* of float32"),
        ({"x": np.ones((2, 1), "f4")}, "2 axes"),
        ({"x": "text"}, "of type str"),
        ({"y": np.ones(2, "f4")}, r"keys \['y'\], but .* keys \['x'\]"),
        ((np.ones(2, "f4"),), "a tuple of 1"),
        ({"x": {1, 2}}, "has the type set, which hl.prepare cannot store"),
        ({"x": decimal.Decimal(1)}, "has the type Decimal"),
        (collections.namedtuple("Pair", "x")(1), r"has the type Pair.* return x\._asdict"),
        ({"x": 2**64}, "outside the range of int64"),
        ({"x": [2**24 + 1, 0.5]}, "float64, but .* int64"),
        ({"x": [1, 2**63]}, "outside the range of int64"),
        ({"x": "\ud800"}, "lone surrogate"),
        ({1: 2}, "has the key 1"),
        ({"x": {}}, "empty dict"),
        ({"x": np.ma.masked_all(2, "f4")}, "masked values"),
        ({"x": np.ones(1, "i4,i4")}, "one leaf for each field"),
        ({"x": np.ones(1, "M8[ps]")}, r"dtype datetime64\[ps\]"),
    ],
    ids=lambda x: x[:20] if isinstance(x, str) else "",
)
def test_a_bad_result_is_refused_by_name_and_finished_units_are_kept(tmp_path, bad, words):
    good, calls = {"x": np.ones(2, "f4")}, []
    with pytest.raises(
        hl.RecordError, match=f"record 250: its result cannot be stored: .*{words}"
    ) as e:
        hl.prepare(range(300), lambda i: bad if i == 250 else good, tmp_path, on_error="skip")
    assert e.value.index == 250
    before = contents(tmp_path)
    assert len(hl.prepare(range(300), lambda i: calls.append(i) or good, tmp_path)) == 300
    assert before.items() <= contents(tmp_path).items()
    assert len({i for i in calls if i < 200}) < 40


def test_forms_that_differ_between_units_are_refused(tmp_path):
    def fn(i):
        return None if i < 100 else np.int32(i) if i < 200 else np.float32(i)

    with pytest.raises(ValueError, match=r"records 200 to 299 .* float32, but .* int32"):
        hl.prepare(range(300), fn, tmp_path)


def test_a_huge_result_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_BYTES", 1000)
    with pytest.raises(hl.RecordError, match=r"record 125: .* past the limit of 1,000"):
        hl.prepare(range(200), np.zeros, tmp_path)


def test_the_files_are_plain_parquet_and_load_in_bulk(tmp_path, view):
    x = np.random.default_rng(0).normal(size=(240, 2, 3)).astype(np.float32)
    columns = {"id": np.arange(240, dtype=np.int32), "x": x}
    source = hl.prepare(columns, lambda record: record, tmp_path)
    assert_same(source.read(np.array([200, 3])), {k: v[[200, 3]] for k, v in columns.items()})
    assert_same(records_of(hl.parquet(tmp_path)), records_of(source))
    assert pq.read_table(tmp_path).to_pydict() == {k: v.tolist() for k, v in columns.items()}
    with hl.Loader(source, 8, shuffle=hl.ChunkShuffle(2)) as loader:
        indices = np.stack([loader.indices(step) for step in range(30)])
        batches, _ = view(loader, 30)
    assert sorted(indices.ravel()) == list(range(240))
    views.assert_same(batches, jax.tree.map(lambda column: column[indices], columns))


def test_polars_reads_the_folder(tmp_path):
    polars = pytest.importorskip("polars")
    hl.prepare(range(250), lambda i: {"ids": [i] * (i % 3)}, tmp_path)
    found = polars.read_parquet(tmp_path / "*.parquet")["ids"].to_list()
    assert found == [[i] * (i % 3) for i in range(250)]
