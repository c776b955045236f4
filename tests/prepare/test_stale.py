"""A folder is served only for the data and the function that it was prepared from."""

import datetime
import decimal
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from hybrid_loader._formats import file_index
from hybrid_loader._prepare import identity
from hybrid_loader._prepare.json_values import from_json, to_json
from tests import views
from tests.http_server import Server
from tests.prepare.tools import (
    Counting,
    assert_same,
    contents,
    documents,
    expected,
    records_of,
    tokenize,
    write_shards,
)

DOCUMENTS = documents(900)
DOCUMENTS[333]["text"] = "long " * 100
REMEDY = r".* Give hl\.prepare another folder, or delete this one"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), DOCUMENTS, 3)


@pytest.fixture(scope="module")
def original(shards, tmp_path_factory):
    hl.prepare(hl.json_lines(shards), tokenize, folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


def changed(change):
    return lambda record: (x := tokenize(record)) and x | {"tokens": change(x["tokens"])}


OTHER_FUNCTIONS = {
    "another vocabulary": changed(lambda x: x + 1),
    "another dtype": changed(lambda x: x.astype(np.int32)),
    "a limit that only the longest passes": changed(lambda x: x[:499]),
    "a filter that drops one more length": lambda x: (
        (y := tokenize(x)) and (y if len(y["tokens"]) > 10 else None)
    ),
    "a filter that keeps one more length": lambda x: tokenize(
        x | {"text": x["text"] + "."} if len(x["text"].encode()) == 9 else x
    ),
    "another key": lambda x: (y := tokenize(x)) and y | {"extra": 1},
    "an error": lambda x: x["body"],
}


@pytest.mark.parametrize("name", OTHER_FUNCTIONS)
@pytest.mark.parametrize("is_finished", [True, False])
def test_another_function_is_refused(shards, folder, name, is_finished):
    if not is_finished:
        for lost in "manifest.json", "units/0000008.json":
            (folder / "_prepare" / lost).unlink()
    before = contents(folder)
    with pytest.raises(ValueError, match="was prepared with another function" + REMEDY):
        hl.prepare(hl.json_lines(shards), OTHER_FUNCTIONS[name], folder)
    assert contents(folder) == before


def test_another_batched_function_is_refused(shards, folder, tmp_path):
    def run(path, least=10, most=10**6, method="fit"):
        def fn(records):
            tokens = [np.frombuffer(x["text"].encode(), np.uint8)[:most] for x in records]
            return hl.pack([x for x in tokens if len(x) >= least], 512, method=method)

        return hl.prepare(hl.json_lines(shards), fn, path, batched=True)

    assert len(run(tmp_path / "rows")) == len(run(tmp_path / "rows"))
    for change in {"least": 1}, {"most": 499}, {"method": "concat"}:
        with pytest.raises(ValueError, match="another function"):
            run(tmp_path / "rows", **change)
    with pytest.raises(ValueError, match="batched=False" + REMEDY):
        run(folder)


def test_a_batched_filter_is_checked_on_a_record_that_it_dropped(tmp_path):
    hl.prepare(range(900), lambda x: [i for i in x if i != 617], tmp_path, batched=True)
    with pytest.raises(ValueError, match="another result for record 617"):
        hl.prepare(range(900), list, tmp_path, batched=True)


def test_the_same_files_elsewhere_are_served_and_other_files_are_not(folder, tmp_path):
    moved = write_shards(tmp_path / "moved", DOCUMENTS, 3)
    assert len(hl.prepare(hl.json_lines(moved), tokenize, folder)) == len(expected(DOCUMENTS))
    edited = [*DOCUMENTS[:700], {"id": 700, "text": "edited since"}, *DOCUMENTS[701:]]
    backwards = sorted((tmp_path / "moved").iterdir(), reverse=True)
    for paths in write_shards(tmp_path / "edited", edited, 3), backwards, backwards[:2]:
        with pytest.raises(ValueError, match="was prepared from other data" + REMEDY):
            hl.prepare(hl.json_lines(paths), tokenize, folder)


def test_a_file_that_is_replaced_with_the_same_size_and_time_is_noticed(tmp_path):
    (path := tmp_path / "data.jsonl").write_text("1\n" * 500)
    hl.prepare(hl.json_lines(path), int, tmp_path / "out")
    before = path.stat()
    (other := tmp_path / "other").write_text("1\n" * 401 + "2\n" + "1\n" * 98)
    os.utime(other.replace(path), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ValueError, match="other data"):
        hl.prepare(hl.json_lines(path), int, tmp_path / "out")


def test_a_new_host_opens_the_folder_without_indexing_the_source(shards, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent / "empty"))
    monkeypatch.delattr(file_index, "_build")
    shutil.rmtree(folder / "_prepare/indexes")
    assert len(hl.prepare(hl.json_lines(shards), tokenize, folder)) == len(expected(DOCUMENTS))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: [{"n": n, "array": np.ones(2)} for n in x.tolist()],
        lambda x: pa.table({"n": x}),
        lambda x: pd.DataFrame({"n": x.astype(str)}),
        lambda x: hl.subset(hl.concat([x, x]), slice(900)),
    ],
    ids=["array", "list", "table", "frame", "combined"],
)
def test_one_changed_value_in_memory_is_noticed(tmp_path, make):
    numbers = np.arange(900)
    for _ in range(2):
        assert len(hl.prepare(make(numbers.copy()), lambda x: x, tmp_path)) == 900
    numbers[701] = 702
    with pytest.raises(ValueError, match="other data"):
        hl.prepare(make(numbers), lambda x: x, tmp_path)


