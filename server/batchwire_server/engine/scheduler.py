"""Deciding which stream's work gets memory and a worker next."""

import asyncio
import math
import operator
from collections import deque
from dataclasses import dataclass, field

from batchwire._core.limits import MAX_PREFETCH
from batchwire._core.span import Span
from batchwire._core.text import byte_size
from batchwire_server.core.failures import Failed, Fault, failed
from batchwire_server.core.limits import MAX_STREAMS
from batchwire_server.core.timers import StageTimes, add_times
from batchwire_server.engine.batches import Batch, Stream
from batchwire_server.engine.layout import room_for
from batchwire_server.engine.memory.store import Store
from batchwire_server.engine.messages import Done, Lost, Report, Task
from batchwire_server.engine.pool import TICK_SECONDS, Pool
from batchwire_server.engine.recovery import Attempts
from batchwire_server.engine.sharing import Sharing
from batchwire_server.errors import OverLimit

_UNMEASURED_RUN_SECONDS = 0.025
_BLOCKED_SECONDS, _BLOCKED_SECONDS_IF_SHORT = 5, 0.5
_MOST_SURPRISE = 2
_TRIM_SECONDS = 5


@dataclass
class Totals:
    streams: int = 0
    samples_computed: int = 0
    batches_sent: int = 0
    batches_failed: int = 0
    bytes_sent: int = 0
    samples_sent: int = 0
    samples_cached: int = 0
    samples_replaced: int = 0
    stages: StageTimes = field(default_factory=dict)
    bad_samples: deque[str] = field(default_factory=lambda: deque(maxlen=10))


class _Assignment:
    def __init__(self, scheduler: "Scheduler", stream: Stream, batch: Batch, task: Task) -> None:
        assert batch.block is not None
        self._scheduler, self.stream, self.batch, self.task = scheduler, stream, batch, task
        self.block = batch.block
        self.block.holders += 1  # a closed stream's memory is not reused under a worker's hands
        self.charge = (stream.seconds_per_sample or 0) * task.length or _UNMEASURED_RUN_SECONDS
        self._stuck = self._finished = False

    def stuck(self) -> None:
        self._stuck = True
        self.stream.stuck_tasks += 1

    def release(self) -> None:
        self.stream.stuck_tasks -= self._stuck
        self._scheduler.store.release(self.block)

    def finish(self, outcome: Report | Lost) -> None:
        if not self._finished:
            self._finished = True
            self._scheduler.finish(self, outcome)
        self._scheduler.dispatch()


