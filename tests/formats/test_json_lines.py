import bz2
import codecs
import gzip
import json
import lzma
import re
import sys

import jax
import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._core import limits
from tests.formats.test_tar_shards import tar

ROWS = [{"id": n, "text": f"é\u2028\n{n}", "pair": [n, -n]} for n in range(150)]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]
CLEAN = b"\n".join(LINES) + b"\n"


def zstd(data):
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return pytest.importorskip(name).compress(data)


def source_of(tmp_path, *contents):
    for name, data in zip("abc", contents, strict=False):
        (tmp_path / f"{name}.jsonl").write_bytes(data)
    len(source := hl.json_lines(tmp_path))
    return source


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN[:-1],
        CLEAN.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\n" + codecs.BOM_UTF8, 1),
        b"\n" + CLEAN.replace(b"\n", b" \n\n\t\r\n  "),
    ],
    ids=["clean", "no last newline", "crlf", "marks", "blanks"],
)
def test_lines_as_people_write_them(tmp_path, data):
    source = source_of(tmp_path, data)
    assert list(source) == ROWS and source[-1] == ROWS[-1]
    assert source.__getitems__([7, 0, 7]) == [ROWS[7], ROWS[0], ROWS[7]]
    assert [x for batch in hl.Loader(source, 64) for x in batch["text"]] == [
        row["text"] for row in ROWS
    ]


@pytest.mark.parametrize("compress", [gzip.compress, zstd, bz2.compress, lzma.compress])
def test_a_compressed_file_is_one_chunk_and_is_named_if_cut_short(tmp_path, compress):
    data = compress(b"\n" + CLEAN[:1000]) + compress(CLEAN[1000:])
    source = source_of(tmp_path, data, CLEAN)
    assert list(source) == 2 * ROWS and source.chunk_edges().tolist() == [0, 150, 300]
    ids = np.concatenate([batch["id"] for batch in hl.Loader(source, 64, shuffle=True)])
    assert np.array_equal(
        ids, np.concatenate(list(hl.Loader(np.arange(300) % 150, 64, shuffle=True)))
    )
    with pytest.raises(OSError, match=r"a\.jsonl is cut short"):
        source_of(tmp_path, data[:-5])


def test_a_compressed_file_of_many_lines(tmp_path):
    numbers = list(range(40_000))
    source = source_of(tmp_path, gzip.compress(b"".join(b" %d\n" % n for n in numbers)))
    assert source.__getitems__(numbers) == numbers


def test_a_field_with_a_float_anywhere_is_float_everywhere(tmp_path):
    whole = b'{"x": 1, "n": 2, "in": {"v": [[1], [2]]}, "all": [{"y": 1}]}\n'
    other = b'{"x": 1.5, "n": 2, "in": {"v": [[1], [2.5]]}, "all": [{"y": 0.5}]}\n'
    batches = list(hl.Loader(source_of(tmp_path, whole * 3, whole + other), 2))
    assert len({str(jax.tree.map(np.result_type, batch)) for batch in batches}) == 1
    batch = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    np.testing.assert_array_equal(batch["x"], np.float32([1, 1, 1, 1, 1.5]), strict=True)
    assert batch["in"]["v"][-1].tolist() == [[1], [2.5]] and batch["all"][0]["y"][-1] == 0.5
    assert batch["n"].dtype == np.int32


def test_a_null_among_floats_is_nan_and_other_nulls_stay(tmp_path):
    nulls = b'{"x": null, "v": [null, 1], "w": null, "n": null, "text": null}\n'
    source = source_of(
        tmp_path, nulls, b'{"x": 0.5, "v": [0.5, 2], "w": [0.5], "n": 1, "text": ""}'
    )
    expected = {"x": np.nan, "v": [np.nan, 1], "w": None, "n": None, "text": None}
    np.testing.assert_equal(source[0], expected)
    (batch,) = hl.Loader(source, 2, transforms=[lambda row: (row["x"], row["v"])])
    np.testing.assert_array_equal(batch[0], np.float32([np.nan, 0.5]), strict=True)
    np.testing.assert_array_equal(batch[1], np.float32([[np.nan, 1], [0.5, 2]]), strict=True)


