"""Previews of batches. The batch is computed again on a temporary stream, and then drawn."""

import asyncio
import contextlib
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire._shared.wire.codec import IncomingBatch
from batchwire._shared.wire.span import Span
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.jobs.job_builder import PreparedJob, prepare_job
from batchwire_server.engine.blocks.block_gate import BlockGate
from batchwire_server.engine.scheduler.computation import Result
from batchwire_server.engine.scheduler.stream import Stream, Tenant
from batchwire_server.errors import BadSample, Unavailable
from batchwire_server.pipeline.mixture_plan import SOURCE
from batchwire_server.pipeline.output_fields import STORED, name_to_ask_by
from batchwire_server.pipeline.recipe import build_transforms
from batchwire_server.pipeline.step_planner import tail_start
from batchwire_server.runtime.blocking_calls import in_thread
from batchwire_server.runtime.failures import Failed, Fault
from batchwire_server.runtime.setup_tasks import run_setup_task
from batchwire_server.service.context import ServerContext
from batchwire_server.service.preview.contact_sheet import DrawOptions, Sheet, contact_sheet
from batchwire_server.service.rpc.stream_handler import Trainer, batch_header
from batchwire_server.storage.base import FileTouched

_MAX_SAMPLES, _MAX_BYTES = 32, 64 << 20


def _mapped_array(shape: Any, dtype: Any) -> NDArray[Any]:
    """Like `np.empty`, but the memory goes back to the system as soon as the array is dropped.

    Previews are drawn in many threads, and the allocator would keep a freed copy for each of them.
    """
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(1, size)))


def _prepare_for_drawing(trainer: Trainer) -> PreparedJob:
    """Prepare a variant of the trainer's job that suits drawing.

    It leaves out the tail (the last steps, which run in the client), adds keys for the captions,
    and allows samples to differ in shape.
    """
    (_, splits, job, upload), wanted = trainer, pb.Job()
    wanted.CopyFrom(job)
    wanted.client_runs_tail = True  # No client runs it here, so the pixels stay viewable.
    prepared = prepare_job(splits, wanted, upload)
    plan = prepared.plan
    del wanted.transforms[tail_start(build_transforms(prepared.job.members[0].recipe)) :]
    names = {name: name_to_ask_by(name, origin) for name, origin in plan.origins.items()}
    if job.HasField("mix"):
        names |= {n: STORED + SOURCE for n, origin in plan.origins.items() if origin == SOURCE}
    caption = [] if "key" in plan.source.schema or "key" in plan.origins.values() else ["key"]
    wanted.fields[:] = dict.fromkeys([*names.values(), *caption])
    varying = (names[name] for name, field in plan.schema.items() if None in field.shape)
    wanted.ragged[:] = [] if plan.whole_batch else varying
    return prepare_job(splits, wanted, upload)


class Previews:
    """The maker of previews, for the Preview call and the status page.

    Only one preview is drawn at a time. The samples of the others wait in the store, within its
    budget.
    """

    def __init__(self, context: ServerContext) -> None:
        self._context, self._drawing = context, asyncio.Lock()

    async def draw(
        self,
        trainer: Trainer,
        tenant: Tenant,
        span: Span,
        encoding: str = "PNG",
        is_enlarged: bool = False,
    ) -> Sheet:
        """Compute the first samples of a span of the trainer's job, and return their sheet.

        The work is charged to `tenant`. Raises BadSample if the samples cannot be computed.
        """
        scheduler = self._context.scheduler
        try:
            prepared = await run_setup_task(
                self._context.sample_timeout, _prepare_for_drawing, trainer
            )
        except FileTouched:
            await self._recheck(trainer)
            raise
        stream = Stream(prepared.job, prepared.plan, tenant=tenant)
        scheduler.open(stream)
        gate = self._context.gate(stream, prepared)
        passing_on = asyncio.create_task(gate.run())
        try:
            result = await self._compute(trainer, stream, span, gate, passing_on)
            async with self._drawing:
                return await in_thread(
                    self._sheet, stream, result, span.size, encoding, is_enlarged
                )
        finally:
            passing_on.cancel()
            scheduler.close(stream)

    async def _recheck(self, trainer: Trainer) -> None:
        """Index touched files again. Raises Unavailable, for a retry, if the data is unchanged."""
        for split in trainer.splits:
            await self._context.catalog.recheck(split)

    async def _compute(
        self,
        trainer: Trainer,
        stream: Stream,
        span: Span,
        gate: BlockGate,
        passing_on: asyncio.Task[None],
    ) -> Result:
        """Compute as many of the span's first samples as fit within the limits of a preview."""
        scheduler = self._context.scheduler
        max_bytes = min(_MAX_BYTES, scheduler.store.largest_block // 4)
        count = min(span.size, _MAX_SAMPLES, max_bytes // max(1, stream.sizer.fixed_bytes)) or 1
        while True:
            filler = max(0, count - (span.size - span.filler))
            gate.ask(Span(span.start, count, filler))
            while (result := stream.requests[0].answer if stream.requests else None) is None:
                if passing_on.done():
                    passing_on.result()
                if scheduler.pool.problem:
                    raise Unavailable(scheduler.pool.problem)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(stream.changed.wait(), 1)
                stream.changed.clear()
            if not isinstance(result, Failed):
                return result
            if result.fault is Fault.TOUCHED:
                await self._recheck(trainer)
            if result.fault is not Fault.TOO_LARGE or count == 1:
                raise BadSample(result.message)
            scheduler.sent(stream, True)
            count = max(1, count // 4)

    def _sheet(
        self, stream: Stream, result: Result, whole_size: int, encoding: str, is_enlarged: bool
    ) -> Sheet:
        span, plan, memory = (
            stream.requests[0].span,
            stream.plan,
            self._context.scheduler.store.memory,
        )
        assembly = IncomingBatch(batch_header(stream, span, result), _mapped_array)
        for offset, size in (region for tensor in result.tensors for region in tensor.regions):
            assembly.add(memory[offset : offset + size])
        look = DrawOptions(plan.schema, plan.source.classes, plan.source.bgr, is_enlarged)
        return contact_sheet(assembly.batch(), span.size, whole_size, look, encoding)
