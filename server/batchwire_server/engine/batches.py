"""A stream's batches, from the request to the last worker's report."""

import asyncio
import itertools
import math
import time
from collections import deque
from dataclasses import dataclass, field

from batchwire._core.span import Span
from batchwire_server.core.failures import Failed, Fault, failed
from batchwire_server.core.timers import StageTimes
from batchwire_server.engine.layout import UnequalShapes, fixed_sizes, room_for
from batchwire_server.engine.memory.store import Block
from batchwire_server.engine.messages import Done, Extent, Job, Task
from batchwire_server.engine.recovery import Attempts
from batchwire_server.pipeline.planner import Plan

_RUN_SECONDS = 0.025  # long enough to hide the pipes' cost, short enough to take turns fairly
_MOST_LAG_SAMPLES = 1 << 20
_FIRST_RUN_LENGTH = 16
_MOST_FIRST_RUNS = 64
_FIRST_GUESS_BYTES = 1 << 20
_SPARE_ROOM = 2  # for sizes that vary. Room that is not written to costs no memory.


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    extents: list[Extent]
    """Its bytes in wire order, scattered over the runs."""


@dataclass(eq=False)
class Batch:
    span: Span
    asked_at: float = field(default_factory=time.perf_counter)
    times: StageTimes = field(default_factory=dict)
    block: Block | None = None
    tasks: list[Task] = field(default_factory=list)
    outcomes: dict[int, Done | Failed] = field(default_factory=dict)
    """By each task's first position."""
    exact_runs: list[tuple[int, int]] | None = None
    """Lengths and sizes, known after a try that ran out of room."""
    attempts: dict[int, Attempts] = field(default_factory=dict)
    result: list[Tensor] | Failed | None = None
    replaced: list[str] = field(default_factory=list)

    cached: int = 0
    follows: bool = False
    """Another stream is computing it."""
    followers: list[tuple["Stream", "Batch"]] = field(default_factory=list)

    @property
    def started(self) -> bool:
        return self.block is not None or self.result is not None or self.follows


class Stream:
    """One trainer's queue of batches, and what has been learnt of their cost."""

    def __init__(self, job: Job, plan: Plan, rank: int = 0) -> None:
        self.job, self.plan, self.rank = job, plan, rank
        self.furthest_asked = -1
        self.batches: deque[Batch] = deque()
        """Asked for and not yet sent, oldest first."""
        self.waiting_tasks: deque[tuple[Batch, Task]] = deque()
        """With memory, but without a worker."""
        self.changed = asyncio.Event()
        self.stuck_tasks = 0
        self.blocked_for: float | None = None
        """Seconds for which the trainer has not taken the current message; None between them."""
        self.evictions = 0
        self.evicted = False
        """Its memory was taken back, and it gets none until the trainer reads again."""
        self.clock = 0.0
        """Worker seconds used. The stream that has used least goes next."""
        self.seconds_per_sample: float | None = None
        fixed = fixed_sizes(plan)
        self.fixed_bytes = sum(fixed.values())
        self._varies = len(fixed) < len(plan.schema)
        self._seen_bytes: float | None = None

    @property
    def is_measured(self) -> bool:
        return self.seconds_per_sample is not None

    def has_yet_to_start(self, span: Span) -> bool:
        if span.start > self.furthest_asked:
            return span.start - self.furthest_asked < _MOST_LAG_SAMPLES
        return any(batch.span == span and not batch.started for batch in self.batches)

    def learn(self, task: Task, seconds: float, needed: int) -> None:
        latest = seconds / task.length
        self.seconds_per_sample = 0.75 * (self.seconds_per_sample or latest) + 0.25 * latest
        self._seen_bytes = max(needed / task.length, 0.99 * (self._seen_bytes or 0))

    def cut_into_runs(self, batch: Batch, workers: int, most_bytes: int) -> list[tuple[int, int]]:
        """Each run's length and room."""
        if batch.exact_runs:
            return batch.exact_runs
        size = batch.span.size
        if self.seconds_per_sample is None:
            runs = max(workers, min(size // _FIRST_RUN_LENGTH, _MOST_FIRST_RUNS))
        else:
            runs = math.ceil(size * self.seconds_per_sample / _RUN_SECONDS)
        runs = 1 if self.plan.whole_batch else max(1, min(runs, size))
        per_sample: float = self.fixed_bytes
        if self._varies:
            guess = _SPARE_ROOM * self._seen_bytes if self._seen_bytes else _FIRST_GUESS_BYTES
            per_sample = max(per_sample, min(guess, most_bytes / size / 2))
        lengths = [size // runs + (run < size % runs) for run in range(runs)]
        cut = [(length, room_for(self.plan, length, per_sample)) for length in lengths]
        if sum(room for _, room in cut) > most_bytes:  # every run adds some slack
            return [(size, room_for(self.plan, size, per_sample))]
        return cut

    def start(self, batch: Batch, block: Block, runs: list[tuple[int, int]]) -> None:
        batch.block, batch.tasks, batch.outcomes = block, [], {}
        batch.times.setdefault("queue", [time.perf_counter() - batch.asked_at, 0])
        start, offset = batch.span.start, block.offset
        real_end = start + batch.span.size - batch.span.filler
        for length, room in runs:
            real = max(0, min(length, real_end - start))
            batch.tasks.append(Task(self.job, start, length, real, offset, room))
            start, offset = start + length, offset + room
        self.waiting_tasks.extend((batch, task) for task in batch.tasks)

    def join(self, runs: list[Done]) -> list[Tensor] | Failed:
        tensors = []
        for name in self.plan.schema:
            columns = [run.columns[name] for run in runs]
            shape = columns[0].shape[1:]
            for run, column in zip(runs, columns, strict=True):
                if column.shape[1:] != shape:
                    unequal = UnequalShapes(name, shape, column.shape[1:])
                    cause = unequal.explain(runs[0].first_key, run.first_key)
                    return failed(Fault.UNEQUAL_SHAPES, f"{self.job.label}: {cause}")
            extents = itertools.chain((c.table for c in columns), (c.values for c in columns))
            length = sum(column.shape[0] for column in columns)
            tensors.append(Tensor(name, (length, *shape), [e for e in extents if e.size]))
        return tensors
