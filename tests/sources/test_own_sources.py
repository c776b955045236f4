"""A user's own formats, on `hl.Source` and `hl.ChunkedSource`."""

import collections
import dataclasses
import pickle

import grain
import jax
import numpy as np
import pyarrow as pa
import pytest

import hybrid_loader as hl
from tests import reference, views
from tests.views import assert_same

SIZES = [5, 9, 0, 4, 6]
EDGES = np.cumsum([0, *SIZES])
ROWS = np.arange(1, 73, dtype=np.int32).reshape(24, 3)


def in_buffer(source, rows):
    """The rows, in the one buffer that the source fills on each read."""
    buffer = vars(source).setdefault("buffer", np.zeros((2**14, 3), np.int32))
    buffer[: len(rows)] = rows
    return buffer[: len(rows)]


def one_at_a_time(source, rows):
    record = {"x": np.zeros(3, np.int32)}
    for row in rows:
        record["x"] += row
        yield record
        record["x"] *= 0


FORMS = {
    "dict": lambda source, rows: {"x": rows},
    "list": lambda source, rows: [{"x": row} for row in rows],
    "generator": lambda source, rows: ({"x": row} for row in rows),
    "dict of lists": lambda source, rows: {"x": list(rows)},
    "Arrow": lambda source, rows: pa.table({"x": list(rows)}),
    "reused columns": lambda source, rows: {"x": in_buffer(source, rows)},
    "reused list": lambda source, rows: [{"x": row} for row in in_buffer(source, rows)],
    "reused record": one_at_a_time,
}


class Bulk(hl.Source):
    """Rows of three integers in one file."""

    def __init__(self, folder, form=FORMS["dict"]):
        self.path, self.form = folder / "rows.bin", form

    def __len__(self):
        return self.path.stat().st_size // 12

    def read(self, indices):
        assert indices.dtype == np.int64 and indices.ndim == 1 and len(indices)
        rows = np.memmap(self.path, np.int32, "r", shape=(len(self), 3))
        return self.form(self, np.array(rows[indices]))

    def file_of(self, index):
        return str(self.path)


