"""Data as users bring it loads with its own values, or the error names the cause."""

import collections
import copy
import dataclasses
import datetime
import json
import re
import types

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hybrid_loader as hl
from tests import views
from tests.helpers import Keep, Numbers


def epoch(source, batch_size=2, **options):
    with hl.Loader(source, batch_size, **options) as loader:
        return jax.tree.map(lambda *batches: np.concatenate(batches).tolist(), *loader)


def test_true_is_one_whatever_byte_stood_for_it():
    image = Image.new("1", (4, 2))
    for x in range(3):
        image.putpixel((x, 0), 1)
    for source in [image] * 4, np.tile(np.asarray(image), (4, 1, 1)):
        loader = hl.Loader(source, 2)
        assert loader.reduce(lambda total, batch, mask: total + batch.sum(), 0) == 12


@pytest.mark.parametrize("large", [20_000_001, 2**53 + 1])
@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]"])
def test_a_frames_null_integer_is_none_and_never_a_float(large, dtype):
    frame = pd.DataFrame({"n": pd.array([3, None, large], dtype)})
    with pytest.raises(hl.RecordError, match=r"record 1: leaf \['n'\] is None.*fillna"):
        epoch(frame)
    with pytest.raises(ValueError, match=r"column 'n' holds a null in row 1.*fillna"):
        hl.Loader((frame.assign(x=0.5), np.ones(3)), 2)
    parity = epoch(frame, transforms=[lambda r: -1 if r["n"] is None else int(r["n"]) % 2])
    assert parity == [1, -1, 1]


def json_lines(values, folder):
    path = folder / f"{values[1]}.jsonl"
    path.write_text("".join(json.dumps({"x": value}) + "\n" for value in values))
    return hl.json_lines(path)


@pytest.mark.parametrize(
    "hold",
    [
        lambda values, _: [{"x": x} for x in values],
        lambda values, _: [{"x": [0.25, x]} for x in values],
        lambda values, _: [{"x": [[x], [0.25]]} for x in values],
        lambda values, _: {"x": values},
        lambda values, _: lambda: ({"x": x} for x in values),
        lambda values, _: pd.DataFrame({"x": values}, dtype=object),
        json_lines,
        lambda values, folder: json_lines([[0.25, x] for x in values], folder),
    ],
    ids=["scalars", "lists", "nested", "column", "stream", "frame", "JSON", "JSON lists"],
)
@pytest.mark.parametrize(
    "transforms", [(), [dict], [hl.BatchMap(dict)]], ids=["plain", "map", "BatchMap"]
)
def test_an_integer_that_a_float_would_round_is_an_error(hold, transforms, tmp_path):
    for limit, x64 in (2**24, False), (2**53, True):
        with jax.enable_x64(x64):
            exact = [0.5, limit, -limit - 2, 4 * limit, limit + 1.0]
            found = epoch(hold(exact, tmp_path), transforms=transforms)["x"]
            assert set(np.ravel(found).tolist()) - {0.25} == set(exact[:4])
            message = rf"record 1.*leaf \['x'\].* cannot hold {-limit - 1} exactly"
            with pytest.raises(hl.RecordError, match=message):
                epoch(hold([0.5, -limit - 1], tmp_path), transforms=transforms)


def test_narrower_floats_round_no_integer_either():
    for dtype, limit in (np.float16, 2**11), (jax.numpy.bfloat16, 2**8):
        assert epoch([dtype(0.5), limit]) == [0.5, limit]
        with pytest.raises(hl.RecordError, match=f"cannot hold {limit + 1} exactly"):
            epoch([dtype(0.5), limit + 1])


def test_a_none_in_the_first_record_is_named_unless_it_stands_for_text():
    with pytest.raises(hl.RecordError, match=r"record 2: leaf \['n'\].* is None in record 0"):
        epoch([{"n": None}, {"n": None}, {"n": 1}])
    assert epoch([{"n": None}, {"n": "a"}]) == {"n": [None, "a"]}


class Variable:
    """As netCDF's: it is stored as int16, and gives scaled floats with a mask."""

    shape, dtype = (4, 2), np.dtype(np.int16)

    def __getitem__(self, which):
        return np.ma.masked_equal([[0.5, 1], [2, 3], [4, 9.97e36], [6, 7]], 9.97e36)[which]


@pytest.mark.parametrize("source", [Variable(), Variable()[:]], ids=["in a file", "in memory"])
def test_a_transform_sees_the_mask_and_a_batch_never_holds_a_masked_value(source):
    fill = [lambda record: record.filled(-1)]
    assert epoch(source, transforms=fill) == [[0.5, 1], [2, 3], [4, -1], [6, 7]]
    assert epoch(hl.windows(source, 3), transforms=fill)[1] == [[2, 3], [4, -1], [6, 7]]
    for masked, collate in (source, None), (source, np.array), (hl.windows(source, 2), None):
        with pytest.raises((ValueError, hl.RecordError), match="has masked values"):
            epoch(masked, collate=collate)


