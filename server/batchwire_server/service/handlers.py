"""The RPCs of proto/batchwire/v1/batchwire.proto."""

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
from batchwire_server.catalog import Catalog
from batchwire_server.engine.batches import Stream
from batchwire_server.engine.messages import Job
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.errors import NotFound, OtherData, OverLimit, Refused
from batchwire_server.planner import Recipe, apply_options, make_plan
from batchwire_server.service.streaming import Context, Session
from batchwire_server.threads import in_thread

SERVICE = pb.DESCRIPTOR.services_by_name["Batchwire"].full_name
VERSION = importlib.metadata.version("batchwire")

_DETAILS_BYTES = 1900  # longer status details can turn into a size-limit error
_CLASSES_PER_MESSAGE = 2000
_CODES: dict[type[Exception], grpc.StatusCode] = {
    NotFound: grpc.StatusCode.NOT_FOUND,
    OverLimit: grpc.StatusCode.RESOURCE_EXHAUSTED,
    OtherData: grpc.StatusCode.FAILED_PRECONDITION,
}


@contextlib.asynccontextmanager
async def _refusals(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except (Refused, DecodeError) as error:
        code = _CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
        await context.abort(code, shorten(printable(str(error)), _DETAILS_BYTES))


def _serialise(message: Any) -> bytes:
    return bytes(message.SerializeToString())


class Handlers:
    def __init__(self, catalog: Catalog, scheduler: Scheduler) -> None:
        self._catalog, self._scheduler = catalog, scheduler
        self._started = time.monotonic()

    def for_grpc(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "ListDatasets": grpc.unary_unary_rpc_method_handler(
                self._list, pb.ListDatasetsRequest.FromString, _serialise
            ),
            "DescribeDataset": grpc.unary_stream_rpc_method_handler(
                self._describe, pb.DescribeDatasetRequest.FromString, _serialise
            ),
            "StreamBatches": grpc.stream_stream_rpc_method_handler(
                self._stream, pb.StreamBatchesRequest.FromString
            ),
            "GetStats": grpc.unary_unary_rpc_method_handler(
                self._stats, pb.GetStatsRequest.FromString, _serialise
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _list(self, request: object, context: Context) -> pb.ListDatasetsResponse:
        response = pb.ListDatasetsResponse()
        for name, splits in self._catalog.datasets.items():
            response.datasets.add(
                name=name,
                format=next(iter(splits.values())).format,
                splits={split.name: len(split.source) for split in splits.values()},
            )
        return response

    async def _describe(self, request: pb.DescribeDatasetRequest, context: Context) -> None:
        async with _refusals(context):
            selection = request.selection
            split = self._catalog.find(selection.dataset, selection.split)
            source = await in_thread(apply_options, split.source, selection.options_json)
            described = pb.Split(
                name=split.name,
                format=split.format,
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
            first = await context.read()
            if first is grpc.aio.EOF or not first.HasField("job"):
                raise Refused("the first message must describe the job")
            stream = await self._plan(first.job)
            self._scheduler.open(stream)
            try:
                opened = pb.Opened(
                    fields=schema_to_wire(stream.plan.schema),
                    tail_length=stream.plan.tail_length,
                    server_version=VERSION,
                )
                await context.write(_serialise(pb.StreamBatchesResponse(opened=opened)))
                await Session(context, self._scheduler, stream).run()
            except grpc.aio.InternalError:
                pass  # how a write learns that the trainer has gone
            finally:
                self._scheduler.close(stream)

    async def _plan(self, job: pb.Job) -> Stream:
        split = self._catalog.find(job.selection.dataset, job.selection.split)
        label = f"{split.dataset}/{split.name}"
        recipe = Recipe(
            options_json=job.selection.options_json,
            transforms=tuple((each.name, each.arguments_json) for each in job.transforms),
            fields=tuple(job.fields),
            ragged=tuple(job.ragged),
            limit=job.limit,
            mark_real=job.mark_real,
            client_runs_tail=job.client_runs_tail,
        )
        plan = await in_thread(make_plan, split.source, recipe)
        if job.fingerprint and job.fingerprint != plan.source.fingerprint:
            raise OtherData(
                f"this server holds other data for {label}: its fingerprint is "
                f"{plan.source.fingerprint}, and the job began on {shorten(job.fingerprint, 64)}"
            )
        return Stream(Job(label, split.ticket, recipe, job.seed, job.shuffle), plan)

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
            buffer_bytes=scheduler.store.used,
            buffer_budget_bytes=scheduler.store.budget,
        )
