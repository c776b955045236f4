"""Parquet files as their writers leave them, against what pyarrow and NumPy read."""

import datetime
import pickle
import shutil

import grain
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from hybrid_loader._formats import parquet_files, parquet_footers
from hybrid_loader._schema import arrow_types
from tests import views
from tests.http_server import Server
from tests.s3_server import serve_bucket


def write(path, data, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(data), path, **options)
    return path


def whole(source, **options):
    """All records as one batch, in lists."""
    batch = next(iter(hl.Loader(source, len(source), **options)))
    return {name: x if isinstance(x, dict) else x.tolist() for name, x in batch.items()}


def test_files_from_pandas_polars_and_spark_read_as_one_table(tmp_path):
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    data = {
        "id": list(range(12)),
        "kind": [*"abcabczyx", None, None, None],
        "tokens": [[i, -i] for i in range(12)],
        "at": [datetime.datetime(2020, 1, 1 + i) for i in range(12)],
    }

    def rows(start, stop):
        return {name: column[start:stop] for name, column in data.items()}

    frame = pd.DataFrame(rows(0, 5), index=[9, 3, 4, 1, 0]).astype({"kind": "category"})
    frame.to_parquet(tmp_path / "0.parquet", row_group_size=2)
    frame = pl.DataFrame(rows(5, 9), schema_overrides={"tokens": pl.Array(pl.Int16, 2)})
    frame.select(reversed(frame.columns)).write_parquet(tmp_path / "1.parquet")
    write(tmp_path / "2.parquet", {"id": pa.array([], pa.float64())})
    last = pa.table(rows(9, 12))
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    with pq.ParquetWriter(tmp_path / "3.parquet", last.schema, **options) as writer:
        for part in last[:1], last[:0], last[1:]:
            writer.write_table(part)
    for name in "_SUCCESS", "_metadata", ".3.parquet.crc":
        (tmp_path / name).touch()

    source = hl.parquet(tmp_path)
    assert whole(source) == whole(source, transforms=[dict]) == data
    assert np.unique(source.chunk_edges()).tolist() == [0, 2, 4, 5, 9, 10, 12]
    assert (source.file_of(10), source.place_of(10)) == (str(tmp_path / "3.parquet"), "row 1")
    assert grain.MapDataset.source(source)[7]["tokens"].tolist() == [7, -7]
    indexed = hl.parquet(tmp_path / "0.parquet", columns=["__index_level_0__"])
    assert whole(indexed) == {"__index_level_0__": [9, 3, 4, 1, 0]}


@pytest.mark.parametrize("shuffle", [True, hl.ChunkShuffle(2)])
def test_a_shuffled_epoch_has_each_row_once(tmp_path, shuffle):
    x = np.arange(300, dtype=np.float32).reshape(100, 3)
    write(tmp_path / "a", {"id": range(100), "x": list(x)}, row_group_size=7)
    batches, masks = views.scan(hl.Loader(hl.parquet(tmp_path), 8, shuffle=shuffle), 13)
    assert sorted(batches["id"][masks]) == list(range(100)) != batches["id"][masks].tolist()
    np.testing.assert_array_equal(batches["x"][masks], x[batches["id"][masks]], strict=True)


def test_structs_merge_by_name_and_dictionaries_by_value(tmp_path):
    first = {"s": [{"a": 1, "b": None}], "d": pa.array(["x"]).dictionary_encode()}
    write(tmp_path / "0", first)
    write(tmp_path / "1", {"s": [{"b": "t", "a": 2}], "d": pa.array(["y"]).dictionary_encode()})
    found = whole(hl.parquet(tmp_path))
    assert found["d"] == ["x", "y"]
    assert (found["s"]["a"].tolist(), found["s"]["b"].tolist()) == ([1, 2], [None, "t"])


def test_int96_times_do_not_wrap(tmp_path):
    far = {"at": [datetime.datetime(9999, 12, 31, 1, 2, 3, 4), None]}
    assert whole(hl.parquet(write(tmp_path / "a", far, flavor="spark"))) == far


