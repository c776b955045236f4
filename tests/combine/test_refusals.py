"""What would give wrong records through the wrappers is refused, and its relatives are not."""

import enum
import pathlib

import h5py
import numpy as np
import pytest
import zarr
from PIL import Image

import hybrid_loader as hl

NESTINGS = [
    lambda x: x,
    lambda x: hl.subset(x, slice(None, None, -1)),
    lambda x: hl.subset(x, [1, 0]),
    lambda x: hl.mapped(x, lambda record: record),
    lambda x: hl.concat([hl.mapped(hl.subset(x, slice(2)), lambda record: record)]),
]


class Known(hl.Source):
    def __len__(self):
        return 4

    def read(self, indices):
        return np.ones((len(indices), 2), np.int32)

    def fingerprint(self):
        return "known"


def test_named_parts_in_another_order_are_refused_but_later_stages_may_change():
    parts, weights = {"a": np.arange(9), "b": np.arange(9, 18)}, {"a": 1, "b": 1}
    iterator = hl.Loader(hl.mix(parts, weights), 2).iterate()
    next(iterator)
    saved = iterator.get_state()
    with pytest.raises(ValueError, match="other data"):
        hl.Loader(hl.mix(dict(reversed(parts.items())), weights), 2).load_state(saved)
    staged = hl.mix(parts, weights, stages={50: {"a": 1, "b": 0}})
    assert hl.Loader(staged, 2).load_state(saved).step == 1


def test_a_fingerprint_follows_names_and_sizes_but_no_address():
    def of(key, size=1):
        return hl.concat({key: np.arange(size), "z": np.arange(3 - size)}).fingerprint()

    keys = "a", "1", 1, 0.5, b"a", ("a", 1), pathlib.Path("p"), enum.Enum("Kind", "e").e, object()
    assert len({*map(of, keys), of("a", 2)}) == len(keys) + 1
    assert (of(object()), of(np.str_("a")), of(np.int8(1))) == (of(keys[-1]), of("a"), of(1))


def test_the_fingerprints_that_checkpoints_hold_never_change():
    parts = {"a": hl.subset(Known(), [2, 1]), ("b", 1): hl.pack(Known(), 4), 3: [7]}
    assert hl.concat(parts).fingerprint() == "1896c6de697c3b62bcbcce34fbcbaf01"


@pytest.mark.parametrize("nest", NESTINGS)
def test_windows_that_share_more_than_a_row_are_not_split(nest):
    series = np.arange(100)
    shared = hl.windows(series, 6, 4)
    for source in shared, {"n": np.arange(24), "x": shared}, hl.windows(shared, 1):
        with pytest.raises(ValueError, match="Cut the series first"):
            hl.split(nest(source), [0.5, 0.5])
    for source in hl.windows(series, 5, 4), hl.subset(shared, slice(None, None, 2)):
        assert all(hl.split(nest(source), [0.5, 0.5]))


def test_packed_windows_and_windows_behind_other_parts_are_not_split():
    shared = hl.windows(np.arange(100), 4)
    for source in hl.pack(shared, 8), hl.concat([np.zeros((9, 4)), shared]):
        with pytest.raises(ValueError, match="windows that overlap"):
            hl.split(source, [0.5, 0.5])


def image_folder(folder, classes):
    for name in classes:
        (folder / classes / name).mkdir(parents=True)
        Image.new("L", (1, 1)).save(folder / classes / name / "1.png")
    return hl.image_folder(folder / classes)


@pytest.mark.parametrize("nest", NESTINGS)
def test_image_folders_in_which_a_label_means_two_classes_are_not_joined(tmp_path, nest):
    whole, start, gap = (image_folder(tmp_path, x) for x in ("abc", "ab", "ac"))
    for join in hl.concat, lambda parts: hl.mix(parts, [1, 1]):
        with pytest.raises(ValueError, match="label 1 is 'c' in part 1, but 'b' in part 0"):
            join([whole, nest(gap)])
        join([whole, nest(start)])
    renumbered = hl.mapped(gap, lambda x: x | {"label": x["label"] * 2})
    renumbered.classes = whole.classes
    assert [x["label"] for x in hl.concat([whole, renumbered])] == [0, 1, 2, 0, 2]