def test_a_float_never_becomes_inf(workers):
    data = {"x": np.array([np.inf, 1, np.nan, -1e300]), "y": np.full(4, np.inf)}
    with pytest.raises(hl.RecordError, match=r"record 3.*\['x'\] holds -1e\+300.* float32"):
        epoch(data, cache_size=1, num_workers=workers)
    assert epoch(np.array([np.inf, -np.inf, 1])) == [np.inf, -np.inf, 1]


def test_the_in_jit_view_and_narrower_floats_make_no_inf_either():
    with pytest.raises(hl.RecordError, match="too large for float16"):
        epoch([np.float16(1), 65536])
    loader = hl.Loader(np.array([1, 1e300]), 2)
    with loader, pytest.raises(hl.RecordError, match="too large for float32"):
        loader.scan(lambda carry, batch, mask: (carry, batch), None, loader.init_state())


@pytest.mark.parametrize(
    "hold",
    [
        lambda a, b: [[a, b]],
        lambda a, b: [(collections.deque([a, b]),)],
        lambda a, b: {"x": [a, b]},
        lambda a, b: hl.windows([a, b], 2),
        lambda a, b: (pd.DataFrame({"a": [a], "b": [b]}),),
    ],
    ids=["list", "deque", "column", "windows", "frame"],
)
def test_signed_integers_beside_unsigned_ones_stay_integers(hold):
    def values(a, b):
        (leaf,) = jax.tree.leaves(next(iter(hl.Loader(hold(a, b), 2))))
        return leaf.dtype.kind, leaf.ravel().tolist()

    assert values(np.int32(-1), np.uint64(2**24 + 1)) == ("i", [-1, 2**24 + 1])
    with jax.enable_x64(True):
        assert values(np.int32(1), np.uint64(2**63 + 1)) == ("u", [1, 2**63 + 1])
        with pytest.raises((ValueError, hl.RecordError)):
            values(np.int32(-1), np.uint64(2**63))
    with pytest.raises((ValueError, hl.RecordError), match="cannot hold 16777217 exactly"):
        values(0.5, 2**24 + 1)


def test_a_float_in_a_frames_list_leaves_the_integers_beside_it():
    for rows in [[1, 0.5], [2, 1.5]], [[[1], [0.5]], [[2], [1.5]]]:
        frame = pd.DataFrame({"pair": rows})
        (batch,) = hl.Loader(frame, 2, transforms=[lambda record: record["pair"][0]])
        assert (batch.dtype, batch.ravel().tolist()) == (np.int32, [1, 2])
        assert epoch(frame)["pair"] == rows


def test_a_whole_float_does_not_spoil_a_leaf_of_integers():
    assert epoch(lambda: iter([[1, 2], [2**24 + 1, 2.0]])) == [[1, 2], [2**24 + 1, 2]]


class Bulk(Numbers):
    def __init__(self, size, container=list):
        super().__init__(size)
        self.container, self.calls = container, []

    def __getitems__(self, indices):
        self.calls.append(indices)
        return self.container(map(np.int32, indices))

    __getitem__ = Numbers.__getitem__


@pytest.mark.parametrize("container", [list, tuple])
def test_getitems_gets_one_batch_at_a_time_and_nothing_is_read_twice(container):
    source = Bulk(10, container)
    assert epoch(source, 4, num_threads=0) == list(range(10))
    assert (source.calls, source.reads) == ([[0], [0, 1, 2, 3], [4, 5, 6, 7], [8, 9]], [])


class Forwarding:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return 10 * self.dataset[index]

    def __getattr__(self, name):
        return getattr(self.dataset, name)


class Overriding(Bulk):
    def __getitem__(self, index):
        return 10 * super().__getitem__(index)


class Collating(Numbers):
    def __getitem__(self, index):
        return 10 * index, -index

    def __getitems__(self, indices):
        return [10 * np.array(indices), -np.array(indices)]


def test_a_getitems_that_would_give_other_values_is_not_used():
    assert epoch(Forwarding(Bulk(4))) == epoch(Overriding(4)) == [0, 10, 20, 30]
    assert epoch(Collating(4)) == ([0, 10, 20, 30], [0, -1, -2, -3])


def test_a_hugging_face_record_does_not_depend_on_its_neighbours():
    datasets = pytest.importorskip("datasets")
    labels = [2**24 + 1, 6, None, 8]
    dataset = datasets.Dataset.from_dict({"label": labels})
    keep = Keep(lambda record: not pd.isna(record["label"]))
    assert epoch(dataset.with_format("numpy"), 4, transforms=[keep])["label"] == [2**24 + 1, 6, 8]
    counted = dataset.with_transform(lambda rows: {"n": [len(rows["label"])] * len(rows["label"])})
    assert epoch(counted, 4)["n"] == [1] * 4


@dataclasses.dataclass
class Fields:
    t: list


