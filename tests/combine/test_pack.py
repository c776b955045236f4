"""Packing, against plain Python."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from hybrid_loader._formats.parquet_files import Footer

SPAN = 10_000


def documents(lengths):
    """A token says which document it is from, and where."""
    return [
        SPAN * (number + 1) + np.arange(size, dtype=np.int32) for number, size in enumerate(lengths)
    ]


def segments(row):
    """The tokens of each segment, once the row's numbering has been checked."""
    ids, found = row["segment_ids"].tolist(), []
    for number in range(1, max(ids) + 1):
        found.append(row["tokens"][row["segment_ids"] == number].tolist())
    padding = [0] * ids.count(0)
    assert ids == [n for n, tokens in enumerate(found, 1) for _ in tokens] + padding
    assert (
        row["positions"].tolist() == [x for tokens in found for x in range(len(tokens))] + padding
    )
    assert row["tokens"][len(ids) - len(padding) :].tolist() == padding and all(found)
    return found


def cases():
    rng = np.random.default_rng(0)
    for _ in range(40):
        length = int(rng.integers(1, 20))
        lengths = (
            rng.lognormal(rng.uniform(0, 3), 1.2, rng.integers(1, 60)).astype(int).clip(0, 900)
        )
        yield [*lengths.tolist(), length], length, [None, 1, 2, 3][rng.integers(4)]
    yield rng.integers(0, 9, 3000).tolist(), 4, None  # Several neighbourhoods.


