"""Real processes, joined over loopback with gloo."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest

from tests import reference
from tests.forks import ForkedScript
from tests.helpers import finish, start_python, write_script

pytestmark = pytest.mark.slow
SHUFFLED = reference.indices(21, 8, 6, shuffle=True)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def run_cluster(count, checkpoint):
    port, script = free_port(), Path(__file__).with_name("cluster_member.py")
    # Forks share a hash seed and their addresses, which could make their programs agree by luck.
    starts = [start_python, ForkedScript] if count == 2 else [ForkedScript] * count
    members = [
        start(script, port, count, index, checkpoint, devices=4 // count)
        for index, start in enumerate(starts)
    ]
    try:
        return [json.loads(finish(member)[0].splitlines()[-1]) for member in members]
    finally:
        for member in members:
            member.kill()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster") / "checkpoint.json"


@pytest.fixture(scope="module")
def reports(checkpoint):
    return run_cluster(2, checkpoint)


@pytest.mark.parametrize(
    ("mesh", "rows"),
    [
        ("one axis", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("data x model", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("interleaved", [[0, 1, 4, 5], [2, 3, 6, 7]]),
    ],
)
def test_each_process_reads_only_its_rows_of_the_same_global_batches(reports, mesh, rows):
    for report, own in zip(reports, rows, strict=True):
        assert report[mesh]["batches"] == SHUFFLED.tolist()
        assert report[mesh]["reads"] == [i for i in SHUFFLED[:, own].ravel() if i >= 0]


@pytest.mark.parametrize("kind", ["records", "columns", "resident", "collate"])
def test_a_process_with_no_real_row_repeats_those_of_the_other(reports, kind):
    expected, _ = reference.batches(np.arange(18), 8, 3, shuffle=True)
    assert [report[f"repeats {kind}"] for report in reports] == [expected.tolist()] * 2


def test_a_process_refuses_the_checkpoint_of_one_with_another_seed_or_stream(reports):
    first, second = (
        [x[f"with {y} each"] for y in ("the same", "a seed", "a stream")] for x in reports
    )
    assert first == [None] * 3 and second[0] is None
    assert all("saved by process 0" in error for error in second[1:])


def padded(count, steps):
    return np.where(np.arange(8 * steps) < count, np.arange(8 * steps), -1).reshape(-1, 8).tolist()


def test_workers_resident_data_streams_and_ready_batches_work_too(reports):
    for report in reports:
        assert report["workers"] == report["resident"] == SHUFFLED.tolist()
        assert report["resident in jit"] == list(range(8))
        assert (report["stream"], report["stream steps"]) == (padded(18, 3), 3)
        assert report["batched"] == padded(10, 2)
        assert report["for"] == [*padded(16, 2), [16, 17, 18, 19]]
        assert report["unsharded"] == list(range(21))


@pytest.mark.parametrize("size", [3, 21])
def test_map_and_reduce_are_exact(reports, size):
    for report in reports:
        assert report[f"passes {size}"] == [list(range(0, 2 * size, 2)), sum(range(size))]


def test_processes_that_disagree_all_get_an_error(reports):
    for report in reports:
        for name, message in report["errors"].items():
            assert name.split()[0] in message
        assert "process 0 has 21, process 1 has 22" in report["errors"]["num_records"]


@pytest.mark.parametrize("count", [1, 4])
def test_a_checkpoint_from_two_processes_resumes_on_another_cluster(reports, checkpoint, count):
    shuffled = reference.indices(21, 8, range(4, 8), shuffle=True, seed=5).tolist()
    for report in run_cluster(count, checkpoint):
        assert report["resumed"] == [shuffled, padded(64, 8)[4:]]


@pytest.mark.parametrize("wrap", ["", "jax.jit"], ids=["outside jit", "inside jit"])
def test_a_bad_record_on_one_process_ends_the_other_with_an_error(tmp_path, wrap):
    body = f"""
        from tests.helpers import Numbers, failing
        jax.distributed.initialize(
            "127.0.0.1:{free_port()}", 2, int(sys.argv[1]), cluster_detection_method="deactivate",
            shutdown_timeout_seconds=2,
        )
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
        loader = hl.Loader(Numbers(80, failing(30)), 8, sharding=rows, cache_size=2)
        epoch = lambda state: loader.scan(lambda c, b, m: (c + b.sum(), None), 0, state)[0]
        print("total", {wrap}(epoch)(loader.init_state()))
    """
    script = write_script(tmp_path, body)
    members = [start_python(script, index) for index in range(2)]
    try:
        (out, _), (_, err) = (finish(member, None, 60) for member in members)
    finally:
        for member in members:
            member.kill()
    assert all(member.returncode for member in members)
    assert "total" not in out and "record 30" in err
