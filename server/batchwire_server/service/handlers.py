"""The RPCs of proto/batchwire/v1/batchwire.proto."""

import asyncio
import contextlib
import importlib.metadata
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from batchwire._fields import schema_to_wire
from batchwire._text import printable, shorten
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog import Catalog, ServedSplit
from batchwire_server.engine.batches import Stream
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.errors import NotFound, OtherData, OverLimit, Refused, SetupError, Unavailable
from batchwire_server.jobs import prepare
from batchwire_server.limits import MAX_SECONDS_TO_JOB
from batchwire_server.planner import apply_options
from batchwire_server.service.streaming import Context, Session, WireBudget
from batchwire_server.threads import in_thread

SERVICE = pb.DESCRIPTOR.services_by_name["Batchwire"].full_name
VERSION = importlib.metadata.version("batchwire")

_DETAILS_BYTES = 1900  # longer status details can turn into a size-limit error
_CLASSES_PER_MESSAGE = 2000
_CODES: dict[type[Exception], grpc.StatusCode] = {
    NotFound: grpc.StatusCode.NOT_FOUND,
    OverLimit: grpc.StatusCode.RESOURCE_EXHAUSTED,
    OtherData: grpc.StatusCode.FAILED_PRECONDITION,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}


@contextlib.asynccontextmanager
async def _refusals(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except grpc.aio.InternalError:
        pass  # how a write learns that the trainer has gone
    except (OSError, SetupError) as error:  # met while computing statistics
        await context.abort(
            grpc.StatusCode.DATA_LOSS, shorten(printable(str(error)), _DETAILS_BYTES)
        )
    except (Refused, DecodeError) as error:
        code = _CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
        await context.abort(code, shorten(printable(str(error)), _DETAILS_BYTES))


async def _read_job(context: Context) -> pb.Job:
    try:
        first = await asyncio.wait_for(context.read(), MAX_SECONDS_TO_JOB)
    except asyncio.TimeoutError:
        raise Unavailable(f"no job came within {MAX_SECONDS_TO_JOB} s") from None
    if not isinstance(first, pb.StreamBatchesRequest) or not first.HasField("job"):
        raise Refused("the first message must describe the job")
    return first.job


def _serialise(message: Any) -> bytes:
    return bytes(message.SerializeToString())


class Handlers:
    def __init__(self, catalog: Catalog, scheduler: Scheduler, wire: WireBudget) -> None:
        self._catalog, self._scheduler, self._wire = catalog, scheduler, wire
        self._sessions: dict[Session, ServedSplit] = {}
        self._draining = False
        self._started = time.monotonic()

    def drain(self) -> None:
        self._draining = True
        self.review_streams()

    def review_streams(self) -> None:
        """End the streams that may no longer go on."""
        for session, split in self._sessions.items():
            try:
                self._check_may_stream(split)
            except Refused as reason:
                session.end(reason)

    def _check_may_stream(self, split: ServedSplit) -> None:
        if self._draining:
            raise Unavailable("the server is stopping")
        self._catalog.check_still_served(split)

    def for_grpc(self) -> grpc.GenericRpcHandler:
        # Requests arrive as bytes, so that one that does not parse gets a status, not a traceback.
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "ListDatasets": grpc.unary_unary_rpc_method_handler(self._list, None, _serialise),
            "DescribeDataset": grpc.unary_stream_rpc_method_handler(
                self._describe, None, _serialise
            ),
            "StreamBatches": grpc.stream_stream_rpc_method_handler(
                self._stream, pb.StreamBatchesRequest.FromString
            ),
            "GetStats": grpc.unary_unary_rpc_method_handler(self._stats, None, _serialise),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _list(self, request: object, context: Context) -> pb.ListDatasetsResponse:
        response = pb.ListDatasetsResponse()
        for name, splits in self._catalog.datasets.items():
            response.datasets.add(
                name=name,
                format=next(iter(splits.values())).config.format.name,
                splits={split.name: len(split.source) for split in splits.values()},
            )
        return response

    async def _describe(self, request: bytes, context: Context) -> None:
        async with _refusals(context):
            selection = pb.DescribeDatasetRequest.FromString(request).selection
            split = self._catalog.find(selection.dataset, selection.split)
            source = await in_thread(apply_options, split.source, selection.options_json)
            described = pb.Split(
                name=split.name,
                format=split.config.format.name,
                samples=len(source),
                fingerprint=source.fingerprint,
                fields=schema_to_wire(source.schema),
            )
            await context.write(pb.DescribeDatasetResponse(split=described))
            for start in range(0, len(source.classes), _CLASSES_PER_MESSAGE):
                names = source.classes[start : start + _CLASSES_PER_MESSAGE]
                classes = [shorten(name, 1000) for name in names]
                await context.write(pb.DescribeDatasetResponse(classes=classes))

    async def _stream(self, requests: object, context: Context) -> None:
        async with _refusals(context):
            await context.send_initial_metadata([("batchwire-version", VERSION)])
            job = await _read_job(context)
            split = self._catalog.find(job.selection.dataset, job.selection.split)
            prepared = await in_thread(prepare, split, job)
            self._check_may_stream(split)
            stream = Stream(prepared.job, prepared.plan)
            self._scheduler.open(stream)
            session = Session(context, self._scheduler, stream, self._wire)
            self._sessions[session] = split
            try:
                opened = pb.Opened(
                    fields=schema_to_wire(stream.plan.schema),
                    tail=[pb.Transform(name=n, arguments_json=a) for n, a in stream.plan.tail],
                    notes=[note for each in stream.plan.steps for note in each.step.notes],
                    statistics_digest=prepared.statistics_digest,
                    server_version=VERSION,
                )
                await context.write(_serialise(pb.StreamBatchesResponse(opened=opened)))
                await session.run()
            finally:
                del self._sessions[session]
                self._scheduler.close(stream)

    async def _stats(self, request: object, context: Context) -> pb.GetStatsResponse:
        scheduler, totals = self._scheduler, self._scheduler.totals
        return pb.GetStatsResponse(
            server_version=VERSION,
            uptime_seconds=time.monotonic() - self._started,
            workers=scheduler.pool.size,
            streams_open=len(scheduler.streams),
            streams_total=totals.streams,
            samples_computed=totals.samples_computed,
            batches_sent=totals.batches_sent,
            batches_failed=totals.batches_failed,
            bytes_sent=totals.bytes_sent,
            samples_replaced=totals.samples_replaced,
            worker_restarts=scheduler.pool.restarts,
            buffer_bytes=scheduler.store.used,
            buffer_budget_bytes=scheduler.store.budget,
        )