@pytest.mark.parametrize(
    "nest",
    [
        lambda at: at,
        lambda at: pa.ListArray.from_arrays([0, 1], at),
        lambda at: pa.StructArray.from_arrays([at, pa.array([np.nan])], ["at", "x"]),
        lambda at: pa.MapArray.from_arrays([0, 1], ["key"], at),
    ],
    ids=["plain", "list", "struct", "map"],
)
def test_int96_times_lose_no_digits_at_any_depth(tmp_path, nest):
    exact, fine = ({"at": nest(pa.array([x], pa.timestamp("ns")))} for x in (1000, 1001))
    record = hl.parquet(write(tmp_path / "a", exact, flavor="spark"))[0]
    assert "1970-01-01T00:00:00.000001" in repr(record)
    with pytest.raises(ValueError, match="finer than microseconds"):
        hl.parquet(write(tmp_path / "b", fine, flavor="spark"))[0]


def test_partition_keys_are_columns(tmp_path):
    root = tmp_path / "lr=0.1" / "data"
    for number, folder in enumerate(["10/k=7", "9/k=a%2Fb%20c", "__HIVE_DEFAULT_PARTITION__/k=7"]):
        write(root / "set=1" / f"n={folder}" / "part", {"id": [number]})
    expected = {"id": [0, 1, 2], "set": [1, 1, 1], "n": [10, 9, -1], "k": ["7", "a/b c", "7"]}
    assert whole(hl.parquet(root, fill={"n": -1})) == expected
    assert whole(hl.parquet(root, columns=["k"])) == {"k": expected["k"]}
    assert hl.parquet(root)[2]["n"] is None


def test_fill_reaches_values_lists_items_and_fields(tmp_path):
    # Older releases of pyarrow cannot read back a null list of a fixed size.
    size = 2 if pa.cpp_version_info.major >= 27 else -1
    data = {
        "n": [2**53 + 1, None],
        "flag": [None, True],
        "rows": [None, [1, 2]],
        "items": [[None, 1], [2, 3]],
        "fixed": pa.array([[1, 2], None], pa.list_(pa.int8(), size)),
        "box": [{"w": 1}, None],
        "none": [None, None],
    }
    fill = {"n": 0, "flag": False, "rows": [7, 7], "items": 9, "fixed": np.zeros(2, int)}
    source = hl.parquet(write(tmp_path / "a", data), fill=fill | {"box": {"w": 5}, "none": 3})
    assert source[0]["n"] == 2**53 + 1
    found = whole(source, transforms=[hl.BatchMap(lambda x: x | {"n": x["n"] % 10} | x.pop("box"))])
    del found["box"]
    assert found == {
        "n": [3, 0],
        "flag": [False, True],
        "rows": [[7, 7], [1, 2]],
        "items": [[9, 1], [2, 3]],
        "fixed": [[1, 2], [0, 0]],
        "w": [1, 5],
        "none": [3, 3],
    }


@pytest.mark.parametrize(
    "fill",
    [
        {"m": 0},
        {"n": 1.5},
        {"n": 300},
        {"n": "1"},
        {"n": None},
        {"f": 1e99},
        {"l": [0.5]},
        {"s": 1},
        {"day": datetime.datetime(2020, 1, 2, 3)},
        {"day": 0},
    ],
    ids=str,
)
def test_a_fill_that_does_not_fit_is_refused_at_once(tmp_path, fill):
    data = {"n": np.ones(1, np.int8), "f": np.ones(1, np.float32), "l": [[1]], "s": ["a"]}
    data["day"] = [datetime.date(2020, 1, 1)]
    with pytest.raises(ValueError, match=f"fill .*'{next(iter(fill))}'"):
        hl.parquet(write(tmp_path / "a", data), fill=fill)


def test_a_time_is_filled_from_any_of_its_usual_forms(tmp_path):
    kinds = {"day": pa.date32(), "at": pa.timestamp("ns"), "zoned": pa.timestamp("ms", "+01:00")}
    path = write(tmp_path / "a", {name: pa.nulls(1, kind) for name, kind in kinds.items()})
    day, zoned = np.datetime64("2020-01-02"), datetime.datetime.fromisoformat("2020-01-02T05+05")
    for value in day, "2020-01-02", day.item(), zoned:
        assert list(hl.parquet(path, fill=dict.fromkeys(kinds, value))[0].values()) == [day] * 3


