"""Batches that vary, beside PyTorch's own loader."""

import collections
import dataclasses
import json
import time

import jax
import numpy as np
import pytest
import torch

import hybrid_loader as hl
from tests.devices import make_mesh, other_device
from tests.helpers import Keep, eventually

TEXTS = [list(range(1, size + 1)) for size in np.random.default_rng(0).integers(1, 9, 23)]
Graph = collections.namedtuple("Graph", "nodes sizes")


@dataclasses.dataclass
class Boxed:
    ids: object


def pad(records):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, records)), batch_first=True)


def graph(records):
    return Graph(np.concatenate(records), np.array(list(map(len, records))))


COLLATES = {
    "pad_sequence": pad,
    "steps first": lambda records: pad(records).T,
    "a scalar": lambda records: {"ids": pad(records), "tokens": sum(map(len, records))},
    "a graph": graph,
    "the records": list,
    "a dataclass": lambda records: Boxed(pad(records).double()),
    "any object": lambda records: range(sum(map(len, records))),
    "needs two": lambda records: pad(records) - pad(records)[1],
}


def plain(batch):
    if dataclasses.is_dataclass(batch):
        return isinstance(batch, Boxed), plain(batch.ids)
    return jax.tree.map(lambda x: x.tolist() if hasattr(x, "tolist") else x, batch)


@pytest.mark.parametrize("name", COLLATES)
def test_a_loop_gives_whatever_collate_returns(name):
    source = TEXTS if name != "the records" else [{"text": "a" * len(x)} for x in TEXTS]
    expected = torch.utils.data.DataLoader(source, 4, collate_fn=COLLATES[name])
    found = list(hl.Loader(source, 4, collate=COLLATES[name], cache_size=2))
    assert list(map(plain, found)) == list(map(plain, expected))
    arrays = [x for batch in found for x in jax.tree.leaves(getattr(batch, "ids", batch))]
    assert {x.dtype.name for x in arrays if hasattr(x, "dtype")} <= {"int32", "float32"}


