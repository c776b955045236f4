"""Every source against its own library: in both views, workers, a resume and a cluster."""

import json
import pickle
from pathlib import Path

import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.device.test_cluster import free_port
from tests.forks import ForkedScript
from tests.formats import every_source
from tests.formats.every_source import SIZE, SOURCES, STEPS
from tests.helpers import finish


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return every_source.write(tmp_path_factory.mktemp("sources"))


def expected(loader, records):
    """Two epochs of these records, which must each come once in the first."""
    indices = np.stack([loader.indices(step) for step in range(STEPS)])
    assert sorted(indices.ravel()[: len(records)]) == list(range(len(records)))
    return jax.tree.map(lambda column: column[indices], views.stack(records))


@pytest.mark.parametrize("name", SOURCES)
def test_both_views_and_a_resume(folder, name):
    source, records = SOURCES[name](folder)
    for shuffle in False, True, every_source.by_chunks(source):
        with every_source.loader(source, shuffle=shuffle) as loader:
            wanted = expected(loader, records)
            views.assert_same(views.iterator(loader, STEPS)[0], wanted)
            saved = json.dumps(loader.iterate(loader.init_state(step=2)).get_state())
    with every_source.loader(SOURCES[name](folder)[0], shuffle=shuffle) as loader:
        found = views.scan(loader, STEPS - 2, loader.load_state(json.loads(saved)))[0]
    views.assert_same(found, jax.tree.map(lambda column: column[2:], wanted))


@pytest.mark.parametrize("name", every_source.OURS)
def test_ours_are_grain_sources_that_pickle_small(folder, name):
    source, _ = SOURCES[name](folder)
    first = source[SIZE - 1]
    data = pickle.dumps(source)
    copy = grain.MapDataset.source(pickle.loads(data))
    assert len(copy) == SIZE and len(data) < 4000 and repr(pickle.loads(data)) == repr(source)
    views.assert_same(copy[SIZE - 1], first)


@pytest.mark.slow
@pytest.mark.spawns
def test_two_workers(folder):
    """One pair reads all the sources, since each worker takes seconds to start."""
    sources, records = zip(*(make(folder) for make in SOURCES.values()), strict=True)
    source = hl.concat([hl.mapped(x, every_source.as_numbers) for x in sources])
    wanted = np.stack([every_source.as_numbers(x) for part in records for x in part])
    with hl.Loader(source, 8, shuffle=hl.ChunkShuffle(4), num_workers=2) as loader:
        indices = np.concatenate([loader.indices(step) for step in range(len(loader))])
        for view in views.iterator, views.scan:
            np.testing.assert_array_equal(
                np.concatenate(view(loader, len(loader))[0]), wanted[indices]
            )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "workers"), [("parquet", 2), ("Hugging Face", 1), ("zarr", 1)])
def test_workers_gather_in_bulk(folder, name, workers):
    source, records = SOURCES[name](folder)
    with every_source.loader(source, shuffle=True, num_workers=workers) as loader:
        views.assert_same(views.iterator(loader, STEPS)[0], expected(loader, records))


@pytest.mark.slow
def test_two_processes(folder):
    script, port = Path(every_source.__file__), free_port()
    members = [ForkedScript(script, port, index, folder) for index in range(2)]
    try:
        reports = [json.loads(finish(member)[0].splitlines()[-1]) for member in members]
    finally:
        for member in members:
            member.kill()
    for name, make in SOURCES.items():
        source, records = make(folder)
        wanted = expected(
            every_source.loader(source, shuffle=every_source.by_chunks(source)), records
        )
        for report, rows in zip(reports, [slice(4), slice(4, 8)], strict=True):
            assert report[name] == [x[:, rows].tolist() for x in jax.tree.leaves(wanted)], name
    first, second = (set(report["row groups"]) for report in reports)
    assert first | second == set(range(8)) and first & second <= {0}  # It has the first record.
