"""Loaders of each kind of source and order, for `test_released_checkpoints.py`.

The stored file follows from these definitions, so never change what a case holds. They use only
public names and no other test module, so that a released version can run them. The data is plain
arithmetic, since a library's random numbers may change with its version.
"""

import bz2
import dataclasses
import functools
import gzip
import io
import json
import lzma
import tarfile
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path

import grain
import jax
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from pytest import importorskip

import hybrid_loader as hl

SIZE = 45
IDS = np.arange(SIZE, dtype=np.int32)
WEIGHTS = IDS % 7 / 3
LENGTHS = IDS**2 % 23 % 14
"""Some documents are empty, and some are longer than a packed row."""


@dataclasses.dataclass
class Case:
    source: Callable[[Path], object]
    """Makes the source, and writes any files that it needs into the folder."""
    options: dict
    epoch: int
    """The checkpoint lies in the middle of this epoch, or in this pass of a stream."""
    is_stream: bool

    def loader(self, folder):
        options = {"batch_size": 4, "pad_value": 0, "seed": 0 if self.is_stream else 11}
        source, options = self.source(folder), options | self.options
        if callable(transforms := options.get("transforms")):  # They need an optional library.
            options["transforms"] = transforms()
        return hl.Loader(source, **options)


CASES = {}


def case(name, source, *, epoch=0, is_stream=False, **options):
    assert name not in CASES
    CASES[name] = Case(source, options, epoch, is_stream)


def unchunked(name, source, **options):
    case(f"{name}, in order", source, **options)
    case(f"{name}, shuffle", source, epoch=2, shuffle=True, **options)
    case(f"{name}, chunks of 7", source, epoch=1, shuffle=hl.ChunkShuffle(2, size=7), **options)


def chunked(name, source, **options):
    case(f"{name}, in order", source, **options)
    case(f"{name}, shuffle", source, shuffle=True, **options)
    case(f"{name}, own chunks", source, epoch=1, shuffle=hl.ChunkShuffle(2), **options)


# Taking a checkpoint, and the batches after it.


def checkpoint(case, loader):
    if case.is_stream:
        loader.epoch = case.epoch
        batches, steps = iter(loader), 9
    else:
        epoch_steps = loader.steps_per_epoch or 14
        batches, steps = loader.iterate(), case.epoch * epoch_steps + epoch_steps // 2
    for _ in range(steps):
        next(batches)
    saved = batches.get_state()
    batches.close()
    return json.loads(json.dumps(saved))


def steps_after(loader, saved):
    """Enough to pass the end of the epoch, or of the stream."""
    epoch_steps = loader.steps_per_epoch
    return epoch_steps - saved["step"] % epoch_steps + 2 if epoch_steps else 12


def as_lists(batches, masks):
    """Stacked batches, in the form in which they are stored."""
    leaves = jax.tree.leaves_with_path(batches)
    return {
        "batches": {jax.tree_util.keystr(path): np.asarray(x).tolist() for path, x in leaves},
        "masks": np.asarray(masks, int).tolist(),
    }


def stacked(taken):
    return as_lists(*jax.tree.map(lambda *leaves: np.stack(jax.device_get(leaves)), *taken))


def next_batches(loader, saved):
    batches = loader.iterate(steps=saved["step"] + steps_after(loader, saved))
    batches.set_state(saved)
    return stacked(batches)


def next_of_chains(loader, states, steps):
    take, taken = jax.jit(jax.vmap(loader.next)), []
    for _ in range(steps):
        batch, mask, states = take(states)
        taken.append((batch, mask))
    return stacked(taken), states


def checkpoint_of_chains(loader):
    keys = jax.random.wrap_key_data(np.array([[0, 1], [7, 2], [2**32 - 1, 3]], np.uint32))
    return loader.save_state(next_of_chains(loader, jax.vmap(loader.init_state)(keys), 8)[1])


# Transforms and samplers. NumPy keeps the raw bits of a generator stable, but no distribution.