CONTAINERS = [
    (lambda t: {"inner": ({"t": t},)}, lambda record: record["inner"][0]["t"]),
    (lambda t: collections.OrderedDict(t=t), lambda record: record["t"]),
    (lambda t: collections.UserDict(t=t), lambda record: record["t"]),
    (lambda t: collections.deque([t]), lambda record: record[0]),
    (lambda t: [1, t], lambda record: record[1]),
    (collections.namedtuple("Named", "t"), lambda record: record.t),
    (lambda t: types.SimpleNamespace(t=t), lambda record: record.t),
    (Fields, lambda record: record.t),
]


@pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS)
def test_a_transform_never_changes_the_source_whatever_its_containers(wrap, unwrap):
    def pad(record):
        unwrap(record).append(0)
        return (unwrap(record) * 3)[:3]

    records = [wrap([1, 2]), wrap([3])]
    before, held = copy.deepcopy(records), np.fromiter(records, object)
    for source in records, collections.UserList(records), held:
        for _ in range(2):
            assert epoch(source, transforms=[pad]) == [[1, 2, 0], [3, 0, 3]]
    assert records == before


def test_a_transform_never_changes_a_ragged_column_or_a_datasets_arrays():
    column, arrays = [[1, 2], [3]], collections.UserList([np.ones(2), np.ones(2)])
    epoch({"t": column}, transforms=[lambda record: record["t"].append(0) or 1])
    epoch(arrays, transforms=[lambda record: record.fill(5) or record])
    assert column == [[1, 2], [3]] and np.sum(arrays) == 4


def test_a_frame_of_floats_and_booleans_in_a_tuple_gives_rows_of_numbers():
    frame = pd.get_dummies(pd.DataFrame({"x": [0.5, 1.5], "kind": ["a", "b"]}))
    assert epoch((frame, pd.Series([7, 8]))) == ([[0.5, 1, 0], [1.5, 0, 1]], [7, 8])


DAYS = pd.to_datetime(["1970-01-02", "1970-01-04", "1970-01-08"])


def test_times_reach_transforms_and_iterators_as_they_are():
    frame = pd.DataFrame({"t": DAYS})
    to_days = hl.BatchMap(lambda batch: batch["t"].astype("M8[D]").astype(np.int32))
    assert views.scan(hl.Loader(frame, 3, transforms=[to_days]), 1)[0].tolist() == [[1, 3, 7]]
    batch, _ = next(hl.Loader(frame, 4).iterate())
    np.testing.assert_array_equal(batch["t"], [*DAYS.to_numpy(), np.datetime64("NaT")])
    zoned = pd.DataFrame({"t": DAYS.tz_localize("UTC").tz_convert("+02:00")})
    np.testing.assert_array_equal(
        next(iter(hl.Loader(zoned, 3)))["t"], DAYS.to_numpy(), strict=True
    )
    assert epoch([datetime.date(2020, 1, 1)]) == [datetime.date(2020, 1, 1)]


@pytest.mark.parametrize("dtype", [None, object, "string", "category"])
@pytest.mark.parametrize("transforms", [(), [dict]])
def test_missing_text_is_none(dtype, transforms):
    for texts in ["a", None, "c"], [None, "b", "c"]:
        frame = pd.DataFrame({"s": pd.Series(texts, dtype=dtype)})
        assert list(next(iter(hl.Loader(frame.to_dict("records"), 3)))["s"]) == texts
        assert list(next(iter(hl.Loader(frame, 3, transforms=transforms)))["s"]) == texts


@pytest.mark.parametrize("value", ["a", None, np.datetime64("2020"), datetime.timedelta(1)])
def test_the_in_jit_view_refuses_by_name_what_jax_has_no_dtype_for(value):
    loader = hl.Loader([{"odd": value, "x": 1}], 1)
    assert next(iter(loader))["odd"][0] == value
    for call in loader.init_state, lambda: loader.iterate().state:
        with pytest.raises(TypeError, match=re.escape("leaf ['odd'] holds")):
            call()


def test_columns_of_text_are_gathered_in_bulk():
    frame = pd.DataFrame({"x": range(4), "kind": pd.Categorical(list("abab"))})
    assert "smaller dtype" in hl.Loader(frame, 2).stats().advice
    assert epoch(frame) == {"x": [0, 1, 2, 3], "kind": list("abab")}


def test_ordered_dicts_stack_by_key():
    records = [collections.OrderedDict(b=1, a=2), collections.OrderedDict(a=4, b=3)]
    assert epoch(records) == collections.OrderedDict(b=[1, 3], a=[2, 4])


@pytest.mark.parametrize("wrap", [lambda node: node, lambda node: {"node": node}])
def test_a_registered_node_is_only_ever_built_from_arrays(wrap):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Pair:
        values: np.ndarray

        def __post_init__(self):
            assert self.values.shape[-1] == 2

    (batch,) = hl.Loader([wrap(Pair(np.full(2, number))) for number in range(2)], 2)
    assert jax.tree.leaves(batch)[0].tolist() == [[0, 0], [1, 1]]