def test_fit_has_every_token_once_and_cuts_only_what_is_longer_than_a_row():
    for lengths, length, most in cases():
        docs = documents(lengths)
        packed = hl.pack(docs, length, max_records=most)
        rows = [segments(row) for row in packed.__getitems__(range(len(packed)))]
        pieces = [doc[x : x + length].tolist() for doc in docs for x in range(0, len(doc), length)]
        assert sorted(piece for row in rows for piece in row) == pieces
        assert max(map(len, rows)) <= (most or length)
        for number, row in enumerate(rows[:50]):
            assert packed.records(number).tolist() == [piece[0] // SPAN - 1 for piece in row]
        assert packed.fill == sum(lengths) / (len(rows) * length)
        assert packed.lengths.tolist() == lengths


def test_concat_lays_the_records_end_to_end():
    for lengths, length, most in cases():
        docs, expected = documents(lengths), [[]]
        for doc in map(np.ndarray.tolist, docs):
            while doc:
                if sum(map(len, expected[-1])) == length or len(expected[-1]) == most:
                    expected.append([])
                room = length - sum(map(len, expected[-1]))
                expected[-1].append(doc[:room])
                doc = doc[room:]
        packed = hl.pack(docs, length, method="concat", max_records=most)
        assert [segments(row) for row in packed.__getitems__(range(len(packed)))] == expected


def test_dicts_keep_their_keys_dtypes_and_later_axes():
    records = [
        {"audio": np.full((size, 2), size, np.float16), "labels": [size] * size}
        for size in (1, 3, 0)
    ]
    (batch,) = hl.Loader(hl.pack(records, 5, pad_value={"labels": -100}), 1)
    assert batch["audio"].dtype == np.float16 and batch["segment_ids"].dtype == np.int32
    assert batch["audio"][0, :, 1].tolist() == [1, 3, 3, 3, 0]
    assert batch["labels"].tolist() == [[1, 3, 3, 3, -100]]


def test_a_held_out_split_gives_an_exact_sum_over_its_tokens():
    docs = documents(np.random.default_rng(0).integers(0, 40, 50))
    _, held_out = hl.split(docs, [0.7, 0.3])

    def add(total, batch, mask):
        return total + jnp.array([(batch["tokens"] % 97).sum(), (batch["segment_ids"] > 0).sum()])

    tokens = np.concatenate([docs[x] for x in held_out.indices])
    found = hl.Loader(hl.pack(held_out, 16), 4).reduce(add, jnp.zeros(2, int))
    assert found.tolist() == [(tokens % 97).sum(), len(tokens)]


def test_given_lengths_spare_the_pass_and_a_copy_has_the_plan():
    docs, read = documents([3, 4, 5, 100]), []
    source = hl.mapped(range(4), lambda index: read.append(index) or docs[index])
    packed = hl.pack(source, 8, lengths=[3, 4, 5, 100])
    assert read == [0]
    assert len(np.concatenate([x["tokens"] for x in hl.Loader(packed, 1, num_threads=0)])) == 14
    assert read.count(3) == 1  # Not once for each of its rows.
    copy = pickle.loads(pickle.dumps(hl.pack(docs, 8)))
    assert segments(copy[13]) == segments(packed[13])


@pytest.mark.parametrize("method", ["fit", "concat"])
@pytest.mark.parametrize("wrong", [[0, 4, 5], [3, 0, 5], [3, 3, 5], [3, 4, 9], [3, 4, 0]])
def test_lengths_that_disagree_are_an_error_at_that_record(method, wrong):
    index = int(np.flatnonzero(np.array(wrong) != [3, 4, 5])[0])
    with pytest.raises(hl.RecordError, match=f"record {index}: it has the length") as caught:
        packed = hl.pack(documents([3, 4, 5]), 8, method=method, lengths=wrong)
        list(hl.Loader(packed, 1, on_error="skip"))
    assert caught.value.index == index


def test_a_bad_record_is_named_by_its_own_index_and_file(tmp_path):
    for name, lines in ("a", ["[1, 2]"] * 5), ("b", ["[3, 4]", "[5, oops]", "[6, 7]"]):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
    source = hl.json_lines(tmp_path)
    with pytest.raises(hl.RecordError, match=r"record 6 \(in .*b.jsonl, line 2\)"):
        hl.pack(source, 4)
    packed = hl.pack(source, 4, lengths=[2] * 8)
    with pytest.raises(hl.RecordError, match=r"packed row 3, record 6 \(in .*line 2") as caught:
        list(hl.Loader(packed, 2))
    assert (caught.value.index, caught.value.file) == (6, str(tmp_path / "b.jsonl"))
    with pytest.warns(UserWarning, match="a packed row, with all its records.*record 6"):
        assert sum(len(x["tokens"]) for x in hl.Loader(packed, 2, on_error="skip")) == 3


@pytest.mark.parametrize("length", [255, 256, 257, 2**16 - 1, 2**16, 2**16 + 1])
def test_ids_and_positions_do_not_overflow_at_the_width_of_a_narrow_integer(length):
    packed = hl.pack([np.ones(length, np.int8), np.ones(length - 1, np.int8)], length)
    assert packed[0]["positions"].tolist() == [*range(length)]
    assert packed[1]["positions"].tolist() == [*range(length - 1), 0]
    count = min(length, 300)
    ids = hl.pack(np.ones((count, 1), np.int8), count + 1)[0]["segment_ids"]
    assert ids.tolist() == [*range(1, count + 1), 0]


def test_a_fault_that_is_found_after_packing_names_the_records_of_its_row():
    packed = hl.pack([[1, 2, 3, 4], [5], [2**40]], 4)
    with pytest.raises(hl.RecordError, match=r"packed from the records \[1, 2\].*not fit int32"):
        list(hl.Loader(packed, 2))


def test_provenance_names_the_document_of_each_segment_of_a_step(tmp_path):
    docs = documents(np.random.default_rng(0).integers(0, 12, 60))
    for name, own in ("a", docs[:20]), ("b", docs[20:40]):
        pq.write_table(pa.table({"tokens": own}), tmp_path / f"{name}.parquet")
    web, _ = hl.split(hl.parquet(tmp_path), [0.7, 0.3])
    rest = hl.mapped(hl.concat([docs[40:45], docs[45:]]), np.copy)
    parts = {"web": hl.pack(web, 8), "rest": hl.pack(rest, 8, method="concat")}
    mixture = hl.mix(parts, {"web": 2, "rest": 1})
    loader = hl.Loader(mixture, 5, shuffle=True)
    for step, (batch, _) in enumerate(loader.iterate(steps=12)):
        expected = []
        for row in range(5):
            for tokens in segments({key: x[row] for key, x in batch.items()}):
                if (n := tokens[0] // SPAN - 1) < 40:
                    expected.append((row, ("web",), n, str(tmp_path / f"{'ab'[n // 20]}.parquet")))
                else:
                    expected.append((row, ("rest", n >= 45), n - (45 if n >= 45 else 40), None))
        found = mixture.provenance(loader.indices(step))
        assert [(x.row, x.parts, x.index, x.file) for x in found] == expected
    (found,) = web.provenance([-1, 3])
    assert found.row == 1 and np.array_equal(found.source[found.index]["tokens"], web[3]["tokens"])


@pytest.mark.parametrize("mixed", [False, True], ids=["alone", "in a mixture"])
@pytest.mark.parametrize("method", ["fit", "concat"])
def test_packed_parquet_decodes_each_row_group_about_once(tmp_path, monkeypatch, method, mixed):
    docs = documents(np.random.default_rng(0).integers(1, 50, 12_000))
    pq.write_table(pa.table({"tokens": docs}), tmp_path / "a.parquet", row_group_size=200)
    decodes, read = [], Footer.read
    monkeypatch.setattr(Footer, "read", lambda *args: decodes.append(args[1]) or read(*args))
    packed = hl.pack(hl.parquet(tmp_path), 32, method=method)
    assert sorted(set(decodes)) == list(range(60)) and len(decodes) <= 61

    decodes.clear()
    source = hl.mix([packed, hl.pack([[1]], 32)], [1, 3]) if mixed else packed
    loader = hl.Loader(source, 64, shuffle=hl.ChunkShuffle(2), num_threads=0, chunk_memory=2**20)
    steps = -(-len(packed) * (4 if mixed else 1) // 64)
    tokens = np.concatenate([batch["tokens"] for batch, _ in loader.iterate(steps=steps)])
    assert np.array_equal(np.unique(tokens[tokens > 1]), np.concatenate(docs))
    assert len(decodes) <= 1.5 * 60


def test_a_checkpoint_of_another_plan_is_refused_by_name():
    saved = hl.Loader(hl.pack(documents([3, 4]), 4), 1).iterate().get_state()
    for other in hl.pack(documents([4, 3]), 4), np.zeros((2, 4)):
        with pytest.raises(ValueError, match="another order: packing was"):
            hl.Loader(other, 1).load_state(json.loads(json.dumps(saved)))


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (["some text"], {}, "'tokens' has the type str. Tokenise"),
        ([{"id": 7}], {"lengths": [1]}, "'id' has the type int"),
        ([{"a": [1], "id": "x"}], {}, "'id' has the type str"),
        ([[1], None], {}, "record 1: .* is None. Give a null an empty list"),
        ([{"a": [1], "b": [1, 2]}], {}, "arrays of one length"),
        ([{"positions": [1]}], {}, "which hl.pack adds"),
        ([["a"]], {}, "arrays of numbers"),
        ([[], []], {}, "nothing to pack"),
        ([[1]], {"lengths": [1, 1]}, "one for each of the 1 records"),
        ([[1]], {"lengths": [-1]}, r"lengths\[0\] is -1"),
        ([[1]], {"lengths": [np.nan]}, r"lengths\[0\] is nan"),
        ([[1]], {"method": "first"}, "method must be"),
        ([[1]], {"max_records": 0}, "max_records must be from 1"),
        ([np.uint8([1])], {"pad_value": -1}, "does not fit"),
        (hl.concat([[[1]], [np.array([0.5])]]), {}, "part 1 differs in form"),
    ],
)
def test_bad_input_is_refused_at_once(records, options, message):
    with pytest.raises((TypeError, ValueError, hl.RecordError), match=message):
        hl.pack(records, 4, **options)
