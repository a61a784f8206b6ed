"""The computation of one batch or group of batches, shared by all the streams that asked for it.

    WAITING --start--> RUNNING --> DONE or FAILED
       ^------------------'  it outgrew its memory, and now knows its exact size

A computation goes from any state to ENDED once it has no subscriber and is not kept for a later
one. Its block of the store is freed as soon as no worker can write to it any more.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from batchwire._shared.fields import Schema
from batchwire._shared.message_text import byte_size
from batchwire._shared.wire.span import Span
from batchwire_server.engine.memory.batch_store import BatchStore, Block
from batchwire_server.engine.messages import Done, Job, Region, Task
from batchwire_server.engine.scheduler.task_retries import Attempts
from batchwire_server.engine.scheduler.task_sizing import TaskSize
from batchwire_server.engine.worker.batch_writer import UnequalShapes
from batchwire_server.runtime.failures import Failed, Fault, failed
from batchwire_server.runtime.timers import StageTimes, add_times

Subscriber = TypeVar("Subscriber")
"""The type that waits for a computation. In the scheduler, it is a stream's `Request`."""


class State(Enum):
    """The stage that a computation has reached. The module's docstring shows the transitions."""

    WAITING = auto()
    """The computation is waiting for memory."""
    RUNNING = auto()
    DONE = auto()
    FAILED = auto()
    ENDED = auto()


class Tensor(NamedTuple):
    """One field of a finished batch."""

    name: str
    shape: tuple[int, ...]
    regions: list[Region]
    """The places of its bytes in the store, in wire order. Each task contributes some."""


class Result(NamedTuple):
    """A finished batch, whose data is in the store. The statistics are summed over its tasks."""

    tensors: list[Tensor]
    replaced: list[str]
    cached: int
    times: StageTimes
    blocked_seconds: float = 0

    def with_wait(self, seconds: float) -> Result:
        """Add a wait for the batch's data, before any task began, to its time of reading."""
        times: StageTimes = {"read": [seconds, 0]}
        add_times(times, self.times)
        return self._replace(times=times, blocked_seconds=self.blocked_seconds + seconds)


@dataclass(eq=False)
class ScheduledTask(Generic[Subscriber]):
    """One task of a computation, with its history of retries."""

    computation: Computation[Subscriber]
    task: Task
    attempts: Attempts = field(default_factory=Attempts)
    was_put_back: bool = False
    """True if the task returned to the queue, for a retry or because its hint was withdrawn."""


