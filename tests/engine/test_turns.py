"""When the reading thread pauses for a quick loop, and that it always reads on."""

import threading

import numpy as np

import hybrid_loader as hl
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._engine.tasks import Job, Task
from hybrid_loader._engine.turns import Turns
from tests.helpers import eventually


def paused_before(count, *, loop_waits, is_quick):
    """The numbers of the tasks before which the thread pauses."""

    class Awaited(threading.Event):
        def wait(self, timeout=None):
            assert timeout <= 0.02
            paused.append(number)
            return is_quick(number)

    turns, paused = Turns(), []
    for number in range(count):
        job = Job(Task(Series(Purpose.STEPS, 0), range(1000)), print)
        job.awaited = Awaited()
        turns.wait_before(job)
        if loop_waits(number):
            job.awaited.set()
    return paused


def test_it_pauses_only_after_a_task_for_which_the_loop_waited():
    assert paused_before(9, loop_waits=lambda n: n in (2, 3), is_quick=lambda n: True) == [3, 4]


def test_it_pauses_less_and_less_often_for_a_slow_loop_until_that_is_quick():
    paused = paused_before(261, loop_waits=lambda n: True, is_quick=lambda n: n > 200)
    assert paused == [1, 3, 7, 15, 31, 63, 127, 192, 257, 258, 259, 260]


def test_a_list_is_still_collated_ahead_of_a_loop_that_is_busy():
    def collate(records):
        collated.append(records[0])
        return {"x": np.array(records, np.int32)}

    collated = []
    batches = iter(hl.Loader(list(range(200)), 1, collate=collate, cache_size=8))
    assert [int(next(batches)["x"][0]) for _ in range(40)] == list(range(40))
    eventually(lambda: max(collated) >= 40 + 8)
