"""xarray over zarr and netCDF, with and without Dask, against what xarray itself decodes."""

import collections
import pickle
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import hybrid_loader as hl
from hybrid_loader._core import internals
from tests import views
from tests.views import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:numpy.ndarray size")

TIMES, CHUNK = 48, 4
STORES = "zarr", "zarr and Dask", "netCDF", "netCDF and Dask", "plain netCDF"


def weather():
    heat = np.random.default_rng(0).uniform(250, 300, (TIMES, 2, 3))
    heat[5, 1] = np.nan
    variables = {"heat": (("time", "y", "x"), heat), "n": ("time", np.arange(TIMES, dtype="i4"))}
    times = pd.date_range("2024-01-01", periods=TIMES, freq="6h")
    return xr.Dataset(variables, {"time": times, "x": [1.0, 2.0, 3.0]})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("xarray")
    packed = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 275.0, "_FillValue": -9999}
    grid = (CHUNK, 1, 3)
    weather().to_zarr(folder / "a.zarr", encoding={"heat": packed | {"chunks": grid}})
    compressed = packed | {"chunksizes": grid, "zlib": True}
    weather().to_netcdf(folder / "a.nc", encoding={"heat": compressed})
    weather().to_netcdf(folder / "plain.nc", encoding={"heat": packed})
    return folder


def opened(folder, store):
    name = "a.zarr" if "zarr" in store else "plain.nc" if "plain" in store else "a.nc"
    options = {"engine": "zarr" if "zarr" in store else "netcdf4"}
    return xr.open_dataset(folder / name, chunks={} if "Dask" in store else None, **options)


def decoded(data):
    return {
        name: x.compute().values.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        for name, x in data.data_vars.items()
    }


def assert_one_epoch(loader, expected, view=views.iterator):
    indices = np.stack([loader.indices(step) for step in range(len(loader))])
    assert sorted(indices.ravel()) == list(range(len(jax.tree.leaves(expected)[0])))
    assert_same(view(loader, len(loader))[0], jax.tree.map(lambda x: x[indices], expected))


@pytest.mark.parametrize("store", STORES)
def test_rows_and_windows_hold_what_xarray_decodes_and_load_nothing(folder, store):
    with opened(folder, store) as whole:
        data = whole.isel(time=slice(2, 46))  # So the first chunk is shorter than the others.
        expected = decoded(data)
        assert np.isnan(expected["heat"][3, 1]).all() and np.nanmin(expected["heat"]) >= 250
        for shuffle in True, hl.ChunkShuffle(2, size=4 if "plain" in store else None):
            assert_one_epoch(hl.Loader(data, 11, shuffle=shuffle), expected)
            for source, wanted in (data, expected), (data["heat"], expected["heat"]):
                for offsets in [0, 1, 2, 3, 4], [4, 0]:
                    rows = np.arange(40)[:, None] + offsets
                    loader = hl.Loader(hl.windows(source, offsets), 20, shuffle=shuffle)
                    assert_one_epoch(loader, jax.tree.map(lambda x, rows=rows: x[rows], wanted))
        assert not any(internals.is_loaded(x.variable) for x in data.data_vars.values())
        copy = pickle.loads(pickle.dumps(hl.concat([data])))
        assert copy[7]["heat"].tolist() == data["heat"][7].values.tolist()


def test_only_what_has_been_loaded_counts_as_loaded(folder):
    with opened(folder, "netCDF") as data:
        assert not internals.is_loaded(data["heat"].variable)
        assert internals.is_loaded(data["heat"].load().variable)
        assert hl.concat([data["heat"]]).chunk_edges() is None


class CountingStore(zarr.storage.WrapperStore):
    reads = collections.Counter()  # noqa: RUF012

    async def get(self, key, *args, **options):
        self.reads.update([key] if key.startswith("heat/c/") else [])
        return await super().get(key, *args, **options)


@pytest.mark.parametrize("chunks", [None, {}], ids=["alone", "Dask"])
def test_each_stored_chunk_is_read_once_and_only_when_it_is_needed(folder, chunks):
    store = CountingStore(zarr.storage.LocalStore(folder / "a.zarr", read_only=True))
    data = xr.open_zarr(store, chunks=chunks).rename(time="t")
    data = data.isel(t=slice(0 if chunks is None else 1, None))
    for options, most in ({"shuffle": True}, 26), ({"shuffle": hl.ChunkShuffle(1)}, 26):
        store.reads.clear()
        windows = hl.windows(data, {"heat": [0, 2], "n": 1})
        assert not store.reads
        list(hl.Loader(windows, 64, num_threads=0, **options))
        assert len(store.reads) == 24 and store.reads.total() <= most
    edges = hl.concat([data["heat"]]).chunk_edges()
    assert edges[:3].tolist() == ([0, 4, 8] if chunks is None else [0, 3, 7])


@pytest.mark.slow
def test_workers_read_the_files_themselves(folder):
    parts = [opened(folder, store) for store in STORES]
    windows = hl.concat([hl.windows(x, [0, 8]) for x in parts])
    rows = np.tile(np.arange(40)[:, None] + [0, 8], (len(parts), 1))
    expected = jax.tree.map(lambda x: x[rows], decoded(parts[0]))
    with hl.Loader(windows, 20, shuffle=hl.ChunkShuffle(2), num_workers=1) as loader:
        assert_one_epoch(loader, expected, views.scan)
    for data in parts:
        data.close()


