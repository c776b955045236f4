"""The same random table gives the same records, batches and errors, whatever holds it.

The expected values are worked out here, from the Python values that the table was made of.
"""

import datetime
import functools
import itertools

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl

ROWS, BATCH_SIZE = 24, 8
EPOCH = datetime.datetime(2020, 1, 1)
SCALARS = {
    pa.int8(): lambda rng: int(rng.integers(-128, 128)),
    pa.int64(): lambda rng: 2**24 + int(rng.integers(100)),
    pa.bool_(): lambda rng: bool(rng.integers(2)),
    pa.float32(): lambda rng: int(rng.integers(100)) / 4,
    pa.float64(): lambda rng: int(rng.integers(100)) / 8,
    pa.string(): lambda rng: str(rng.choice(["", "é", "some words"])),
    pa.binary(): lambda rng: bytes(int(rng.integers(3))),
    pa.dictionary(pa.int32(), pa.string()): lambda rng: str(rng.choice(["a", "b", "c"])),
    pa.timestamp("us"): lambda rng: EPOCH + datetime.timedelta(0, 0, int(rng.integers(10**9))),
    pa.date32(): lambda rng: EPOCH.date() + datetime.timedelta(int(rng.integers(99))),
    pa.duration("us"): lambda rng: datetime.timedelta(0, int(rng.integers(99))),
}
TIMES = {pa.timestamp("us"): "M8[us]", pa.date32(): "M8[D]", pa.duration("us"): "m8[us]"}


def random_type(rng, depth=2, in_list=False):
    choice = rng.random() if depth else 1
    if choice < 0.25:
        return pa.list_(random_type(rng, depth - 1, in_list=True))
    if choice < 0.45 and not in_list:
        return pa.struct({name: random_type(rng, depth - 1) for name in "ba"})
    kinds = [x for x in SCALARS if not (in_list and pa.types.is_dictionary(x))]
    return kinds[rng.integers(len(kinds))]


def random_value(rng, kind, odds):
    """`odds` is the chance of a null, of a list of another length, and of a large integer."""
    if rng.random() < odds:
        return None
    if pa.types.is_struct(kind):
        return {field.name: random_value(rng, field.type, odds) for field in kind}
    if pa.types.is_list(kind):
        length = 2 if rng.random() >= odds else int(rng.integers(1, 4))
        return [random_value(rng, kind.value_type, odds) for _ in range(length)]
    if kind == pa.int64() and rng.random() < odds:
        return 2**53 + 1
    return SCALARS[kind](rng)


@functools.cache
def random_table(seed):
    """The schema, and the Python values of each column."""
    rng = np.random.default_rng(seed)
    schema = pa.schema({name: random_type(rng) for name in "zxy"})
    data = {}
    for field in schema:
        odds = rng.choice([0, 0.03, 0.15])
        data[field.name] = [random_value(rng, field.type, odds) for _ in range(ROWS - 1)]
        # Without one whole value, a frame of Python objects could not show its type.
        data[field.name].append(random_value(rng, field.type, 0))
    return schema, data


def in_record(value, kind):
    """What the manual says that a record holds, in Python's lists."""
    if pa.types.is_struct(kind):
        return {x.name: in_record((value or {}).get(x.name), x.type) for x in kind}
    if pa.types.is_list(kind):
        return None if value is None else [in_record(x, kind.value_type) for x in value]
    if kind in TIMES:
        return repr(np.array(value, TIMES[kind])[()])
    return "NaN" if value is None and pa.types.is_floating(kind) else value


