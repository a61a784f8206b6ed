"""The RPCs of proto/batchwire/v1/batchwire.proto."""

import contextlib
import importlib.metadata
import logging
import time
from collections.abc import Callable
from typing import Any

import grpc

from batchwire._core.fields import schema_to_wire
from batchwire._core.text import printable, shorten
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.describing import class_messages, describe
from batchwire_server.catalog.earlier import Wanted
from batchwire_server.catalog.jobs import cache_key, kinds_digest
from batchwire_server.catalog.mixes import Whole, joined_digest, parts_of, prepare_whole
from batchwire_server.catalog.served import Catalog
from batchwire_server.catalog.splits import ServedSplit
from batchwire_server.core.threads import in_thread
from batchwire_server.engine.memory.cache import SampleCache
from batchwire_server.engine.messages import Job
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.engine.streams import Stream
from batchwire_server.errors import (
    OtherData,
    Refused,
    SetupError,
    Unavailable,
)
from batchwire_server.service.access import Access, Grant, bearer_token
from batchwire_server.service.preview import draw_batch
from batchwire_server.service.receiving import read_job, read_weights
from batchwire_server.service.statuses import errors_as_statuses
from batchwire_server.service.streaming import (
    Context,
    Session,
    Trainer,
    WireBudget,
    checked_span,
    stage_times,
)

SERVICE = pb.DESCRIPTOR.services_by_name["Batchwire"].full_name
VERSION = importlib.metadata.version("batchwire")

_OPENED = "stream %(stream)d opened: %(dataset)s, seed %(seed)d, for %(trainer)s at %(peer)s"
_CLOSED = "stream %(stream)d closed: %(samples)d samples in %(seconds).1f s"

log = logging.getLogger(__name__)


def _serialise(message: Any) -> bytes:
    return bytes(message.SerializeToString())


def _wanted(asked: pb.Job | pb.DescribeDatasetRequest) -> Wanted:
    return Wanted(asked.fingerprint, asked.content_digest, asked.selection.options_json)


