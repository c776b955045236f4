"""How the function is called, and what becomes of records that are dropped or raise."""

import concurrent.futures
import itertools
import json
import sys

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from hybrid_loader._prepare import parts, progress, source, units
from tests.helpers import Numbers, failing, write_array_record
from tests.prepare.tools import (
    Counting,
    assert_same,
    documents,
    expected,
    records_of,
    tokenize,
    write_shards,
)

DOCUMENTS = documents(2500)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), DOCUMENTS, 2)


def test_results_come_in_order_and_a_later_call_runs_only_the_check(shards, tmp_path):
    first, second = Counting(), Counting()
    for fn in first, second:
        prepared = hl.prepare(hl.json_lines(shards), fn, tmp_path)
        assert_same(records_of(prepared), expected(DOCUMENTS))
        assert prepared.skipped == []
    assert len(first.ids) < 2500 + 70
    assert 24 <= len(second.ids) <= 40


@pytest.mark.parametrize(
    "give",
    [
        list,
        iter,
        lambda x: [y for y in x if y],
        lambda x: {key: [y[key] for y in x if y] for key in ("id", "tokens")},
        lambda x: hl.concat([[y for y in x if y]]) if any(x) else (),
    ],
    ids=["with None", "iterator", "filtered", "columns", "source"],
)
def test_a_batched_function_gets_neighbours_from_one_file(shards, tmp_path, give):
    calls = []

    def fn(records):
        calls.append([x["id"] for x in records])
        return give(list(map(tokenize, records)))

    prepared = hl.prepare(hl.json_lines(shards), fn, tmp_path, batched=True)
    assert_same(records_of(prepared), expected(DOCUMENTS))
    assert 500 <= max(map(len, calls)) <= 1000
    for ids in calls:
        assert ids == list(range(ids[0], ids[-1] + 1)) and ids[0] // 1250 == ids[-1] // 1250


def test_a_batched_function_may_give_more_records_or_a_table(tmp_path):
    def twice(numbers):
        return pa.table({"n": np.repeat(numbers, 2)})

    prepared = hl.prepare(np.arange(5), twice, tmp_path, batched=True)
    assert [x["n"] for x in prepared] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize("result", [None, "text", 3, {"a": [1], "b": [1, 2]}, {"a": 1}])
def test_a_batched_function_must_return_records(tmp_path, result):
    with pytest.raises(TypeError, match="with batched=True"):
        hl.prepare([1, 2], lambda _: result, tmp_path, batched=True, on_error="skip")


def segments(rows):
    found = (row["tokens"][row["segment_ids"] == x] for row in rows for x in range(1, 257))
    return sorted(x.tobytes() for x in found if len(x))


def test_a_function_that_packs_stores_rows_even_if_it_keeps_no_document(shards, tmp_path):
    def fn(records):
        return hl.pack([x["tokens"] for x in expected(records) if x["id"] >= 1250], 256)

    for _ in range(2):
        rows = hl.prepare(hl.json_lines(shards), fn, tmp_path, batched=True)
    kept = [x["tokens"].tobytes() for x in expected(DOCUMENTS[1250:])]
    assert segments(records_of(rows)) == sorted(kept)
    assert len(rows) * 256 < 1.05 * sum(map(len, kept))
    assert not (tmp_path / "_prepare/lengths").exists()
    with pytest.raises(ValueError, match="nothing to pack"):
        hl.pack([], 256)


def test_a_batch_whose_documents_are_all_too_long_gives_no_rows(tmp_path):
    def fn(numbers):
        return hl.pack([[x] * (4 if x < 1000 else 5) for x in numbers], 4, too_long="drop")

    assert len(hl.prepare(range(2000), fn, tmp_path, batched=True)) == 1000