@pytest.mark.parametrize("key", ["scale_factor", "add_offset", "_FillValue", "missing_value"])
def test_an_array_whose_stored_numbers_are_not_its_values_is_refused(tmp_path, key):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for group in file, zarr.create_group({}):
            create = file.create_dataset if group is file else group.create_array
            array = create("x", data=np.arange(4.0))
            array.attrs.update({"scale_factor": 1, "add_offset": 0.0, "_FillValue": np.nan})
            assert next(iter(hl.Loader(array, 4))).tolist() == [0, 1, 2, 3]
            array.attrs[key] = 2
            for source in array, group, {"y": array}:
                with pytest.raises(ValueError, match=f"has {key}, .* xarray"):
                    hl.Loader(source, 2)
            with pytest.raises(ValueError, match=key):
                hl.windows(array, 2)
            with pytest.raises(ValueError, match=key):
                hl.windows(group, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [2, 3])
def test_what_xarray_writes_is_refused_only_if_it_is_encoded(tmp_path, version):
    xarray = pytest.importorskip("xarray")
    values = np.array([1, np.nan])
    data = xarray.Dataset({"plain": ("t", values), "n": ("t", [1, 2]), "filled": ("t", values)})
    data.to_zarr(tmp_path / "a", zarr_format=version, encoding={"filled": {"_FillValue": -9.0}})
    group = zarr.open_group(tmp_path / "a", mode="r")
    with pytest.raises(ValueError, match=r"column \['filled'\] has _FillValue"):
        hl.Loader(group, 2)
    decoded = xarray.open_zarr(tmp_path / "a")["filled"]
    (batch,) = hl.Loader((group["plain"], decoded, group["n"]), 2)
    np.testing.assert_array_equal(batch, [values, values, [1, 2]])


def test_a_csv_path_is_told_how_to_be_read():
    with pytest.raises(TypeError, match=r"pandas\.read_csv"):
        hl.Loader(pathlib.Path("train.csv.gz"), 2)


@pytest.mark.parametrize("kind", ["coo", "dia", "bsr", "dok"])
def test_every_sparse_format_gives_its_rows(kind):
    matrix = pytest.importorskip("scipy.sparse").coo_matrix(np.eye(3)).asformat(kind)
    np.testing.assert_array_equal(next(iter(hl.Loader({"x": matrix}, 3)))["x"], np.eye(3))
    np.testing.assert_array_equal(hl.windows(matrix, 2)[1], np.eye(3)[1:])


def test_whole_numbers_before_floats_are_packed_as_floats():
    column = {"tokens": [[1, 1], [0.5]]}
    for source in [(1, 1), [0.5]], hl.concat([[[1, 1]], [[], [0.5]]]), column:
        assert hl.pack(source, 4)[0]["tokens"].tolist() == [1, 1, 0.5, 0]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("step", [1, -1])
def test_an_integer_beside_floats_is_rounded_by_no_wrapper(size, step):
    values = [[0.5], [2**24 + 1]][::step]
    sources = [
        lambda: hl.concat([values[:1], values[1:]]),
        lambda: hl.concat([np.array(values[:1]), values[1:]]),
        lambda: hl.concat([np.array(values[:1]), np.array(values[1:])]),
        lambda: hl.mix([values[:1], values[1:]], [1, 1]),
        lambda: hl.subset({"x": values}, [0, 1]),
        lambda: hl.split(values, [1.0])[0],
        lambda: hl.pack(values, 1),
        lambda: hl.pack(hl.mapped(values, list), 2),
    ]
    for source in sources:
        with pytest.raises((ValueError, hl.RecordError), match=r"16777217|dtype"):
            list(hl.Loader(source(), size).iterate(steps=2))
