"""Computing a batch again, in order to draw it."""

import numpy as np

from batchwire._core.codec import Assembly
from batchwire._core.span import Span
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.mixes import Whole, prepare_whole
from batchwire_server.catalog.splits import ServedSplit
from batchwire_server.core.failures import Failed
from batchwire_server.core.threads import in_thread
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.engine.streams import Stream
from batchwire_server.errors import BadSample
from batchwire_server.pipeline.delivery import STORED, name_to_ask_by
from batchwire_server.pipeline.mixing import SOURCE
from batchwire_server.pipeline.recipe import build_transforms
from batchwire_server.pipeline.stages import tail_start
from batchwire_server.service.drawing import contact_sheet
from batchwire_server.service.streaming import batch_header

_MOST_SAMPLES, _MOST_BYTES = 32, 64 << 20


def _drawable(splits: list[ServedSplit], job: pb.Job) -> Whole:
    """The job without its tail, with keys for captions, and with any shapes allowed."""
    wanted = pb.Job()
    wanted.CopyFrom(job)
    wanted.client_runs_tail = True  # and nobody does, so the pixels stay as they look
    prepared = prepare_whole(splits, wanted)
    plan = prepared.plan
    del wanted.transforms[tail_start(build_transforms(prepared.job.recipe)) :]
    names = {name: name_to_ask_by(name, origin) for name, origin in plan.origins.items()}
    if job.HasField("mix"):
        names |= {n: STORED + SOURCE for n, origin in plan.origins.items() if origin == SOURCE}
    caption = [] if "key" in plan.source.schema or "key" in plan.origins.values() else ["key"]
    wanted.fields[:] = dict.fromkeys([*names.values(), *caption])
    varying = (names[name] for name, field in plan.schema.items() if None in field.shape)
    wanted.ragged[:] = [] if plan.whole_batch else varying
    return prepare_whole(splits, wanted)


async def draw_batch(
    scheduler: Scheduler, splits: list[ServedSplit], job: pb.Job, span: Span, encoding: str = "PNG"
) -> bytes:
    prepared = await in_thread(_drawable, splits, job)
    stream = Stream(prepared.job, prepared.plan)
    count = min(span.size, _MOST_SAMPLES, max(1, _MOST_BYTES // max(1, stream.costs.fixed_bytes)))
    filler = max(0, count - (span.size - span.filler))
    scheduler.open(stream)
    try:
        scheduler.ask(stream, Span(span.start, count, filler))
        while (result := stream.requests[0].answer) is None:
            await stream.changed.wait()
            stream.changed.clear()
        if isinstance(result, Failed):
            raise BadSample(result.message)
        assembly = Assembly(batch_header(stream, stream.requests[0].span, result), np.empty)
        for offset, size in (region for tensor in result.tensors for region in tensor.regions):
            assembly.add(scheduler.store.memory[offset : offset + size])
    finally:
        scheduler.close(stream)
    plan = stream.plan
    return await in_thread(
        contact_sheet,
        assembly.batch(),
        count,
        plan.schema,
        plan.source.classes,
        plan.source.bgr,
        encoding,
    )