def test_default_collate_works_as_it_is():
    source = [{"x": np.ones(2) * n, "name": str(n), "pair": (n, 0.5)} for n in range(5)]
    found = list(hl.Loader(source, 2, collate=torch.utils.data.default_collate))
    assert list(map(plain, found)) == list(map(plain, torch.utils.data.DataLoader(source, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("tensors", ["pt", "np"])
def test_the_padding_collator_of_hugging_face_works_as_it_is(tensors):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    collate = transformers.DataCollatorWithPadding(tokenizer, return_tensors=tensors)
    source = [{"input_ids": text, "label": len(text)} for text in TEXTS]
    expected = torch.utils.data.DataLoader(source, 4, collate_fn=collate)
    found = list(hl.Loader(source, 4, collate=collate))
    assert list(map(plain, found)) == [plain(dict(batch)) for batch in expected]
    assert {x.dtype.name for batch in found for x in batch.values()} == {"int32"}


def picky(records):
    assert [1] not in records, "too short"
    return {"graph": graph(records), "count": len(records)}


@pytest.mark.filterwarnings("ignore:on_error")
def test_workers_skipping_and_resume_work_as_ever(workers):
    options = {"collate": picky, "shuffle": True, "cache_size": 2}
    with hl.Loader(TEXTS, 4, on_error="skip", num_workers=workers, **options) as loader:
        steps = [[TEXTS[x] for x in loader.indices(step) if x >= 0] for step in range(6)]
        expected = [plain(picky([x for x in records if x != [1]])) for records in steps]
        batches = iter(loader)
        head, saved = [next(batches), next(batches)], json.dumps(batches.get_state())
        assert list(map(plain, [*head, *batches])) == expected
        assert loader.stats().records_skipped == TEXTS.count([1]) > 0
        head[0]["graph"].nodes[:] = 0
        (batches := iter(loader)).set_state(json.loads(saved))
        assert list(map(plain, batches)) == expected[2:]
    with pytest.raises(hl.RecordError, match="too short") as caught:
        list(hl.Loader(TEXTS, 4, **options))
    assert TEXTS[caught.value.index] == [1]


@pytest.mark.parametrize("bad", [0, 9, 21, 40, 63])
def test_every_batch_before_a_bad_record_arrives_and_the_source_is_unchanged(bad):
    def collate(records):
        assert all(x[0] != bad for x in records)
        firsts = np.array([x[0] for x in records])
        for record in records:
            record[1:] = -1
        return {"firsts": firsts}

    source, found = [np.full(2 + number % 3, number, np.int32) for number in range(64)], []
    with pytest.raises(hl.RecordError) as caught:
        for batch in hl.Loader(source, 2, collate=collate):
            found += batch["firsts"].tolist()
    assert (found, caught.value.index) == (list(range(bad - bad % 2)), bad)
    assert all((x == number).all() for number, x in enumerate(source))


def test_a_slow_collate_hands_out_each_batch_before_it_makes_the_next():
    def collate(records):
        time.sleep(0.011)
        collated.append(records[0])
        return records

    collated, found = [], []
    for batch in hl.Loader(list(range(8)), 1, collate=collate, num_threads=0):
        found += list(batch)
        assert collated[-1] == found[-1]
    assert found == list(range(8))


def test_a_batch_is_the_users_own_and_no_integer_changes():
    constant = np.zeros(3, np.int32)
    for batch in hl.Loader(range(4), 2, collate=lambda records: constant):
        assert not batch.any()
        batch += 1
    with pytest.raises(hl.RecordError, match=r"record 3: .* does not fit int32"):
        list(hl.Loader([1, 2, 3, 2**40], 2, collate=lambda records: np.array([records])))


def test_the_views_with_a_mask_say_that_collate_broke_the_shape():
    loader = hl.Loader(TEXTS, 4, collate=COLLATES["any object"])
    for call in loader.iterate, loader.init_state, loader.zeros, loader.dataset:
        with pytest.raises(ValueError, match="collate gives batches with no fixed shape"):
            call()
    for name in "pad_sequence", "a scalar":
        with pytest.raises(hl.RecordError, match="collate gave a different shape"):
            list(hl.Loader(TEXTS, 4, collate=COLLATES[name]).iterate(steps=6))
    with pytest.raises(ValueError, match="collate gives batches with no fixed shape"):
        hl.Loader(
            TEXTS, 4, collate=COLLATES["any object"], transforms=[hl.DeviceMap(lambda *x: x[0])]
        )


@pytest.mark.parametrize("name", ["pad_sequence", "a scalar", "a graph", "any object"])
def test_batches_that_vary_go_to_the_device(name):
    device = other_device()
    found = list(hl.Loader(TEXTS, 4, collate=COLLATES[name], sharding=device))
    expected = torch.utils.data.DataLoader(TEXTS, 4, collate_fn=COLLATES[name])
    assert list(map(plain, found)) == list(map(plain, expected))
    arrays = [x for x in jax.tree.leaves(found) if hasattr(x, "dtype")]
    assert all(x.devices() == {device} for x in arrays) and (arrays or name == "any object")


def test_batches_that_vary_are_sent_ahead_and_split_over_a_mesh():
    def collate(records):
        return np.full((4, 300 + records[0]), records[0])

    sharding = jax.NamedSharding(make_mesh((4,), ("data",)), jax.P("data"))
    batches = iter(hl.Loader(range(2001), 4, collate=collate, sharding=sharding))

    def is_ahead():
        batch = next(batches)
        assert batch.sharding.shard_shape(batch.shape) == (1, batch.shape[1])
        return (4, batch.shape[1] + 8) in {x.shape for x in jax.live_arrays()}

    eventually(is_ahead)


def test_a_batch_that_cannot_be_split_fails_at_its_own_step():
    sharding = jax.NamedSharding(make_mesh((4,), ("data",)), jax.P("data"))
    batches = iter(hl.Loader(range(10), 4, collate=np.array, sharding=sharding))
    assert [np.asarray(next(batches)).tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(ValueError, match="cannot be split"):
        next(batches)


def padded_graph(records):
    nodes = np.concatenate(records)
    return {
        "nodes": np.pad(nodes, (0, 40 - len(nodes))),
        "count": len(nodes),
        "edges": None,
        "label": np.array([x[-1] for x in records]),
    }


@pytest.mark.parametrize("sharding", [None, other_device()], ids=str)
def test_what_collate_returns_needs_no_row_axis(view, sharding):
    loader = hl.Loader(TEXTS, 4, collate=padded_graph, sharding=sharding, cache_size=4)
    found, masks = view(loader, 6)
    groups = [TEXTS[start : start + 4] for start in range(0, 23, 4)]
    assert found["edges"] is None and masks.sum(1).tolist() == [4, 4, 4, 4, 4, 3]
    assert found["count"].tolist() == [sum(map(len, group)) for group in groups]
    assert found["nodes"][found["nodes"] > 0].tolist() == [x for text in TEXTS for x in text]
    assert found["label"].ravel().tolist() == [*(x[-1] for x in TEXTS), 0]
    assert loader.element_spec["nodes"].shape == (40,)


def test_the_rows_of_a_graph_follow_collates_numbering_after_a_filter():
    def collate(records):
        return {"owner": np.resize(np.arange(len(records)), 5), "label": np.array(records)}

    loader = hl.Loader(range(1, 5), 4, collate=collate, transforms=[Keep(lambda x: x != 2)])
    batch, mask = next(loader.iterate())
    assert mask.tolist() == [True, True, True, False]
    assert batch["label"][batch["owner"]].tolist() == [1, 3, 4, 1, 3]
