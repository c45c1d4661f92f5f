"""Which model a worker loads next."""

from itertools import groupby
from types import SimpleNamespace

import pytest

from vlmchat.worker.messages import Work
from vlmchat.worker.tasks import Task, TaskQueue


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr("vlmchat.worker.tasks.time", clock)
    return clock


def add(queue, clock, model, background=True):
    clock.now += 0.001
    queue.add(task := Task(Work("answer", None, model, 0, background=background), [].append, clock.now))
    return task


@pytest.mark.parametrize(("background", "rows"), [(True, 30), (False, 8)], ids=["batches", "a server's clients"])
def test_two_batches_on_two_models_take_long_turns(clock, background, rows):
    queue, served, left = TaskQueue(), [], {"a": 2 * rows, "b": 2 * rows}
    add(queue, clock, "a", background), add(queue, clock, "b", background)
    while len(queue):
        (task,) = queue.take()
        if [model := task.work.target] != served[-1:]:
            queue.loaded(1)
        served.append(model)
        clock.now += 1
        queue.release(task)
        left[model] -= 1
        if left[model]:
            add(queue, clock, model, background)
        else:
            clock.now += 1
    assert [(model, len(list(run))) for model, run in groupby(served)] == [("a", rows), ("b", rows)] * 2


@pytest.mark.parametrize("rival_waited", [True, False])
def test_a_model_waits_for_a_clients_next_request_only_while_another_is_wanted_too(clock, rival_waited):
    queue = TaskQueue()
    first = add(queue, clock, "a", background=False)
    assert queue.take() == [first]
    queue.loaded(0.5)
    rival = add(queue, clock, "b", background=False) if rival_waited else None
    queue.release(first)
    rival = rival or add(queue, clock, "b", background=False)
    assert queue._startable() == ([] if rival_waited else [rival])
    clock.now += 0.5
    assert queue.take() == [rival]


def test_a_person_on_another_model_waits_only_for_rows_that_have_begun(clock):
    queue = TaskQueue()
    begun, fresh = add(queue, clock, "a"), add(queue, clock, "a")
    assert queue.take() == [begun, fresh] and queue.begin(begun)
    queue.loaded(1)
    person, later = add(queue, clock, "b", background=False), add(queue, clock, "a")
    assert not begun.stop.is_set() and not queue.begin(fresh) and not queue.release(fresh)
    assert queue.take() == [] and queue.release(begun)
    assert queue.take() == [person] and queue.release(person)
    clock.now += 60
    assert queue.take() == [fresh, later]