@pytest.mark.parametrize("row", [0, 3])
def test_a_null_with_no_fill_names_its_column_and_record(tmp_path, row):
    path = write(tmp_path / "a", {"n": [None if i == row else i for i in range(5)]})
    with pytest.raises(hl.RecordError, match=rf"record {row} .*row {row}.*'n'.*fill="):
        list(hl.Loader(hl.parquet(path), 2, shuffle=True))


@pytest.mark.parametrize(
    ("other", "message"),
    [({"x": ["1"]}, "int64 in .*a, but string in .*b"), ({"y": [1]}, "in .*a, but not in .*b")],
)
def test_files_that_disagree_are_named(tmp_path, other, message):
    write(tmp_path / "a", {"id": [0], "x": [1]})
    write(tmp_path / "b", {"id": [1], **other})
    with pytest.raises(ValueError, match=message):
        hl.parquet(tmp_path)
    assert whole(hl.parquet(tmp_path, columns=["id"])) == {"id": [0, 1]}
    with pytest.raises(ValueError, match="has no column 'z'"):
        hl.parquet(tmp_path, columns=["z"])


def test_a_bad_file_is_named(tmp_path):
    path = write(tmp_path / "bad", {"id": range(100)}, row_group_size=50)
    good = path.read_bytes()
    for data in b"", good[:-20], b"id\n1\n2\n3\n4\n5\n6\n", good[:-60] + bytes(52) + good[-8:]:
        path.write_bytes(data)
        with pytest.raises((ValueError, OSError), match=str(path)):
            hl.parquet(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        hl.parquet(tmp_path / "absent")
    path.write_bytes(good[:4] + bytes(30) + good[34:])
    with pytest.raises(OSError, match=f"{path} is damaged in row group 0"):
        hl.parquet(path)[0]
    with pytest.warns(UserWarning, match="damaged"):
        batches = list(hl.Loader(hl.parquet(path), 100, on_error="skip"))
    assert batches[0]["id"].tolist() == list(range(50, 100))


def test_a_file_that_has_changed_is_a_fault_of_the_storage(tmp_path):
    path = write(tmp_path / "a", {"id": range(100)}, row_group_size=50)
    source = hl.parquet(path)
    write(path, {"id": range(1000)})
    with pytest.raises(hl.StorageError, match=f"{path} has changed"):
        source[0]


def test_lengths_come_in_bulk_only_if_all_columns_are_lists_that_agree(tmp_path):
    tokens = [[1], [2, 3], [], [4, 5, 6]]
    data = {"a": tokens, "b": tokens, "other": tokens[::-1], "null": [None, *tokens[1:]]}
    table = pa.table(data | {"text": ["a", "bc", "", "def"]})
    path, rows = write(tmp_path / "a", table, row_group_size=2), np.array([3, 0, 2])
    for names in ["a", "b"], ["a", "other"], ["null"], ["text"]:
        for source in hl.parquet(path, columns=names), hl.subset(table.select(names), slice(None)):
            found = source.lengths_of(rows)
            assert found.tolist() == [3, 1, 0] if names == ["a", "b"] else found is None


def test_a_huge_row_group_is_refused_from_its_footer(tmp_path):
    wide = pa.array([bytes(2**20)], pa.binary(2**20))
    column = pa.DictionaryArray.from_arrays(np.zeros(1, np.int32), wide)
    path = write(tmp_path / "a", {"x": column, "id": [1]}, store_schema=False)
    # In Thrift's compact form: the codec, and then 1 or 8,191 values.
    data, one, many = path.read_bytes(), b"\x15\x02\x16\x02", b"\x15\x02\x16\xfe\x7f"
    size = int.from_bytes(data[-8:-4], "little")
    footer = data[-8 - size : -8].replace(one, many, 1)
    path.write_bytes(data[: -8 - size] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(ValueError, match=r"row group 0 of .* past the limit of 4 GiB"):
        hl.parquet(path)[0]
    assert hl.parquet(path, columns=["id"])[0] == {"id": 1}


def test_it_pickles_without_footers_or_rows(tmp_path):
    source = hl.parquet(write(tmp_path / "a", {"id": range(200)}, row_group_size=1))
    assert source[5] == {"id": 5}
    assert len(pickle.dumps(source)) < 6000
    copy = pickle.loads(pickle.dumps(source))
    assert (repr(copy), copy[-1]) == (repr(source), {"id": 199})


def test_a_url_fetches_footers_at_once_and_then_only_the_columns(tmp_path):
    pytest.importorskip("aiohttp")
    rng = np.random.default_rng(0)
    for number in range(6):
        data = {"a": range(100), "b": range(100), "big": [rng.bytes(1000) for _ in range(100)]}
        write(tmp_path / f"k=x%20{number}" / "part", data, row_group_size=50)
    with Server(tmp_path, latency=0.05) as server:
        source = hl.parquet(f"{server.url}/*/part", columns=["a", "b", "k"])
        assert server.bytes < 6 * 10_000 and server.most_at_once > 1
        server.reset()
        server.latency = 0
        found = whole(source)
        assert server.gets == 12 and server.bytes < 12 * 2000
    assert found["a"] == list(range(100)) * 6
    assert found["k"][::100] == [f"x {number}" for number in range(6)]


def test_the_fingerprint_follows_content_order_and_keys_but_not_names(tmp_path):
    def of(*names, **options):
        return hl.parquet([tmp_path / name for name in names], **options).fingerprint()

    write(tmp_path / "a", {"id": [1, 2], "x": [3, None]})
    write(tmp_path / "b", {"id": [3, 4], "x": [3, None]})
    for folder in "moved", "k=1", "k=2":
        (tmp_path / folder).mkdir()
        shutil.copy(tmp_path / "a", tmp_path / folder / "z")
    assert of("a", "b") == of("moved/z", "b") == of("a", "b", columns=["x"], fill={"x": 0})
    others = [("a", "b"), ("b", "a"), ("a", "a"), ("a",), ("k=1/z", "k=2/z"), ("k=2/z", "k=1/z")]
    assert len({of(*names) for names in others}) == len(others)


def test_the_fingerprint_that_checkpoints_hold_never_changes(tmp_path):
    (tmp_path / "k=1").mkdir()
    (tmp_path / "k=1/a").write_bytes(
        bytes.fromhex(
            "504152311506150c150c5c150215001502150015041500121c0000000201070000001504192c35001806"
            "736368656d611502001502250218016e001602191c191c26001c1502192506001918016e15001602163c"
            "163c2608491c150015001502003c290619260002000000163c16022608163c002820706172717565742d"
            "6370702d6172726f772076657273696f6e2032372e302e30191c1c0000007a00000050415231"
        )
    )
    source = hl.parquet(tmp_path)
    assert whole(source) == {"n": [7], "k": [1]}
    assert source.fingerprint() == "aeaee98b7eff33a13f4de2d798298f0d"


def test_chunk_bytes_counts_the_columns_that_are_read(tmp_path):
    data = {"same": np.zeros(25_000), "small": np.zeros(25_000, np.int32)}
    path = write(tmp_path / "a", data, row_group_size=10_000)
    assert hl.parquet(path).chunk_bytes().tolist() == [120_000, 120_000, 60_000]
    assert hl.parquet(path, columns=["small"]).chunk_bytes().tolist() == [40_000, 40_000, 20_000]


@pytest.mark.parametrize("stored_bytes", [0, 2**20])
def test_a_large_footer_is_parsed_one_row_group_at_a_time(tmp_path, monkeypatch, stored_bytes):
    pl = pytest.importorskip("polars")
    data = {f"c{k}": [k * 1000 + i for i in range(40)] for k in range(16)}
    data["text"] = ["x" * 5 * i for i in range(40)]
    data["lists"] = [[i / 2, 1.0] for i in range(40)]
    data["at"] = [datetime.datetime(2020, 1, 1, 0, i) for i in range(40)]
    options = {"write_page_index": True, "sorting_columns": [pq.SortingColumn(0)]}
    write(tmp_path / "0", data, row_group_size=2, use_deprecated_int96_timestamps=True, **options)
    pl.DataFrame(data).write_parquet(tmp_path / "1", row_group_size=10)
    monkeypatch.setattr(parquet_footers, "_PARSED_BYTES", 0)
    monkeypatch.setattr(parquet_footers, "_STORED_BYTES", stored_bytes)
    source, parsed, parse = hl.parquet(tmp_path), [], pq.ParquetFile
    monkeypatch.setattr(
        pq, "ParquetFile", lambda x, **k: parsed.append(parse(x, **k)) or parsed[-1]
    )
    assert whole(source) == {name: column * 2 for name, column in data.items()}
    assert {footer.num_row_groups for footer in parsed} == {1}


@pytest.mark.parametrize(
    ("folder", "log", "cause"),
    [
        ("", "_delta_log/0.json", "Delta"),
        ("year=1/day=2", "_delta_log/0.json", "Delta"),
        ("Xq", "_delta_log/0.json", "Delta"),
        ("data/year=1", "metadata/00001-ab.metadata.json", "Iceberg"),
        ("year=1", ".hoodie/hoodie.properties", "Hudi"),
        ("2024/001", "2024/001/.hoodie_partition_metadata", "Hudi"),
        ("", "_spark_metadata/0", "Spark stream"),
        ("year=1", "year=1/_started_77", "not finished"),
    ],
)
def test_a_table_with_a_log_is_read_only_by_a_list_of_files(tmp_path, folder, log, cause):
    path = write(tmp_path / folder / "part-0-tid-77-a.parquet", {"id": [1]})
    assert len(hl.parquet(tmp_path)) == 1
    (tmp_path / log).parent.mkdir(exist_ok=True)
    (tmp_path / log).write_text("{}")
    for paths in tmp_path, tmp_path / "**/*.parquet", iter([path.parent]):
        with pytest.raises(ValueError, match=f"{cause}.*pass a list"):
            hl.parquet(paths)
    assert len(hl.parquet([path])) == 1


def test_what_only_resembles_a_log_is_no_obstacle(tmp_path):
    write(tmp_path / "data/part-0-tid-77-a.parquet", {"id": [1]})
    write(tmp_path / "data/_temporary/0/part-1.parquet", {"id": [2]})
    write(tmp_path / "metadata/labels.parquet", {"id": [3]})
    for name in "_started_77", "_committed_77", "_started_78":
        (tmp_path / "data" / name).touch()
    assert whole(hl.parquet(tmp_path / "data")) == {"id": [1]}


@pytest.mark.slow
def test_a_log_is_found_in_a_bucket(tmp_path):
    with serve_bucket() as bucket:
        bucket.put("t/data/k=1/a.parquet", write(tmp_path / "a", {"id": [1]}).read_bytes())
        url, options = f"{bucket.url}/t/data", {"storage_options": bucket.options}
        assert len(hl.parquet(url, **options)) == 1
        for log, cause in ("metadata/v1.metadata.json", "Iceberg"), ("data/_delta_log/0", "Delta"):
            bucket.put(f"t/{log}", b"{}")
            with pytest.raises(ValueError, match=cause):
                hl.parquet(f"{url}/*/*.parquet", **options)
        assert len(hl.parquet([f"{url}/k=1/a.parquet"], **options)) == 1


@pytest.mark.parametrize("step", [1, -1])
def test_a_column_of_only_nulls_takes_the_type_of_the_other_files(tmp_path, step):
    pd = pytest.importorskip("pandas")
    full = {"text": ["a"], "flag": [True], "ids": [[1, 2]], "at": [datetime.datetime(2020, 1, 1)]}
    pd.DataFrame(full).to_parquet(tmp_path / "a")
    pd.DataFrame(dict.fromkeys(full, [np.nan] * 2)).to_parquet(tmp_path / "b", row_group_size=1)
    paths = [tmp_path / "a", tmp_path / "b"][::step]
    assert whole(hl.parquet(paths, fill={"flag": False, "ids": [0, 0]})) == {
        "text": ["a", None, None][::step],
        "flag": [True, False, False][::step],
        "ids": [[1, 2], [0, 0], [0, 0]][::step],
        "at": [*full["at"], None, None][::step],
    }
    pd.DataFrame({"text": [np.nan, 0.5]}).to_parquet(tmp_path / "c", row_group_size=1)
    with pytest.raises(ValueError, match=r"string in .*a, but double in .*c"):
        hl.parquet([*paths, tmp_path / "c"], columns=["text"])


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x], lambda x: {"a": [x]}])
def test_integers_in_one_file_join_floats_in_another_unless_one_is_rounded(tmp_path, nest):
    def values(*integers):
        write(tmp_path / "a", {"x": list(map(nest, integers))})
        batch = next(iter(hl.Loader(hl.parquet(tmp_path), 8)))
        return jax.tree.leaves(batch)[0].ravel().tolist()

    write(tmp_path / "b", {"x": [nest(0.5)]})
    np.testing.assert_array_equal(values(3, None, 2**25), [3, np.nan, 2**25, 0.5])
    with pytest.raises(hl.RecordError, match=r"column 'x' of .*a holds .* 16777217 exactly"):
        values(3, 2**24 + 1)
    with jax.enable_x64(True):
        assert values(2**24 + 1) == [2**24 + 1, 0.5]