def test_a_float_leaves_the_integers_at_another_depth_of_its_list(tmp_path):
    source = source_of(tmp_path, b"[[5, 6], 0.5]\n[[7, 8], 1]\n")
    assert repr(list(source)) == "[[[5, 6], 0.5], [[7, 8], 1.0]]"


@pytest.mark.parametrize("big", [2**24 + 1, -(2**53) - 1, 10**400], ids=range(3))
def test_an_integer_that_a_float_would_round_stays_an_integer(tmp_path, big):
    source = source_of(tmp_path, b'{"x": 0.5}', b'{"x": 1073741824}\n{"x": %d}' % big)
    assert repr([row["x"] for row in source]) == repr([0.5, 2.0**30, big])
    for made in source, hl.subset(source, [0, 2]):
        with pytest.raises(hl.RecordError, match=rf"b\.jsonl, line 2.* {big}"):
            list(hl.Loader(made, 1, on_error="skip"))


def test_with_x64_the_integers_that_float64_holds_become_floats(tmp_path):
    with jax.enable_x64():
        source = source_of(tmp_path, b"16777217\n0.5\n9007199254740993\n")
        assert repr(list(source)) == "[16777217.0, 0.5, 9007199254740993]"
        batch = next(iter(hl.Loader(source, 2)))
    np.testing.assert_array_equal(batch, np.float64([16777217, 0.5]), strict=True)


@pytest.mark.parametrize("bad", [b'{"id": 3, "te', b'{"id": 1} {"id": 2}', b'"\xe9"', b"[" * 10**5])
def test_a_bad_line_is_named_and_can_be_skipped(tmp_path, bad):
    source = source_of(tmp_path, b"\n".join([*LINES[:3], b"", bad, *LINES[3:]]))
    with pytest.raises(hl.RecordError, match=r"a\.jsonl, line 5\)") as raised:
        list(hl.Loader(source, 8))
    assert (raised.value.index, raised.value.file) == (3, str(tmp_path / "a.jsonl"))
    with pytest.raises(ValueError, match=r"a\.jsonl, line 5: "):
        source[3]
    with pytest.warns(UserWarning, match="line 5"):
        ids = [x for batch in hl.Loader(source, 8, on_error="skip") for x in batch["id"]]
    assert ids == list(range(150))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(tar([("a.jsonl", CLEAN)])), "is a tar or zip archive"),
        (b"PK\x03\x04" + CLEAN, "is a tar or zip archive"),
        (CLEAN[:-9], "is cut short at line 150"),
        (json.dumps(ROWS).encode(), "is one JSON document"),
        (json.dumps(ROWS, indent=1).encode(), "is one JSON document"),
        (json.dumps(ROWS[0], indent=1).encode(), "is one JSON document"),
        (b"[" + b",\n".join(LINES) + b"]", "is one JSON document"),
        (CLEAN.decode().encode("utf-16"), "is UTF-16"),
        (CLEAN.decode().encode("utf-16-be"), "is UTF-16"),
        (
            CLEAN.replace(b"\n", b"\r"),
            "is not a JSON lines file. At line 1, its lines end in a carr",
        ),
        (b"a,b\n1,2\n", "is not a JSON lines file"),
        (b"PAR1" + np.random.default_rng(0).bytes(10**5), "is not a JSON lines file"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named(tmp_path, data, cause):
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path}/b.jsonl {cause}")):
        source_of(tmp_path, CLEAN, data)


def test_two_bad_lines_do_not_make_a_good_one(tmp_path):
    with pytest.raises(ValueError, match="line 2"):
        source_of(tmp_path, b"0\n[1\n2]\n3, 4\n").__getitems__(range(4))


def test_the_limits_on_a_record_and_a_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_LIMIT", 100)
    monkeypatch.setattr(limits, "CHUNK_LIMIT", 10**5)
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: it is longer than the 100 bytes"):
        source_of(tmp_path, b'1\n"' + b"x" * 100 + b'"\n')
    with pytest.raises(ValueError, match=r"a\.jsonl is compressed.*100,000 bytes"):
        source_of(tmp_path, gzip.compress(CLEAN * 20))


