"""`too_long`, scalars and a length for each key, against plain Python."""

import json
import pickle

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import Keep

SPAN = 10_000


def records(lengths, form=np.asarray):
    """From each key's lengths. A token says which record it is from, and where."""
    return [
        {key: form(SPAN * (number + 1) + np.arange(x[number])) for key, x in lengths.items()}
        | {"weight": number + 0.5}
        for number in range(len(next(iter(lengths.values()))))
    ]


def expected_row(pieces, length):
    """From the weight and each key's tokens of each segment."""
    row = {}
    for key, size in length.items():
        prefix = f"{key}_"
        own = {key: [], **{prefix + x: [] for x in ("segment_ids", "positions", "weight")}}
        for number, piece in enumerate(pieces, 1):
            own[key] += piece[key]
            own[prefix + "segment_ids"] += [number] * len(piece[key])
            own[prefix + "positions"] += range(len(piece[key]))
            own[prefix + "weight"] += [piece["weight"]] * len(piece[key])
        assert len(own[key]) <= size
        row |= {name: x + [0] * (size - len(x)) for name, x in own.items()}
    return row


def pieces_of(record, length, too_long):
    count = max(-(-len(record[key]) // size) for key, size in length.items())
    count = {"split": count, "truncate": min(count, 1), "drop": int(count == 1)}[too_long]
    return [
        {key: list(record[key][n * size : (n + 1) * size]) for key, size in length.items()}
        | {"weight": record["weight"]}
        for n in range(count)
    ]


def as_lists(row):
    return {key: x.tolist() for key, x in row.items()}


@pytest.mark.parametrize("too_long", ["split", "truncate", "drop"])
def test_each_key_has_its_own_length_and_a_record_lies_in_one_row(too_long):
    rng = np.random.default_rng(0)
    for case in range(25):
        length = {key: int(rng.integers(1, 16)) for key in "cab"[: 1 + case % 3]}
        count, most = 3000 if case == 1 else rng.integers(1, 40), [None, 1, 3][rng.integers(3)]
        lengths = {
            key: [*(size / 4 * rng.lognormal(0, 1.3, count)).astype(int).clip(0, 99), 1]
            for key, size in length.items()
        }
        given = records(lengths, [np.asarray, np.ndarray.tolist][case % 2])
        packed = hl.pack(given, length, too_long=too_long, max_records=most)
        left = [pieces_of(record, length, too_long) for record in given]
        tokens = sum(len(piece[key]) for pieces in left for piece in pieces for key in length)
        for number, row in enumerate(packed.__getitems__(range(len(packed)))):
            pieces = [left[index].pop(0) for index in packed.records(number)]
            assert as_lists(row) == expected_row(pieces, length) and len(pieces) <= (most or 99)
        assert not any(left)
        long = [n for n, x in enumerate(given) if any(len(x[k]) > length[k] for k in length)]
        assert packed.truncated.tolist() == (long if too_long == "truncate" else [])
        assert packed.dropped.tolist() == (long if too_long == "drop" else [])
        assert as_lists(packed.lengths) == lengths
        assert packed.fill == tokens / (len(packed) * sum(length.values()))


@pytest.mark.parametrize("too_long", ["split", "truncate", "drop"])
def test_with_one_length_a_scalar_is_repeated_over_its_segment(too_long):
    sizes = [3, 0, 45, 8, 9, 2, 1]
    given = records({"a": sizes, "b": sizes})
    packed = hl.pack(given, 8, too_long=too_long)
    left = [pieces_of(record, {"a": 8}, too_long) for record in given]
    for number in range(len(packed)):
        row = expected_row([left[index].pop(0) for index in packed.records(number)], {"a": 8})
        wanted = {key.removeprefix("a_"): x for key, x in row.items()} | {"b": row["a"]}
        assert as_lists(packed[number]) == wanted
    assert not any(left) and packed.lengths.tolist() == sizes
    assert [*packed.truncated, *packed.dropped] == ([] if too_long == "split" else [2, 4])


def test_rows_are_the_same_as_grains_and_no_more():
    length, rng = {"inputs": 64, "targets": 16}, np.random.default_rng(0)
    given = records({key: rng.integers(1, size // 2, 400) for key, size in length.items()})
    given = [{key: record[key] for key in length} for record in given]

    def first_fit(source, bins):
        stream = grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(0, 0))
        packer = grain.experimental.FirstFitPackIterDataset
        return list(packer(stream, length_struct=length, num_packing_bins=bins))

    packed = hl.pack(given, length)
    assert len(packed) <= len(first_fit(given, 400))
    for number in 0, len(packed) - 1:
        (row,) = first_fit([given[index] for index in packed.records(number)], 1)
        views.assert_same(packed[number], row)


def test_only_records_of_one_array_are_split_unasked(tmp_path):
    assert len(hl.pack([{"tokens": [1] * 9, "weight": 2}], 4)) == 3
    chats = [{"tokens": [1] * size, "labels": [1] * size} for size in (4, 9, 5)]
    assert len(hl.pack(chats, 4, method="concat")) == 5
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, chats)))
    message = r"record 1 \(in .*a.jsonl, line 2\): it has 9 tokens.* room for 4.* 2 are too long"
    with pytest.raises(ValueError, match=message):
        hl.pack(hl.json_lines(tmp_path), 4)
    with pytest.raises(ValueError, match=r"record 1: its 'tokens' has 9 tokens.* 1 is too long"):
        hl.pack(chats, {"labels": 9, "tokens": 8})
    with pytest.raises(ValueError, match="record 0: it has 5 tokens"):
        hl.pack([[1] * 5], 4, too_long="error")


def test_scalars_keep_their_dtypes_and_have_their_own_padding(tmp_path):
    table = pa.table({"x": [[1, 2], [3]], "w": np.float16([0.5, 2]), "ok": [True, False]})
    pq.write_table(table, tmp_path / "a.parquet")
    listed = [
        {"x": [1, 2], "w": np.array(0.5, np.float16), "ok": True},
        {"x": [3], "w": np.float16(2), "ok": np.False_},
    ]
    for source in table, hl.parquet(tmp_path), listed:
        row = hl.pack(source, 4, pad_value={"w": -1})[0]
        views.assert_same(row["w"], np.float16([0.5, 0.5, 2, -1]))
        views.assert_same(row["ok"], np.array([True, True, False, False]))
    whole_first = [{"x": [1], "w": 1}, {"x": [2], "w": 0.25}]
    assert hl.pack(whole_first, 3)[0]["w"].tolist() == [1, 0.25, 0]


def test_a_scalar_with_a_length_of_its_own_takes_one_place():
    packed = hl.pack([{"x": [7], "label": label} for label in (4, 5, 6)], {"x": 8, "label": 2})
    assert [row["label"].tolist() for row in packed] == [[4, 5], [6, 0]]
    assert packed[0]["label_segment_ids"].tolist() == [1, 2]


def test_an_empty_list_does_not_decide_the_form():
    given = [{"a": [1], "b": []}, {"a": [], "b": np.ones((1, 2), np.int8)}]
    row = hl.pack(given, {"a": 2, "b": 2})[0]
    views.assert_same(row["b"], np.int8([[1, 1], [0, 0]]))
    assert (row["a_segment_ids"].tolist(), row["b_segment_ids"].tolist()) == ([1, 0], [2, 0])


def test_filtered_records_take_no_room():
    source = grain.MapDataset.source(records({"a": [1, 2, 1], "b": [1, 1, 1]}))
    packed = hl.pack(source.filter(lambda x: len(x["a"]) == 1), {"a": 4, "b": 4})
    assert packed.records(0).tolist() == [0, 2]


LENGTH = {"inputs": 8, "targets": 4}
PAIRS = records({"inputs": [8, 3, 5, 9, 8], "targets": [1, 2, 2, 1, 4]})


@pytest.mark.parametrize(
    ("options", "padding"),
    [({}, -100), ({"pad_value": 7}, 7), ({"transforms": [Keep(lambda row: True)]}, -100)],
)
def test_masked_rows_have_no_segment_in_any_key(view, options, padding):
    packed = hl.pack(PAIRS, LENGTH, too_long="drop", pad_value={"targets": -100})
    batch, mask = view(hl.Loader(packed, 4, shuffle=True, **options), 1)
    assert mask.tolist() == [[True, True, True, False]]
    for key in LENGTH:
        assert batch[f"{key}_segment_ids"][0, :, 0].tolist() == [1, 1, 1, 0]
        assert not batch[f"{key}_segment_ids"][0, 3].any()
    assert set(batch["targets"][0, 3]) == {padding}


def test_saved_lengths_give_the_same_rows_and_wrong_ones_lose_no_record(tmp_path):
    packed = hl.pack(PAIRS, LENGTH, too_long="drop")
    np.savez(tmp_path / "lengths.npz", **packed.lengths)
    with np.load(tmp_path / "lengths.npz") as saved:
        again = hl.pack(PAIRS, dict(reversed(LENGTH.items())), too_long="drop", lengths=saved)
    assert repr(again) == repr(packed)
    views.assert_same(list(pickle.loads(pickle.dumps(again))), list(packed))
    wrong = packed.lengths | {"targets": [1, 2, 5, 1, 4]}
    with pytest.raises(hl.RecordError, match=r"record 2: it has the length .*'targets': 2}, but"):
        list(hl.Loader(hl.pack(PAIRS, LENGTH, too_long="drop", lengths=wrong), 1, on_error="skip"))


def test_a_checkpoint_is_refused_if_the_options_give_other_rows():
    def resume(first, second):
        hl.Loader(second, 1).load_state(hl.Loader(first, 1).iterate().get_state())

    short, long = [[1, 2], [3]], [[1] * 8, [2]]
    resume(hl.pack(short, 4), hl.pack(short, 4, too_long="drop"))
    resume(hl.pack(long, 4), hl.pack(long, 4, too_long="split"))
    for first, second in [
        (hl.pack(long, 4, too_long="truncate"), hl.pack(long, 4, too_long="drop")),
        (hl.pack(PAIRS, {"inputs": 9, "targets": 4}), hl.pack(PAIRS, {"inputs": 9, "targets": 5})),
    ]:
        with pytest.raises(ValueError, match="packing was"):
            resume(first, second)


ONE = [{"a": [1], "b": [2]}]


@pytest.mark.parametrize(
    ("source", "length", "options", "message"),
    [
        (ONE, {}, {}, "length is {}"),
        (ONE, {0: 4}, {}, "length is {0: 4}"),
        (ONE, {"a": 4, "b": 0}, {}, r"length\['b'\] must be from 1"),
        (ONE, {"a": 4}, {}, "record 0: it has an array under 'b'"),
        (ONE, {"a": 4, "b": 4, "c": 4}, {}, "record 0: length has the key 'c'"),
        ([*ONE, {"a": [1]}], {"a": 4, "b": 4}, {}, "record 1: length has the key 'b'"),
        (ONE, {"a": 4, "b": 4}, {"method": "concat"}, "each key needs method='fit'"),
        (ONE, {"a": 4, "b": 4}, {"lengths": [1]}, r"lengths must be a dict of \['a', 'b'\]"),
        (ONE, {"a": 4, "b": 4}, {"lengths": {"a": [1], "b": [-1]}}, r"'b', lengths\[0\] is -1"),
        (ONE, 4, {"lengths": {"a": [1]}}, "lengths must be one array"),
        (ONE, 4, {"too_long": "cut"}, "too_long must be one of"),
        (ONE, 4, {"too_long": "drop", "method": "concat"}, "'drop' needs method='fit'"),
        ([[1, 2]], 1, {"too_long": "drop"}, "leaves nothing to pack"),
        ([{"a": [1], "a_w": [1], "w": 1}], {"a": 4, "a_w": 4}, {}, "'a_w' twice"),
        ([{"a": [1], "w": 1}, {"a": [1], "w": [1]}], 4, {}, "record 1: its 'w' is an array"),
        ([*ONE, {"a": [1], "b": 2}], 4, {}, "record 1: its 'b' is a scalar"),
        ([{"a": [1], "w": 1}, {"a": [1], "w": None}], 4, {}, "record 1: .* 'w' is None"),
        (hl.mapped([1, 0.5], lambda w: {"a": np.ones(1), "w": w}), 4, {}, "record 1: .*dtype"),
    ],
)
def test_bad_input_is_named(source, length, options, message):
    with pytest.raises((TypeError, ValueError, hl.RecordError), match=message):
        hl.pack(source, length, **options)[0]
