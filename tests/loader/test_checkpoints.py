import json

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import hybrid_loader as hl
from hybrid_loader._engine import reading
from tests import reference, views
from tests.forks import run_forked
from tests.helpers import BATCH, SIZE, Numbers, columns, records, run_script, write_array_record
from tests.views import assert_same

NO_THREADS = grain.ReadOptions(0, 0)


def packed():
    texts = grain.MapDataset.range(1, 60).map(lambda i: {"t": np.full(i % 5 + 1, i, np.int32)})
    stream = texts.to_iter_dataset(NO_THREADS)
    return grain.experimental.FirstFitPackIterDataset(
        stream, length_struct={"t": 6}, num_packing_bins=3
    )


def concatenated():
    texts = grain.MapDataset.range(1, 120).map(lambda i: {"t": np.full(i % 5 + 1, i, np.int32)})
    stream = texts.shuffle(1).to_iter_dataset(NO_THREADS)
    return grain.experimental.ConcatThenSplitIterDataset(stream, length_struct={"t": 8})


def mixed():
    evens = grain.MapDataset.range(100).shuffle(1).filter(lambda i: i % 2 == 0)
    others = grain.MapDataset.range(100, 110).repeat()
    return grain.IterDataset.mix([x.to_iter_dataset(NO_THREADS) for x in (evens, others)], [2, 1])


class Jitter(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        return element + 100 * rng.integers(100)


def shards(folder):
    if not (folder / "a").exists():
        write_array_record(folder / "a", [bytes([i]) for i in range(11)])
    return (
        hl.array_records(folder / "a"),
        3,
        {"shuffle": True, "transforms": [lambda record: record[0]]},
    )


SOURCES = {
    "columns": lambda _: (columns(11), 3, {"shuffle": True}),
    "resident": lambda _: (
        jax.device_put(columns(SIZE)),
        BATCH,
        {"shuffle": True, "remainder": "wrap"},
    ),
    "records": lambda _: (records(columns(11)), 3, {"shuffle": True, "remainder": "drop"}),
    "weights": lambda _: (list(range(11)), 3, {"weights": range(11), "transforms": [Jitter()]}),
    "array records": shards,
    "windows": lambda _: (hl.windows(np.arange(25), 4, 2), 3, {"shuffle": True}),
    "filtered": lambda _: (
        grain.MapDataset.range(11).filter(lambda i: i % 3),
        3,
        {"shuffle": True},
    ),
    "endless": lambda _: (grain.MapDataset.range(11).shuffle(0).repeat(), 3, {}),
    "batched": lambda _: (grain.MapDataset.range(11).batch(3), None, {"shuffle": True}),
    "packed": lambda _: (packed(), 3, {}),
    "concatenated": lambda _: (concatenated(), 4, {}),
    "mixed": lambda _: (mixed(), 3, {"transforms": [Jitter()]}),
}


def through_json(saved):
    return json.loads(json.dumps(saved))


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.filterwarnings("ignore:the seed changes nothing")
def test_a_run_resumes_from_every_step_in_either_view(kind, tmp_path):
    def make(seed, cache_size):
        source, batch_size, options = SOURCES[kind](tmp_path)
        return hl.Loader(source, batch_size, seed=seed, cache_size=cache_size, **options)

    loader, saved, taken = make(7, 2), [], []
    batches, state = loader.iterate(), loader.init_state()
    for step in range(10):
        saved.append(through_json(loader.save_state(state) if step % 2 else batches.get_state()))
        taken.append(next(batches))
        _, _, state = loader.next(state)

    in_jit = make(0, 3)
    for step, checkpoint in reversed(list(enumerate(saved))):
        resumed = make(0, 4).iterate(steps=10)
        resumed.set_state(checkpoint)
        assert_same(views.stack(list(resumed)), views.stack(taken[step:]))
        state = in_jit.load_state(checkpoint)
        for expected in taken[step:]:
            *found, state = in_jit.next(state)
            assert_same(jax.device_get(tuple(found)), jax.device_get(expected))


@pytest.mark.slow
def test_a_new_process_resumes_with_other_workers(tmp_path):
    loader = hl.Loader(np.arange(50), 4, shuffle=True, weights=np.ones(50), seed=3)
    saved = loader.save_state(loader.init_state(step=17))
    assert len(json.dumps(saved)) < 1024
    out, _ = run_forked(
        tmp_path,
        f"""
        loader = hl.Loader(np.arange(50), 4, shuffle=True, weights=np.ones(50), num_workers=1)
        print(loader.next(loader.load_state({saved}))[0].tolist())
        """,
    )
    assert json.loads(out) == reference.indices(50, 4, [17], replace=True, seed=3)[0].tolist()


def test_resuming_far_on_reads_only_the_block_that_it_needs(view, monkeypatch):
    monkeypatch.setattr(reading, "_CALLER_SECONDS", 0)  # Or the clock decides how much is read.
    source = Numbers(1001)
    loader = hl.Loader(source, 4, shuffle=True, cache_size=2, num_threads=0)
    saved = loader.save_state(loader.init_state(step=10**9))
    expected = reference.indices(1001, 4, [10**9, 10**9 + 1], shuffle=True)
    np.testing.assert_array_equal(view(loader, 2, loader.load_state(saved))[0], expected)
    assert source.reads[1:] == expected.ravel().tolist()


def test_an_epoch_iterator_resumes_its_epoch_and_the_next_loop_follows_on():
    old = hl.Loader(np.arange(10), 3, shuffle=True, seed=5)
    old.epoch = 2
    batches = iter(old)
    next(batches)
    new = hl.Loader(np.arange(10), 3, shuffle=True)
    resumed = iter(new)
    resumed.set_state(batches.get_state())
    assert_same(list(resumed), list(batches))
    assert new.epoch == 3
    assert_same(list(new), list(old))


def test_stacked_chains_keep_their_axes_and_all_64_bits():
    loader = hl.Loader(np.arange(50), 4, shuffle=True)
    keys, steps = jax.random.split(jax.random.key(0), (2, 3)), np.arange(6).reshape(2, 3)
    chains = jax.vmap(jax.vmap(lambda key, step: loader.init_state(key, step=step)))(keys, steps)
    saved = through_json(loader.save_state(chains))
    assert saved["step"] == steps.tolist()
    take = jax.vmap(jax.vmap(loader.next))
    assert_same(
        jax.device_get(take(loader.load_state(saved))[:2]), jax.device_get(take(chains)[:2])
    )
    with pytest.raises(ValueError, match="several chains"):
        loader.iterate().set_state(saved)


@pytest.mark.parametrize("stream", [False, True])
def test_orbax_saves_it_as_an_iterator_and_as_json(tmp_path, stream):
    def make():
        return hl.Loader(packed(), 2) if stream else hl.Loader(columns(30), 2, shuffle=True)

    batches = make().iterate()
    for _ in range(5):
        next(batches)
    with ocp.CheckpointManager(tmp_path) as manager:
        items = {
            "model": ocp.args.StandardSave({"w": np.ones(3)}),
            "iterator": grain.checkpoint.CheckpointSave(batches),
            "json": ocp.args.JsonSave(batches.get_state()),
        }
        manager.save(5, args=ocp.args.Composite(**items))
    loader = make()
    with ocp.CheckpointManager(tmp_path) as manager:
        items = {
            "iterator": grain.checkpoint.CheckpointRestore(make().iterate()),
            "json": ocp.args.JsonRestore(),
        }
        restored = manager.restore(5, args=ocp.args.Composite(**items))
    expected = next(batches)
    assert_same(next(restored["iterator"]), expected)
    assert_same(jax.device_get(loader.next(loader.load_state(restored["json"]))[:2]), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("source", np.arange(11)),
        ("batch_size", 5),
        ("shuffle", True),
        ("replace", True),
        ("remainder", "wrap"),
        ("weights", np.arange(10)),
    ],
)
def test_another_order_is_refused_by_name(name, value):
    options = {"source": np.arange(10), "batch_size": 4}
    if name == "weights":
        options["weights"] = np.ones(10)
    saved = hl.Loader(**options).iterate().get_state()
    with pytest.raises(ValueError, match=f"{name.replace('source', 'num_records')} was"):
        hl.Loader(**options | {name: value}).load_state(saved)