class Computation(Generic[Subscriber]):
    """One batch in the making. It is the only owner of its block of the store, and releases it."""

    def __init__(
        self,
        job: Job,
        span: Span,
        schema: Schema,
        store: BatchStore,
        on_end: Callable[[Computation[Subscriber]], None],
    ) -> None:
        """`schema` has the batch's fields, in wire order. `on_end` is called on reaching ENDED."""
        self.job, self.span, self.state = job, span, State.WAITING
        self._schema, self._store, self._on_end = schema, store, on_end
        self.subscribers: list[Subscriber] = []
        self.block: Block | None = None
        self.queued: deque[ScheduledTask[Subscriber]] = deque()
        """The tasks that have not been given or hinted to a worker."""
        self.exact_sizes: list[TaskSize] | None = None
        """The room that each task really needs, known after an attempt that had too little."""
        self.blocked_seconds = 0.0
        """The time in which its workers neither computed nor waited for a CPU."""
        self._is_kept = False
        self._writers = 0
        self._tasks: list[Task] = []
        self._outcomes: dict[int, Done | Failed] = {}  # by each task's first position
        self._times: StageTimes = {}
        self._answer: Result | Failed | None = None
        self._credited: Subscriber | None = None

    def subscribe(self, subscriber: Subscriber) -> None:
        """Add a subscriber, which keeps the computation alive."""
        self.subscribers.append(subscriber)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        """Remove a subscriber, and end the computation if nothing else wants it."""
        self.subscribers.remove(subscriber)
        self._end_if_unwanted()

    def keep(self) -> None:
        """Keep the computation alive even without subscribers, for one that is expected later."""
        self._is_kept = True

    def stop_keeping(self) -> None:
        """Undo `keep`, and end the computation if it has no subscriber."""
        self._is_kept = False
        self._end_if_unwanted()

    def answer_for(self, subscriber: Subscriber) -> Result | Failed | None:
        """Return the finished batch or its failure, or None if there is neither yet.

        Only one subscriber gets the timings, so that the work is counted once. To the others, the
        whole batch appears to have come from a cache.
        """
        if isinstance(self._answer, Result) and subscriber is not self._credited:
            return self._answer._replace(cached=self.span.size, times={}, blocked_seconds=0)
        return self._answer

    def start(self, sizes: list[TaskSize], ahead: bool, queued_seconds: float) -> bool:
        """Allocate a block, and queue a task for each size. Return False if the store has no room.

        See `BatchStore.allocate` for `ahead`. `queued_seconds` is how long the request has waited.
        """
        assert self.state is State.WAITING
        self.block = self._store.allocate(sum(size.room for size in sizes), ahead)
        if self.block is None:
            return False
        self.state, self._tasks, self._outcomes = State.RUNNING, [], {}
        self._times.setdefault("queue", [queued_seconds, 0])
        row, offset = 0, self.block.offset
        batch_size = self.span.batch_size if self.span.batches > 1 else 0
        for length, room in sizes:
            span = self.span.rows(row, length)
            self._tasks.append(Task(self.job, span, offset, room, batch_size=batch_size))
            row, offset = row + length, offset + room
        self.queued.extend(ScheduledTask(self, task) for task in self._tasks)
        return True

    def begin_writing(self) -> None:
        """Note that a worker has one of the tasks, so the block must not go to another batch."""
        self._writers += 1

    def end_writing(self) -> None:
        """Note that a worker is done with a task. An ended computation may then free its block."""
        self._writers -= 1
        if self.state is State.ENDED and not self._writers:
            self._free()

    def put_back(self, scheduled: ScheduledTask[Subscriber]) -> None:
        """Return a task to the front of the queue, unless the computation is no longer running."""
        if self.state is State.RUNNING:
            scheduled.was_put_back = True
            self.queued.appendleft(scheduled)

    def record(self, task: Task, outcome: Done | Failed, times: StageTimes) -> None:
        """Record a task's outcome. The last one makes the state DONE, FAILED or WAITING."""
        assert self.state is State.RUNNING
        self._outcomes[task.start] = outcome
        if isinstance(outcome, Done):
            add_times(self._times, times)
        if len(self._outcomes) < len(self._tasks):
            return
        self._answer = self._conclude([self._outcomes[each.start] for each in self._tasks])
        if isinstance(self._answer, Result):
            self.state, self._credited = State.DONE, self.subscribers[0]
        else:
            self.state = State.WAITING if self._answer is None else State.FAILED
            self._free()

    def _conclude(self, outcomes: list[Done | Failed]) -> Result | Failed | None:
        """Return the batch's answer, or None if it must be computed again with more room."""
        finished = []
        for outcome in outcomes:
            if isinstance(outcome, Failed):
                return outcome
            finished.append(outcome)
        pairs = list(zip(self._tasks, finished, strict=True))
        if all(done.needed <= task.room for task, done in pairs):
            return self._join(finished)
        needed = sum(done.needed for done in finished)
        if needed > self._store.largest_block:
            return failed(Fault.TOO_LARGE, too_large(self.job, needed, self._store))
        self.exact_sizes = [TaskSize(task.length, done.needed) for task, done in pairs]
        return None

    def _join(self, finished: list[Done]) -> Result | Failed:
        tensors = []
        for name, each in self._schema.items():
            columns = [done.columns[name] for done in finished]
            shape = columns[0].shape[1:]
            for done, column in zip(finished, columns, strict=True):
                if column.shape[1:] != shape:
                    unequal = UnequalShapes(name, each, shape, column.shape[1:])
                    cause = unequal.explain(finished[0].first_key, done.first_key)
                    return failed(Fault.UNEQUAL_SHAPES, f"{self.job.label}: {cause}")
            regions = itertools.chain((c.table for c in columns), (c.values for c in columns))
            length = sum(column.shape[0] for column in columns)
            tensors.append(Tensor(name, (length, *shape), [e for e in regions if e.size]))
        replaced = [cause for done in finished for cause in done.replaced]
        cached = sum(done.cached for done in finished)
        return Result(tensors, replaced, cached, self._times, self.blocked_seconds)

    def _end_if_unwanted(self) -> None:
        if self.subscribers or self._is_kept:
            return
        self.state, self._answer, self._credited = State.ENDED, None, None
        self.queued.clear()
        self._on_end(self)
        if not self._writers:
            self._free()

    def _free(self) -> None:
        if self.block is not None:
            self._store.release(self.block)
            self.block = None


def too_large(job: Job, size: int, store: BatchStore) -> str:
    """Return the error message for a batch of `size` bytes that cannot fit in the store."""
    return (
        f"{job.label}: a batch needs {byte_size(size)}, but the limit for a batch is "
        f"{byte_size(store.largest_block)}, half of the server's "
        f"{byte_size(store.budget)} for buffers. Lower batch_size, or raise --memory."
    )