@pytest.mark.parametrize("key", [b"data", (1, 2), np.int64(3)], ids=repr)
@pytest.mark.parametrize("is_columns", [True, False])
def test_a_changed_value_is_noticed_under_any_kind_of_key(tmp_path, key, is_columns):
    def prepare(values):
        source = {key: values} if is_columns else [{key: x} for x in values]
        return hl.prepare(source, lambda record: record[key], tmp_path)

    numbers = np.arange(100)
    assert len(prepare(numbers)) == len(prepare(numbers.copy())) == 100
    with pytest.raises(ValueError, match="other data"):
        prepare(np.where(numbers == 70, 72, numbers))  # No sample has this record.


def as_memmap(values, path):
    np.save(path.with_suffix(".npy"), values)
    return np.load(path.with_suffix(".npy"), mmap_mode="r")


def as_hdf5(values, path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=100, compression="gzip")
    return h5py.File(path)["x"]


def as_xarray(values, path):
    return pytest.importorskip("xarray").DataArray(as_memmap(values, path), dims="t")


def as_hugging_face(values, path):
    return pytest.importorskip("datasets").Dataset.from_dict({"x": values})


def as_parquet(values, path):
    pq.write_table(pa.table({"x": values}), path, use_dictionary=False, compression="none")
    return hl.parquet(path)


def as_tar(values, path):
    with tarfile.open(path, "w") as tar:
        for number, row in enumerate(values.reshape(30, 30)):
            member, data = tarfile.TarInfo(f"{number}.bin"), bytes(5000) + row.tobytes()
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return hl.tar_shards(path)


def as_windows(values, path):
    return hl.windows(as_memmap(values, path), 2)


def as_column_of_windows(values, path):
    return {"x": as_windows(values, path), "y": np.arange(899)}


def as_column_beside_windows(values, path):
    return {"x": hl.windows(np.arange(901), 2), "y": values}


def as_sets(values, path):
    return [{"tags": {x, "a"}} for x in values.tolist()]


@pytest.mark.parametrize(
    "make",
    [
        *(as_memmap, as_hdf5, as_xarray, as_hugging_face, as_parquet, as_tar, as_sets),
        *(as_windows, as_column_of_windows, as_column_beside_windows),
    ],
)
def test_one_changed_value_of_a_small_source_is_noticed(tmp_path, make):
    numbers = np.arange(900)
    for name in "ab":
        hl.prepare(make(numbers.copy(), tmp_path / name), lambda x: 0, tmp_path / "out")
    numbers[701] = 702
    with pytest.raises(ValueError, match="was prepared from other data"):
        hl.prepare(make(numbers, tmp_path / "c"), lambda x: 0, tmp_path / "out")