def plain(value):
    """In the terms of `in_record`, in which NaN and NaT equal themselves."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(plain, value))
    if isinstance(value, np.datetime64 | np.timedelta64):
        return repr(value)
    value = value.item() if isinstance(value, np.generic) else value
    return "NaN" if value != value else value


def assert_equal(found, expected):
    """By `repr`, since `==` takes 1 for 1.0 and for True."""
    found, expected = (
        jax.tree.map(repr, x, is_leaf=lambda y: y is None) for x in (found, expected)
    )
    assert found == expected


def leaves_of(schema, data):
    """For each leaf of a batch: its name, its innermost type, and its value in each record."""

    def walk(name, kind, values):
        if pa.types.is_struct(kind):
            for field in kind:
                yield from walk(
                    f"{name}[{field.name!r}]", field.type, [x[field.name] for x in values]
                )
            return
        yield name, kind, values

    for field in schema:
        values = [in_record(x, field.type) for x in data[field.name]]
        yield from walk(f"[{field.name!r}]", field.type, values)


def shape_of(value, kind, x64):
    """None if no batch can hold the value."""
    if pa.types.is_list(kind):
        shapes = {None} if value is None else {shape_of(x, kind.value_type, x64) for x in value}
        return None if None in shapes or len(shapes) > 1 else (len(value), *shapes.pop())
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return None if value is None or (value >= 2**31 and not x64) else ()
    return ()


def first_fault(schema, data, x64):
    """The first record that no batch can hold, and the names of its leaves that are at fault."""
    leaves = list(leaves_of(schema, data))
    for row in range(ROWS):
        names = [
            name
            for name, kind, values in leaves
            if (shape := shape_of(values[row], kind, x64)) is None
            or shape != shape_of(values[0], kind, x64)
        ]
        if names:
            return row, names
    return None


def dtype_of(kind, x64, widens):
    while pa.types.is_list(kind):
        kind = kind.value_type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        bits = 64 if widens else kind.bit_width
        name = "int" if pa.types.is_integer(kind) else "float"
        return np.dtype(f"{name}{bits if x64 else min(bits, 32)}")
    return np.dtype(bool if kind == pa.bool_() else TIMES.get(kind, object))


def arrow(schema, data):
    """In slices of several sizes, each of which has a dictionary of its own and an offset."""
    edges = [0, 1, 1, 3, 14, ROWS]
    parts = (
        pa.table({name: [x[-1], *x[start:stop]] for name, x in data.items()}, schema)[1:]
        for start, stop in itertools.pairwise(edges)
    )
    return pa.concat_tables(parts)


class Taking(hl.Source):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return len(self.table)

    def read(self, indices):
        return self.table.take(indices)


class Slicing(hl.ChunkedSource):
    chunk_sizes = (ROWS // 4,) * 4

    def __init__(self, table):
        self.table = table

    def read_chunk(self, number):
        return self.table.slice(number * ROWS // 4, ROWS // 4)


def parquet(schema, data, folder):
    pq.write_table(pa.table(data, schema), folder / "table.parquet", row_group_size=5)
    return hl.parquet(folder)


def hugging_face(schema, data, _):
    datasets = pytest.importorskip("datasets")
    backwards = pa.table({name: values[::-1] for name, values in data.items()}, schema)
    return datasets.Dataset(backwards).select(range(ROWS)[::-1])


def pandas_with_masks(schema, data, _):
    masked = {pa.int8(): pd.Int8Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}

    def dtype(kind):
        return pd.ArrowDtype(kind) if pa.types.is_nested(kind) else masked.get(kind)

    return arrow(schema, data).to_pandas(types_mapper=dtype)


def of_table(make):
    return lambda schema, data, _: make(arrow(schema, data))


HOLDERS = {
    "Arrow table": of_table(lambda table: table),
    "record batch": lambda schema, data, _: pa.record_batch(data, schema),
    "Arrow arrays": of_table(lambda x: dict(zip(x.column_names, x.columns, strict=True))),
    "Parquet": parquet,
    "pandas": pandas_with_masks,
    "pandas on Arrow": of_table(lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)),
    "pandas objects": lambda schema, data, _: pd.DataFrame(data, dtype=object),
    "Polars": of_table(pl.from_arrow),
    "Polars series": of_table(lambda table: pl.from_arrow(table).to_dict()),
    "Hugging Face": hugging_face,
    "read": of_table(Taking),
    "read_chunk": of_table(Slicing),
}
WIDENS = {"pandas objects", "Hugging Face"}
"""These hold Python's numbers, which have 64 bits."""
SEEDS = range(40)


def test_the_tables_have_every_kind_of_outcome():
    faults = [first_fault(*random_table(seed), x64=seed % 2) for seed in SEEDS]
    rows = [fault[0] for fault in faults if fault]
    assert faults.count(None) >= 8 and 0 in rows and max(rows) >= BATCH_SIZE
    text = repr([random_table(seed) for seed in SEEDS])
    assert all(word in text for word in [*map(str, SCALARS), "struct", "list", str(2**53 + 1)])


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_record_is_the_same_whatever_holds_it_and_whatever_is_read_with_it(holder, tmp_path):
    for seed in SEEDS:
        schema, data = random_table(seed)
        source = hl.subset(HOLDERS[holder](schema, data, tmp_path), slice(None))
        rng = np.random.default_rng(seed)
        for rows in range(ROWS), *(rng.integers(ROWS, size=size) for size in (1, 2, 40)):
            expected = [{x.name: in_record(data[x.name][i], x.type) for x in schema} for i in rows]
            assert_equal(plain(source.__getitems__(rows)), expected)


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_batches_or_the_error_are_the_same_whatever_holds_the_table(holder, tmp_path):
    for seed in SEEDS:
        (schema, data), x64 = random_table(seed), bool(seed % 2)
        source = HOLDERS[holder](schema, data, tmp_path)

        def epoch(source=source, x64=x64):
            with jax.enable_x64(x64), hl.Loader(source, BATCH_SIZE, num_threads=0) as loader:
                return jax.tree.map(lambda *batches: np.concatenate(batches), *loader)

        if fault := first_fault(schema, data, x64):
            with pytest.raises(hl.RecordError) as caught:
                epoch()
            assert caught.value.index == fault[0], (seed, caught.value)
            assert any(f"leaf {name}" in str(caught.value) for name in fault[1]), seed
            continue
        found = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(epoch())}
        for name, kind, values in leaves_of(schema, data):
            leaf = found.pop(name)
            assert leaf.dtype == dtype_of(kind, x64, holder in WIDENS), (seed, name)
            assert_equal(plain(leaf), values)
        assert not found
