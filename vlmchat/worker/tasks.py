"""The worker's task queue, and which model is loaded next. The socket's thread adds, and the model's thread takes."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from vlmchat.events import Notice, Progress
from vlmchat.request import Priority, ResolvedModel
from vlmchat.text import counted
from vlmchat.worker.messages import Work

_TURN_S, _TURN_LOADS = 30, 20
"""Batches on different models take turns of this long, or of this many times the loading, whichever is more."""
_PERSON_TURN_LOADS = 8
"""A server's clients may be batches too. Their turns are this many times the loading, but at most `_TURN_S`."""
_NEXT_ROW_S = 1.0
"""How long a model waits for its batch's next row before it gives way. For a person, at most as long as it loaded."""


@dataclass(eq=False)
class Task:
    work: Work
    send: Callable[[object], None]
    arrived: float = field(default_factory=time.perf_counter)
    cancelled: bool = False
    stop: threading.Event = field(default_factory=threading.Event)
    """Ends its present attempt. One that was not cancelled is then queued again."""
    begun: bool = False
    """Its answer has begun, so it cannot start over."""
    told: bool = False

    def tell(self, notices: list[Notice]) -> None:
        """Send the notices about the request, once, however often it starts over."""
        for notice in [] if self.told else notices:
            self.send(notice)
        self.told = True

    @property
    def priority(self) -> Priority:
        if self.work.kind == "prefill":
            return Priority.PREFILL
        return Priority.BATCH if self.work.background else Priority.PERSON


class TaskQueue:
    def __init__(self) -> None:
        self.closed = False
        self._changed = threading.Condition()
        self._waiting: list[Task] = []
        self._running: list[Task] = []
        """All on one model."""
        self._model: ResolvedModel | None = None
        self._loaded_at, self._load_s = -math.inf, 0.0
        self._released_at = dict.fromkeys(Priority, -math.inf)
        """Of the last task of each priority that another one may follow."""

    def __len__(self) -> int:
        with self._changed:
            return len(self._waiting) + len(self._running)

    def add(self, task: Task) -> None:
        with self._changed:
            if task.priority == Priority.PERSON and task.work.kind == "answer":
                self._make_way(task)
            self._waiting.append(task)
            self._changed.notify()

    def _make_way(self, person: Task) -> None:
        """A question ends the prefills, whose work stays cached, and the other model's rows that have not begun."""
        for task in self._running:
            task.cancelled |= task.priority == Priority.PREFILL
            in_the_way = task.priority == Priority.BATCH and task.work.target != person.work.target and not task.begun
            if task.cancelled or in_the_way:
                task.stop.set()
        if ahead := [each for each in self._running if each.work.target != person.work.target and each.begun]:
            person.send(Progress("queue", f"Waiting for {counted(len(ahead), 'other request')}"))

    def begin(self, task: Task) -> bool:
        """Call it before the first of an answer is sent. False when it is too late for that."""
        with self._changed:
            task.begun = not task.stop.is_set()
            return task.begun

    def cancel(self, task: Task) -> None:
        with self._changed:
            task.cancelled = True
            task.stop.set()
            if task in self._waiting:
                self._waiting.remove(task)

    def loaded(self, load_s: float) -> None:
        self._loaded_at, self._load_s = time.perf_counter(), load_s

    def _turn_ends(self, rival: Priority) -> float:
        if rival == Priority.BATCH:
            return self._loaded_at + max(_TURN_S, _TURN_LOADS * self._load_s)
        return self._loaded_at + min(_TURN_S, _PERSON_TURN_LOADS * self._load_s)

    def _next_due(self, priority: Priority) -> float:
        wait_s = _NEXT_ROW_S if priority == Priority.BATCH else min(_NEXT_ROW_S, self._load_s)
        return self._released_at[priority] + wait_s

    def take(self) -> list[Task]:
        """The tasks that may start now, all for one model. It waits for some only while none is running."""
        with self._changed:
            while not (tasks := self._startable()) and not (self._running or self.closed):
                dues = [self._next_due(task.priority) - time.perf_counter() for task in self._waiting]
                self._changed.wait(min((due for due in dues if due > 0), default=0) if dues else None)
            if tasks:
                self._waiting = [task for task in self._waiting if task not in tasks]
                self._running += tasks
                self._model = tasks[0].work.target
            return tasks

    def _startable(self) -> list[Task]:
        if not self._waiting:
            return []
        now, order = time.perf_counter(), sorted(self._waiting, key=lambda task: (task.priority, task.arrived))
        model, rival = self._model, next((task for task in order if task.work.target != self._model), None)
        if rival is None:
            return order
        if now < self._turn_ends(rival.priority):
            own = [task for task in order if task.work.target == model and task.priority <= rival.priority]
            if own or now < self._next_due(rival.priority):
                return own
        if order[0] is not rival or self._running:
            return order[: order.index(rival)]
        return [task for task in order if task.work.target == rival.work.target]

    def release(self, task: Task) -> bool:
        """The model's thread is through with `task`. False when it only waits for another attempt."""
        with self._changed:
            self._running.remove(task)
            if task.priority == Priority.BATCH or any(each.work.target != self._model for each in self._waiting):
                self._released_at[task.priority] = time.perf_counter()
            if task.cancelled or not task.stop.is_set():
                return True
            task.stop = threading.Event()
            self._waiting.append(task)
            return False

    def close(self) -> None:
        with self._changed:
            self.closed = True
            for task in [*self._waiting, *self._running]:
                self.cancel(task)
            self._changed.notify()
