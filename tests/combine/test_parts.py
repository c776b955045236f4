"""concat, subset, split and mapped."""

import pickle

import grain
import numpy as np
import pyarrow as pa
import pytest
import zarr

import hybrid_loader as hl
from hybrid_loader._sources.results import as_columns
from tests import reference, views
from tests.helpers import Numbers, columns, failing, records

DATA = columns(30)


def rows(start, stop):
    return {name: column[start:stop] for name, column in DATA.items()}


@pytest.mark.parametrize("kind", ["columns", "records"])
def test_nested_sources_give_the_records_that_numpy_would(kind):
    last = rows(11, 30) | {"id": DATA["id"][11:].astype(np.int64)}
    parts = [rows(0, 4), rows(0, 0), hl.concat([rows(4, 11)]), last]
    whole = hl.concat(parts if kind == "columns" else [*parts[:3], records(last)])
    assert isinstance(whole.read(np.arange(11)), dict)
    mask, picks = np.arange(30) % 3 > 0, [7, 0, 19, 7, 3, 12, 15, 1, 2]
    source = hl.subset(hl.subset(hl.subset(whole, mask), picks), slice(None, 0, -1))
    expected = {name: column[mask][picks][:0:-1] for name, column in DATA.items()}
    found = views.iterator(hl.Loader(source, 3, shuffle=True), 6)
    views.assert_same(found, reference.batches(expected, 3, 6, shuffle=True))
    assert [x["id"] for x in grain.MapDataset.source(source)] == expected["id"].tolist()


def test_parts_of_two_widths_are_joined_in_bulk_and_keep_their_dtypes_for_transforms():
    source = hl.concat([np.arange(5, dtype=np.int32), np.arange(5, 10)])
    assert as_columns(source.read(np.array([7, 0, 9])), 3).tolist() == [7, 0, 9]
    expected = reference.batches(np.arange(10, dtype=np.int32), 4, 3, shuffle=True)
    views.assert_same(views.iterator(hl.Loader(source, 4, shuffle=True), 3), expected)
    for wrapped in source, hl.concat([source, []]), hl.concat(hl.split(source, [10, 0])):
        (widths,) = hl.Loader(wrapped, 10, transforms=[lambda x: x.itemsize])
        assert widths.tolist() == [4] * 5 + [8] * 5


def test_mapped_gets_a_copy_and_its_error_is_its_records():
    def spoil(record):
        record["x"] += 1
        return 1 // (int(record["id"]) - 5), record["x"]

    listed = records(columns(30))
    loader = hl.Loader(hl.mapped(listed, spoil), 5)
    np.testing.assert_array_equal(next(iter(loader))[1], DATA["x"][:5] + 1)
    with pytest.raises(hl.RecordError, match="record 5 raised ZeroDivisionError"):
        list(loader)
    np.testing.assert_array_equal([x["x"] for x in listed], DATA["x"])


def test_splits_are_disjoint_cover_and_keep_storage_order():
    rng = np.random.default_rng(0)
    for seed in range(30):
        size = int(rng.integers(30, 300))
        fractions = rng.dirichlet([20] * rng.integers(1, 5))
        parts = [list(x) for x in hl.split(range(size), fractions, seed=seed)]
        assert sorted(x for part in parts for x in part) == list(range(size))
        assert all(part == sorted(part) for part in parts)
        assert (abs(np.array(list(map(len, parts))) - fractions * size) < 1).all()
        assert [list(x) for x in hl.split(range(size), map(len, parts), seed=seed)] == parts
    first, other = (hl.split(range(1000), [500, 500], seed=seed)[0].indices for seed in (0, 1))
    assert 200 < len(np.intersect1d(first, other)) < 300 and 200 < (first < 500).sum() < 300


def test_they_keep_the_chunks_of_their_parts():
    chunked = zarr.create_array({}, data=np.arange(60), chunks=(10,))
    source = hl.subset(hl.mapped(hl.concat([chunked, np.arange(60, 80)]), int), slice(0, 80, 2))
    order = reference.by_chunks(0, 0, range(0, 41, 5), 2, 4)
    found = views.iterator(hl.Loader(source, 4, shuffle=hl.ChunkShuffle(2)), 10)[0]
    assert found.ravel().tolist() == [2 * x for x in order]
    with pytest.raises(ValueError, match="only if its indices are sorted"):
        hl.Loader(hl.subset(chunked, np.arange(60) * 11 % 60), 4, shuffle=hl.ChunkShuffle())