@pytest.mark.parametrize("nest", ["", "list", "struct", "map"])
@pytest.mark.parametrize("kind", [pa.string(), pa.large_binary()])
@pytest.mark.parametrize("store_schema", [True, False])
def test_repeated_text_counts_in_full_towards_the_limit(
    tmp_path, monkeypatch, nest, kind, store_schema
):
    text = pa.array(["x" * 1000, None, "y"] * 1000, kind)
    offsets = np.arange(3001, dtype=np.int32)
    column = {
        "": text,
        "list": pa.ListArray.from_arrays(offsets, text),
        "struct": pa.StructArray.from_arrays([text], ["a"]),
        "map": pa.MapArray.from_arrays(offsets, pa.array(["k"] * 3000), text),
    }[nest]
    path = write(tmp_path / "a", {"x": column}, store_schema=store_schema)
    other = write(tmp_path / "b", {"x": column.cast(arrow_types.plain(column.type))})
    expected = hl.parquet(path).__getitems__(range(3))
    monkeypatch.setattr(parquet_files, "CHUNK_LIMIT", 1_100_000)
    for paths in path, [path, other]:
        np.testing.assert_equal(hl.parquet(paths).__getitems__(range(3)), expected)
    monkeypatch.setattr(parquet_files, "CHUNK_LIMIT", 900_000)
    with pytest.raises(ValueError, match="past the limit"):
        hl.parquet(path)[0]


