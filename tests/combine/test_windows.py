"""`hl.windows` over each kind of source, against plain loops."""

import collections
import dataclasses
import itertools
import json
import pickle
import tracemalloc

import h5py
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

import hybrid_loader as hl
from hybrid_loader._formats.parquet_files import Footer
from tests import views
from tests.helpers import Numbers, failing
from tests.views import assert_same

# The id 3 comes back, and is then another episode.
IDS = np.repeat([3, 9, 3, 4, 1], [11, 1, 17, 3, 8]).astype(np.int32)
ROWS = len(IDS)
DATA = {
    "id": IDS,
    "state": np.arange(2 * ROWS, dtype=np.float32).reshape(ROWS, 2),
    "action": np.arange(ROWS, dtype=np.int32) + 100,
}
BY_KEY = {"state": [-1, 0], "action": 4}


def by_loops(data, length, stride=1, ids=None, pad=False):
    """Every window, as the manual defines it."""
    lengths = length if isinstance(length, dict) else {None: length}
    offsets = {key: range(x) if isinstance(x, int) else x for key, x in lengths.items()}
    every = [0, *itertools.chain(*offsets.values())]
    count = len(jax.tree.leaves(data)[0])
    found = []
    for _, run in itertools.groupby(range(count), lambda row: None if ids is None else ids[row]):
        run = list(run)
        anchors = [x for x in run if pad or all(run[0] <= x + o <= run[-1] for o in every)]
        for anchor in anchors[::stride]:
            window, valid = {}, {}
            for key, own in offsets.items():
                rows = [min(max(anchor + x, run[0]), run[-1]) for x in own]
                columns = data if key is None else data[key]
                window[key] = jax.tree.map(lambda x, rows=rows: x[rows], columns)
                valid[key] = np.array([anchor + x in run for x in own])
            window, valid = window.get(None, window), valid.get(None, valid)
            found.append((window, valid) if pad else window)
    return found


def narrowed(tree):
    return jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), tree)


def assert_windows(windows, expected):
    assert len(windows) == len(expected)
    order = np.random.default_rng(0).permutation(len(expected))
    found = views.stack(windows.__getitems__(order))
    assert_same(narrowed(found), views.stack([expected[x] for x in order]))
    assert_same(narrowed(windows[-1]), expected[-1])


def records_of(data):
    return [{key: column[row] for key, column in data.items()} for row in range(ROWS)]


def part(start, stop):
    return {key: column[start:stop] for key, column in DATA.items()}


TABLE = pa.table({key: list(x) if x.ndim > 1 else x for key, x in DATA.items()})


class Chunked(hl.ChunkedSource):
    def __init__(self, chunk_sizes):
        self.chunk_sizes, self.decodes = chunk_sizes, collections.Counter()

    def read_chunk(self, number):
        self.decodes[number] += 1
        return sum(self.chunk_sizes[:number]) + np.arange(self.chunk_sizes[number], dtype=np.int32)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    import datasets

    folder = tmp_path_factory.mktemp("windows")
    pq.write_table(TABLE, folder / "a.parquet", row_group_size=3)
    (folder / "a.jsonl").write_text("".join(json.dumps(x) + "\n" for x in TABLE.to_pylist()))
    group = zarr.create_group({})
    with h5py.File(folder / "a.h5", "w") as file:
        for key, column in DATA.items():
            file[key] = column
            group.create_array(key, data=column, chunks=(20, *column.shape[1:]))
    structured = np.empty(ROWS, [(key, x.dtype, x.shape[1:]) for key, x in DATA.items()])
    for key, column in DATA.items():
        structured[key] = column
    doubled = {key: np.repeat(column, 2, axis=0) for key, column in DATA.items()}
    with h5py.File(folder / "a.h5") as file:
        yield {
            "dict": DATA,
            "records": records_of(DATA),
            "mapped": hl.mapped(range(ROWS), records_of(DATA).__getitem__),
            "concat": hl.concat([part(0, 5), part(5, 5), part(5, 20), part(20, ROWS)]),
            "concat with records": hl.concat([part(0, 20), records_of(DATA)[20:]]),
            "slice": hl.subset(hl.concat([DATA, DATA]), slice(ROWS, None)),
            "subset": hl.subset(doubled, np.arange(0, 2 * ROWS, 2)),
            "Parquet": hl.parquet(folder / "a.parquet"),
            "JSON lines": hl.json_lines(folder / "a.jsonl"),
            "Hugging Face": datasets.Dataset(TABLE),
            "Arrow": TABLE,
            "frame": TABLE.to_pandas(),
            "structured": structured,
            "HDF5": file,
            "zarr": group,
        }


