"""Deciding which stream's work gets memory and a worker next."""

import functools
import operator
from dataclasses import dataclass

from batchwire._schedule import Span
from batchwire._text import byte_size
from batchwire_server.engine.batches import Batch, Stream
from batchwire_server.engine.executor import failed
from batchwire_server.engine.layout import room_for
from batchwire_server.engine.messages import Done, Failed, Report, Task
from batchwire_server.engine.pool import Pool
from batchwire_server.engine.store import Block, Store
from batchwire_server.errors import OverLimit
from batchwire_server.limits import MAX_PREFETCH, MAX_STREAMS

_UNMEASURED_RUN_SECONDS = 0.025


@dataclass
class Totals:
    streams: int = 0
    samples_computed: int = 0
    batches_sent: int = 0
    batches_failed: int = 0
    bytes_sent: int = 0


class Scheduler:
    """Memory is granted a batch at a time, and only when a worker is free to fill it."""

    def __init__(self, pool: Pool, store: Store) -> None:
        self.pool, self.store = pool, store
        self.streams: set[Stream] = set()
        self.totals = Totals()
        self._wanting: dict[Stream, None] = {}  # those that may have work to hand out
        self._clock = 0.0

    def open(self, stream: Stream) -> None:
        if len(self.streams) >= MAX_STREAMS:
            raise OverLimit(f"the server already has its limit of {MAX_STREAMS:,} streams")
        self.streams.add(stream)
        self.totals.streams += 1

    def ask(self, stream: Stream, span: Span) -> None:
        if len(stream.batches) > MAX_PREFETCH:
            raise OverLimit(f"at most {MAX_PREFETCH} batches may be asked for ahead")
        least = room_for(stream.plan, span.size, stream.fixed_bytes)
        if least > self.store.largest_block:
            raise OverLimit(self._too_large(stream, least))
        stream.batches.append(Batch(span))
        self._wake(stream)

    def sent(self, stream: Stream) -> None:
        """The stream's oldest batch is no longer needed."""
        self._free(stream.batches.popleft())
        self._wake(stream)

    def close(self, stream: Stream) -> None:
        self.streams.discard(stream)
        self._wanting.pop(stream, None)
        while stream.batches:
            self._free(stream.batches.pop())
        self.dispatch()

    def dispatch(self) -> None:
        while self.pool.has_room() and (stream := self._choose()):
            batch, task = stream.waiting_tasks.popleft()
            block = batch.block
            assert block is not None
            block.holders += 1  # a closed stream's memory is not reused under a worker's hands
            charge = (stream.seconds_per_sample or 0) * task.length or _UNMEASURED_RUN_SECONDS
            self._clock = max(self._clock, stream.clock)
            stream.clock += charge
            finish = functools.partial(self._finish, stream, batch, block, task, charge)
            self.pool.submit(task, finish)

    def _wake(self, stream: Stream) -> None:
        if stream not in self._wanting:
            stream.clock = max(stream.clock, self._clock)  # idle time earns no credit
            self._wanting[stream] = None
        self.dispatch()

    def _choose(self) -> Stream | None:
        may_allocate = True
        for stream in sorted(self._wanting, key=operator.attrgetter("clock")):
            if stream.waiting_tasks:
                return stream
            batch = next((batch for batch in stream.batches if not batch.started), None)
            awaited = batch is not None and batch is stream.batches[0]
            if batch is None or not (awaited or self._may_work_ahead(stream)):
                del self._wanting[stream]
            elif may_allocate and self._grant(stream, batch, awaited):
                return stream
            elif awaited:
                may_allocate = False  # or small batches would keep a large one waiting for ever
        return None

    def _may_work_ahead(self, stream: Stream) -> bool:
        held = sum(batch.block.size for batch in stream.batches if batch.block)
        return stream.is_measured and held < self.store.largest_block / len(self.streams)

    def _grant(self, stream: Stream, batch: Batch, awaited: bool) -> bool:
        runs = stream.cut_into_runs(batch, self.pool.size, self.store.largest_block)
        block = self.store.allocate(sum(room for _, room in runs), ahead=not awaited)
        if block is not None:
            stream.start(batch, block, runs)
        return block is not None

    def _finish(
        self, stream: Stream, batch: Batch, block: Block, task: Task, charge: float, report: Report
    ) -> None:
        self.store.release(block)
        stream.clock += report.seconds - charge
        if batch.block is not block:
            return self.dispatch()
        if isinstance(report.outcome, Done):
            self.totals.samples_computed += task.length
            stream.learn(task, report.seconds, report.outcome.needed)
        batch.outcomes[task.start] = report.outcome
        if len(batch.outcomes) == len(batch.tasks):
            self._conclude(stream, batch)
        self._wake(stream)

    def _conclude(self, stream: Stream, batch: Batch) -> None:
        outcomes = [batch.outcomes[task.start] for task in batch.tasks]
        runs = [outcome for outcome in outcomes if isinstance(outcome, Done)]
        needed = sum(run.needed for run in runs)
        if len(runs) < len(outcomes):
            batch.result = next(each for each in outcomes if isinstance(each, Failed))
        elif all(run.needed <= task.room for run, task in zip(runs, batch.tasks, strict=True)):
            batch.result = stream.join(runs)
        elif needed > self.store.largest_block:
            batch.result = failed(self._too_large(stream, needed))
        else:
            batch.exact_runs = [
                (task.length, run.needed) for run, task in zip(runs, batch.tasks, strict=True)
            ]
        if not isinstance(batch.result, list):
            self._free(batch)
        stream.changed.set()

    def _free(self, batch: Batch) -> None:
        if batch.block is not None:
            self.store.release(batch.block)
            batch.block = None

    def _too_large(self, stream: Stream, size: int) -> str:
        return (
            f"{stream.job.label}: a batch needs {byte_size(size)}, but one may take at most "
            f"{byte_size(self.store.largest_block)}, half of the server's "
            f"{byte_size(self.store.budget)} for buffers. Lower batch_size, or raise --memory."
        )
