"""One StreamBatches call: reading its requests, and writing its batches in order."""

import asyncio
import logging
from collections.abc import Iterator
from typing import Any

import grpc

from batchwire._codec import frame
from batchwire._fields import dtype_code
from batchwire._schedule import Span
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.engine.batches import Batch, Stream, Tensor
from batchwire_server.engine.messages import Failed
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.errors import OverLimit, Refused
from batchwire_server.limits import MAX_BATCH_SIZE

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


class Session:
    def __init__(
        self, context: Context, scheduler: Scheduler, stream: Stream, wire: WireBudget
    ) -> None:
        self._context, self._scheduler, self._stream, self._wire = context, scheduler, stream, wire
        self._ending: Refused | None = None

    def end(self, reason: Refused) -> None:
        """Fail the call, after the batch that is being sent."""
        self._ending = reason
        self._stream.changed.set()

    async def run(self) -> None:
        stream = self._stream
        reader = asyncio.create_task(self._read_requests())
        reader.add_done_callback(lambda _: stream.changed.set())
        try:
            while True:
                stream.changed.clear()
                if self._ending:
                    raise self._ending
                if reader.done():
                    reader.result()
                    if not stream.batches:
                        return
                if stream.batches and (result := stream.batches[0].result) is not None:
                    if await self._send(stream.batches[0], result):
                        self._scheduler.sent(stream)
                    if stream.evicted:
                        self._scheduler.resume(stream)
                else:
                    await stream.changed.wait()
        finally:
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # or asyncio would log it as never seen

    async def _read_requests(self) -> None:
        while (request := await self._context.read()) is not grpc.aio.EOF:
            self._scheduler.ask(self._stream, self._span(request))

    def _span(self, request: pb.StreamBatchesRequest) -> Span:
        batch = request.batch
        if not request.HasField("batch"):
            raise Refused("every message after the first must ask for a batch")
        if batch.count > MAX_BATCH_SIZE:
            raise OverLimit(f"a batch of {batch.count:,} samples; the limit is {MAX_BATCH_SIZE:,}")
        if not batch.count or batch.start + batch.count > 2**63:
            raise Refused("count must be at least 1, and start + count at most 2^63")
        if batch.filler > (batch.count if self._stream.job.recipe.mark_real else 0):
            raise Refused("filler needs mark_real, and cannot be above count")
        return Span(batch.start, batch.count, batch.filler)

    async def _write(self, message: bytes) -> None:
        self._scheduler.totals.bytes_sent += len(message)
        self._wire.free -= _COPIES * len(message)
        self._stream.blocked_for = 0
        try:
            await self._context.write(message)
        finally:
            self._wire.free += _COPIES * len(message)
            self._stream.blocked_for = None

    async def _send(self, batch: Batch, result: list[Tensor] | Failed) -> bool:
        """False if its memory was taken back halfway. It is then made and sent again."""
        totals = self._scheduler.totals
        if isinstance(result, Failed):
            log.warning("%s", result.message)
            totals.batches_failed += 1
            failure = pb.Failure(message=result.message, traceback=result.traceback)
            await self._write(pb.StreamBatchesResponse(failure=failure).SerializeToString())
            return True
        for message, is_last in self._messages(batch, result):
            await self._write(message)
            if self._stream.evicted and not is_last:
                return False
        totals.batches_sent += 1
        totals.samples_replaced += len(batch.replaced)
        for cause in batch.replaced[:_MOST_CAUSES]:
            log.warning("replaced %s", cause)
        return True

    def _messages(self, batch: Batch, tensors: list[Tensor]) -> Iterator[tuple[bytes, bool]]:
        plan, memory = self._stream.plan, self._scheduler.store.memory
        header = pb.BatchHeader(
            start=batch.span.start,
            count=batch.span.size,
            replaced=len(batch.replaced),
            replaced_causes=batch.replaced[:_MOST_CAUSES],
        )
        for tensor in tensors:
            header.tensors.add(
                name=tensor.name,
                dtype=dtype_code(plan.schema[tensor.name].dtype),
                shape=tensor.shape,
                ragged=tensor.name in plan.ragged,
                byte_count=sum(extent.size for extent in tensor.extents),
            )
        prefix = pb.StreamBatchesResponse(header=header).SerializeToString()
        pieces: list[memoryview] = []
        filled, chunk = 0, self._wire.chunk_size()
        for offset, size in (extent for tensor in tensors for extent in tensor.extents):
            while size:
                if filled == chunk:
                    yield frame(prefix, pieces, filled), False
                    prefix, pieces, filled, chunk = b"", [], 0, self._wire.chunk_size()
                taken = min(size, chunk - filled)
                pieces.append(memory[offset : offset + taken])
                offset, size, filled = offset + taken, size - taken, filled + taken
        yield frame(prefix, pieces, filled), True