def test_seeded_options_give_the_windows_of_plain_loops():
    rng = np.random.default_rng(0)

    def offsets():
        some = rng.integers(-4, 5, rng.integers(1, 4)).tolist()
        return [int(rng.integers(1, 6)), some, range(some[0], some[0] + 2)][rng.integers(3)]

    for _ in range(150):
        length = {"state": offsets(), "action": offsets()} if rng.random() < 0.5 else offsets()
        stride, pad = int(rng.integers(1, 5)), bool(rng.integers(2))
        ids = IDS if rng.random() < 0.7 else None
        windows = hl.windows(DATA, length, stride, episodes=ids, pad=pad)
        assert_windows(windows, by_loops(DATA, length, stride, ids, pad))


def test_every_source_gives_the_same_windows(sources):
    for name, source in sources.items():
        for length, pad in (BY_KEY, False), (BY_KEY, True), (3, False), ([2, -3, 2], True):
            if name == "structured" and length is not BY_KEY:
                continue  # Its rows stay structured.
            windows = hl.windows(source, length, 2, episodes="id", pad=pad)
            expected = by_loops(DATA, length, 2, IDS, pad)
            assert_windows(windows, expected)
            with hl.Loader(windows, len(expected)) as loader:
                assert_same(next(iter(loader)), views.stack(expected))