class Scheduler:
    """Memory is granted a batch at a time, and only when a worker is free to fill it."""

    def __init__(self, pool: Pool, store: Store, shares: bool) -> None:
        self.pool, self.store = pool, store
        self._sharing = Sharing(store, shares)
        self.streams: set[Stream] = set()
        self.totals = Totals()
        self._wanting: dict[Stream, None] = {}  # those that may have work to hand out
        self._clock = 0.0
        self._ticks = 0
        self._is_short = False  # a batch that a trainer is waiting for lacks memory

    def open(self, stream: Stream) -> None:
        if len(self.streams) >= MAX_STREAMS:
            raise OverLimit(f"the server already has its limit of {MAX_STREAMS:,} streams")
        self.streams.add(stream)
        self._sharing.open(stream)
        self.totals.streams += 1

    def ask(self, stream: Stream, span: Span) -> None:
        if len(stream.batches) > MAX_PREFETCH:
            raise OverLimit(f"at most {MAX_PREFETCH} batches may be asked for ahead")
        least = room_for(stream.plan, span.size, stream.fixed_bytes)
        if least > self.store.largest_block:
            raise OverLimit(self._too_large(stream, least))
        stream.batches.append(Batch(span))
        stream.furthest_asked = span.start
        self._wake(stream)

    def sent(self, stream: Stream) -> None:
        """The stream's oldest batch is no longer needed."""
        self._free(stream, stream.batches.popleft())
        stream.evictions = max(0, stream.evictions - 1)
        self._wake(stream)

    def close(self, stream: Stream) -> None:
        self.streams.discard(stream)
        self._wanting.pop(stream, None)
        while stream.batches:
            self._free(stream, stream.batches.pop())
        self._sharing.close(stream)
        self.dispatch()

    def resume(self, stream: Stream) -> None:
        """An evicted stream's trainer is reading again."""
        stream.evicted = False
        self._wake(stream)

    def dispatch(self) -> None:
        while self.pool.has_room() and (stream := self._choose()):
            assignment = _Assignment(self, stream, *stream.waiting_tasks.popleft())
            self._clock = max(self._clock, stream.clock)
            stream.clock += assignment.charge
            self.pool.submit(assignment)

    def tick(self) -> None:
        """Take memory back from trainers that have stopped reading, sooner if others need it."""
        patience = _BLOCKED_SECONDS_IF_SHORT if self._is_short else _BLOCKED_SECONDS
        for stream in self.streams:
            if stream.blocked_for is None or stream.evicted:
                continue
            stream.blocked_for += TICK_SECONDS
            # Doubling lets a trainer on a very slow link finish a batch in the end.
            if stream.blocked_for > patience * 2 ** min(stream.evictions, 10):
                stream.evicted, stream.evictions = True, stream.evictions + 1
                stream.waiting_tasks.clear()
                for batch in stream.batches:
                    if batch.block is not None:
                        batch.result = None
                        self._free(stream, batch)
        self._sharing.tick()
        self._ticks += 1
        if self._ticks % round(_TRIM_SECONDS / TICK_SECONDS) == 0:
            self.store.trim()
        self.dispatch()

    def _wake(self, stream: Stream) -> None:
        self._want(stream)
        self.dispatch()

    def _want(self, stream: Stream) -> None:
        self._share(stream)
        if stream not in self._wanting:
            stream.clock = max(stream.clock, self._clock)  # idle time earns no credit
            self._wanting[stream] = None

    def _share(self, stream: Stream) -> Batch | None:
        """Gives the first batch that the stream must compute itself."""
        for batch in () if stream.evicted else stream.batches:
            if not batch.started:
                if not self._sharing.join(stream, batch):
                    return batch
                stream.changed.set()
        return None

    def _choose(self) -> Stream | None:
        self._is_short = False
        for stream in sorted(self._wanting, key=operator.attrgetter("clock")):
            if stream.stuck_tasks >= max(1, self.pool.size):
                continue  # or its samples would tie up the spare workers too
            if stream.waiting_tasks:
                return stream
            batch = self._share(stream)
            awaited = batch is not None and batch is stream.batches[0]
            if batch is None or not (awaited or self._may_work_ahead(stream)):
                del self._wanting[stream]
            elif not self._is_short and self._grant(stream, batch, awaited):
                return stream
            elif awaited:
                self._is_short = True  # or small batches would keep a large one waiting for ever
        return None

    def _may_work_ahead(self, stream: Stream) -> bool:
        held = sum(batch.block.size for batch in stream.batches if batch.block)
        return stream.is_measured and held < self.store.largest_block / len(self.streams)

    def _grant(self, stream: Stream, batch: Batch, awaited: bool) -> bool:
        runs = stream.cut_into_runs(batch, self.pool.size, self.store.largest_block)
        size = sum(room for _, room in runs)
        while not (block := self.store.allocate(size, not awaited)) and self._sharing.drop_oldest():
            pass
        if block is not None:
            stream.start(batch, block, runs)
            self._sharing.lead(stream, batch)
        return block is not None

    def finish(self, assignment: _Assignment, report: Report | Lost) -> None:
        stream, batch, task = assignment.stream, assignment.batch, assignment.task
        # One hiccup of the machine must not cost a stream many turns. If its samples really have
        # become heavier, the estimate follows within a few runs.
        most = _MOST_SURPRISE * assignment.charge if isinstance(report, Report) else math.inf
        stream.clock += min(report.seconds, most) - assignment.charge
        if batch.block is not assignment.block:
            return
        if isinstance(report, Lost):
            verdict = batch.attempts.setdefault(task.start, Attempts()).after_loss(task, report)
            if isinstance(verdict, Task):
                return self._again(assignment, verdict)
            outcome: Done | Failed = verdict
        elif isinstance(outcome := report.outcome, Done):
            self.totals.samples_computed += task.length
            add_times(batch.times, report.times)
            stream.learn(task, report.seconds, outcome.needed)
        elif pause := batch.attempts.setdefault(task.start, Attempts()).pause_after(outcome):
            asyncio.get_running_loop().call_later(pause, self._again, assignment, task)
            return
        batch.outcomes[task.start] = outcome
        if len(batch.outcomes) == len(batch.tasks):
            self._conclude(stream, batch)
        self._wake(stream)

    def _again(self, earlier: _Assignment, task: Task) -> None:
        if earlier.batch.block is earlier.block:
            earlier.stream.waiting_tasks.appendleft((earlier.batch, task))
            self._wake(earlier.stream)

    def _conclude(self, stream: Stream, batch: Batch) -> None:
        outcomes = [batch.outcomes[task.start] for task in batch.tasks]
        runs = [outcome for outcome in outcomes if isinstance(outcome, Done)]
        needed = sum(run.needed for run in runs)
        if len(runs) < len(outcomes):
            batch.result = next(each for each in outcomes if isinstance(each, Failed))
        elif all(run.needed <= task.room for run, task in zip(runs, batch.tasks, strict=True)):
            batch.result, batch.cached = stream.join(runs), sum(run.cached for run in runs)
            batch.replaced = [cause for run in runs for cause in run.replaced]
        elif needed > self.store.largest_block:
            batch.result = failed(Fault.TOO_LARGE, self._too_large(stream, needed))
        else:
            batch.exact_runs = [
                (task.length, run.needed) for run, task in zip(runs, batch.tasks, strict=True)
            ]
        self._settle(stream, batch)
        if not isinstance(batch.result, list):
            self._free(stream, batch)
        stream.changed.set()

    def _settle(self, stream: Stream, batch: Batch) -> None:
        for follower in self._sharing.settle(stream, batch):
            follower.changed.set()
            self._want(follower)

    def _free(self, stream: Stream, batch: Batch) -> None:
        self._settle(stream, batch)
        if batch.block is not None:
            self.store.release(batch.block)
            batch.block = None

    def _too_large(self, stream: Stream, size: int) -> str:
        return (
            f"{stream.job.label}: a batch needs {byte_size(size)}, but one may take at most "
            f"{byte_size(self.store.largest_block)}, half of the server's "
            f"{byte_size(self.store.budget)} for buffers. Lower batch_size, or raise --memory."
        )
