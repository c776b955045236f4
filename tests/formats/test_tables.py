"""Arrow tables, frames, structured arrays, Hugging Face datasets and dataclasses."""

import dataclasses
import datetime
import decimal
import pickle

import jax
import numpy as np
import pyarrow as pa
import pytest

import hybrid_loader as hl
from hybrid_loader._core import internals
from tests import views


def first(source, size, **options):
    with hl.Loader(source, size, **options) as loader:
        return next(iter(loader))


def open_source(table):
    return hl.subset(table, slice(None))


def listed(value):
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    return list(map(listed, value)) if isinstance(value, list) else value


def chunked(array):
    """A table of it, in slices with offsets and an empty one."""
    longer = pa.concat_arrays([array[-1:], array])
    return pa.table({"x": pa.chunked_array([longer[1:2], longer[:0], longer[2:]])})


DAY = datetime.datetime(2020, 1, 2, 3, 4, 5)
STACKING = [
    pa.array([1, 2, 3], pa.uint8()),
    pa.array(np.float16([1, 2.5, 3])),
    pa.array([True, False, True]),
    pa.array(["a\0", None, "é"]),
    pa.array(["a" * 20, None, ""], pa.string_view()),
    pa.array([b"a\0", None, b"\0\0"], pa.binary(2)),
    pa.array(["b", None, "a"]).dictionary_encode(),
    pa.DictionaryArray.from_arrays([1, None, 0], pa.array(["a", "b"], pa.string_view())),
    pa.array([None] * 3),
    pa.array([DAY, None, DAY]),
    pa.array([DAY.date(), None, DAY.date()]),
    pa.array([DAY - DAY, None, datetime.timedelta(1)]),
    pa.array([decimal.Decimal("0.10"), None, decimal.Decimal("12345678901234567890.01")]),
    pa.array([[1, 2], [3, 4], [5, 6]], pa.large_list(pa.int16())),
    pa.array([[1, 2], [3, 4], [5, 6]], pa.list_view(pa.int16())),
    pa.array([[[1], [2]], [[3], [4]], [[5], [6]]], pa.list_(pa.list_(pa.int8()), 2)),
    pa.array([["a", None], ["b", "c"], ["", "d"]]),
    pa.array([["a"], ["b"], ["c"]], pa.list_(pa.string_view())),
    pa.array([[], [], []], pa.list_(pa.int8())),
]
RAGGED = [
    pa.array([2**63 - 1, None, 3]),
    pa.array([True, None, False]),
    pa.array([[1], None, [], [2**53 + 1, None]]),
    pa.array([[[1], [2, 3]], [[4], None], [[5], [6]], []]),
    pa.array([[{"a": 1, "b": [1]}, {"a": None, "b": []}], [], None]),
    pa.array([{"a": [1], "b": {"c": "x"}}, {"a": [1, 2], "b": {"c": None}}]),
]


@pytest.mark.parametrize("array", STACKING + RAGGED, ids=lambda array: str(array.type))
def test_a_record_holds_what_pyarrow_reads(array):
    source, order = open_source(chunked(array)), [len(array) - 1, 0, 1, 0]
    expected = [{"x": array[i].as_py()} for i in order]
    assert listed(source.__getitems__(order)) == listed([source[i] for i in order]) == expected
    assert listed(pickle.loads(pickle.dumps(source))[0]) == expected[1]


@pytest.mark.parametrize("array", STACKING, ids=lambda array: str(array.type))
def test_a_batch_is_the_same_in_bulk_and_by_record(array):
    bulk = first(chunked(array), 3)
    views.assert_same(bulk, first(chunked(array), 3, transforms=[dict]))
    assert listed(bulk) == listed(first({"x": array}, 3)) == {"x": array.to_pylist()}