@pytest.mark.parametrize("make", [as_memmap, as_xarray, as_windows])
def test_the_checked_records_of_a_large_source_are_read_again(tmp_path, monkeypatch, make):
    monkeypatch.setattr(identity, "_SMALL", 0)
    hl.prepare(make(np.arange(500), tmp_path / "a"), np.asarray, tmp_path / "out")
    with pytest.raises(ValueError, match="another result for record"):
        hl.prepare(make(np.arange(500).clip(0, 300), tmp_path / "b"), np.asarray, tmp_path / "out")


def test_another_url_of_the_same_size_and_time_is_not_taken_for_the_source(tmp_path):
    for name, line in ("one", "1\n"), ("two", "2\n"):
        (tmp_path / name).mkdir()
        (path := tmp_path / name / "train.jsonl").write_text(line * 50)
        os.utime(path, (10**9, 10**9))
    with Server(tmp_path) as server:
        hl.prepare(hl.json_lines(f"{server.url}/one/train.jsonl"), int, tmp_path / "out")
        with pytest.raises(ValueError, match="other data"):
            hl.prepare(hl.json_lines(f"{server.url}/two/train.jsonl"), int, tmp_path / "out")


def test_what_no_fingerprint_covers_is_noticed(tmp_path):
    pq.write_table(
        pa.table({"a": [1] * 400 + [None] + [1] * 99, "b": [2] * 500}), path := tmp_path / "t"
    )
    numbers = hl.parquet(path, fill={"a": 0})
    pairs = [
        (numbers, hl.parquet(path, fill={"a": 5})),
        (numbers, hl.parquet(path, fill={"a": 0}, columns=["a"])),
        (hl.mapped(range(500), abs), hl.mapped(range(500), lambda x: min(x, 300))),
    ]
    for number, (first, second) in enumerate(pairs):
        hl.prepare(first, lambda x: x, tmp_path / str(number))
        with pytest.raises(ValueError, match="other data"):
            hl.prepare(second, lambda x: x, tmp_path / str(number))


def test_stored_inputs_come_back_with_their_types():
    record = {
        "python": [
            None,
            True,
            2**70,
            0.1,
            float("inf"),
            "\ud800",
            b"\0",
            (1, [2]),
            {3: {"dict": 4}},
        ],
        "others": [decimal.Decimal("1.10"), datetime.date(2024, 2, 29)],
        "numpy": [np.float16(1), np.str_("a"), np.datetime64("2024"), np.ones((0, 2), ">i2")],
        "objects": np.array([["a", None]], object),
    }
    assert_same(from_json(json.loads(json.dumps(to_json(record), allow_nan=False))), record)


class Objects(hl.Source):
    def __len__(self):
        return 300

    def read(self, indices):
        return [range(index) for index in indices]

    def fingerprint(self):
        return "ranges"


def test_inputs_that_json_cannot_hold_are_read_again(tmp_path):
    for _ in range(2):
        assert list(hl.prepare(Objects(), len, tmp_path)) == list(range(300))
    with pytest.raises(ValueError, match="another function"):
        hl.prepare(Objects(), lambda x: min(len(x), 200), tmp_path)
    assert {x.suffix for x in tmp_path.rglob("*.*")} == {".json", ".parquet"}


