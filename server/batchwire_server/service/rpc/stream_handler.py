"""The loop of one open StreamBatches call, which reads requests and writes batches in order.

One asyncio task reads the trainer's messages, and passes each request to the scheduler. Meanwhile
the handler waits for the answer to the oldest request, and sends it. `stream_manager.py` creates
the handler once the job has been prepared.
"""

import asyncio
import logging
import os
import time
from typing import NamedTuple

from batchwire._shared.batch_order import BATCH_POSITIONS
from batchwire._shared.fields import dtype_code
from batchwire._shared.limits import MAX_BATCH_SIZE, MAX_GROUP_BATCHES, MAX_GROUP_BYTES
from batchwire._shared.system.machine import CpuGauge, CpuShares
from batchwire._shared.verdicts import FED_BELOW
from batchwire._shared.wire.span import Span
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.jobs.uploads import Upload
from batchwire_server.catalog.served_split import ServedSplit
from batchwire_server.engine.blocks.block_gate import BlockGate
from batchwire_server.engine.scheduler.computation import Result
from batchwire_server.engine.scheduler.stream import Request, Stream
from batchwire_server.errors import OverLimit, Refused, Unavailable
from batchwire_server.runtime.failures import Failed, Fault
from batchwire_server.runtime.timers import StageTimes
from batchwire_server.service.context import ServerContext
from batchwire_server.service.job_activity import Activities
from batchwire_server.service.rpc.call import Call
from batchwire_server.service.rpc.lender import Lender
from batchwire_server.service.trainer_reports import clamp_seconds

_MAX_CAUSES = 16
_GROUPS_IN_STORE = 16  # At least this many groups must fit in the store's lower half.
_FAILED_ELSEWHERE = "A batch failed on another replica or in the client; see the trainer's error."
DIAL_AGAIN = pb.StreamBatchesResponse(dial_again=True).SerializeToString()

log = logging.getLogger(__name__)


class Trainer(NamedTuple):
    """The trainer at the other end of a call, and the job that it asked for."""

    name: str
    splits: list[ServedSplit]
    """The split of each member of the job."""
    job: pb.Job
    upload: Upload


def stage_times(times: StageTimes) -> list[pb.StageTime]:
    """Convert stage timings to their protobuf messages."""
    return [
        pb.StageTime(name=n, wall_seconds=wall, cpu_seconds=cpu) for n, (wall, cpu) in times.items()
    ]


def batch_header(stream: Stream, span: Span, result: Result) -> pb.BatchHeader:
    """Return the header that describes a finished batch's tensors and statistics."""
    header = pb.BatchHeader(
        start=span.start,
        count=span.batch_size,
        repeat=span.batches if span.batches > 1 else 0,
        replaced=len(result.replaced),
        replaced_causes=result.replaced[:_MAX_CAUSES],
        cached=result.cached,
        blocked_seconds=result.blocked_seconds,
        stages=stage_times(result.times),
    )
    for tensor in result.tensors:
        by_batch = span.batches > 1 and tensor.name in stream.plan.by_batch
        header.tensors.add(
            name=tensor.name,
            dtype=dtype_code(stream.plan.schema[tensor.name].dtype),
            shape=tensor.shape,
            ragged=by_batch or tensor.name in stream.plan.ragged,
            by_batch=by_batch,
            byte_count=sum(region.size for region in tensor.regions),
        )
    return header


def _to_wire(failure: Failed) -> pb.Failure:
    fault = Fault.CHANGED if failure.fault is Fault.TOUCHED else failure.fault
    return pb.Failure(
        message=failure.message,
        traceback=failure.traceback,
        code=f"FAILURE_CODE_{fault.name}",
        key=failure.key,
    )


def checked_span(batch: pb.BatchRequest, job: pb.Job, may_group: bool = False) -> Span:
    """Validate a request for a batch, and return its span. Raises Refused if it is invalid."""
    batches = max(1, batch.repeat)
    if batches > 1 and not may_group:
        raise Refused("these batches cannot be requested as a group")
    if batches > 1 and (batches > MAX_GROUP_BATCHES or batch.filler or batch.stride < batch.count):
        raise Refused(
            f"a group has at most {MAX_GROUP_BATCHES} batches, no filler, and a stride of at least "
            "its count"
        )
    if (size := batches * batch.count) > MAX_BATCH_SIZE:
        raise OverLimit(f"a batch of {size:,} samples; the limit is {MAX_BATCH_SIZE:,}")
    if not batch.count or batch.start + (batches - 1) * batch.stride + batch.count > 2**63:
        raise Refused("count must be at least 1, and start + count at most 2^63")
    if batch.filler > (batch.count if job.mark_real else 0):
        raise Refused("filler needs mark_real to be set, and cannot be greater than count")
    span, turn = Span.group(batch.start, batch.count, batches, batch.stride), batch.start
    if job.HasField("batching"):
        turn //= BATCH_POSITIONS
        if any(start % BATCH_POSITIONS + count > BATCH_POSITIONS for start, count in span.ranges()):
            raise Refused("with batching, each range must stay within the positions of one batch")
    if turn < job.mix.origin:
        raise Refused(f"position {turn:,} is before {job.mix.origin:,}, where the mix begins")
    return span._replace(filler=batch.filler)


