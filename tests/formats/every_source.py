"""One small source of each kind, with its records as the format's own library reads them.

As a script, it is one of two processes that report their rows of each.
"""

import dataclasses
import gzip
import io
import json
import sys
import tarfile
from pathlib import Path

import datasets
import h5py
import jax
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset
import xarray
import zarr
from array_record.python.array_record_data_source import ArrayRecordDataSource
from PIL import Image

import hybrid_loader as hl
from hybrid_loader._formats.parquet_files import Footer
from tests import views
from tests.formats.megatron_files import write_pair
from tests.helpers import write_array_record

SIZE, STEPS = 32, 8
IDS = np.arange(SIZE, dtype=np.int32)
X = np.random.default_rng(0).integers(0, 256, (SIZE, 3), np.uint8)
TABLE = pa.table({"id": IDS, "x": list(X.astype(np.int32))})


@dataclasses.dataclass
class Point:
    id: int
    x: np.ndarray


def write(folder):
    for name in "parquet", "lines", "tars", "records", "images/a", "images/b":
        (folder / name).mkdir(parents=True)
    for half, rows in enumerate([range(16), range(16, SIZE)]):
        table = TABLE.take(list(rows))
        pq.write_table(table, folder / f"parquet/{half}.parquet", row_group_size=4)
        text = "".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode()
        name, data = ("1.jsonl.gz", gzip.compress(text)) if half else ("0.jsonl", text)
        (folder / "lines" / name).write_bytes(data)
        write_array_record(folder / f"records/{half}.array_record", [X[x].tobytes() for x in rows])
        write_pair(folder / f"megatron_{half}", [[X[row, :1], X[row, 1:]] for row in rows])
        with tarfile.open(folder / f"tars/{half}.tar", "w") as tar:
            for row in rows:
                member = tarfile.TarInfo(f"{row:03}.x")
                member.size = 3
                tar.addfile(member, io.BytesIO(X[row].tobytes()))
        for row in rows:
            Image.fromarray(X[row][None, None]).save(folder / f"images/{'ab'[half]}/{row:03}.png")
    zarr.create_array(folder / "x.zarr", data=X, chunks=(4, 3))
    group = zarr.create_group(folder / "xarray.zarr")
    group.create_array("x", data=X, chunks=(4, 3), dimension_names=["time", "channel"])
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=np.r_[X, X[:1]], chunks=(4, 3), compression="gzip")
    datasets.Dataset(TABLE).save_to_disk(folder / "hugging_face")
    return folder


def arrays(rows):
    return [{key: np.array(value, np.int32) for key, value in row.items()} for row in rows]


def decode(record):
    """Bytes have no place on a device."""
    if isinstance(record, bytes):
        return np.frombuffer(record, np.uint8)
    if "image" in record:
        return np.asarray(Image.open(io.BytesIO(record["image"])))[0, 0], record["label"]
    return np.frombuffer(record["x"], np.uint8), np.int32(record["__key__"])


def parquet(folder):
    return hl.parquet(folder / "parquet"), arrays(pq.read_table(folder / "parquet").to_pylist())


def json_lines(folder):
    first, second = (path.read_bytes() for path in sorted((folder / "lines").iterdir()))
    lines = (first + gzip.decompress(second)).splitlines()
    return hl.json_lines(folder / "lines"), arrays(map(json.loads, lines))


def tar_shards(folder):
    samples = webdataset.WebDataset(str(folder / "tars/{0..1}.tar"), shardshuffle=False)
    return hl.mapped(hl.tar_shards(folder / "tars"), decode), list(map(decode, samples))


def array_records(folder):
    theirs = ArrayRecordDataSource(sorted(map(str, (folder / "records").iterdir())))
    source = hl.mapped(hl.array_records(folder / "records"), decode)
    return source, [decode(theirs[index]) for index in range(SIZE)]


def image_folder(folder):
    paths = sorted(folder.glob("images/*/*.png"))
    records = [(np.asarray(Image.open(x))[0, 0], np.int32(x.parent.name == "b")) for x in paths]
    return hl.mapped(hl.image_folder(folder / "images"), decode), records


def hugging_face(folder):
    dataset = datasets.load_from_disk(folder / "hugging_face").shuffle(0, keep_in_memory=True)
    return dataset, arrays(dataset)


def in_zarr(folder):
    array = zarr.open_array(folder / "x.zarr", mode="r")
    return array, list(array[:])


def hdf5_windows(folder):
    array = h5py.File(folder / "x.h5")["x"]
    return hl.windows(array, 2), [array[start : start + 2] for start in range(SIZE)]


def episode_windows(folder):
    windows = hl.windows(
        hl.parquet(folder / "parquet"), {"x": [-1, 0]}, episodes=IDS // 5, pad=True
    )
    rows = [[row - bool(row % 5), row] for row in range(SIZE)]
    return windows, [
        ({"x": X[x].astype(np.int32)}, {"x": np.array([x[0] < x[1], True])}) for x in rows
    ]


