"""Reading the messages with which a call begins."""

import asyncio

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog import uploads
from batchwire_server.core.limits import MAX_SECONDS_TO_JOB, MAX_WEIGHTS
from batchwire_server.errors import OverLimit, Refused, Unavailable
from batchwire_server.service.calls import Call

_LEAST_WEIGHT_BYTES = 1 << 12  # on average in a message, as each costs some memory of its own


async def read_soon(call: Call, what: str = "request") -> bytes:
    """Empty if the caller has nothing more to say."""
    try:
        return await asyncio.wait_for(call.read(), MAX_SECONDS_TO_JOB) or b""
    except asyncio.TimeoutError:
        raise Unavailable(f"no {what} came within {MAX_SECONDS_TO_JOB} s") from None


async def read_opening(call: Call) -> pb.StreamBatchesRequest:
    first = pb.StreamBatchesRequest.FromString(await read_soon(call, "job"))
    if not first.HasField("job"):
        raise Refused("the first message must describe the job")
    return first


def take_weights(job: pb.Job) -> uploads.Upload:
    """Those that came in the job itself."""
    data, weights = job.weights.by_sample, job.weights
    if data:
        weights.by_sample = b""
    return (uploads.shared(data),) if data else ()


async def read_weights(call: Call, job: pb.Job) -> uploads.Upload:
    if job.weights.sample_count > MAX_WEIGHTS:
        raise OverLimit(f"{job.weights.sample_count:,} weights; the limit is {MAX_WEIGHTS:,}")
    chunks = list(take_weights(job))
    missing = 4 * job.weights.sample_count - sum(len(chunk.data) for chunk in chunks)
    while missing > 0:
        data = pb.StreamBatchesRequest.FromString(await read_soon(call, "weights")).more_weights
        if not data:
            raise Refused("the job must be followed by the rest of its weights")
        if len(chunks) > 4 * MAX_WEIGHTS // _LEAST_WEIGHT_BYTES:
            raise OverLimit("the weights come in too many messages; send more in each")
        chunks.append(uploads.shared(data))
        missing -= len(data)
        del data
    return tuple(chunks)