class Chunked(hl.ChunkedSource):
    """The same rows, with a file for each chunk."""

    def __init__(self, folder, form=FORMS["dict"]):
        self.paths, self.form = sorted(folder.glob("*.npy")), form
        self.chunk_sizes = [len(np.load(path)) for path in self.paths]
        self.decoded = []

    def read_chunk(self, number):
        self.decoded.append(number)
        return self.form(self, np.load(self.paths[number]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    ROWS.tofile(folder / "rows.bin")
    for number, rows in enumerate(np.split(ROWS, EDGES[1:-1])):
        np.save(folder / f"{number}.npy", rows)
    return folder


@pytest.fixture(params=[Bulk, Chunked])
def kind(request):
    return request.param


@pytest.fixture(params=FORMS)
def source(request, kind, folder):
    return kind(folder, FORMS[request.param])


def epoch(source, batch_size=4, **options):
    with hl.Loader(source, batch_size, **options) as loader:
        return jax.tree.map(lambda *batches: np.concatenate(batches), *loader)


def spoil(record):
    record["x"] *= -1
    return record


def test_both_views_give_the_records(source):
    expected = reference.batches({"x": ROWS}, 4, 13, shuffle=True)
    with hl.Loader(source, 4, shuffle=True) as loader:
        for view in views.iterator, views.scan:
            assert_same(view(loader, 13), expected)


def test_a_chunk_shuffle_follows_the_chunks_or_a_size(source):
    size = 6 if isinstance(source, Bulk) else None
    order = reference.by_chunks(0, 0, range(0, 25, 6) if size else np.unique(EDGES).tolist(), 2, 4)
    assert_same(epoch(source, shuffle=hl.ChunkShuffle(2, size=size)), {"x": ROWS[order]})


def test_transforms_and_collate_cannot_change_the_source(source):
    def collate(records):
        return {"x": np.stack([spoil(record)["x"] for record in records])}

    for options in (
        {"transforms": [spoil]},
        {"transforms": [hl.BatchMap(spoil)]},
        {"collate": collate},
    ):
        with hl.Loader(source, 24, **options) as loader:
            assert_same([*loader, *loader], [{"x": -ROWS}] * 2)
    assert_same([spoil(source[3]), spoil(source[3])], [{"x": -ROWS[3]}] * 2)


def test_it_works_under_subset_concat_mapped_and_mix(source):
    picks = [7, 23, 7, 0, 15]
    parts = [hl.subset(source, picks), source, hl.mapped(source, spoil)]
    rows = np.concatenate([ROWS[picks], ROWS, -ROWS])
    for combined in hl.concat(parts), hl.concat(parts[:2]), hl.mix(parts, [1, 2, 2]):
        with hl.Loader(combined, 8, shuffle=True) as loader:
            indices = np.stack([loader.indices(step) for step in range(3)])
            assert_same(views.iterator(loader, 3)[0], {"x": rows[indices]})


def test_it_can_be_packed(source):
    found = epoch(hl.pack(source, 8, method="concat"), 2)
    assert_same(found["x"], ROWS.reshape(9, 8))


def test_it_is_a_grain_source_that_pickles_small(kind, folder):
    source = kind(folder, as_columns)
    assert_same(source[-1], {"x": ROWS[-1]})
    data = pickle.dumps(source)
    dataset = grain.MapDataset.source(pickle.loads(data)).batch(24)
    assert_same(dataset[0], {"x": ROWS})
    assert len(data) < 1500 and repr(source) == f"{kind.__name__}(24 records)"
    with pytest.raises(IndexError):
        source[24]


def as_columns(source, rows):
    return {"x": rows}


@pytest.mark.slow
def test_every_form_works_in_workers(folder):
    sources = [kind(folder, form) for kind in (Bulk, Chunked) for form in FORMS.values()]
    rows = np.concatenate([ROWS] * len(sources))
    with hl.Loader(hl.concat(sources), 8, shuffle=hl.ChunkShuffle(4), num_workers=2) as loader:
        indices = np.stack([loader.indices(step) for step in range(len(loader))])
        for view in views.iterator, views.scan:
            assert_same(view(loader, len(loader))[0], {"x": rows[indices]})


@pytest.mark.parametrize("form", [lambda rows: rows, lambda rows: (rows[:, 0], {"y": rows})])
def test_columns_may_be_an_array_or_a_tuple(kind, folder, form):
    source = kind(folder, lambda _, rows: form(rows))
    assert_same(epoch(source), form(ROWS))
    assert_same(epoch(source, transforms=[lambda record: record]), form(ROWS))


@pytest.mark.parametrize("mapped", [False, True])
def test_a_view_of_the_sources_own_data_is_never_written_or_handed_out(tmp_path, mapped):
    class Viewing(hl.Source):
        def __len__(self):
            return len(data)

        def read(self, indices):
            is_run = (np.diff(indices) == 1).all()
            return {"x": data[indices[0] : indices[-1] + 1] if is_run else data[indices]}

    data = np.ones((64, 2**15), np.int32)  # A batch is past the size at which a view is kept.
    if mapped:
        data.tofile(tmp_path / "data")
        data = np.memmap(tmp_path / "data", np.int32, "r+", shape=data.shape)
    for transforms in [], [spoil], [hl.BatchMap(spoil)]:
        with hl.Loader(Viewing(), 64, transforms=transforms, num_threads=0) as loader:
            assert not np.shares_memory(next(iter(loader))["x"], data)
    assert (data == 1).all()


def refusing(form, error=ValueError):
    """The read of the row that starts with 22, which is record 7, raises."""

    def read(source, rows):
        if 22 in rows[:, 0]:
            raise error("torn row")
        return form(source, rows)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_a_read_that_raises_is_blamed_on_its_record_or_skipped(kind, folder, form):
    source, taken = kind(folder, refusing(FORMS[form])), []
    bad = [7] if kind is Bulk else range(5, 14)
    with hl.Loader(source, 2) as loader, pytest.raises(hl.RecordError, match="torn row") as caught:
        taken.extend(loader)
    assert (caught.value.index, len(taken)) == (bad[0], bad[0] // 2)
    assert caught.value.file == (str(source.path) if kind is Bulk else None)
    with pytest.warns(UserWarning, match="torn row"):
        assert_same(epoch(source, 12, on_error="skip"), {"x": np.delete(ROWS, bad, 0)})


@pytest.mark.parametrize("error", [hl.StorageError, MemoryError])
def test_a_failed_storage_or_machine_is_never_skipped(kind, folder, error):
    source = kind(folder, refusing(FORMS["dict"], error))
    for wrapped in (
        source,
        hl.concat([source, source]),
        hl.subset(source, slice(7, None)),  # The constructor meets it.
        hl.pack(source, 6, lengths=[3] * 24),
    ):
        with pytest.raises(error, match="torn row") as caught:
            epoch(wrapped, on_error="skip")
        assert isinstance(caught.value, hl.RecordError) == (error is hl.StorageError)


def test_a_chunk_whose_file_has_gone_is_never_skipped(tmp_path):
    class Files(hl.ChunkedSource):
        def read_chunk(self, number):
            return np.load(tmp_path / f"{number}.npy")

    with pytest.raises(ValueError, match=r"Files\.chunk_sizes must be a list"):
        len(Files())
    Files.chunk_sizes = [4, 4]
    np.save(tmp_path / "0.npy", np.arange(4))
    with pytest.raises(hl.StorageError, match=r"could not read .*1\.npy"):
        list(hl.Loader(Files(), 2, on_error="skip"))


@pytest.mark.parametrize("form", ["dict", "list", "generator"])
@pytest.mark.parametrize(
    "change",
    [lambda rows: rows[rows[:, 0] != 22], lambda rows: rows.repeat(1 + (rows[:, 0] == 22), 0)],
    ids=["too few", "too many"],
)
def test_a_wrong_count_is_an_error_that_shifts_no_record(kind, folder, form, change):
    source, taken = kind(folder, lambda source, rows: FORMS[form](source, change(rows))), []
    message = "were asked for" if kind is Bulk else r"chunk_sizes\[1\] is 9"
    with (
        hl.Loader(source, 3, on_error="skip") as loader,
        pytest.raises(hl.RecordError, match=message),
    ):
        taken.extend(batch["x"] for batch in loader)
    assert_same(taken, list(ROWS.reshape(8, 3, 3)[: len(taken)]))


def test_a_generator_that_leaves_a_record_out_shifts_no_batch_of_a_block(folder):
    source = Bulk(folder, lambda _, rows: (row for row in rows if row[0] != 22))
    with hl.Loader(source, 3, cache_size=8) as loader, pytest.raises(Exception, match="asked for"):
        state = loader.init_state()
        for expected in ROWS.reshape(8, 3, 3):
            batch, _, state = loader.next(state)
            assert_same(np.asarray(batch), expected)


@pytest.mark.parametrize("result", [None, 7, {"x": 7}, "text"])
def test_what_is_neither_records_nor_columns_is_refused_at_once(kind, folder, result):
    with pytest.raises(hl.RecordError, match="must return a list of records, or columns"):
        hl.Loader(kind(folder, lambda *_: result), 4)


@pytest.mark.parametrize("sizes", [[2, -1], [2.5], 7, [[1, 2]]])
def test_bad_chunk_sizes_are_refused_at_once(folder, sizes):
    source = Chunked(folder)
    source.chunk_sizes = sizes
    with pytest.raises(ValueError, match=r"Chunked\.chunk_sizes must be a list"):
        hl.Loader(source, 4)


def test_chunks_of_different_forms_keep_their_own_dtypes(folder):
    def form(_, rows):
        return {"x": rows.astype(np.int64)} if len(rows) == 9 else {"x": rows}

    records = Chunked(folder, form).__getitems__([0, 6, 23, 5])
    assert [x["x"].dtype for x in records] == [np.int32, np.int64, np.int32, np.int64]
    assert_same(epoch(Chunked(folder, form)), {"x": ROWS})


def test_a_chunk_is_decoded_once_while_it_fits_and_an_empty_one_never(folder):
    source = Chunked(folder)
    with hl.Loader(source, 4, shuffle=True, num_threads=3) as loader:
        views.iterator(loader, 30)
    assert collections.Counter(source.decoded) == dict.fromkeys([0, 1, 3, 4], 1)


def test_a_subclass_may_use_any_other_name_or_be_a_frozen_dataclass(kind, folder):
    source = kind(folder)
    names = "num_records in_memory is_in_memory is_endless filters has_filter decodes_chunks "
    names += "sources parts digest records chunks _chunks edges _edges cache _cache shape dtype "
    names += "columns to_numpy needs_whole_batches describe _source _length"
    vars(source).update(dict.fromkeys(names.split(), "taken"))
    shuffle = hl.ChunkShuffle(2, size=None if kind is Chunked else 4)
    for wrapped in source, hl.concat([source]), hl.subset(source, slice(None)):
        assert_same(np.sort(epoch(wrapped, shuffle=shuffle)["x"], 0), ROWS)

    @dataclasses.dataclass(frozen=True)
    class Frozen(hl.ChunkedSource):
        chunk_sizes: list[int]

        def read_chunk(self, number):
            return [number] * self.chunk_sizes[number]

    assert epoch(Frozen([2, 1])).tolist() == [0, 0, 1]


def test_the_optional_methods_are_used_through_the_wrappers(folder):
    class Described(Bulk):
        closed = reads = 0

        def read(self, indices):
            self.reads += len(indices)
            if 7 in indices:
                raise ValueError("torn row")
            return super().read(indices)

        def place_of(self, index):
            return f"byte {12 * index}"

        def lengths_of(self, indices):
            return np.full(len(indices), 3)

        def close(self):
            self.closed += 1

    source = Described(folder)
    assert len(hl.pack(hl.subset(source, slice(20)), 6)) == 10 and source.reads == 1
    with pytest.raises(hl.RecordError, match=r"record 6 \(in .*rows.bin, byte 84\)"):
        epoch(hl.subset(source, slice(1, None)))
    assert source.closed


def test_pack_loses_no_record_whose_length_the_source_gives_as_zero():
    class Careless(hl.Source):
        def __len__(self):
            return 6

        def read(self, indices):
            return [np.arange(3) for _ in indices]

        def lengths_of(self, indices):
            return np.where(indices == 4, 0, 3)

    with pytest.raises(hl.RecordError, match=r"record 4.* has the length 3, but .* say 0"):
        list(hl.Loader(hl.pack(Careless(), 6), 2))


def test_a_fingerprint_passes_through_the_wrappers(folder):
    def prints(text):
        source = Bulk(folder)
        source.fingerprint = lambda: text
        wrapped = [
            hl.subset(source, [1, 2]),
            hl.subset(source, [1, 3]),
            hl.mapped(source, spoil),
            hl.concat([source, {"x": ROWS}]),
            hl.concat([{"x": ROWS}, source]),
            hl.pack(source, 6),
            hl.pack(source, 9),
        ]
        return [x.fingerprint() for x in wrapped]

    assert [x is None for x in prints(None)] == [True] * 3 + [False] * 2 + [True] * 2
    assert prints("a")[2] == "a"
    assert prints("a") == prints("a") and len({*prints("a"), *prints("b")} - {None}) == 14