def in_xarray(folder):
    data = xarray.open_zarr(folder / "xarray.zarr", chunks=None, consolidated=False)
    return data, [{"x": row} for row in data["x"].compute().values]


def structured(_):
    array = np.empty(SIZE, [("id", "i4"), ("x", "u1", 3)])
    array["id"], array["x"] = IDS, X
    return array, [{"id": row["id"], "x": row["x"]} for row in array]


def packed_parquet(folder):
    rows = [{"x": x, "segment_ids": [1, 1, 1], "positions": [0, 1, 2]} for x in X]
    return hl.pack(hl.parquet(folder / "parquet", columns=["x"]), 3), arrays(rows)


def megatron(folder):
    return hl.megatron(folder / "megatron_*"), list(X.astype(np.uint16))


def packed_by_key(folder):
    def as_pair(tokens):
        return {"a": tokens[:2], "b": tokens[2:], "w": tokens[0]}

    rows = [{"a": x[:2], "a_w": x[[0, 0]], "b": x[2:], "b_w": x[:1]} for x in X.astype(np.uint16)]
    added = {
        "a_segment_ids": [1, 1],
        "a_positions": [0, 1],
        "b_segment_ids": [1],
        "b_positions": [0],
    }
    source = hl.pack(hl.mapped(megatron(folder)[0], as_pair), {"a": 2, "b": 1})
    return source, [row | arrays([added])[0] for row in rows]


def prepared(folder):
    rows = [{"id": id, "x": x} for id, x in zip(IDS, X, strict=True)]
    return hl.prepare(rows, dict, folder / "prepared"), rows


def segmentation(folder):
    images = hl.image_folder(folder / "images", classes=["a", "b", "none"])
    pairs = hl.mapped(images, lambda record: {**record, "mask": [[record["label"]]]})
    records = [
        {"image": X[row][None, None], "label": np.int32(label), "mask": np.int32([[label]])}
        for label, rows in enumerate([range(16), range(16, SIZE)])
        for row in rows
    ]
    return hl.mapped(pairs, hl.DecodeImage(1, masks=["mask"])), records


def joined_splits(folder):
    source, records = parquet(folder)
    parts = hl.split(source, [0.5, 0.5])
    return hl.concat(parts), [records[index] for part in parts for index in part.indices]


def as_dict(point):
    return {"id": point.id, "x": point.x}


OURS = {
    "parquet": parquet,
    "JSON lines": json_lines,
    "tar shards": tar_shards,
    "ArrayRecord": array_records,
    "image folder": image_folder,
    "HDF5 windows": hdf5_windows,
    "episode windows": episode_windows,
    "packed": packed_parquet,
    "Megatron": megatron,
    "joined splits": joined_splits,
}
SOURCES = OURS | {
    "packed by key": packed_by_key,
    "prepared": prepared,
    "segmentation": segmentation,
    "Hugging Face": hugging_face,
    "zarr": in_zarr,
    "xarray": in_xarray,
    "Arrow": lambda _: (TABLE, arrays(TABLE.to_pylist())),
    "Polars": lambda _: (polars.from_arrow(TABLE), arrays(polars.from_arrow(TABLE).to_dicts())),
    "structured": structured,
    "dataclasses": lambda _: (
        hl.mapped(list(map(Point, IDS, X)), as_dict),
        [{"id": id, "x": x} for id, x in zip(IDS, X, strict=True)],
    ),
}


def as_numbers(record):
    """One form for the records of all the sources."""
    if isinstance(record, np.void):
        record = {name: record[name] for name in record.dtype.names}
    leaves = jax.tree.leaves(record)
    return np.resize(np.concatenate(list(map(np.ravel, leaves))), 9).astype(np.int32)


def by_chunks(source):
    has_chunks = hl.concat([source]).longest_chunk()
    return hl.ChunkShuffle(2, size=None if has_chunks else 4)


def loader(source, **options):
    return hl.Loader(source, 8, cache_size=3, **options)


def report(port, index, folder):
    address = f"127.0.0.1:{port}"
    options = {"cluster_detection_method": "deactivate", "shutdown_timeout_seconds": 30}
    sources = {name: make(Path(folder))[0] for name, make in SOURCES.items()}
    jax.distributed.initialize(address, 2, int(index), **options)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
    found = {}
    for name, source in sources.items():
        with loader(source, shuffle=by_chunks(source), sharding=rows) as made:
            batches, _ = next(made.stacks(STEPS))
        found[name] = [x.addressable_data(0).tolist() for x in jax.tree.leaves(batches)]

    found["row groups"], read = [], Footer.read

    def logged(footer, group, names):
        stored = read(footer, group, names)
        found["row groups"].append(stored["id"][0].as_py() // 4)
        return stored

    Footer.read, source = logged, sources["parquet"]
    options = {"sharding": rows, "num_threads": 0, "cache_size": 4}
    with hl.Loader(source, 8, shuffle=by_chunks(source), **options) as made:
        made.scan(views.emit, None, made.init_state())
    print(json.dumps(found))
    jax.distributed.shutdown()


if __name__ == "__main__":
    report(*sys.argv[1:])
