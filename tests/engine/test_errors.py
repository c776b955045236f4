"""A bad record is raised at its own step, or skipped, and never lost in silence."""

import pickle
import re
import threading
import time
import warnings

import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._engine.stats import Counters
from tests import views
from tests.helpers import Numbers, failing


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first)


ERRORS = {
    "OSError": lambda: OSError("bad disk"),
    "StopIteration": StopIteration,
    "SystemExit": lambda: SystemExit(0),
    "KeyboardInterrupt": KeyboardInterrupt,
    "GeneratorExit": GeneratorExit,
    "Unpicklable": Unpicklable,
    "TwoArguments": lambda: TwoArguments(1, 2),
}


def test_whatever_a_record_raises_arrives_with_its_index_and_traceback(workers):
    makers = list(ERRORS.values())

    def hook(index):
        if index % 10 == 9:
            raise makers[index // 10]()

    with hl.Loader(Numbers(10 * len(makers), hook), 2, cache_size=3, num_workers=workers) as loader:
        for number, name in enumerate(ERRORS):
            state, index = loader.init_state(step=5 * number), 10 * number + 9
            for view in views.ALL:
                assert view(loader, 4, state)[0].ravel().tolist() == list(
                    range(index - 9, index - 1)
                )
                with pytest.raises(Exception, match=rf"record {index} raised \S*{name}") as raised:
                    view(loader, 5, state)
                assert "raise makers[index // 10]()" in str(raised.value)
                if view is not views.jit:
                    assert (raised.type, raised.value.index) == (hl.RecordError, index)


def test_asking_again_tries_that_batch_again(workers, tmp_path):
    def hook(index):
        if index in (9, 21) and not (tmp_path / "mended").exists():
            raise OSError("bad disk")

    with hl.Loader(Numbers(30, hook), 4, cache_size=4, num_workers=workers) as loader:
        batches = iter(loader)
        taken = [next(batches), next(batches)]
        for _ in range(2):
            with pytest.raises(hl.RecordError) as raised:
                next(batches)
            assert type(raised.value.__cause__) is OSError
        assert pickle.loads(pickle.dumps(raised.value)).index == 9
        (tmp_path / "mended").touch()
        assert np.concatenate([*taken, *batches]).tolist() == list(range(30))


def test_a_seek_past_a_bad_record_works():
    loader = hl.Loader(Numbers(40, failing(5)), 4, cache_size=8)
    next(loader.iterate())
    assert next(loader.iterate(loader.init_state(step=2)))[0].tolist() == [8, 9, 10, 11]


def raising_on(bad):
    def check(values):
        if np.isin(values, bad).any():
            raise ValueError("bad value")
        return np.asarray(values)

    return check


class Bulk(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Lazy:
    """An array in a file, as h5py gives."""

    shape, dtype = (22,), np.dtype(np.int32)

    def __init__(self, bad):
        self.check = raising_on(bad)

    def __getitem__(self, which):
        return self.check(np.arange(22, dtype=np.int32)[which])


STAGES = {
    "source": lambda *bad: {"source": Numbers(22, failing(*bad))},
    "__getitems__": lambda *bad: {"source": Bulk(22, failing(*bad))},
    "column": lambda *bad: {"source": Lazy(bad)},
    "column by record": lambda *bad: {"source": Lazy(bad), "transforms": [abs]},
    "transform": lambda *bad: {"source": np.arange(22), "transforms": [raising_on(bad)]},
    "collate": lambda *bad: {"source": range(22), "collate": raising_on(bad)},
    "BatchMap": lambda *bad: {
        "source": np.arange(22),
        "transforms": [hl.BatchMap(raising_on(bad))],
    },
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("threads", [0, 3])
def test_the_first_bad_record_is_named_at_its_step_whichever_stage_fails(stage, threads):
    batches = iter(hl.Loader(batch_size=4, num_threads=threads, **STAGES[stage](10, 11, 17)))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(hl.RecordError) as raised:
        next(batches)
    assert raised.value.index == 10


@pytest.mark.parametrize(
    ("stage", "view"), [*((stage, views.iterator) for stage in STAGES), ("source", views.scan)]
)
def test_skip_masks_the_row_and_moves_no_other(stage, view):
    bad = 0, 4, 5, 6, 7, 13
    loader = hl.Loader(
        batch_size=4, on_error="skip", cache_size=3, pad_value=-1, **STAGES[stage](*bad)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches, masks = view(loader, 6)
    expected = [-1 if i in bad or i >= 22 else i for i in range(24)]
    assert batches.ravel().tolist() == expected
    assert masks.ravel().tolist() == [i >= 0 for i in expected]
    assert loader.stats().records_skipped == len(bad)
    assert len([warning for warning in caught if "on_error='skip'" in str(warning.message)]) == 1


@pytest.mark.filterwarnings("ignore:on_error")
@pytest.mark.parametrize("cache_size", [3, 100])
def test_a_whole_epoch_counts_its_skipped_records_alike_in_every_view(view, cache_size):
    loader = hl.Loader(Numbers(22, failing(1, 9, 21)), 4, on_error="skip", cache_size=cache_size)
    _, masks = view(loader, 2 * len(loader))
    assert loader.stats().records_skipped == 2 * 3 == 2 * 22 - masks.sum()


def test_a_collate_whose_shape_varies_is_blamed_and_not_a_record():
    def pad_to_longest(records):
        return np.array([[*x, *[0] * (max(map(len, records)) - len(x))] for x in records])

    batches = hl.Loader([[1], [2], [3], [4, 4]], 2, collate=pad_to_longest).iterate()
    next(batches)
    with pytest.raises(hl.RecordError, match=r"collate gave a different shape.*shape \(2,\)"):
        next(batches)


def test_an_error_while_a_part_is_delivered_is_raised(workers, monkeypatch):
    def broken(counters, part):
        raise ZeroDivisionError("in delivery")

    with hl.Loader(Numbers(8), 4, num_workers=workers) as loader:
        with monkeypatch.context() as patch:
            patch.setattr(Counters, "add_cost", broken)
            with pytest.raises(RuntimeError, match="in delivery"):
                list(loader)
        assert np.concatenate(list(loader)).tolist() == list(range(8))


def test_a_for_loop_leaves_out_skipped_rows_and_empty_batches(workers):
    source = Numbers(10, failing(0, 4, 5, 6, 7))
    with hl.Loader(source, 4, on_error="skip", num_workers=workers) as loader:
        with pytest.warns(UserWarning, match="record 0 raised OSError"):
            assert [batch.tolist() for batch in loader] == [[1, 2, 3], [8, 9]]
        assert loader.stats().records_skipped == 5


@pytest.mark.filterwarnings("ignore:on_error")
def test_a_source_in_which_every_record_fails_is_an_error():
    with pytest.raises(hl.RecordError, match="none of the 9 records"):
        hl.Loader(Numbers(9, failing(*range(9))), 4, on_error="skip")
    for size, options in (9, {}), (9, {"remainder": "drop"}), (1000, {"replace": True}):
        source = Numbers(size)
        loader = hl.Loader(source, 4, on_error="skip", **options)
        source.hook = failing(*range(size))
        with pytest.raises(hl.RecordError, match="every one of the last"):
            list(loader)


@pytest.mark.parametrize("options", [{}, {"on_error": "skip", "timeout": 0.05}])
def test_a_typo_in_a_transform_is_reported_without_reading_everything(options):
    source = Numbers(10**9, lambda _: time.sleep(0.001))
    with pytest.raises(hl.RecordError, match="AttributeError"):
        hl.Loader(source, 4, transforms=[lambda record: record.typo], **options)
    assert len(source.reads) < 100


def test_a_bad_first_record_is_raised_at_its_step():
    loader = hl.Loader(Numbers(9, failing(0)), 4)
    with pytest.raises(hl.RecordError, match="record 0 raised"):
        next(iter(loader))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (np.ones(3), np.ones(2), "leaf ['a'] has shape (2,), but record 0 has (3,). Pad or crop"),
        ([1, 2], [1], "leaf ['a'] has shape (1,)"),
        ([[1], [2]], [[1], [2, 3]], "leaf ['a'] is a ragged list"),
        (np.float32(1), np.uint8(1), "leaf ['a'] has dtype uint8, but record 0 set it to float32"),
        (np.ones(2, int), np.full(2, 0.5), "leaf ['a'] has dtype float64"),
        (np.int32(1), 0.5, "leaf ['a'] has dtype float64"),
        (1, "one", "leaf ['a'] has dtype object"),
        ("one", 1, "leaf ['a'] has dtype int64"),
        (1, None, "leaf ['a'] is None"),
        (1, 2**31, "leaf ['a'] holds 2147483648, which does not fit int32"),
        (1, 2**70, "which does not fit 64 bits"),
        (np.int64(1), np.int64(-(2**40)), "does not fit int32"),
        (np.uint8(1), 256, "does not fit uint8"),
        ({"b": 1}, {"c": 1}, "the same keys"),
        ({"b": 1}, {"b": 1, "c": 1}, "the same keys"),
        (1, {"b": 1}, "leaf ['a'] holds dict"),
    ],
)
def test_a_record_of_another_form_is_an_error_even_with_skip(good, bad, message, on_error):
    source = [{"a": bad if index == 5 else good} for index in range(8)]
    batches = iter(hl.Loader(source, 4, on_error=on_error))
    next(batches)
    with pytest.raises(hl.RecordError, match=f"record 5: .*{re.escape(message)}"):
        next(batches)


def test_a_column_integer_that_does_not_fit_is_named_unless_x64_is_on():
    data = {"id": np.array([1, 2, 2**40, 4])}
    with pytest.raises(hl.RecordError, match=r"record 2: leaf \['id'\] holds 1099511627776"):
        list(hl.Loader(data, 2))
    with jax.enable_x64(True):
        assert list(hl.Loader(data, 2))[1]["id"].tolist() == [2**40, 4]


def test_a_float_after_an_int_is_never_truncated():
    values = [1, 2, 2.5, 4]
    assert np.concatenate(list(hl.Loader(values, 2))).tolist() == values
    assert np.concatenate(list(hl.Loader([[v] for v in values], 2))).ravel().tolist() == values
    assert next(iter(hl.Loader(grain.MapDataset.source([0.5, 1]), 2))).tolist() == [0.5, 1]
    with pytest.raises(hl.RecordError, match=r"record 2: .*as in np\.float32"):
        list(hl.Loader(grain.MapDataset.source(values), 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": [None]}, "the value is None"),
        ({"source": [np.ma.array([1], mask=[1])]}, "has masked values"),
        ({"source": [object()]}, "holds object"),
        ({"source": [1], "transforms": [lambda record: None]}, "returns its result"),
        ({"source": [1], "transforms": [hl.BatchMap(np.sum)]}, "is a scalar"),
        ({"source": [1], "collate": lambda records: None}, "collate returned None"),
    ],
)
def test_a_first_record_of_no_use_is_refused_at_construction(options, message):
    with pytest.raises(hl.RecordError, match=re.escape(message)):
        hl.Loader(batch_size=2, **options)


@pytest.mark.filterwarnings("ignore:on_error")
def test_map_never_passes_over_a_missing_record_but_reduce_masks_it():
    skipping = hl.Loader(Numbers(9, failing(6)), 2, on_error="skip")
    filtered = hl.Loader(grain.MapDataset.range(9).filter(lambda i: i != 6), 2)
    for loader in skipping, filtered:
        with pytest.raises(hl.RecordError, match="record 6"):
            loader.map(abs)
        assert loader.reduce(lambda count, batch, mask: count + mask.sum(), 0) == 8
    with pytest.raises(hl.RecordError, match="record 6"):
        hl.Loader(Numbers(9, failing(6)), 2).reduce(lambda carry, batch, mask: carry + batch[0], 0)