class StreamHandler:
    """The server's end of one open stream of batches."""

    def __init__(
        self,
        call: Call,
        context: ServerContext,
        stream: Stream,
        trainer: Trainer,
        activities: Activities,
        gate: BlockGate,
    ) -> None:
        """The handler joins `activities`. Its creator must call `activities.leave` afterwards."""
        self.call, self._scheduler, self._catalog = call, context.scheduler, context.catalog
        self.stream, self.trainer, self._gate = stream, trainer, gate
        self._activities, self._pauses = activities, activities.pauses
        self.activity, self._reports = activities.join(stream, trainer.job, trainer.name)
        self._paused_seconds = self._pauses.total_seconds
        # If this process holds the connection, the sender is the current thread, which is not
        # always the main thread.
        load = context.serving.loads.get(call.process)
        self._serving_cpu = CpuGauge(load.pid if load and load.pid != os.getpid() else None)
        self.opened_at = time.monotonic()
        self.samples_sent = 0
        self.last_sent: Span | None = None
        self._idle_since = self._counted_until = time.perf_counter()
        self._end_reason: Refused | None = None
        self._must_move = self._has_given_up = self.is_offered_the_store = False
        self._counted: Request | None = None
        shapes_vary = bool(stream.job.batching and stream.job.batching.varies_in_shape)
        self._may_group = stream.plan.may_group and not shapes_vary

    def max_group_samples(self, read_bytes: int) -> int:
        """Return the value of Opened.max_group_samples, if reading a sample takes these bytes."""
        size = min(MAX_GROUP_BYTES, self._scheduler.store.largest_block // _GROUPS_IN_STORE)
        samples = size // max(1, read_bytes, self.stream.sizer.fixed_bytes)
        # A group that spanned many windows would need all of them at once.
        if (window := self._gate.smallest_window) is not None:
            samples = min(samples, window // max(1, self.trainer.job.world_size))
        return min(samples, MAX_BATCH_SIZE) if self._may_group else 0

    def end(self, reason: Refused) -> None:
        """Fail the call with `reason`, once any batch that is being sent is complete."""
        self._end_reason = reason
        self.stream.changed.set()

    def move(self) -> None:
        """Tell the trainer to reconnect to another serving process, after any batch in progress."""
        self._must_move = True
        self.stream.changed.set()

    def count_starving(self) -> None:
        """Count the time since the last call in which a request was open with nothing to send."""
        stream, now = self.stream, time.perf_counter()
        asked_at = stream.requests[0].asked_at if stream.requests else self._gate.waiting_since
        if asked_at is not None and stream.blocked_for is None:
            since = max(self._starving_since(asked_at), self._counted_until)
            self.activity.starved += (now - since) / self._reports.streams
        self._counted_until = now

    def _starving_since(self, asked_at: float) -> float:
        return max(self._idle_since, self._pauses.ended_at, asked_at)

    async def run(self) -> None:
        """Serve the stream until the trainer is done or is moved, or a Refused ends it."""
        try:
            await self._answer_requests()
        except Refused as reason:
            if not isinstance(reason, Unavailable):  # After Unavailable, the trainer asks again.
                self.activity.note_failure(self.stream.rank, f"The server ended it: {reason}")
            raise

    async def _answer_requests(self) -> None:
        stream, lender = self.stream, Lender(self.is_offered_the_store)
        reader = asyncio.create_task(self._read_requests(lender))
        reader.add_done_callback(lambda _: lender.stop())
        gate = asyncio.create_task(self._gate.run())
        for task in (reader, gate):
            task.add_done_callback(lambda _: stream.changed.set())
        try:
            while not self._must_move:
                stream.changed.clear()
                if self._end_reason:
                    raise self._end_reason
                if gate.done():
                    gate.result()
                if reader.done():
                    reader.result()
                    if self._has_given_up or not (stream.requests or self._gate.waiting_since):
                        return
                answer = stream.requests[0].answer if stream.requests else None
                if answer is None:
                    await stream.changed.wait()
                    continue
                if isinstance(answer, Failed):
                    await self._send_failure(answer)
                else:
                    await self._send_batch(stream.requests[0], answer, lender)
                self._gate.note_sent()
            await self.call.write(DIAL_AGAIN)
        finally:
            for task in (reader, gate):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Otherwise asyncio logs it as never retrieved.

    async def _read_requests(self, lender: Lender) -> None:
        while (message := await self.call.read()) is not None:
            request = pb.StreamBatchesRequest.FromString(message)
            self._reports.heard_at = time.monotonic()
            if request.HasField("batch"):
                self._activities.note_request(self.activity, self.stream.rank)
                span = checked_span(request.batch, self.trainer.job, self._may_group)
                self._gate.ask(span)
            elif request.HasField("was_intact") or request.HasField("has_mapped"):
                lender.note_answer(request)
            elif request.HasField("waiting"):
                self._note_report(request.waiting)
            elif request.HasField("gave_up_on"):
                cause = self.activity.failed_batches.get(
                    request.gave_up_on.start, _FAILED_ELSEWHERE
                )
                self.activity.note_failure(self.stream.rank, cause)
                self._has_given_up = True
                return
            else:
                raise Refused("every message after the first must ask for a batch")

    def _note_report(self, report: pb.Waiting) -> None:
        """Record a trainer's report of its waits.

        A wait that overlaps a pause of the server counts as an outage, as it says nothing about
        speed.
        """
        pauses, elapsed = self._pauses, report.elapsed_seconds
        pauses.look()
        if time.perf_counter() - elapsed >= pauses.ended_at or not elapsed:
            self.activity.note_outage(clamp_seconds(report.outage_seconds))
            self._reports.add(report)
        elif report.waited_seconds > FED_BELOW * elapsed:
            self.activity.note_outage(pauses.last_seconds)

    async def _send_failure(self, failure: Failed) -> None:
        if self.stream.requests[0].span.batches == 1:  # A group's batches are asked for again.
            await self._note_failure(failure)
        response = pb.StreamBatchesResponse(failure=_to_wire(failure))
        with self._scheduler.writing(self.stream):
            await self.call.write(response.SerializeToString())
        self._scheduler.sent(self.stream, True)

    async def _note_failure(self, failure: Failed) -> None:
        if failure.fault is Fault.TOUCHED:
            splits = self.trainer.splits
            named = [split for split in splits if failure.key.startswith(f"{split.label}: ")]
            for split in named or splits:
                await self._catalog.recheck(split)
        log.warning("%s", failure.message)
        if failure.key:
            self._scheduler.totals.note_bad_sample(failure.message)
        self._scheduler.totals.batches_failed += 1
        self.activity.note_failed_batch(self.stream.requests[0].span, failure.message)

    async def _send_batch(self, request: Request, result: Result, lender: Lender) -> None:
        """Send a batch. If an eviction cuts it short, it is computed and sent again later."""
        self._pauses.look()
        stream, began = self.stream, time.perf_counter()
        self.count_starving()
        if waited := self._gate.take_waited_seconds():
            result = result.with_wait(waited)
        header = batch_header(stream, request.span, result)
        header.starved_seconds = began - self._starving_since(request.asked_at)
        header.serving_busy, header.serving_queued = serving_cpu = self._serving_cpu.shares()
        header.paused_seconds = self._pauses.total_seconds - self._paused_seconds
        self._paused_seconds = self._pauses.total_seconds
        generation = stream.flags.generation  # This is read before any wait can bring an eviction.
        with self._scheduler.writing(stream):
            if await lender.can_lend():
                was_intact = lender.lend(header, result, generation)
                # The trainer may hang up as soon as it has the batch, so it is counted now.
                size = sum(tensor.byte_count for tensor in header.tensors)
                self._scheduler.totals.count_sending(stream, size, 0, 0)
                self._count(request, result, serving_cpu)
                await self.call.write(pb.StreamBatchesResponse(header=header).SerializeToString())
                is_whole = await was_intact
                self._count_sending(0, time.perf_counter() - began, 0)
            else:
                prefix = pb.StreamBatchesResponse(header=header).SerializeToString()
                regions = [(at, size) for tensor in result.tensors for at, size in tensor.regions]
                is_whole, size, cpu = await self.call.send_batch(stream.slot, prefix, regions)
                self._count_sending(size, time.perf_counter() - began, cpu)
                if is_whole:
                    self._count(request, result, serving_cpu)
                await self.call.flush()
        self._idle_since = time.perf_counter()
        self._scheduler.sent(stream, is_whole)

    def _count_sending(self, size: int, wall: float, cpu: float) -> None:
        self._scheduler.totals.count_sending(self.stream, size, wall, cpu)
        self.activity.note_sending(wall, cpu)

    def _count(self, request: Request, result: Result, serving_cpu: CpuShares) -> None:
        if request is self._counted:  # It was lent before, and is being sent again.
            return
        self._counted, span = request, request.span
        self.activity.note_batch(span, result, serving_cpu)
        self.last_sent = span.batch(span.batches - 1)
        self.samples_sent += span.size
        self._scheduler.totals.count_batch(self.stream, span, result)
        for cause in result.replaced:
            self._scheduler.totals.note_bad_sample(cause)
        for cause in result.replaced[:_MAX_CAUSES]:
            log.warning("replaced %s", cause)