def test_pack_plans_from_the_stored_lengths(shards, tmp_path, monkeypatch):
    prepared, decoded = hl.prepare(hl.json_lines(shards), tokenize, tmp_path), []
    decode = source.decode
    monkeypatch.setattr(source, "decode", lambda *x: decoded.append(1) or decode(*x))
    packed = hl.pack(hl.subset(prepared, slice(5, None)), 256)
    assert len(decoded) == 1 < len(prepared.chunk_sizes)  # For the form of the first record.
    assert_same(records_of(packed), records_of(hl.pack(expected(DOCUMENTS)[5:], 256)))

    prepared.close()
    next((tmp_path / "_prepare/lengths").iterdir()).write_bytes(b"damaged")
    with pytest.raises(hl.StorageError, match=r"\.npy is missing or damaged"):
        hl.pack(prepared, 256)


def test_arrays_of_different_lengths_have_no_stored_length(tmp_path):
    prepared = hl.prepare(range(1, 5), lambda n: {"a": np.ones(n), "b": np.ones(2)}, tmp_path)
    with pytest.raises(hl.RecordError, match="length"):
        hl.pack(prepared, 8)


def refusing(bad, batched):
    def fn(number):
        if number in bad:
            raise StopIteration("no good")  # A generator or `map` would take it for the end.
        return number

    return (lambda numbers: [fn(x) for x in numbers]) if batched else fn


@pytest.mark.parametrize("batched", [False, True])
def test_skip_leaves_out_exactly_the_records_that_raise(tmp_path, batched):
    numbers, fn = Numbers(2100, failing(7, 1500)), refusing({0, 8, 9, 2099}, batched)
    for _ in range(2):
        with pytest.warns(UserWarning, match="skipped 6 records"):
            prepared = hl.prepare(numbers, fn, tmp_path, batched=batched, on_error="skip")
        assert prepared.skipped == [0, 7, 8, 9, 1500, 2099]
        assert records_of(prepared) == sorted(set(range(2100)) - set(prepared.skipped))
    with pytest.raises(ValueError, match='was prepared with on_error="skip"'):
        hl.prepare(numbers, fn, tmp_path, batched=batched)
    with pytest.raises(ValueError, match="another function"):
        hl.prepare(numbers, refusing({}, batched), tmp_path, batched=batched, on_error="skip")


@pytest.mark.parametrize("batched", [False, True])
def test_an_error_names_the_record_and_a_rerun_with_skip_goes_on(shards, tmp_path, batched):
    one = Counting(lambda record: 1 // (record["id"] - 2000))
    fn = (lambda records: list(map(one, records))) if batched else one
    with pytest.raises(hl.RecordError, match=r"2000 \(in .*01.jsonl.gz, line 751\) raised Zero"):
        hl.prepare(hl.json_lines(shards), fn, tmp_path, batched=batched)
    one.ids.clear()
    with pytest.warns(UserWarning, match="record 2000 raised ZeroDivisionError"):
        prepared = hl.prepare(hl.json_lines(shards), fn, tmp_path, batched=batched, on_error="skip")
    assert len(prepared) == 2499 and len({x for x in one.ids if x < 1250}) < 50


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("error", [hl.StorageError, MemoryError])
@pytest.mark.parametrize("in_read", [False, True])
def test_skip_never_hides_a_failure_of_the_machine(tmp_path, batched, error, in_read):
    hook = failing(50, error=error)

    def fn(given):
        for number in np.ravel(given) if not in_read else ():
            hook(number)
        return given

    with pytest.raises(error):
        numbers = Numbers(99, hook if in_read else None)
        hl.prepare(numbers, fn, tmp_path, batched=batched, on_error="skip")


def test_a_batch_that_raises_only_as_a_whole_blames_no_record(tmp_path):
    with pytest.raises(RuntimeError, match="records 0 to 49, but on none of them alone"):
        hl.prepare(range(50), lambda x: x[: 1 // (len(x) < 40)], tmp_path, batched=True)


def test_a_result_with_no_records_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"no result for any record\. It dropped them all"):
        hl.prepare(range(5), lambda _: None, tmp_path / "a")
    with pytest.raises(ValueError, match="skipped 5 of them: record 0 raised TypeError"):
        hl.prepare(range(5), len, tmp_path / "b", on_error="skip")


def test_a_function_that_fails_at_once_leaves_a_folder_that_another_may_use(tmp_path):
    with pytest.raises(hl.RecordError):
        hl.prepare(range(5), len, tmp_path)
    assert list(hl.prepare(range(3), str, tmp_path)) == ["0", "1", "2"]


def test_a_function_whose_results_vary_is_refused_before_the_work(tmp_path):
    counter = itertools.count()
    with pytest.raises(ValueError, match="two different results"):
        hl.prepare(range(10**6), lambda _: next(counter), tmp_path)
    assert next(counter) < 50


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"source": lambda: iter([1])}, TypeError, "has no length"),
        ({"source": []}, ValueError, "is empty"),
        ({"fn": "folder"}, TypeError, "needs a function"),
        ({"folder": None}, TypeError, "path or a URL"),
        ({"batched": 100}, TypeError, "True or False"),
        ({"on_error": "ignore"}, ValueError, "'raise' or 'skip'"),
        ({"num_workers": -1}, ValueError, "num_workers must be"),
        ({"executor": 4}, TypeError, "get_executor"),
        ({"executor": concurrent.futures.Executor(), "num_workers": 1}, ValueError, "only one"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, changes, error, words):
    with pytest.raises(error, match=words):
        hl.prepare(**{"source": [1], "fn": str, "folder": tmp_path} | changes)
    assert not list(tmp_path.iterdir())