def test_damage_and_later_formats_are_refused_with_the_cause():
    loader = hl.Loader(packed(), 2, cache_size=1)
    batches = loader.iterate()
    for _ in range(7):
        next(batches)
    saved = batches.get_state()
    cases = [({k: v for k, v in saved.items() if k != name}, name) for name in saved]
    cases += [
        (json.dumps(saved), "it is a str"),
        (saved | {"version": 2}, "format version 2"),
        (saved | {"version": "1"}, "its version"),
        (saved | {"step": -1}, "its step"),
        (saved | {"step": 1.5}, "its step"),
        (saved | {"step": 2**31}, "its step"),
        (saved | {"seed": None}, "its seed"),
        (saved | {"seed": [1, 2]}, "its seed has shape"),
        (saved | {"step": 1}, "its stream position"),
        (saved | {"stream": {"position": 2, "state": None}}, "its stream state"),
        (saved | {"stream": {"position": 2, "state": {"next_index": 2}}}, "has the keys"),
    ]
    for damaged, cause in cases:
        with pytest.raises(ValueError, match=cause):
            loader.load_state(damaged)


@pytest.mark.slow
def test_a_whole_state_from_another_process_never_brings_its_data_along(tmp_path):
    script = f"""
        import pickle, pathlib
        file = pathlib.Path("{tmp_path}/state")
        loader = hl.Loader(np.arange(40) + 100 * file.exists(), 4)
        state = pickle.loads(file.read_bytes()) if file.exists() else loader.init_state()
        batch, _, state = loader.next(state)
        file.write_bytes(pickle.dumps(jax.device_get(state)))
        print(batch[0])
        """
    assert [int(run(tmp_path, script)[0]) for run in (run_forked, run_script)] == [0, 104]
