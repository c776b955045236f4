import re

import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests.forks import run_forked
from tests.helpers import Numbers, columns, write_array_record

CALLBACK = hl.HostCallback(lambda batch, mask: batch)
STREAM = grain.MapDataset.range(9).to_iter_dataset(grain.ReadOptions(0, 0))
ENDLESS = grain.MapDataset.range(9).repeat()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be from 1"),
        ({"batch_size": 2.0}, "batch_size must be an integer"),
        ({"batch_size": True}, "batch_size must be an integer"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"seed": -1}, "seed must be from 0"),
        ({"seed": 2**32}, "seed must be from 0"),
        ({"remainder": "keep"}, "remainder must be one of 'pad', 'drop', 'wrap'"),
        ({"remainder": "drop", "batch_size": 10}, "remainder='drop' leaves no batch"),
        ({"cache_size": 0}, "cache_size must be"),
        ({"num_workers": -1}, "num_workers must be"),
        ({"num_threads": -1}, "num_threads must be"),
        ({"callback": "debug"}, "callback must be"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"timeout": 0}, "timeout must be above 0"),
        ({"timeout": float("nan")}, "timeout must be above 0"),
        ({"sharding": "gpu"}, "sharding must be"),
        ({"collate": 3}, "collate must be"),
        ({"collate": list, "batch_size": None}, "collate needs a batch_size"),
        ({"transforms": [3]}, "transforms[0] is 3"),
        ({"transforms": [grain.transforms.Batch(2)]}, "The loader makes the batches"),
        ({"transforms": [hl.BatchMap(abs), abs]}, "transforms[1] is a record transform"),
        ({"transforms": [CALLBACK], "callback": "pure"}, "callback='pure' refuses a HostCallback"),
        ({"transforms": [hl.DeviceMap(lambda b, m, k: b["x"][:2])]}, "keep the batch's 4 rows"),
        ({"weights": [1] * 8}, "one number for each of the 9 records"),
        ({"weights": [1] * 8 + [-1]}, "weights[8] is -1.0"),
        ({"weights": [np.nan] * 9}, "weights[0] is nan"),
        ({"weights": [np.inf] * 9}, "weights[0] is inf"),
        ({"weights": [0] * 9}, "weights are all zero"),
        ({"pad_value": -1}, "pad_value -1 does not fit leaf ['image']"),
        ({"pad_value": {"id": 0.5}}, "does not fit leaf ['id']"),
        ({"pad_value": {"id": np.nan}}, "does not fit leaf ['id']"),
        ({"pad_value": {"x": 1e39}}, "does not fit leaf ['x']"),
        ({"pad_value": {"label": -1}}, "pad_value names ['label'], which is not a key"),
        ({"source": []}, "the source is empty"),
        ({"source": {}}, "the source is empty"),
        ({"source": np.zeros((0, 3))}, "the source is empty"),
        ({"source": STREAM.filter(lambda _: False)}, "the source is empty"),
        ({"source": {"a": np.ones(3), "b": np.ones(4)}}, "column ['a'] has 3, column ['b'] has 4"),
        ({"source": {"a": np.ones(3), "b": None}}, "column ['b'] is a NoneType"),
        ({"source": "data.npy"}, "source is the path"),
        ({"source": 1}, "no __len__ and __getitem__"),
        ({"source": STREAM, "shuffle": True}, "WindowShuffleIterDataset"),
        ({"source": STREAM, "replace": True}, "refuses replace"),
        ({"source": STREAM, "weights": [1]}, "IterDataset.mix"),
        ({"source": ENDLESS, "shuffle": True}, "endless dataset has no epochs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        hl.Loader(**{"source": columns(9), "batch_size": 4} | options)


def test_numpy_scalars_serve_as_options():
    options = {"seed": np.uint32(2**32 - 1), "cache_size": np.int8(2), "shuffle": np.True_}
    loader = hl.Loader(np.arange(300), np.uint8(200), timeout=np.float32(60), **options)
    assert sorted(np.concatenate(list(loader))) == list(range(300))
    assert type(loader.batch_size) is type(loader.cache_size) is int


def test_misuse_of_the_in_jit_view_is_named():
    loader = hl.Loader(columns(9), 4)
    chains = jax.vmap(loader.init_state)(jax.random.split(jax.random.key(0), 2))
    with_callback = hl.Loader(columns(9), 4, transforms=[CALLBACK])
    stream, placed = hl.Loader(STREAM, 4), hl.Loader(columns(9), 4, sharding=jax.devices()[0])
    calls = {
        "other shapes": lambda: loader.next(hl.Loader(columns(9), 5).init_state()),
        "under jax.vmap": lambda: loader.next(chains),
        "must come from loader.init_state": lambda: loader.next({"step": 0}),
        "outside jit": lambda: jax.jit(loader.save_state)(loader.init_state()),
        "holds PRNG keys": lambda: hl.Loader(jax.random.split(jax.random.key(0)), 1),
        "cannot run inside pmap": lambda: jax.pmap(placed.init_state)(np.zeros((1, 2), np.uint32)),
        "must be a JAX PRNG key": lambda: loader.init_state(3),
        "must be one key": lambda: loader.init_state(jax.random.split(jax.random.key(0), 3)),
        "step must be from 0": lambda: loader.init_state(step=-1),
        "must return (carry, y)": lambda: loader.scan(lambda c, b, m: c, 0, loader.init_state()),
        "one result for each of the 4 rows": lambda: loader.map(lambda b: b["x"].sum()),
        "stacks refuses a HostCallback": lambda: with_callback.stacks(2),
        "map refuses a HostCallback": lambda: with_callback.map(abs),
        "reduce refuses a HostCallback": lambda: with_callback.reduce(abs, 0),
        "has no len()": lambda: len(stream),
        "scan needs steps": lambda: stream.scan(abs, 0, stream.init_state()),
        "map goes over every record": lambda: stream.map(abs),
        "reduce goes over every record": lambda: hl.Loader(ENDLESS, 4).reduce(abs, 0),
        "map needs a batch_size": lambda: hl.Loader([np.ones(3)], None).map(abs),
        "leaf ['s'] holds str or bytes": lambda: hl.Loader([{"s": "a"}], 1).init_state(),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            call()


def test_the_default_cache_follows_the_manuals_table(tmp_path):
    array = np.zeros(5000, np.uint8)
    np.save(tmp_path / "column", array)
    files = hl.array_records(write_array_record(tmp_path / "records", [b"x"] * 5000))
    cases = [
        (array, {}, 262_144),
        (list(array), {}, 262_144),
        (np.broadcast_to(np.uint8(0), (100, 2**20)), {}, 32),
        (np.broadcast_to(np.uint8(0), (100, 2**24)), {}, 8),
        (np.zeros((5000, 1024), np.uint8), {}, 8184),
        (np.load(tmp_path / "column.npy", mmap_mode="r"), {}, 4096),
        (array, {"transforms": [hl.BatchMap(abs)]}, 4096),
        (array, {"transforms": [abs]}, 1024),
        (array[:80], {"transforms": [abs]}, 80),
        (files, {"transforms": [len]}, 1024),
        (files, {"transforms": [len], "num_workers": 1}, 4096),
    ]
    for source, options, rows in cases:
        with hl.Loader(source, 8, **options) as loader:
            assert loader.cache_size * 8 == rows, options


@pytest.mark.slow
def test_limits_are_refused_before_allocating(tmp_path):
    out, _ = run_forked(
        tmp_path,
        """
        import resource, psutil
        from tests.helpers import Numbers
        hl.Loader(np.ones(3), 2).init_state()
        cap = psutil.Process().memory_info().vms + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        wide = np.broadcast_to(np.uint8(0), (100, 2**33))
        for source, batch_size, options in [
            (Numbers(2**48 + 1), 4, {}),
            (Numbers(2**70), 4, {}),
            (Numbers(10), 2**30, {}),
            (Numbers(10), 2**40, {}),
            (Numbers(10), 1000, {"cache_size": 10**7}),
            (wide, 1, {}),
            ([wide[0]], 1, {}),
        ]:
            try:
                hl.Loader(source, batch_size, **options)
            except ValueError as error:
                print(error)
        """,
    )
    limits = [re.search(r"limit of (2\^48|4 GiB|2\^31)", line)[1] for line in out.splitlines()]
    assert limits == ["2^48", "2^48", "4 GiB", "2^31", "4 GiB", "4 GiB", "4 GiB"]


@pytest.mark.slow
@pytest.mark.parametrize("threads", [0, 1])
def test_a_block_that_memory_cannot_hold_says_what_to_lower(tmp_path, threads):
    out, _ = run_forked(
        tmp_path,
        f"""
        import resource, psutil
        data = np.broadcast_to(np.uint8(0), (3200, 2**20))
        loader = hl.Loader(data, 3200, num_threads={threads})
        cap = psutil.Process().memory_info().vms + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        try:
            next(iter(loader))
        except MemoryError as error:
            print(error)
        """,
    )
    assert "Lower cache_size or batch_size" in out


def test_the_largest_source_works():
    loader = hl.Loader(Numbers(2**48), 4, shuffle=True, cache_size=1)
    assert len(loader) == 2**46
    assert len(set(next(iter(loader)))) == 4
    with pytest.raises(ValueError, match=r"steps must be from 0 to the limit of 2\^31 - 1"):
        loader.scan(abs, 0, loader.init_state())


@pytest.mark.parametrize("resident", [False, True])
def test_the_step_counter_never_wraps(view, resident):
    loader = hl.Loader(jax.numpy.arange(8) if resident else np.arange(8), 4, cache_size=5)
    state = loader.init_state(step=2**31 - 3)
    assert view(loader, 2, state)[0].tolist() == [[4, 5, 6, 7], [0, 1, 2, 3]]
    if resident and view.__name__ == "jit":  # With no callback, nothing can raise.
        assert view(loader, 4, state)[1].any(axis=1).tolist() == [True, True, False, False]
    else:
        with pytest.raises(Exception, match=r"limit of 2\^31 - 1 steps"):
            view(loader, 3, state)