def with_word(record, rng):
    return {"record": record, "word": np.int32(rng.bit_generator.random_raw() % 1000)}


def with_key(batch, mask, key):
    return {"batch": batch, "key": jax.numpy.resize(jax.random.key_data(key), len(mask))}


def uneven_batches(rng, epoch):
    return np.split((rng.bit_generator.random_raw(17) + epoch) % SIZE, [4, 5, 9, 12, 14])


WORDS = [hl.RandomMap(with_word)]
KEYS = [hl.DeviceMap(with_key)]


# Arrays and datasets.


class Squares:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return np.int32(index**2)


def array(_):
    return IDS


def resident(_):
    return jax.numpy.asarray(IDS)


def memmap(folder):
    if not (path := folder / "ids.bin").exists():
        IDS.tofile(path)
    return np.memmap(path, np.int32, "r")


def squares(_):
    return Squares()


def grain_dataset(_):
    return grain.MapDataset.range(SIZE).map(lambda number: 3 * number)


def filtered(folder):
    return grain_dataset(folder).filter(lambda number: number % 5)


unchunked("array", array)
unchunked("columns", lambda _: {"id": IDS, "pair": (IDS / 4, IDS % 3 == 0)})
unchunked("memmap", memmap)
unchunked("resident", resident)
unchunked("list", lambda _: [{"id": number, "half": number / 2} for number in range(SIZE)])
unchunked("dataset", squares)
unchunked("Grain dataset", grain_dataset)
unchunked("filtered Grain dataset", filtered)
case("endless Grain dataset", lambda folder: grain_dataset(folder).repeat(), transforms=WORDS)
case("endless filtered Grain dataset", lambda folder: filtered(folder).repeat(), epoch=3)
unchunked("windows", lambda _: hl.windows(np.arange(70), 3, stride=2))


def ready_batches(_):
    return [IDS[start : start + 4] for start in range(0, SIZE, 4)]


case("ready batches, in order", ready_batches, batch_size=None)
case("ready batches, shuffle", ready_batches, batch_size=None, shuffle=True, epoch=1)


# Tables.


def arrow_table(_):
    pa = importorskip("pyarrow")
    table = pa.table({"id": IDS})
    return pa.concat_tables([table[:10], table[10:11], table[11:]])