def test_a_checkpoint_knows_the_variables_and_their_coordinates(folder, tmp_path):
    def loader(data):
        return hl.Loader(data, 4, shuffle=True)

    data = opened(folder, "zarr")
    saved = loader(data.isel(time=slice(24), x=0)).iterate().get_state()
    shutil.copytree(folder / "a.zarr", tmp_path / "a.zarr")
    for same in opened(tmp_path, "zarr and Dask"), weather():
        loader(same.isel(time=slice(24), x=0)).load_state(saved)
    for other in (
        data.isel(time=slice(24, None), x=0),
        data.isel(time=slice(24), x=1),
        data.isel(time=slice(24), x=0).rename(heat="cold"),
    ):
        with pytest.raises(ValueError, match="other data"):
            loader(other).load_state(saved)
    assert hl.subset(weather(), slice(9)).fingerprint() == "28947a28b1d88e5677900ea1d481c03d"


def test_every_variable_must_start_with_the_same_dimension():
    data = weather().isel(time=slice(2))  # As many times as there are rows in the mask.
    land = xr.DataArray(np.eye(2, 3, dtype=np.int32), dims=("y", "x"))
    static = xr.Dataset({"land": land, "crs": 0, **data.data_vars}).drop_vars("n")
    for source in static, {"inputs": static}, (static, np.arange(2)):
        with pytest.raises(ValueError, match=r"'y' for \['land'\]; none for \['crs'\]; 'time' for"):
            hl.Loader(source, 2)
    with pytest.raises(ValueError, match=r"'x' for \['heat'\]; 'time' for \['n', 'm'\].*transpose"):
        hl.Loader(data.transpose("x", ...).assign(m=data["n"]), 2)
    repeated = data.assign(land=land.expand_dims({"time": data.sizes["time"]}))
    assert_same(next(iter(hl.Loader(repeated, 2)))["land"], np.stack([land.values] * 2))
    for empty in xr.Dataset(), xr.Dataset({"a": 1}), xr.DataArray(1):
        with pytest.raises(ValueError, match=r"no (data variables|variable|dimensions)"):
            hl.Loader(empty, 2)


def test_windows_need_only_the_variables_that_they_name():
    data = weather().assign(land=(("y", "x"), np.eye(2, 3)), run=("time", np.arange(TIMES) // 8))
    for source in data, data.set_coords("run"):
        windows = hl.windows(source, {"n": [-1, 6]}, episodes="run")
        assert windows[:]["n"].tolist() == [[x, x + 7] for x in range(0, TIMES, 8)]
    with pytest.raises(ValueError, match=r"'x', which lies along \('x',\), but the rows .* 'time'"):
        hl.windows(data["heat"][:3], 1, episodes="x")  # It has as many labels as there are times.


def test_times_and_text_come_as_in_any_table(tmp_path):
    data = weather()[["n"]]
    names = np.array([f"run {x // 20 * 50}" for x in range(TIMES)], object)
    data = data.assign(when=data["time"], name=("time", names), age=data["time"] - data["time"][0])
    data.to_netcdf(tmp_path / "a.nc")
    with xr.open_dataset(tmp_path / "a.nc", decode_timedelta=True) as stored:
        loader = hl.Loader(stored, TIMES)
        batch = next(iter(loader))
        for name in "when", "age", "name":
            np.testing.assert_array_equal(batch[name], data[name].values)
        with pytest.raises(TypeError, match=r"\['age'\] holds timedelta64"):
            loader.init_state()
        runs = hl.windows(stored.set_coords("name")["n"], 8, 8, episodes="name")
        assert runs[:][:, 0].tolist() == [0, 8, 20, 28, 40]
    zoned = pd.date_range("2024-01-01 09:00", periods=2, tz="Asia/Tokyo")
    source = xr.Dataset.from_dataframe(pd.DataFrame({"when": zoned}))
    assert next(iter(hl.Loader(source, 2)))["when"][0] == np.datetime64("2024-01-01T00:00")


def test_a_damaged_chunk_loses_only_its_own_rows(folder, tmp_path):
    shutil.copytree(folder / "a.zarr", tmp_path / "a.zarr")
    (tmp_path / "a.zarr/heat/c/3/0/0").write_bytes(b"damaged")
    loader = hl.Loader(opened(tmp_path, "zarr"), 16, shuffle=True, on_error="skip")
    with pytest.warns(UserWarning, match="skip"):
        batches, masks = views.iterator(loader, 3)
    assert sorted(batches["n"][masks]) == [*range(12), *range(16, TIMES)]


def test_small_chunks_are_not_decoded_in_groups_that_would_not_stay_cached():
    store = CountingStore(zarr.storage.MemoryStore())
    values = np.arange(64 * 256, dtype=np.int32).reshape(64, -1)
    heat = zarr.create_array(store, name="heat", data=values, chunks=(1, 256))
    store.reads.clear()
    # Each of the two fits by itself.
    options = {"chunk_memory": values.nbytes + 4096, "num_threads": 0, "cache_size": 1}
    with pytest.warns(UserWarning, match="do not fit chunk_memory"):
        found = list(hl.Loader((heat, heat), 4, shuffle=True, **options))
    assert sorted(np.concatenate([x[1] for x in found])[:, 0]) == values[:, 0].tolist()
    assert store.reads.total() < 6 * 64