def test_ids_of_any_kind_give_the_same_episodes():
    text = [f"run {x}" for x in IDS]
    stored = zarr.create_array({}, data=IDS, chunks=(4,))
    days = IDS.astype("datetime64[D]")
    for ids in text, tuple(text), pd.Series(text, dtype="category"), pa.array(IDS), stored, days:
        assert_windows(hl.windows(DATA, 3, episodes=ids), by_loops(DATA, 3, ids=IDS))
    many = np.arange(2**18 + 9) // 2**16  # Some episodes end just where one read of the ids does.
    assert hl.windows(many, 1, 2**20, episodes=many)[:].ravel().tolist() == [0, 1, 2, 3, 4]
    assert len(hl.windows(many, 1, 2**20, episodes=many // 3)) == 2
    pair = DATA["state"], IDS
    assert_windows(hl.windows(pair, 3, episodes=1), by_loops(pair, 3, ids=IDS))


def test_both_views_and_a_resume(sources, view):
    def loader():
        windows = hl.windows(sources["Parquet"], BY_KEY, episodes="id", pad=True)
        return hl.Loader(windows, 8, shuffle=hl.ChunkShuffle(2), cache_size=3)

    expected = views.stack(by_loops(DATA, BY_KEY, 1, IDS, True))
    with loader() as first, loader() as second:
        state = second.load_state(first.save_state(first.init_state(step=2)))
        indices = np.stack([first.indices(step) for step in range(2, 9)])
        assert_same(view(second, 7, state)[0], jax.tree.map(lambda x: x[indices], expected))


def test_a_checkpoint_is_refused_with_other_offsets_episodes_or_data(tmp_path):
    for name, table in ("a", TABLE), ("copy", TABLE), ("b", TABLE.drop(["id"])):
        pq.write_table(table, tmp_path / name)

    def loader(name="a", length=BY_KEY, ids=IDS, rows=slice(None), **options):
        source = hl.subset(hl.parquet(tmp_path / name), rows)
        return hl.Loader(hl.windows(source, length, episodes=ids, pad=True), 4, **options)

    saved = loader().iterate().get_state()
    loader("copy", {"action": [0, 1, 2, 3], "state": (-1, 0)}, "id").load_state(saved)
    others = (
        loader("b"),
        loader(length=BY_KEY | {"state": [0, -1]}),
        loader(length={"action": [-1, 0], "state": 4}),
        loader(ids=np.roll(IDS, 1)),
        loader(rows=slice(None, None, -1)),
    )
    for other in others:
        with pytest.raises(ValueError, match="other data"):
            other.load_state(saved)
    # As a column, and over arrays, which have no fingerprint of their own.
    first, second = (
        hl.Loader({"x": hl.windows(hl.subset(IDS, slice(x, x + 9)), 3)}, 2) for x in (0, 1)
    )
    with pytest.raises(ValueError, match="other data"):
        second.load_state(first.iterate().get_state())


def test_a_checkpoint_from_when_windows_held_a_copy_of_a_subset_still_loads():
    rows = np.arange(5, 30)
    saved = hl.Loader(np.zeros(23), 4, shuffle=True).iterate().get_state() | {"step": 2}
    loader = hl.Loader(hl.windows(hl.subset(np.arange(40), rows), 3), 4, shuffle=True)
    batch, _ = next(loader.iterate(loader.load_state(saved)))
    assert batch[:, 0].tolist() == rows[loader.indices(2)].tolist()


def test_nothing_is_read_until_it_is_asked_for_and_then_each_row_once():
    rows = Numbers(10**12)
    windows = hl.windows(hl.subset(hl.concat([rows]), slice(5, None)), [-2, 0, 1])
    assert not rows.reads and len(windows) == 10**12 - 8
    assert windows[7].tolist() == [12, 14, 15] and rows.reads == [12, 14, 15]
    windows[:2]
    assert rows.reads[3:] == [5, 6, 7, 8, 9]


@pytest.mark.parametrize("length", [3, 70])
def test_a_concat_of_ten_billion_tokens_takes_no_memory(tmp_path, length):
    size, parts = 10**9, []
    for number in range(10):
        with open(tmp_path / str(number), "wb") as file:  # Nearly all of it is a hole.
            file.write(bytes([2 * number + 1]))
            file.seek(size - 1)
            file.write(bytes([2 * number + 2]))
        parts.append(np.memmap(tmp_path / str(number), np.uint8, "r"))
    tracemalloc.start()
    windows = hl.windows(hl.concat(parts), length)
    with hl.Loader(windows, 4, shuffle=True, cache_size=2) as loader:
        assert next(iter(loader)).shape == (4, length)
    found = windows[[3 * size - 1, 0, 3 * size - length, -1]].tolist()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    zeros = [0] * (length - 2)
    assert found == [[6, 7, *zeros], [1, 0, *zeros], [*zeros, 0, 6], [*zeros, 0, 20]]
    assert len(windows) == 10**10 - length + 1 and len(pickle.dumps(windows)) < 10_000
    assert peak < 2**23


def test_long_windows_cross_parts_of_any_kind():
    series = np.arange(400, dtype=np.int32)
    stored = zarr.create_array({}, data=series[300:], chunks=(30,))
    parts = [
        series[:90],
        series[90:100],
        list(series[100:200]),
        series[200:300].astype(int),
        stored,
    ]
    windows = hl.windows(hl.concat(parts), 65, 7)
    assert_same(next(iter(hl.Loader(windows, len(windows)))), np.stack(by_loops(series, 65, 7)))
    for stride in 3, 64:
        assert_windows(hl.windows(Chunked([150, 250]), 65, stride), by_loops(series, 65, stride))
    with pytest.raises(ValueError, match=r"dtypes \['int32', 'uint8'\]"):
        hl.windows(hl.concat([series, series.astype(np.uint8)]), 2)[399]


@pytest.mark.parametrize(
    ("length", "stride", "episode", "most"),
    [(5, 1, None, 1.3), ([-3, 0, 4], 2, None, 1.3), (5, 1, 30, 1.3), ([-3, 0, 4], 1, 20, 1.0)],
)
def test_a_chunk_shuffle_decodes_each_chunk_about_once(length, stride, episode, most):
    source, series = Chunked([40, 0, 20] * 60), np.arange(3600, dtype=np.int32)
    ids = episode and series // episode
    windows = hl.windows(source, length, stride, episodes=ids, pad=bool(episode))
    if episode == 20:  # No window crosses from one chunk to the next.
        assert windows.chunk_edges().tolist() == np.unique(source.chunk_edges()).tolist()
    assert not source.decodes
    with hl.Loader(windows, 20, shuffle=hl.ChunkShuffle(2), num_threads=0, cache_size=1) as loader:
        found = np.concatenate([jax.tree.leaves(batch)[0] for batch in loader])
    expected = jax.tree.leaves(views.stack(by_loops(series, length, stride, ids, bool(episode))))[0]
    assert sorted(found.tolist()) == sorted(expected.tolist())
    assert source.decodes.total() <= most * 120 + 4  # The loader also reads a first record.


def test_the_edges_and_fingerprints_that_checkpoints_hold_never_change():
    source = Chunked([10] * 12)
    assert hl.windows(source, 3).chunk_edges().tolist() == [0, 40, 80, 118]
    assert hl.windows(source, [-1, 1], 2).chunk_edges().tolist() == [0, 40, 59]
    ids = np.arange(120) // 70
    assert hl.windows(source, 3, episodes=ids).chunk_edges().tolist() == [0, 40, 68, 108, 116]
    found = hl.windows(DATA, {"state": [0, -2], "action": 4}, 2, episodes="id", pad=True)
    assert found.fingerprint() == "43cb7787ea3d61c2aa3558d2c4c316f8"


def test_an_order_that_would_decode_a_large_chunk_for_each_window_is_refused():
    class Large(Chunked):
        def chunk_bytes(self):
            return np.full(len(self.chunk_sizes), 2**28)

    windows = hl.windows(hl.concat([Large([1000] * 40)] * 2), 3)
    for source in windows, {"x": windows}:
        with pytest.raises(ValueError, match="ChunkShuffle"):
            hl.Loader(source, 4, shuffle=True)


def test_episodes_are_found_from_their_own_column_alone(sources, monkeypatch):
    asked, read = [], Footer.read

    def logged(footer, group, names):
        asked.append(names)
        return read(footer, group, names)

    monkeypatch.setattr(Footer, "read", logged)
    windows = hl.windows(hl.subset(sources["Parquet"], slice(None)), 2, episodes="id")
    assert asked == [{"id"}] * 14
    assert set(windows[0]) == set(DATA)


def test_a_key_is_read_only_at_its_own_offsets():
    class Logged:
        shape, dtype = (ROWS,), IDS.dtype

        def __getitem__(self, which):
            seen.extend(np.arange(ROWS)[which].tolist())
            return IDS[which]

    seen = []
    source = hl.concat([{"image": Logged(), "unused": Logged(), "action": DATA["action"]}])
    assert set(hl.windows(source, {"image": [0], "action": 16})[5]) == {"image", "action"}
    assert seen == [5]


def test_hugging_face_decodes_only_the_images_that_a_window_holds(monkeypatch):
    import datasets

    images = [Image.new("L", (2, 2), row) for row in range(ROWS)]
    dataset = datasets.Dataset.from_dict({"image": images, "id": IDS, "action": DATA["action"]})
    decoded, decode = [], datasets.Image.decode_example

    def logged(*args, **options):
        decoded.append(image := decode(*args, **options))
        return image

    monkeypatch.setattr(datasets.Image, "decode_example", logged)
    window = hl.windows(dataset, {"image": [0], "action": 8}, episodes="id")[4]
    assert window["image"].tolist() == [[[12, 12]] * 2] and len(decoded) == 1
    assert window["action"].tolist() == list(range(112, 120))


def test_large_rows_that_a_window_leaves_out_are_held_a_few_at_a_time():
    class Frames(hl.Source):
        def __len__(self):
            return 10_000

        def read(self, indices):
            sizes.append(len(indices))
            return {"n": indices, "frame": np.broadcast_to(np.uint8(0), (len(indices), 2**20))}

    sizes = []
    with hl.Loader(hl.windows(Frames(), {"n": 2}, 2), 500, cache_size=1) as loader:
        assert next(iter(loader))["n"].ravel().tolist() == list(range(1000))
    assert max(sizes) <= 16


def test_windows_of_one_array_are_an_array_and_so_a_column():
    series = DATA["state"]
    expected = np.stack(by_loops(series, [1, -1], ids=IDS))
    for source in series, hl.concat([series[:9], series[9:]]):
        windows = hl.windows(source, [1, -1], episodes=IDS)
        assert (windows.shape, windows.dtype) == (expected.shape, expected.dtype)
        for which in slice(2, 9, 3), slice(0), np.array([-1, 4]), expected[:, 0, 0] > 9:
            assert_same(windows[which], expected[which])
        assert_same(np.asarray(windows), expected)
        pair = windows, np.arange(len(windows), dtype=np.int32)
        assert_same(next(iter(hl.Loader(pair, len(windows)))), (expected, pair[1]))
    with pytest.raises(TypeError, match=r"column \['x'\] is windows of several arrays"):
        hl.Loader({"x": hl.windows(series, 2, pad=True)}, 2)


def test_masks_nulls_and_text_spoil_only_the_windows_that_hold_them():
    masked = np.ma.masked_equal(np.arange(8), 5)
    windows = hl.windows(hl.concat([masked[:4], masked[4:]]), [0, 2])
    assert [np.ma.filled(x, -1).tolist() for x in windows][2:5] == [[2, 4], [3, -1], [4, 6]]

    table = pa.table(
        {"n": [0, 1, None, 3, 4], "ids": [[1], [2], [3], [4], [5, 6]], "s": [*"abcde"]}
    )
    found = hl.windows(table, {"n": 2, "ids": 2, "s": [1]}).__getitems__(range(4))
    assert [x["n"].dtype == object for x in found] == [False, True, True, False]
    assert found[0]["ids"].tolist() == [[1], [2]] and found[3]["ids"][1].tolist() == [5, 6]
    assert [x["s"].tolist() for x in found] == [["b"], ["c"], ["d"], ["e"]]
    with pytest.raises(hl.RecordError, match=r"record 1 .*window at row 1.*None"):
        list(hl.Loader(hl.windows(table, {"n": 2}), 4))
    with pytest.raises(hl.RecordError, match="16777217"):
        hl.Loader(hl.windows([{"x": 0.5}, {"x": 2**24 + 1}], 2), 1)


def test_records_with_fields_keep_them():
    @dataclasses.dataclass
    class Step:
        x: int

    assert hl.windows([Step(1), Step(2), Step(3)], 2)[1].x.tolist() == [2, 3]
    x, y = hl.windows([(np.full(2, n), n) for n in range(3)], 2)[1]
    assert (x.tolist(), y.tolist()) == ([[1, 1], [2, 2]], [1, 2])


def test_a_bad_row_fails_only_the_windows_that_hold_it():
    windows = hl.windows(Numbers(12, failing(5)), 3)
    with pytest.raises(hl.RecordError, match=r"record 3 \(in the window at row 3\).*bad disk"):
        list(hl.Loader(windows, 5))
    with pytest.warns(UserWarning, match="bad disk"):
        ((batch, mask),) = hl.Loader(windows, 10, on_error="skip").iterate(steps=1)
    assert batch[mask, 0].tolist() == [0, 1, 2, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": []}, "length has no offsets"),
        ({"length": {}}, "length is an empty dict"),
        ({"length": {"state": range(0)}}, r"length\['state'\] has no offsets"),
        ({"length": [0, 1.5]}, "each offset in length must be an integer"),
        ({"length": {0, 1}}, "length must be a count, or a list"),
        ({"length": 2.0}, "length must be an integer"),
        ({"length": {"state": -1}}, r"length\['state'\] must be from 1"),
        ({"length": {"actions": 2}}, "length names the key 'actions', .*'action'"),
        ({"length": [-9, 8], "episodes": IDS}, "17 rows of the longest episode, .* needs 18"),
        ({"length": 2**30, "pad": True}, "length must be from 1 to the limit"),
        ({"length": range(0, 2**40, 2)}, "length has 549755813888 offsets, past the limit"),
        ({"stride": 0}, "stride must be"),
        ({"pad": "edge"}, "pad must be True or False"),
        ({"episodes": "run"}, "episodes names the key 'run'"),
        ({"episodes": IDS[1:]}, "episodes has 39 ids, but the source has 40 rows"),
        ({"episodes": "state"}, r"episodes must have one .* shape \(2,\)"),
        ({"episodes": np.where(IDS == 9, np.nan, IDS)}, "episodes has a null in row 11"),
        ({"episodes": [None, *IDS[1:].tolist()]}, "episodes has a null in row 0"),
        ({"episodes": True}, "episodes must be an array"),
        ({"array": IDS, "episodes": "id"}, "episodes names the key 'id', but .* no keys"),
        ({"array": lambda: iter([1])}, "the source of hl.windows has no length"),
        ({"array": IDS[:0], "pad": True}, "the source of hl.windows is empty"),
    ],
)
def test_bad_options_are_named_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hl.windows(**{"array": DATA, "length": 2} | options)


def test_split_refuses_just_the_windows_that_share_rows():
    def is_refused(*args, **options):
        try:
            hl.split(hl.windows(hl.concat([DATA]), *args, **options), [0.5, 0.5])
        except ValueError as error:
            return "windows that overlap" in str(error)
        return False

    assert is_refused([-6, 0, 24]) and is_refused({"state": [-1, 0], "action": [1]})
    assert is_refused(3, episodes="id", pad=True) and is_refused([0, 2, 4], 2)
    assert not is_refused([0, 5], 2) and not is_refused(4, 3, episodes="id", pad=True)
    assert not is_refused(8, episodes=np.arange(ROWS) // 8)  # One window for each episode.


def test_split_refuses_overlapping_windows_that_come_through_different_parts():
    windows = hl.windows(np.arange(20), 3)
    even, odd = (hl.subset(windows, slice(start, None, 2)) for start in (0, 1))
    assert [len(part) for part in hl.split(even, [5, 4])] == [5, 4]
    with pytest.raises(ValueError, match="windows that overlap"):
        hl.split(hl.concat([even, odd]), [0.5, 0.5])


def test_windows_of_a_random_split_are_refused_since_they_would_skip_rows():
    part = hl.split(DATA, [0.5, 0.5])[0]
    for source in part, hl.mapped(hl.concat([DATA, hl.subset(part, slice(9))]), dict):
        with pytest.raises(ValueError, match=r"a part of hl\.split, .* would skip rows"):
            hl.windows(source, {"state": [0], "action": [1]}, episodes="id")
    assert len(hl.windows(part, 1)) == 20
    assert len(hl.windows(hl.subset(DATA, part.indices), 2)) == 19
    assert len(hl.windows(hl.split(DATA, [ROWS, 0])[0], 2)) == ROWS - 1
    documents = hl.split([[1, 2]] * 8, [4, 4])[0]
    assert len(hl.windows(hl.pack(documents, 2), 2)) == 3


def test_a_window_crosses_from_pythons_values_to_numpys():
    columns = {"x": np.float32([[4, 5], [6, 7]]), "y": np.float32([2, 3]), "n": np.int32([2, 3])}
    records = [{"x": [2.0 * i, 2.0 * i + 1], "y": float(i), "n": i} for i in range(2)]
    batch = next(iter(hl.Loader(hl.windows(hl.concat([records, columns]), 2), 3)))
    rows = np.int32([[0, 1], [1, 2], [2, 3]])
    expected = {"x": np.float32(2 * rows[..., None] + [0, 1]), "y": np.float32(rows), "n": rows}
    assert_same(batch, expected)


def test_a_list_of_bytes_keeps_the_zeros_at_their_ends():
    frames = [b"a\0", b"bc\0\0", b"\0"]
    assert hl.windows(frames, 2)[:].tolist() == [frames[:2], frames[1:]]


def test_indices_that_would_give_other_windows_than_numpy_does_are_refused():
    windows = hl.windows(array=np.arange(9), length=2, stride=1)
    for which in [True, False], [1.5]:
        with pytest.raises(IndexError, match="one boolean for each of the 8 windows"):
            windows[which]
    with pytest.raises(IndexError, match="windows take one index"):
        windows[3, 1]  # It must not give the windows 3 and 1.
    assert windows[[]].shape == (0, 2)