def write_parquet(path, table, group_rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with importorskip("pyarrow.parquet").ParquetWriter(path, table.schema) as writer:
        for rows in group_rows:
            writer.write_table(table[:rows])
            table = table[rows:]


def parquet(folder):
    if not (root := folder / "parquet").exists():
        table = arrow_table(folder)
        # Names sort as text, so 10 comes before 2.
        write_parquet(root / "10.parquet", table, [5, 0, 9, 1])
        write_parquet(root / "11.parquet", table, [0])
        write_parquet(root / "2.parquet", table[15:], [0, 3, 8, 4, 0])
        write_parquet(root / "more/0.parquet", table[30:], [6, 2, 7])
    return hl.parquet(root)


def parquet_ids(folder):
    return hl.mapped(parquet(folder), itemgetter("id"))


def partitions(folder):
    if not (root := folder / "partitions").exists():
        for place, keys in enumerate(["year=9/day=2", "year=10/day=1", "year=10/day=3"]):
            write_parquet(root / keys / "0.parquet", arrow_table(folder)[12 * place :], [4, 7])
    return hl.parquet(root)


def hugging_face(_):
    dataset = importorskip("datasets").Dataset.from_dict({"id": IDS, "rank": IDS * 7 % SIZE})
    # The sort leaves a mapping of indices that does not depend on the shuffle's generator.
    return dataset.shuffle(0).sort("rank").select(range(3, 40)).select_columns("id")


chunked("Parquet", parquet)
chunked("partitions", partitions)
unchunked("Arrow", arrow_table)
unchunked("pandas", lambda _: importorskip("pandas").DataFrame({"id": IDS}, index=IDS[::-1]))
unchunked("Polars", lambda _: importorskip("polars").DataFrame({"id": IDS}))
unchunked("structured array", lambda _: IDS.astype([("id", "i4")]))
unchunked("Hugging Face", hugging_face)


# zarr and HDF5.

WIDE = np.stack([IDS, -IDS], axis=1)


def in_zarr(folder, name="ids", data=IDS, chunks=(6,)):
    zarr = importorskip("zarr")
    if not (path := folder / f"{name}.zarr").exists():
        zarr.create_array(path, data=data, chunks=chunks)
    return zarr.open_array(path, mode="r")


def zarr_columns(folder):
    return {"id": in_zarr(folder), "wide": in_zarr(folder, "wide", WIDE, (10, 1)), "plain": IDS}


def windows_of_large_chunks(folder):
    """Chunks above 4 MiB are not shuffled in fours."""
    data = np.repeat(np.arange(14, dtype=np.uint8)[:, None], 2**20 + 1, axis=1)
    windows = hl.windows(in_zarr(folder, "large", data, (4, data.shape[1])), 2)
    return hl.mapped(windows, lambda window: window[:, 0])


def hdf5(folder):
    h5py = importorskip("h5py")
    if not (path := folder / "data.h5").exists():
        with h5py.File(path, "w") as file:
            file.create_dataset("columns/id", data=IDS, chunks=(8,), compression="gzip")
            file.create_dataset("columns/wide", data=WIDE, chunks=(5, 2), compression="gzip")
            file.create_dataset("uncompressed", data=IDS, chunks=(7,))
            file.create_dataset("contiguous", data=IDS)
    return h5py.File(path)


chunked("zarr", in_zarr)
chunked("zarr columns", zarr_columns)
chunked("HDF5", lambda folder: hdf5(folder)["columns/id"])
chunked("HDF5 columns", lambda folder: hdf5(folder)["columns"])
chunked("uncompressed HDF5", lambda folder: hdf5(folder)["uncompressed"])
unchunked("contiguous HDF5", lambda folder: hdf5(folder)["contiguous"])
chunked("windows of zarr", lambda folder: hl.windows(in_zarr(folder), 3))
chunked("windows within zarr's chunks", lambda folder: hl.windows(in_zarr(folder), 2, stride=2))
chunked("strided windows of zarr", lambda folder: hl.windows(in_zarr(folder), 2, stride=5))
case("windows of large chunks", windows_of_large_chunks, shuffle=hl.ChunkShuffle(2))


# Files, whose chunks are about 4 MiB.

RECORD_BYTES = [2**20] * 7 + [2**20 - 512, 512 * 3] + [512 * (3 + x**3 % 1500) for x in range(14)]
"""The fifth record starts exactly 4 MiB into the file, and the ninth just short of 8 MiB."""


def write_shards(root, suffix, contents):
    """One file of several chunks, a small one, and three that are compressed, one of them large."""
    root.mkdir()
    (root / f"0{suffix}").write_bytes(contents(0, RECORD_BYTES))
    (root / f"1{suffix}.gz").write_bytes(gzip.compress(contents(100, RECORD_BYTES[:6]), 1))
    (root / f"2{suffix}").write_bytes(contents(200, [2048] * 5))
    (root / f"3{suffix}.bz2").write_bytes(bz2.compress(contents(300, [2048] * 3)))
    (root / f"4{suffix}.xz").write_bytes(lzma.compress(contents(400, [2048] * 4)))


def lines(first, sizes):
    starts = [b'{"id": %d, "text": "' % number for number in range(first, first + len(sizes))]
    return b"".join(
        x.ljust(size - 3, b"x") + b'"}\n' for x, size in zip(starts, sizes, strict=True)
    )


def samples(first, sizes):
    """Each sample has two headers and one block for its number, of 512 bytes each."""
    contents = io.BytesIO()
    with tarfile.open(fileobj=contents, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for number, size in enumerate(sizes, first):
            for field, data in {"id": b"%d" % number, "bin": bytes(size - 3 * 512)}.items():
                member = tarfile.TarInfo(f"{number}.{field}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return contents.getvalue()


def record_id(record):
    return np.int32(int(record[:8] if isinstance(record, bytes) else record["id"]))


def json_lines(folder):
    if not (root := folder / "lines").exists():
        write_shards(root, ".jsonl", lines)
    return hl.json_lines(root)


def tar_shards(folder):
    if not (root := folder / "tars").exists():
        write_shards(root, ".tar", samples)
    return hl.tar_shards(root)


def array_records(folder):
    """Between 10 and 11 records make 4 MiB, with or without the writer's own overhead."""
    if not (root := folder / "records").exists():
        root.mkdir()
        kinds = "group_size:1,uncompressed", "group_size:3,uncompressed", "group_size:2,zstd"
        for place, (options, count) in enumerate(zip(kinds, [23, 16, 12], strict=True)):
            writer = ArrayRecordWriter(str(root / f"{place}.array_record"), options)
            for number in range(count):
                writer.write((b"%d" % (100 * place + number)).ljust(390_000))
            writer.close()
    return hl.array_records(root)


def image_folder(folder):
    """Red and green tell where a crop lies, and blue tells the image."""
    image = importorskip("PIL.Image")
    importorskip("simplejpeg")
    importorskip("cykooz_resizer")
    if not (root := folder / "images").exists():
        y, x = np.mgrid[:48, :60]
        for number in range(14):
            path = root / ["dog", "cat", "Eel"][number % 3] / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = np.dstack([4 * x, 5 * y, np.full_like(x, 18 * number)])
            image.fromarray(pixels.astype(np.uint8)).save(path)
    return hl.image_folder(root)


def random_crop():
    return [hl.DecodeImage(2, crop="random", flip=True)]


chunked("JSON lines", json_lines, transforms=[record_id])
chunked("tar shards", tar_shards, transforms=[record_id])
chunked("ArrayRecord", array_records, transforms=[record_id])
case("image folder", image_folder, epoch=1, shuffle=True, transforms=random_crop)


# Sources made of sources.


def subset(source, which):
    return lambda folder: hl.subset(source(folder), which)


def documents(_):
    return [np.full(length, number, np.int32) for number, length in enumerate(LENGTHS)]


def parquet_documents(folder):
    if not (path := folder / "documents.parquet").exists():
        table = importorskip("pyarrow").table({"tokens": documents(folder)})
        write_parquet(path, table, [3, 4, 0, 2, 5, 1] * 3)
    return hl.parquet(path)


def packed(source, **options):
    def in_one_array(row):
        return 10_000 * row["tokens"] + 100 * row["segment_ids"] + row["positions"]

    return lambda folder: hl.mapped(hl.pack(source(folder), 8, **options), in_one_array)


def packed_large_chunks(folder):
    """Chunks of three million tokens are shuffled in twos, and not in fours."""
    if not (path := folder / "long.parquet").exists():
        tokens = [np.full(10**6 + number, number, np.int8) for number in range(9)]
        write_parquet(path, importorskip("pyarrow").table({"tokens": tokens}), [3, 3, 3])
    lengths = 10**6 + np.arange(9)
    rows = hl.pack(hl.parquet(path), 2**20, method="concat", lengths=lengths)
    return hl.mapped(rows, lambda row: row["tokens"][0])


def many_packed_rows(folder):
    """Best fit has one chunk for each 512 rows or more, so this takes a few rows of thousands."""
    if not (path := folder / "many.parquet").exists():
        tokens = [np.full(LENGTHS[number % SIZE], number, np.int32) for number in range(4000)]
        write_parquet(path, importorskip("pyarrow").table({"tokens": tokens}), [150, 250] * 10)
    return hl.subset(packed(hl.parquet)(path), slice(None, None, 100))


def two_formats(folder):
    return hl.concat({"table": parquet_ids(folder), "array": hl.mapped(in_zarr(folder), negated)})


def partly_chunked(folder):
    return hl.concat([IDS[:9] + 100, parquet_ids(folder), IDS[:5] + 200])


def negated(record):
    return -record - 1


def nested(folder):
    train = hl.split(two_formats(folder), [0.6, 0.4], seed=2)[0]
    return hl.concat(
        [hl.subset(train, slice(5, None, 2)), hl.subset(parquet_ids(folder), IDS[7:20])]
    )


def nested_documents(folder):
    train = hl.split(parquet_documents(folder), [35, 10], seed=1)[0]
    return hl.concat([train, hl.subset(parquet_documents(folder), slice(20, 30))])


unchunked("concat", lambda _: hl.concat([IDS[:9] + 100, Squares(), IDS[:1]]))
chunked("concat of chunks", two_formats)
unchunked("partly chunked concat", partly_chunked)
case("partly chunked concat, own chunks", partly_chunked, shuffle=hl.ChunkShuffle(2))
unchunked("slice", subset(array, slice(3, -4, 2)))
unchunked("reversed", subset(squares, slice(None, None, -1)))
unchunked("indices", subset(array, IDS[:30] ** 2 % SIZE))
chunked("slice of Parquet", subset(parquet, slice(7, 41)))
chunked("strided slice of zarr", subset(in_zarr, slice(1, None, 2)))
chunked("sorted indices of Parquet", subset(parquet, np.sort(IDS[:30] ** 2 % SIZE)))
chunked("boolean mask of Parquet", subset(parquet, IDS % 20 > 6))
unchunked("reversed Parquet", subset(parquet, slice(40, 2, -1)))
unchunked("indices of Parquet", subset(parquet, IDS[:30] * 7 % SIZE))
unchunked("split", lambda _: hl.split(IDS, [0.7, 0.2, 0.1], seed=5)[0])
chunked("split of Parquet", lambda folder: hl.split(parquet(folder), [14, 31])[1])
unchunked("mapped", lambda _: hl.mapped(IDS, negated))
chunked("nested", nested)
unchunked("pack", packed(documents))
case("pack, max_records", packed(documents, max_records=2), shuffle=True)
case("pack by concat", packed(documents, method="concat", lengths=LENGTHS), shuffle=True, epoch=1)
case("pack by concat, max_records", packed(documents, method="concat", max_records=2))
case("pack, pad_value", lambda folder: hl.pack(documents(folder)[:16], 8, pad_value=-1))
chunked("pack of Parquet", packed(parquet_documents))
chunked("pack of Parquet by concat", packed(parquet_documents, method="concat"))
chunked("pack of nested sources", packed(nested_documents, max_records=3))
chunked("subset of a pack", subset(packed(parquet_documents), slice(2, None)))
chunked("pack of many rows", many_packed_rows)
case("pack of large chunks", packed_large_chunks, batch_size=2, shuffle=hl.ChunkShuffle(2))


def mixture(_):
    """Each stage begins inside a batch: before some checkpoints, and after others."""
    sources = {"small": IDS[:5] + 100, "squares": Squares(), "late": IDS[:9] + 200}
    weights = functools.partial(dict, small=1, squares=2, late=0)
    return hl.mix(sources, weights(), stages={41: weights(late=3), 150: weights(small=0, late=1)})


def mixture_of_chunks(folder):
    sources = [parquet_ids(folder), hl.mapped(in_zarr(folder), negated)]
    return hl.mix(sources, [0.7, 0.3], stages={50: [1, 3]})


def mixture_of_packs(folder):
    return hl.mix([packed(parquet_documents)(folder), packed(nested_documents)(folder)], [2, 1])


unchunked("mix", mixture)
case("mix, random map", mixture, shuffle=True, epoch=1, transforms=WORDS)
chunked("mix of chunks", mixture_of_chunks)
chunked("mix of packs", mixture_of_packs)
unchunked("partly chunked mix", lambda folder: hl.mix([parquet_ids(folder), IDS + 100], [1, 1]))


# The other orders, and the keys of random transforms under each.

ORDERS = {
    "drop": {"shuffle": True, "remainder": "drop"},
    "wrap": {"shuffle": True, "remainder": "wrap"},
    "wrap in order": {"remainder": "wrap"},
    "replace": {"replace": True},
    "weights": {"weights": WEIGHTS},
    "sampler": {"sampler": uneven_batches},
    "by_length": {"sampler": hl.by_length(LENGTHS + 1, 4)},
    "by_length, max_tokens": {"sampler": hl.by_length(LENGTHS + 1, 4, max_tokens=30)},
    "chunks of 10, drop": {"shuffle": hl.ChunkShuffle(3, size=10), "remainder": "drop"},
    "chunks of 10, wrap": {"shuffle": hl.ChunkShuffle(size=10), "remainder": "wrap"},
}
for order, options in ORDERS.items():
    case(f"array, {order}", array, epoch=3, **options)
    case(f"Parquet, {order}", parquet, **options)
    case(f"random map, {order}", squares, epoch=1, transforms=WORDS, **options)
for order in "drop", "wrap", "replace", "weights":
    case(f"resident, {order}", resident, epoch=1, **ORDERS[order])
unchunked("random maps", array, transforms=[*WORDS, dict, *WORDS])
chunked("random map of nested sources", nested, transforms=WORDS)
case("device map", array, epoch=2, shuffle=True, transforms=[*WORDS, *KEYS])
case("resident device map", resident, epoch=1, replace=True, transforms=KEYS)

CHAINS = {
    "chains, shuffle": Case(squares, {"shuffle": True, "transforms": [*WORDS, *KEYS]}, 0, False),
    "chains, resident weights": Case(resident, {"weights": WEIGHTS}, 0, False),
    "chains, Parquet's chunks": Case(parquet, {"shuffle": hl.ChunkShuffle(2)}, 0, False),
}


# Streams.


def varied_records():
    for number in range(58):
        yield {
            "id": number,
            "array": np.array([number, -number], np.int16),
            "half": number / 2,
            "scalar": np.float32(number),
            "even": number % 2 == 0,
            "text": f"récord {number}",
        }


def tuples():
    for number in range(58):
        yield np.full(2, number, np.int32), number


def batches_of_four():
    yield from np.split(np.arange(58), range(4, 58, 4))


def grain_stream(_):
    return (
        grain.MapDataset.range(87).filter(lambda x: x % 3).to_iter_dataset(grain.ReadOptions(0, 0))
    )


class Passes:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + 58))


class PassesWithState(Passes):
    place = 0

    def __iter__(self):
        while self.place < 58:
            self.place += 1
            yield 100 * self.epoch + self.place
        self.place = 0

    def state_dict(self):
        return {"place": (self.place,), "bytes": b"\0\xff", "array": np.arange(2), 1: None}

    def load_state_dict(self, state):
        (self.place,) = state["place"]


def hugging_face_stream(_):
    dataset = importorskip("datasets").Dataset.from_dict({"id": range(58)})
    return dataset.to_iterable_dataset(num_shards=3)


stream = functools.partial(case, is_stream=True, cache_size=2)
stream("generator", lambda _: varied_records)
stream("generator, later pass", lambda _: varied_records, epoch=2, seed=11, transforms=WORDS)
stream("generator of tuples, drop", lambda _: tuples, remainder="drop")
stream("generator of batches", lambda _: batches_of_four, batch_size=None)
stream("generator, device map", lambda _: tuples, epoch=1, seed=11, transforms=KEYS)
stream("Grain stream", grain_stream)
stream("Grain stream, random map", grain_stream, seed=11, transforms=WORDS)
stream("iterable", lambda _: Passes(), epoch=3)
stream("iterable with a state", lambda _: PassesWithState())
stream("iterable with a state, later pass", lambda _: PassesWithState(), epoch=2)
stream("Hugging Face stream", hugging_face_stream)
