"""Reading the messages with which a stream begins."""

import asyncio

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.core.limits import MAX_SECONDS_TO_JOB, MAX_WEIGHTS
from batchwire_server.errors import (
    OverLimit,
    Refused,
    Unavailable,
)
from batchwire_server.service.streaming import (
    Context,
)


async def read_job(context: Context) -> pb.Job:
    try:
        first = await asyncio.wait_for(context.read(), MAX_SECONDS_TO_JOB)
    except asyncio.TimeoutError:
        raise Unavailable(f"no job came within {MAX_SECONDS_TO_JOB} s") from None
    if not isinstance(first, pb.StreamBatchesRequest) or not first.HasField("job"):
        raise Refused("the first message must describe the job")
    return first.job


async def read_weights(context: Context, job: pb.Job) -> None:
    if job.weights.sample_count > MAX_WEIGHTS:
        raise OverLimit(f"{job.weights.sample_count:,} weights; the limit is {MAX_WEIGHTS:,}")
    received = bytearray(job.weights.by_sample)
    while len(received) < 4 * job.weights.sample_count:
        request = await context.read()
        if not isinstance(request, pb.StreamBatchesRequest) or not request.more_weights:
            raise Refused("the job must be followed by the rest of its weights")
        received += request.more_weights
    if received:
        job.weights.by_sample = bytes(received)