def test_the_chunks_never_change(tmp_path):
    data = b"".join(b'"%s"\n' % (b"x" * (n * 7919 % 100_000)) for n in range(200))
    assert source_of(tmp_path, data, CLEAN).chunk_edges().tolist() == [0, 87, 172, 200, 350]


@pytest.mark.parametrize(
    "empty", [b"", codecs.BOM_UTF8 + b"\r\n", gzip.compress(b"")], ids=range(3)
)
def test_a_shard_may_be_empty_but_not_all_of_them(tmp_path, empty):
    with pytest.raises(ValueError, match=r"a\.jsonl is empty, like all the other files"):
        source_of(tmp_path, empty, empty)
    source = source_of(tmp_path, empty, CLEAN, empty)
    assert list(source) == ROWS and source.chunk_edges().tolist() == [0, 150]


@pytest.mark.parametrize(("shard", "note"), [("a.jsonl", "sizes.json"), ("a.json", "state.json")])
def test_a_document_beside_the_shards_is_a_record_only_if_it_is_named(tmp_path, shard, note):
    (tmp_path / shard).write_bytes(CLEAN)
    (tmp_path / "dataset_infos.json").write_text("{}")
    assert list(hl.json_lines(tmp_path)) == ROWS
    (tmp_path / note).write_text("{}")
    with pytest.raises(ValueError, match=f"{note} is one JSON value"):
        len(hl.json_lines(tmp_path))
    names = [shard, "dataset_infos.json", note]
    assert list(hl.json_lines(tmp_path / name for name in names)) == [*ROWS, {}, {}]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([b"[3, 0.5]\n[4, 1]", b"[5, 2]"], [[3, 0.5], [4, 1.0], [5, 2.0]]),
        ([b"[[1, 2], [1, 1]]\n[[3, 4], [0.5, 2]]"], [[[1, 2], [1.0, 1]], [[3, 4], [0.5, 2]]]),
        ([b"[[1, 1]]\n[[2, 0.5], [3, 1]]"], [[[1, 1.0]], [[2, 0.5], [3, 1.0]]]),
        ([b"[1, 0.5]", b"[2]"], [[1, 0.5], [2.0]]),
        ([b"[0.5, 1.5]\n[1.5, null]"], [[0.5, 1.5], [1.5, np.nan]]),
    ],
    ids=["row", "row of lists", "list of rows", "lengths vary", "null"],
)
def test_each_place_of_a_short_list_of_one_length_has_its_own_type(tmp_path, files, expected):
    assert repr(list(source_of(tmp_path, *files))) == repr(expected)


@pytest.mark.parametrize("form", [b"%s", b'{"x": [%s, 1]}'])
@pytest.mark.parametrize("lines", [(b"16777217", b"0.5"), (b"0.5", b"16777217")], ids=range(2))
def test_an_integer_that_would_be_rounded_is_named_wherever_it_lies(tmp_path, form, lines):
    source = source_of(tmp_path, *(form % line for line in lines))
    halves = [hl.json_lines(path) for path in sorted(tmp_path.iterdir())]
    for made in source, hl.split(source, [1.0])[0], hl.subset(source, [1, 0]), hl.concat(halves):
        with pytest.raises((hl.RecordError, ValueError), match=r"16777217.* exactly"):
            list(hl.Loader(made, 2))


@pytest.mark.parametrize("odd", [b'{"x": "a"}', b'{"x": [1]}', b'{"y": 1}', b'{"x": null}'])
def test_an_odd_first_line_is_named_beside_the_line_that_fails(tmp_path, odd):
    with pytest.raises(hl.RecordError, match=r"a\.jsonl, line 3\).* is in .*a\.jsonl, line 1\."):
        list(hl.Loader(source_of(tmp_path, odd + b'\n\n{"x": 1}\n'), 2))