@pytest.mark.parametrize("name", ["notes.txt", "0000000-0000-0123456789abcdef.parquet"])
def test_a_folder_with_other_files_is_refused_and_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"holds {name}, which hl.prepare did not write"):
        hl.prepare(range(5), str, tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_finished_folder_may_gain_notes_but_no_data(shards, folder):
    (folder / "README.md").write_text("Tokens.")
    hl.prepare(hl.json_lines(shards), tokenize, folder)
    for name in "more.parquet", "0000001-0000-0123456789abcdef.parquet":
        (folder / name).write_text("")
        with pytest.raises(ValueError, match=f"holds {name}"):
            hl.prepare(hl.json_lines(shards), tokenize, folder)


def test_a_part_in_the_place_of_another_of_its_size_is_an_error(tmp_path):
    def fn(number):
        return np.int8(1 + number // 100)

    hl.prepare(range(200), fn, tmp_path)
    shutil.copy(*sorted(tmp_path.glob("*.parquet")))
    prepared = hl.prepare(range(200), fn, tmp_path)
    with pytest.raises(hl.StorageError, match=r"0000001-.* has been replaced .* Restore it"):
        prepared[150]


def test_lengths_that_have_changed_are_an_error(shards, folder):
    (path,) = folder.glob("_prepare/lengths/0000004-*")
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(hl.StorageError, match=f"{path.name} is missing or damaged"):
        hl.pack(hl.prepare(hl.json_lines(shards), tokenize, folder), 256)


def test_a_broken_part_of_an_unfinished_unit_is_written_again(shards, folder):
    before, (part,) = contents(folder), folder.glob("0000004-*")
    part.write_bytes(part.read_bytes()[:100])
    for name in "units/0000004.json", "manifest.json":
        (folder / "_prepare" / name).unlink()
    hl.prepare(hl.json_lines(shards), tokenize, folder)
    assert contents(folder) == before


def test_the_stored_error_has_no_secret_of_a_url(tmp_path):
    def fn(number):
        if number == 20:
            raise ValueError("no answer from https://me:hunter2@127.0.0.1/a?Signature=hunter2")
        return number

    with pytest.warns(UserWarning, match=r"from https://127\.0\.0\.1/a$"):
        hl.prepare(range(30), fn, tmp_path, on_error="skip")
    assert not any(b"hunter2" in data for data in contents(tmp_path).values())


def test_a_lost_part_is_refused_and_the_remedy_works(shards, folder):
    before, (part,) = contents(folder), folder.glob("0000004-*")
    part.write_bytes(part.read_bytes()[:-1])
    with pytest.raises(ValueError, match="bytes, but was written with"):
        hl.prepare(hl.json_lines(shards), tokenize, folder)
    part.unlink()
    with pytest.raises(ValueError, match=f"{part.name} is missing.*units/0000004.json"):
        hl.prepare(hl.json_lines(shards), tokenize, folder)
    for name in "units/0000004.json", "manifest.json":
        (folder / "_prepare" / name).unlink()
    (folder / "0000004-0000-0123456789abcdef.parquet").write_text("left by a killed run")
    hl.prepare(hl.json_lines(shards), fn := Counting(), folder)
    assert contents(folder) == before and len(fn.ids) < 200


def test_damage_inside_a_part_is_an_error(shards, folder):
    (part,) = folder.glob("0000004-*")
    data = bytearray(part.read_bytes())
    data[100] ^= 1
    part.write_bytes(data)
    with pytest.raises(OSError, match=f"{part.name} is damaged"):
        records_of(hl.prepare(hl.json_lines(shards), tokenize, folder))


@pytest.mark.parametrize(
    ("text", "words"), [('{"version": 2}', "Upgrade hybrid-loader"), ('{"vers', "damaged" + REMEDY)]
)
def test_a_manifest_that_cannot_be_read_is_refused(shards, folder, text, words):
    (folder / "_prepare/manifest.json").write_text(text)
    with pytest.raises(ValueError, match=words):
        hl.prepare(hl.json_lines(shards), tokenize, folder)


def test_a_checkpoint_knows_the_prepared_records(tmp_path):
    def loader(name, fn):
        return hl.Loader(hl.prepare(range(300), fn, tmp_path / name), 8, shuffle=hl.ChunkShuffle(2))

    batches = loader("first", np.int32).iterate()
    next(batches)
    saved = batches.get_state()
    again = loader("again", np.int32).iterate()
    again.set_state(saved)
    views.assert_same(next(again), next(batches))
    with pytest.raises(ValueError, match=r"made on other data than prepare\("):
        loader("other", lambda x: np.int32(x + (x == 155))).iterate().set_state(saved)