def test_a_bad_record_is_named_in_its_part():
    source = hl.concat({"good": Numbers(4), "bad": Numbers(4, failing(2))})
    with pytest.raises(hl.RecordError, match=r"record 6 \(in record 2 of part 'bad'\)"):
        list(hl.Loader(source, 2))


@pytest.mark.parametrize("other", [np.zeros((2, 3)), [{"a": 1}], np.zeros(2, np.float32), ["a"]])
def test_a_part_of_another_form_is_refused_at_construction(other):
    source = hl.concat([np.arange(3), hl.concat([np.arange(2), other])])
    for wrapped in source, hl.subset(source, [0, 5]), hl.mix([source], [1]):
        with pytest.raises(ValueError, match=r"part 1 of part 1 .*differs in form"):
            hl.Loader(wrapped, 2)
    assert len(hl.Loader(source, 2, transforms=[lambda record: 0])) >= 3


def test_a_null_in_the_first_record_is_blamed_on_that_record_alone():
    table = pa.table({"a": [0, None, 2, 3]})
    for source in hl.subset(table, [1, 2, 3]), hl.concat([table[1:3], table[3:]]):
        loader = hl.Loader(source, 1, sampler=lambda rng, epoch: [[2], [1], [0]])
        batches = iter(loader)
        assert [next(batches)["a"].tolist() for _ in range(2)] == [[3], [2]]
        with pytest.raises(hl.RecordError, match=r"record 0 .* is None"):
            next(batches)


def test_a_file_pickles_by_its_path_inside_them(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100_000))
    data = pickle.dumps(
        hl.subset(hl.concat([np.load(tmp_path / "a.npy", "r")] * 2), slice(5, None))
    )
    assert len(data) < 5000 and pickle.loads(data)[100_000] == 5


def test_a_checkpoint_of_another_subset_is_refused_by_name():
    first, second = hl.split(range(8), [4, 4])
    saved = hl.Loader(first, 2).iterate().get_state()
    assert hl.Loader(hl.split(range(8), [0.5, 0.5])[0], 2).load_state(saved).step == 0
    for other in second, range(4):
        with pytest.raises(ValueError, match="another order: subset was"):
            hl.Loader(other, 2).load_state(saved)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hl.subset([1, 2], [2]), "index 2 of hl.subset is out of range"),
        (lambda: hl.subset([1, 2], [-1]), "index -1 of hl.subset is out of range"),
        (lambda: hl.subset([1, 2], range(3)), "index 2 of hl.subset is out of range"),
        (lambda: hl.subset([1, 2], [True]), "mask of hl.subset has 1 values"),
        (lambda: hl.subset([1, 2], [0.5]), "integers or booleans"),
        (lambda: hl.split(range(9), [4, 4]), "sum to 8"),
        (lambda: hl.split(range(9), [0.5, 0.4]), "sum to 0.9"),
        (lambda: hl.split(range(9), [1.5, -0.5]), r"sizes\[1\] is -0.5"),
        (lambda: hl.split(Numbers(2**31), [0.5, 0.5]), r"limit of 2\^31 - 1"),
        (lambda: hl.concat([]), "at least one source"),
        (lambda: hl.concat(np.zeros((2, 2))), "a list of sources"),
        (lambda: hl.concat([[1], grain.MapDataset.range(2).repeat()]), "part 1 .* has no length"),
        (lambda: hl.mapped([1], None), "needs a function"),
    ],
)
def test_bad_input_is_refused_at_once(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "remainder": "wrap"}, {"replace": True}])
def test_indices_name_the_records_of_a_step_and_read_nothing(options):
    source = Numbers(10)
    loader = hl.Loader(source, 4, seed=3, **options)
    found = np.stack([loader.indices(step) for step in range(7)])
    np.testing.assert_array_equal(
        found, reference.indices(10, 4, 7, seed=3, **options), strict=True
    )
    assert source.reads == [0]
