"""One StreamBatches call: reading its requests, and writing its batches in order."""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import grpc

from batchwire._core.codec import frame
from batchwire._core.fields import dtype_code
from batchwire._core.limits import MAX_BATCH_SIZE
from batchwire._core.span import Span
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.served import Catalog
from batchwire_server.catalog.splits import ServedSplit
from batchwire_server.core.failures import Failed, Fault
from batchwire_server.core.timers import StageTimes
from batchwire_server.engine.computation import Result, Tensor
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.engine.streams import Request, Stream
from batchwire_server.errors import OverLimit, Refused

CHUNK_BYTES = 1 << 20
_LEAST_CHUNK_BYTES = 1 << 14
_COPIES = 2  # of a message being written: ours and gRPC's
_MOST_CAUSES = 16
Context = grpc.aio.ServicerContext[Any, Any]

log = logging.getLogger(__name__)


class WireBudget:
    """Bounds what gRPC holds for trainers that are not reading: messages shrink as it fills."""

    def __init__(self, size: int) -> None:
        self.free = size

    def chunk_size(self) -> int:
        return max(_LEAST_CHUNK_BYTES, min(CHUNK_BYTES, self.free // (4 * _COPIES)))


class Trainer(NamedTuple):
    """Who is at the other end, and what it asked for."""

    name: str
    token: str
    splits: list[ServedSplit]
    """One, or those of a mix."""
    job: pb.Job


def stage_times(times: StageTimes) -> list[pb.StageTime]:
    return [
        pb.StageTime(name=n, wall_seconds=wall, cpu_seconds=cpu) for n, (wall, cpu) in times.items()
    ]


def batch_header(stream: Stream, span: Span, result: Result) -> pb.BatchHeader:
    header = pb.BatchHeader(
        start=span.start,
        count=span.size,
        replaced=len(result.replaced),
        replaced_causes=result.replaced[:_MOST_CAUSES],
        cached=result.cached,
        stages=stage_times(result.times),
    )
    for tensor in result.tensors:
        header.tensors.add(
            name=tensor.name,
            dtype=dtype_code(stream.plan.schema[tensor.name].dtype),
            shape=tensor.shape,
            ragged=tensor.name in stream.plan.ragged,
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


def checked_span(batch: pb.BatchRequest, job: pb.Job) -> Span:
    if batch.count > MAX_BATCH_SIZE:
        raise OverLimit(f"a batch of {batch.count:,} samples; the limit is {MAX_BATCH_SIZE:,}")
    if not batch.count or batch.start + batch.count > 2**63:
        raise Refused("count must be at least 1, and start + count at most 2^63")
    if batch.filler > (batch.count if job.mark_real else 0):
        raise Refused("filler needs mark_real, and cannot be above count")
    if batch.start < job.mix.origin:
        raise Refused(
            f"position {batch.start:,} is before {job.mix.origin:,}, where the mix begins"
        )
    return Span(batch.start, batch.count, batch.filler)


class Session:
    def __init__(
        self,
        context: Context,
        scheduler: Scheduler,
        wire: WireBudget,
        catalog: Catalog,
        stream: Stream,
        trainer: Trainer,
    ) -> None:
        self._context, self._scheduler, self._wire, self.stream = context, scheduler, wire, stream
        self._catalog = catalog
        self.name, self.token, self.splits, self.job = trainer
        self.number = scheduler.totals.streams
        self.opened_at = time.monotonic()
        self.samples_sent = 0
        self.last_sent: Span | None = None
        self._idle_since = time.perf_counter()
        self._ending: Refused | None = None

    def end(self, reason: Refused) -> None:
        """Fail the call, after the batch that is being sent."""
        self._ending = reason
        self.stream.changed.set()

    async def run(self) -> None:
        stream = self.stream
        reader = asyncio.create_task(self._read_requests())
        reader.add_done_callback(lambda _: stream.changed.set())
        try:
            while True:
                stream.changed.clear()
                if self._ending:
                    raise self._ending
                if reader.done():
                    reader.result()
                    if not stream.requests:
                        return
                if stream.requests and (answer := stream.requests[0].answer) is not None:
                    is_whole = await self._send(stream.requests[0], answer)
                    self._scheduler.sent(stream, is_whole)
                else:
                    await stream.changed.wait()
        finally:
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # or asyncio would log it as never seen

    async def _read_requests(self) -> None:
        while (request := await self._context.read()) is not grpc.aio.EOF:
            if not request.HasField("batch"):
                raise Refused("every message after the first must ask for a batch")
            self._scheduler.ask(self.stream, checked_span(request.batch, self.job))

    async def _write(self, message: bytes) -> None:
        self._scheduler.totals.count_message(len(message))
        self._wire.free -= _COPIES * len(message)
        try:
            with self._scheduler.writing(self.stream):
                await self._context.write(message)
        finally:
            self._wire.free += _COPIES * len(message)

    async def _send(self, request: Request, result: Result | Failed) -> bool:
        """False if its memory was taken back halfway. It is then made and sent again."""
        totals = self._scheduler.totals
        if isinstance(result, Failed):
            if result.fault is Fault.TOUCHED:
                named = [s for s in self.splits if result.key.startswith(f"{s.label}: ")]
                for split in named or self.splits:
                    await self._catalog.recheck(split)
            self._note_bad_sample(result.message)
            totals.count_failure()
            response = pb.StreamBatchesResponse(failure=_to_wire(result))
            await self._write(response.SerializeToString())
            return True
        header, began = batch_header(self.stream, request.span, result), time.perf_counter()
        header.starved_seconds = began - max(self._idle_since, request.asked_at)
        cpu, resumed = 0.0, time.thread_time()
        for message, is_last in self._messages(header, result.tensors):
            cpu += time.thread_time() - resumed
            if is_last:  # a trainer that has it all may hang up before the write returns
                self._count(request.span, result)
            await self._write(message)
            if self.stream.is_evicted and not is_last:
                return False
            resumed = time.thread_time()
        self._idle_since = time.perf_counter()
        totals.count_sending(self._idle_since - began, cpu)
        return True

    def _count(self, span: Span, result: Result) -> None:
        self.last_sent = span
        self.samples_sent += span.size
        self._scheduler.totals.count_batch(span, result)
        for cause in result.replaced[:_MOST_CAUSES]:
            self._note_bad_sample(f"replaced {cause}")

    def _note_bad_sample(self, message: str) -> None:
        log.warning("%s", message)
        self._scheduler.totals.note_bad_sample(message)

    def _messages(
        self, header: pb.BatchHeader, tensors: list[Tensor]
    ) -> Iterator[tuple[bytes, bool]]:
        memory = self._scheduler.store.memory
        prefix = pb.StreamBatchesResponse(header=header).SerializeToString()
        pieces: list[memoryview] = []
        filled, chunk = 0, self._wire.chunk_size()
        for offset, size in (region for tensor in tensors for region in tensor.regions):
            while size:
                if filled == chunk:
                    yield frame(prefix, pieces, filled), False
                    prefix, pieces, filled, chunk = b"", [], 0, self._wire.chunk_size()
                taken = min(size, chunk - filled)
                pieces.append(memory[offset : offset + taken])
                offset, size, filled = offset + taken, size - taken, filled + taken
        yield frame(prefix, pieces, filled), True