def test_no_unit_spans_two_files(tmp_path):
    sizes = [1, 250, 30, 1000, 7]
    for number, size in enumerate(sizes):
        pq.write_table(pa.table({"n": range(size)}), tmp_path / f"{number}.parquet", 20)
        write_array_record(tmp_path / f"{number}.rec", [b"x"] * size)
        (tmp_path / f"{number}.jsonl").write_text("1\n" * size)
    table, lines = hl.parquet(tmp_path / "*.parquet"), hl.json_lines(tmp_path / "*.jsonl")
    others = hl.mapped(hl.concat([table, lines]), str), hl.subset(table, slice(None, None, 3))
    for files in table, lines, hl.array_records(tmp_path / "*.rec"), *others:
        edges = units.unit_edges(files, batched=False)
        assert edges[0] == 0 and edges[-1] == len(files) and len(edges) < 50
        for start, stop in itertools.pairwise(edges):
            assert 0 < stop - start <= 100
            assert len(set(map(files.file_of, range(start, stop)))) == 1


def test_row_groups_are_cut_by_size(tmp_path):
    prepared = hl.prepare(range(20), lambda _: np.zeros(2**16), tmp_path)
    assert prepared.chunk_sizes == [8, 8, 4]
    assert prepared.chunk_bytes().max() <= parts.GROUP_BYTES


def test_threads_get_the_callers_jax_settings(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(2) as pool, jax.enable_x64(True):
        prepared = hl.prepare(range(300), jax.numpy.asarray, tmp_path, executor=pool)
    assert_same(records_of(prepared), list(np.arange(300)))
    assert json.loads((tmp_path / "_prepare/manifest.json").read_text())["form"]["dtype"] == "int64"


@pytest.mark.parametrize("has_tqdm", [True, False])
def test_long_work_shows_progress(tmp_path, monkeypatch, capsys, has_tqdm):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "INTERVAL", 0)
    if not has_tqdm:
        monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    hl.prepare(range(300), str, tmp_path)
    assert "3/3" in capsys.readouterr().err
    hl.prepare(range(300), str, tmp_path)
    assert capsys.readouterr().err == ""
    hl.prepare(hl.json_lines(write_shards(tmp_path / "in", documents(9), 2)), str, tmp_path / "out")
    assert "indexed files" in capsys.readouterr().err


def test_a_batched_tuple_of_columns_is_not_taken_for_two_records(tmp_path):
    with pytest.raises(TypeError, match=r"a tuple of arrays or lists.* zip"):
        hl.prepare(range(50), lambda x: (np.array(x), np.array(x)), tmp_path, batched=True)
    pairs = hl.prepare(range(50), lambda x: zip(x, x, strict=True), tmp_path, batched=True)
    assert list(pairs) == [(x, x) for x in range(50)]