class Handlers:
    def __init__(
        self,
        catalog: Catalog,
        scheduler: Scheduler,
        access: Access,
        wire: WireBudget,
        timed: bool,
        cache: SampleCache,
    ) -> None:
        self._catalog, self._scheduler, self._access = catalog, scheduler, access
        self._wire, self._timed, self.cache = wire, timed, cache
        self.sessions: dict[Session, None] = {}
        self._draining = False
        self._started = time.monotonic()

    @property
    def uptime(self) -> float:
        return time.monotonic() - self._started

    def drain(self) -> None:
        self._draining = True
        self.review_streams()

    def review_streams(self) -> None:
        """End the streams that may no longer go on."""
        for session in self.sessions:
            try:
                self._check_may_stream(session.splits, session.token)
            except Refused as reason:
                session.end(reason)

    def _check_may_stream(self, splits: list[ServedSplit], token: str) -> None:
        if self._draining:
            raise Unavailable("the server is stopping")
        for split in splits:
            self._catalog.check_still_served(split, self._access.grant(token).covers)

    def _grant(self, context: Context) -> Grant:
        return self._access.grant(bearer_token(context.invocation_metadata()))

    def _find(self, selection: pb.Selection, context: Context) -> ServedSplit:
        return self._catalog.find(selection.dataset, selection.split, self._grant(context).covers)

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
            "Preview": grpc.unary_unary_rpc_method_handler(self._preview, None, _serialise),
            "GetStats": grpc.unary_unary_rpc_method_handler(self._stats, None, _serialise),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _list(self, request: object, context: Context) -> pb.ListDatasetsResponse:
        async with errors_as_statuses(context):
            return self._datasets(self._grant(context).covers)

    def _datasets(self, may_see: Callable[[str], bool]) -> pb.ListDatasetsResponse:
        response = pb.ListDatasetsResponse()
        for name in filter(may_see, self._catalog.datasets):
            splits = self._catalog.datasets[name].values()
            response.datasets.add(
                name=name,
                format=next(iter(splits)).format,
                splits={split.name: len(split.source) for split in splits},
            )
        for name in filter(may_see, self._catalog.problems):
            response.datasets.add(name=name, problem=shorten(self._catalog.problems[name], 500))
        return response

    async def _describe(self, data: bytes, context: Context) -> None:
        async with errors_as_statuses(context):
            request = pb.DescribeDatasetRequest.FromString(data)
            split = self._find(request.selection, context)
            if not request.current_only:
                with contextlib.suppress(SetupError):  # the client then says what differs
                    split = await self._catalog.earlier.find(split, _wanted(request))
            described, source = await in_thread(describe, split, request)
            if request.fingerprint != described.fingerprint:
                await self._check_index_is_fresh(split)
            await context.write(pb.DescribeDatasetResponse(split=described))
            for message in class_messages(source):
                await context.write(message)

    async def _check_index_is_fresh(self, split: ServedSplit) -> None:
        """For a new job. One that has begun keeps the labels that it began with."""
        try:
            await in_thread(split.indexed.check)
        except OSError:
            await self._catalog.recheck(split)
            raise

    async def _stream(self, requests: object, context: Context) -> None:
        async with errors_as_statuses(context):
            await context.send_initial_metadata([("batchwire-version", VERSION)])
            job = await read_job(context)
            parts = parts_of(job)
            splits = [self._find(part.selection, context) for part in parts]
            token = bearer_token(context.invocation_metadata())
            await read_weights(context, job)
            splits = [await self._as_begun(*pair) for pair in zip(splits, parts, strict=True)]
            try:
                whole = await in_thread(prepare_whole, splits, job)
            except Refused as error:
                if error.traceback:  # too long for a status
                    failure = pb.Failure(traceback=error.traceback)
                    await context.write(_serialise(pb.StreamBatchesResponse(failure=failure)))
                raise
            trainer = Trainer(printable(job.trainer[:100]) or context.peer(), token, splits, job)
            async with contextlib.AsyncExitStack() as leases:
                caches = []
                for split, part in zip(splits, whole.parts, strict=True):
                    key = cache_key(split, part.job, part.plan)
                    samples = len(part.plan.source) if part.plan.cached else 0
                    lease = self.cache.lease(key, samples, part.plan.is_disk_cacheable)
                    caches.append(await leases.enter_async_context(lease))
                self._check_may_stream(splits, token)
                await self._serve(context, whole, whole.job.in_use(self._timed, caches), trainer)

    async def _as_begun(self, split: ServedSplit, job: pb.Job) -> ServedSplit:
        """The listing of the split that the job began on."""
        try:
            split = await self._catalog.earlier.find(split, _wanted(job))
        except SetupError as error:
            raise OtherData(
                f"this server holds other data for {split.label}, and can no longer serve "
                f"what the job began on: {error}"
            ) from None
        if not job.fingerprint:
            await self._check_index_is_fresh(split)
        return split

    async def _serve(self, context: Context, whole: Whole, job: Job, trainer: Trainer) -> None:
        plan, parts = whole.plan, whole.parts
        stream = Stream(job, plan, trainer.job.rank)
        facts = {
            "stream": self._scheduler.totals.streams + 1,
            "trainer": trainer.name,
            "peer": context.peer(),
            "token_name": self._grant(context).name,
            "dataset": job.label,
            "seed": job.sampling.seed,
        }
        self._scheduler.open(stream)
        session = Session(context, self._scheduler, self._wire, self._catalog, stream, trainer)
        self.sessions[session] = None
        log.info(_OPENED, facts, extra={"facts": {"event": "stream_opened", **facts}})
        try:
            opened = pb.Opened(
                fields=schema_to_wire(plan.schema),
                tail=[pb.Transform(name=name, arguments_json=text) for name, text in plan.tail],
                notes=[note for part in parts for s in part.plan.steps for note in s.step.notes],
                statistics_digest=joined_digest([part.statistics_digest for part in parts]),
                content_digest=joined_digest([each.identity.content for each in trainer.splits]),
                code_digest=joined_digest([part.code_digest for part in parts]),
                kinds_digest=joined_digest([kinds_digest(part.job, part.plan) for part in parts]),
                server_version=VERSION,
            )
            await context.write(_serialise(pb.StreamBatchesResponse(opened=opened)))
            await session.run()
        finally:
            del self.sessions[session]
            self._scheduler.close(stream)
            facts |= {
                "samples": session.samples_sent,
                "seconds": time.monotonic() - session.opened_at,
            }
            log.info(_CLOSED, facts, extra={"facts": {"event": "stream_closed", **facts}})

    async def _preview(self, data: bytes, context: Context) -> pb.PreviewResponse:
        response = pb.PreviewResponse()
        async with errors_as_statuses(context):
            request = pb.PreviewRequest.FromString(data)
            job, encoding = request.job, "JPEG" if request.jpeg else "PNG"
            splits = [self._find(part.selection, context) for part in parts_of(job)]
            span = checked_span(request.batch, job)
            response.picture = await draw_batch(self._scheduler, splits, job, span, encoding)
        return response

    async def _stats(self, request: object, context: Context) -> pb.GetStatsResponse:
        async with errors_as_statuses(context):
            self._grant(context).require_everything()
        scheduler, totals = self._scheduler, self._scheduler.totals
        return pb.GetStatsResponse(
            server_version=VERSION,
            uptime_seconds=self.uptime,
            workers=scheduler.pool.size,
            streams_open=len(scheduler.streams),
            streams_total=totals.streams,
            samples_computed=totals.samples_computed,
            batches_sent=totals.batches_sent,
            batches_failed=totals.batches_failed,
            bytes_sent=totals.bytes_sent,
            samples_replaced=totals.samples_replaced,
            worker_restarts=scheduler.pool.restarts,
            samples_cached=totals.samples_cached,
            cache_bytes=self.cache.memory_used,
            disk_cache_bytes=self.cache.disk_used,
            samples_sent=totals.samples_sent,
            stages=stage_times(totals.stages),
            buffer_bytes=scheduler.store.used,
            buffer_budget_bytes=scheduler.store.budget,
        )