def test_values_whose_form_is_not_pyarrows():
    tensor = np.arange(12, dtype=np.int32).reshape(2, 3, 2)
    data = {
        "float": [[1.0, None], [2.0, 3.0]],
        "struct": [None, {"b": 1.0, "a": "x"}],
        "time": pa.array([1, 2], pa.time64("ns")),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensor),
    }
    expected = {
        "float": np.array([[1, np.nan], [2, 3]], np.float32),
        "struct": {"a": np.array([None, "x"]), "b": np.array([np.nan, 1], np.float32)},
        "time": np.array([1, 2], "m8[ns]"),
        "tensor": tensor,
    }
    for transforms in [], [dict]:
        views.assert_same(first(pa.record_batch(data), 2, transforms=transforms), expected)
    views.assert_same(first(pa.table(data)[1:], 1)["tensor"], tensor[1:])
    maps = pa.array([[("a", 1)], None, [("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int8()))
    source = open_source(chunked(maps))
    assert source.__getitems__([0, 1]) == [{"x": {"a": 1}}, {"x": None}]
    with pytest.raises(ValueError, match="one key twice"):
        source[2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2, None], r"\['x'\] is None.*fill_null"),
        ([[1], [2], None], r"\['x'\] is None.*fill_null"),
        ([{"a": True}, {"a": True}, None], r"\['x'\]\['a'\] is None"),
        ([[1], [2], [None]], r"\['x'\] holds None.*fill_null"),
        ([["a"], ["b"], None], r"\['x'\] is None.*fill_null"),
        ([[1], [2], [3, 4]], r"\['x'\] has shape \(2,\)"),
    ],
)
def test_what_no_batch_can_hold_names_its_record(values, message):
    with pytest.raises(hl.RecordError, match=f"record 2.*{message}"):
        first(chunked(pa.array(values)), 3)


@pytest.mark.parametrize("rows", [3, 500])
def test_a_table_of_many_chunks_is_shuffled_row_by_row(rows):
    x = np.arange(3000, dtype=np.int16).reshape(1000, 3)
    parts = (x[start : start + rows] for start in range(0, 1000, rows))
    table = pa.concat_tables(
        pa.table({"n": part[:, 0] // 3, "x": list(part), "text": part[:, 1].astype(str)})
        for part in parts
    )
    batch = first(table, 1000, shuffle=True)
    assert sorted(batch["n"]) == list(range(1000)) != batch["n"].tolist()
    np.testing.assert_array_equal(batch["x"], x[batch["n"]], strict=True)
    assert batch["text"].tolist() == batch["x"][:, 1].astype(str).tolist()


def test_rows_scattered_over_slices_are_pyarrows_whatever_lies_beside_them():
    rng = np.random.default_rng(0)
    rows = [[[i, -i], [i, 1]] for i in range(12)]
    odd = [None, [], [[1, None], [2, 3]], [[1], [2]]]
    for other in odd:
        padded = [pa.array([other, *rows[x : x + 2], other]) for x in range(0, 12, 2)]
        chunks = [x for array in padded for x in (array[:0], array[1:3])]
        column = pa.chunked_array([*chunks, padded[0][:1]])
        source, values = open_source(pa.table({"x": column})), column.to_pylist()
        for order in rng.permutation(12), rng.permutation(13):
            assert listed(source.__getitems__(order)) == [{"x": values[i]} for i in order]


@pytest.mark.parametrize("sizes", [(3, 3, 1), (3, 3, 3), (2, 2, 3), (3, 1, 3), (0, 7), (7, 0)])
@pytest.mark.parametrize("kind", [pa.list_(pa.int64()), pa.list_(pa.int64(), 2)])
def test_rows_are_found_in_slices_of_even_or_uneven_sizes(sizes, kind):
    x = np.arange(2 * sum(sizes) + 2).reshape(-1, 2)
    whole, starts = pa.array(list(x), kind), np.cumsum([1, *sizes])
    column = pa.chunked_array(map(whole.slice, starts, sizes))
    source, order = open_source(pa.table({"x": column})), np.arange(sum(sizes))[::-1]
    for _ in range(2):  # The first read also looks at each slice's shape.
        np.testing.assert_array_equal(source.read(order)["x"], x[1:][order], strict=True)


def test_large_rows_are_taken_from_several_chunks():
    x = np.arange(4 * 10_000, dtype=np.int32).reshape(4, -1)
    source = open_source(pa.concat_tables(pa.table({"x": list(part)}) for part in (x[:1], x[1:])))
    for rows in [3, 0, 2, 0], [2, 1]:
        np.testing.assert_array_equal(
            np.stack([record["x"] for record in source.__getitems__(rows)]), x[rows], strict=True
        )


def test_a_table_of_small_chunks_is_packed():
    table = pa.concat_tables(pa.table({"tokens": [[i, -i]]}) for i in range(4))
    assert first(hl.pack(table, 8, method="concat"), 1)["tokens"].tolist() == [
        [0, 0, 1, -1, 2, -2, 3, -3]
    ]


def test_windows_of_a_frame_are_numbers_and_round_no_integer():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": [0.5, 1.5, 2.5], "on": [True, False, True]})
    assert first(hl.windows(frame, 2), 2)[1].tolist() == [[1.5, 0], [2.5, 1]]
    for series in pd.Series([1, None, 2**24 + 1], dtype="Int64"), pa.array([1, None, 2**24 + 1]):
        with pytest.raises(ValueError, match=r"null in row 1.*fillna"):
            hl.windows(series, 2)
    with pytest.raises(TypeError, match=r"structs.*\['a'\]"):
        hl.windows(pa.array([{"a": 1}]), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda frame: (frame, np.arange(2)),
        lambda frame: (frame.to_pandas(), np.arange(2)),
        lambda frame: {"rows": frame.to_arrow()},
        lambda frame: hl.windows(frame, 1),
    ],
    ids=["Polars", "pandas", "Arrow", "windows"],
)
def test_rows_of_numbers_round_no_integer_and_hold_no_null(make):
    pl, _ = pytest.importorskip("polars"), pytest.importorskip("pandas")

    def values(integer, x64):
        with jax.enable_x64(x64):
            batch = first(make(pl.DataFrame({"id": [integer, 2], "x": [0.5, 1.5]})), 2)
        return jax.tree.leaves(batch)[0].ravel().tolist()

    for largest, x64 in (2**24, False), (2**53, True):
        assert values(largest, x64) == [largest, 0.5, 2, 1.5]
        with pytest.raises(ValueError, match=f"'id' .* cannot hold {largest + 1} exactly"):
            values(largest + 1, x64)
    with pytest.raises(ValueError, match="'on' holds a null in row 1"):
        first(make(pl.DataFrame({"on": [True, None], "x": [0.5, 1.5]})), 2)


def test_a_column_that_arrow_would_change_or_cannot_hold_stays_as_it_is():
    pl, pd = pytest.importorskip("polars"), pytest.importorskip("pandas")
    columns = [
        ["text", b"bytes"],
        [DAY.date(), DAY],
        [pd.Timestamp(1), pd.Timestamp(2)],
        [2**70, 1],
        [0.5, 2**24 + 1],
        [[{"a": 0.5}], [{"a": 2**24 + 1}]],
        [{1: 2}, {3: 4}],
        [range(1), range(2)],
    ]
    for values in columns:
        for series in pd.Series(values, dtype=object), pl.Series(values, dtype=pl.Object):
            assert repr(open_source(series).__getitems__([0, 1])) == repr(values)
    assert open_source(pl.Series([2**70], dtype=pl.Int128))[0] == 2**70
    frame = pd.DataFrame({"z": [1j, 2], "image": [np.eye(2), np.ones((2, 2))]})
    assert listed(first(frame, 2)) == {"z": [1j, 2], "image": [[[1, 0], [0, 1]], [[1, 1], [1, 1]]]}


def test_a_transform_may_append_to_a_pandas_column_of_lists():
    frame = pytest.importorskip("pandas").DataFrame({"ids": [[1, 2], [3, 4]]})
    batch = first(frame, 2, transforms=[lambda record: record["ids"] + [9]])
    assert batch.tolist() == [[1, 2, 9], [3, 4, 9]]


def test_the_dates_that_pandas_makes_of_times_are_datetime64():
    pd = pytest.importorskip("pandas")
    dates = first(pd.Series([DAY, None]).dt.date, 2)
    np.testing.assert_array_equal(dates, np.array([DAY.date(), None], "M8[D]"), strict=True)


def test_a_frames_names_must_be_distinct_and_sortable():
    pd = pytest.importorskip("pandas")
    assert listed(first(pd.DataFrame([[1, 2]]), 1)) == {0: [1], 1: [2]}
    with pytest.raises(ValueError, match="two columns with the same name"):
        first(pd.DataFrame([[1, 2]], columns=["a", "a"]), 1)
    with pytest.raises(TypeError, match=r"rename\(columns=str\)"):
        first(pd.DataFrame([[1, 2]], columns=["a", 0]), 1)


def test_a_transform_may_write_to_a_list():
    def spoil(record):
        record["even"] += 1
        record["ragged"] += 1
        return record["even"].sum() + record["ragged"].sum()

    loader = hl.Loader(
        pa.table({"even": [[1], [2]], "ragged": [[1], [2, 3]]}), 2, transforms=[spoil]
    )
    assert [next(iter(loader)).tolist() for _ in range(2)] == [[4, 10]] * 2


@pytest.mark.skipif(
    not hasattr(pa.MemoryPool, "total_bytes_allocated"), reason="this pyarrow keeps no such count"
)
def test_a_mapped_table_is_not_copied(tmp_path):
    table = pa.table({"x": list(np.ones((20_000, 16))), "text": ["some words"] * 20_000})
    with pa.ipc.new_file(tmp_path / "a", table.schema) as writer:
        writer.write_table(table, 1000)
    mapped = pa.ipc.open_file(pa.memory_map(str(tmp_path / "a"))).read_all()
    pool, before = pa.default_memory_pool(), pa.default_memory_pool().total_bytes_allocated()
    source = open_source(mapped)
    source.read(np.arange(0, 20_000, 999))
    assert pool.total_bytes_allocated() - before < table.nbytes / 5
    sliced = open_source(pa.Table.from_batches(table.to_batches(1000)))
    assert len(pickle.dumps(sliced)) < 1.2 * table.nbytes


def test_a_structured_array_is_columns_whose_rows_keep_their_type():
    dtype = [("x", ">f8", 2), ("name", "U3"), ("in", [("n", "i2")])]
    rows = np.array([([1, 2], "a", (3,)), ([4, 5], "bc", (6,))], dtype)
    expected = {"x": [[1, 2], [4, 5]], "name": ["a", "bc"], "in": {"n": [3, 6]}}
    for transforms in [], [lambda row: row], [hl.BatchMap(dict)]:
        assert listed(first(rows, 2, transforms=transforms)) == expected
    assert listed(first({"rows": rows.view(np.recarray)}, 2)) == {"rows": expected}
    assert first(rows, 2, transforms=[lambda row: row[0][1] + row["in"]["n"]]).tolist() == [5, 11]


@pytest.fixture
def datasets(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return pytest.importorskip("datasets")


@pytest.mark.parametrize("form", [None, "numpy", "torch", "jax"])
def test_hugging_face_gives_the_records_and_dtypes_of_its_format(datasets, form):
    if form == "torch":
        pytest.importorskip("torch")
    rng, value, lists = np.random.default_rng(0), datasets.Value, datasets.List
    columns = {
        "small": (value("uint8"), range(9)),
        "double": (value("float64"), rng.normal(size=9)),
        "single": (lists(value("float32"), 2), rng.normal(size=(9, 2))),
        "unsigned": (value("uint64"), range(9)),
        "half": (value("float16"), np.arange(9, dtype=np.float16)),
        "words": (lists(value("string")), [["a", "b"]] * 9),
        "flag": (value("bool"), [True, False, False] * 3),
        "label": (datasets.ClassLabel(names=["a", "b", "c"]), [0, 1, 2] * 3),
        "text": (value("string"), list("abcdefghi")),
        "nested": (lists(lists(value("int16"))), rng.integers(9, size=(9, 2, 3))),
        "grid": (datasets.Array2D((2, 2), "int8"), rng.integers(9, size=(9, 2, 2))),
    }
    if form is None:
        columns["dict"] = {"a": value("binary")}, [{"a": bytes(i)} for i in range(9)]
        columns["empty"] = lists(lists(value("int8"))), [[]] * 9
        if type(pa.array(np.float16([1]))[0].as_py()) is not float:
            del columns["half"]  # An older pyarrow gives NumPy's float16, and we give float32.
    features = datasets.Features({name: x for name, (x, _) in columns.items()})
    part = datasets.Dataset.from_dict({name: list(x) for name, (_, x) in columns.items()}, features)
    dataset = datasets.concatenate_datasets([part, part]).shuffle(0).select(range(2, 15))
    dataset = dataset.with_format(form)
    for x64, transforms in (False, []), (True, [hl.BatchMap(dict)]):
        with jax.enable_x64(x64):
            records = dataset.__getitems__(range(len(dataset)))
            loaders = [
                hl.Loader(source, 4, shuffle=True, transforms=transforms, num_threads=0)
                for source in (dataset, records)
            ]
            views.assert_same(*(views.iterator(loader, 4) for loader in loaders))


@pytest.mark.parametrize("form", [None, "numpy", "torch", "jax"])
def test_a_transform_gets_the_lists_or_arrays_of_a_hugging_face_format(datasets, form):
    if form == "torch":
        pytest.importorskip("torch")
    data = {"even": [[1, 2], [3, 4]], "ragged": [[1], [2, 3]], "box": [{"w": [0.5]}, {"w": [1.5]}]}
    dataset = datasets.Dataset.from_dict(data).with_format(form)

    def types(record):
        return [repr(x) for x in (record["even"], record["ragged"], record["box"]["w"])]

    expected = [types(dataset[i]) for i in range(2)]
    for source in dataset, hl.concat([dataset.select([0]), dataset.select([1])]):
        assert first(source, 2, transforms=[types]).tolist() == expected


@pytest.mark.parametrize("form", [None, "numpy", "torch", "jax"])
def test_no_hugging_face_format_wraps_an_integer_or_makes_a_float_of_it(datasets, form):
    if form == "torch":
        pytest.importorskip("torch")
    for values, kind in ([1, 2**40], "int64"), ([1, 2**63], "uint64"), ([1, None], "int8"):
        dataset = datasets.Dataset(pa.table({"n": pa.array(values, kind)})).with_format(form)
        for transforms in [], [dict]:
            with pytest.raises(hl.RecordError, match=r"record 1: leaf \['n'\]"):
                first(dataset, 2, transforms=transforms)


def test_a_hugging_face_dataset_that_decodes_or_transforms_gives_its_own_records(datasets):
    dataset = datasets.Dataset.from_dict({"n": [1, 2], "m": [3, 4]})
    doubled = dataset.with_transform(lambda rows: {"n": [2 * n for n in rows["n"]]})
    assert listed(first(doubled, 2)) == {"n": [2, 4]}
    assert first(dataset.with_format("numpy", dtype=np.int8), 2)["n"].dtype == np.int8
    assert listed(first(dataset.with_format("numpy", ["n"]), 2)) == {"n": [1, 2]}
    both = dataset.with_format("numpy", ["n"], output_all_columns=True)
    assert listed(first(both, 2)) == {"n": [1, 2], "m": [3, 4]}

    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    features = datasets.Features({"image": datasets.Image()})
    images = datasets.Dataset.from_dict({"image": list(pixels)}, features)
    np.testing.assert_array_equal(first(images, 2)["image"], pixels, strict=True)
    encoded = first(images.cast_column("image", datasets.Image(decode=False)), 2)["image"]
    assert encoded["bytes"][0].startswith(b"\x89PNG")


def test_hugging_face_keeps_its_order_in_a_mapping_and_pickles_by_path(datasets, tmp_path):
    datasets.Dataset.from_dict({"n": range(50_000)}).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path)
    assert internals.table_rows(dataset) is None
    assert internals.table_rows(dataset.select([7, 2])).tolist() == [7, 2]
    source = open_source(dataset)
    assert first(source, 2)["n"].tolist() == [0, 1]
    assert len(pickle.dumps(source)) < 10_000


@dataclasses.dataclass(frozen=True, slots=True)
class Inner:
    x: np.ndarray


@dataclasses.dataclass(frozen=True, slots=True)
class Outer(Inner):
    inner: Inner
    weight: float

    def __post_init__(self):
        assert self.x.ndim == 1


def outers():
    return [Outer(np.full(2, i), Inner(np.full(1, -i)), i and i / 2) for i in range(4)]


def test_a_dataclass_is_a_record(view):
    batches, _ = view(hl.Loader(outers(), 3, cache_size=2, pad_value={"weight": 9}), 2)
    assert isinstance(batches, Outer) and isinstance(batches.inner, Inner)
    assert batches.inner.x.tolist() == [[[0], [-1], [-2]], [[-3], [0], [0]]]
    assert batches.weight.tolist() == [[0, 0.5, 1], [1.5, 9, 9]]
    assert jax.tree_util.all_leaves(outers())


def test_dataclasses_pass_through_transforms_and_workers(workers):
    @dataclasses.dataclass
    class Named:
        name: str
        x: np.ndarray

    def name(record):
        np.add(record.x, 1, out=record.x)
        return Named(str(record.weight), record.x)

    given, double = outers(), hl.BatchMap(lambda batch: Named(batch.name, 2 * batch.x))
    batch = first(given, 2, transforms=[name, double], num_workers=workers)
    assert isinstance(batch, Named)
    assert (batch.name.tolist(), batch.x.tolist()) == (["0", "0.5"], [[2, 2], [4, 4]])
    assert not given[0].x.any()
    with pytest.raises(TypeError, match=r"\.name holds str"):
        hl.Loader(given, 2, transforms=[name]).init_state()
    jax.tree_util.register_dataclass(Named)


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
def test_ragged_rows_of_sliced_arrays_are_pyarrows_and_a_transform_cannot_change_them(kind):
    lists = pa.array([list(range(i, i + i % 4)) for i in range(30)], kind(pa.int16()))
    column = pa.chunked_array([lists[17:], lists[3:11]])
    expected = column.to_pylist()

    def spoil(record):
        found = np.pad(record["x"], (0, 3 - len(record["x"])))
        record["x"][:] = -1
        return found

    batch = first(pa.table({"x": column}), len(column), transforms=[spoil])
    assert batch.dtype == np.int16 and column.to_pylist() == expected
    assert batch.tolist() == [[*row, 0, 0, 0][:3] for row in expected]
