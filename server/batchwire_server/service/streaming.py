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
from batchwire_server.engine.batches import Stream, Tensor
from batchwire_server.engine.messages import Failed
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.errors import OverLimit, Refused
from batchwire_server.limits import MAX_BATCH_SIZE

CHUNK_BYTES = 1 << 20
Context = grpc.aio.ServicerContext[Any, Any]

log = logging.getLogger(__name__)


class Session:
    def __init__(self, context: Context, scheduler: Scheduler, stream: Stream) -> None:
        self._context, self._scheduler, self._stream = context, scheduler, stream

    async def run(self) -> None:
        stream = self._stream
        reader = asyncio.create_task(self._read_requests())
        reader.add_done_callback(lambda _: stream.changed.set())
        try:
            while True:
                stream.changed.clear()
                if reader.done():
                    reader.result()
                    if not stream.batches:
                        return
                if stream.batches and (result := stream.batches[0].result) is not None:
                    await self._send(stream.batches[0].span, result)
                    self._scheduler.sent(stream)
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

    async def _send(self, span: Span, result: list[Tensor] | Failed) -> None:
        totals = self._scheduler.totals
        if isinstance(result, Failed):
            log.warning("%s", result.message)
            totals.batches_failed += 1
            failure = pb.Failure(message=result.message, traceback=result.traceback)
            await self._context.write(pb.StreamBatchesResponse(failure=failure).SerializeToString())
            return
        for message in self._messages(span, result):
            totals.bytes_sent += len(message)
            await self._context.write(message)
        totals.batches_sent += 1

    def _messages(self, span: Span, tensors: list[Tensor]) -> Iterator[bytes]:
        plan, memory = self._stream.plan, self._scheduler.store.memory
        header = pb.BatchHeader(start=span.start, count=span.size)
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
        filled = 0
        for offset, size in (extent for tensor in tensors for extent in tensor.extents):
            while size:
                if filled == CHUNK_BYTES:
                    yield frame(prefix, pieces, filled)
                    prefix, pieces, filled = b"", [], 0
                taken = min(size, CHUNK_BYTES - filled)
                pieces.append(memory[offset : offset + taken])
                offset, size, filled = offset + taken, size - taken, filled + taken
        yield frame(prefix, pieces, filled)