def test_text_that_repeats_the_row_before_counts_in_full_too(tmp_path, monkeypatch):
    texts = [f"{'x' * 1000}{i}" for i in range(1000)]
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    path = write(tmp_path / "a", {"x": texts}, **options)
    monkeypatch.setattr(parquet_files, "CHUNK_LIMIT", 1_100_000)
    assert whole(hl.parquet(path)) == {"x": texts}
    monkeypatch.setattr(parquet_files, "CHUNK_LIMIT", 900_000)
    with pytest.raises(ValueError, match="past the limit"):
        hl.parquet(path)[0]


def test_a_row_group_past_the_limit_is_not_skipped(tmp_path, monkeypatch):
    write(tmp_path / "a", {"x": [1]})
    write(tmp_path / "b", {"x": range(1000)})
    monkeypatch.setattr(parquet_files, "CHUNK_LIMIT", 1000)
    with pytest.raises(hl.RecordError, match="past the limit"):
        whole(hl.parquet(tmp_path), on_error="skip")


def test_a_long_string_that_repeats_is_in_memory_once(tmp_path):
    column = pa.DictionaryArray.from_arrays([0, None, 0] * 10_000, [b"x" * 200_000])
    rows = hl.parquet(write(tmp_path / "a", {"x": column}, store_schema=False)).read(np.arange(3))
    assert rows["x"].tolist() == [b"x" * 200_000, None, b"x" * 200_000]
    assert rows["x"][0] is rows["x"][2]
