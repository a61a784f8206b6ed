"""The handlers of the RPCs in proto/batchwire/v1/batchwire.proto, which documents each of them.

StreamBatches has modules of its own; see `stream_manager.py`.
"""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import grpc

from batchwire._shared.message_text import printable, shorten
from batchwire._shared.wire.block_digests import is_of_blocks
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.datasets import NotServed
from batchwire_server.catalog.identity.snapshot_loader import ExpectedData
from batchwire_server.catalog.jobs.job_builder import member_requests
from batchwire_server.catalog.jobs.member_builder import count_batches
from batchwire_server.catalog.served_split import ServedSplit
from batchwire_server.catalog.split_description import class_messages, describe
from batchwire_server.errors import SetupError
from batchwire_server.runtime.blocking_calls import in_thread
from batchwire_server.runtime.setup_tasks import run_setup_task
from batchwire_server.service.context import ServerContext, expected_data
from batchwire_server.service.launch_registry import Launches
from batchwire_server.service.preview.previews import Previews
from batchwire_server.service.rpc.call import Call, ErrorStatus
from batchwire_server.service.rpc.column_handler import (
    column_messages,
    parts_of_column,
    prepare_column,
)
from batchwire_server.service.rpc.grpc_call import VERSION
from batchwire_server.service.rpc.request_reader import (
    read_opening,
    read_upload,
    read_with_timeout,
    take_upload,
)
from batchwire_server.service.rpc.status_codes import status_for
from batchwire_server.service.rpc.stream_handler import Trainer, checked_span, stage_times
from batchwire_server.service.rpc.stream_manager import StreamManager
from batchwire_server.storage.base import FileTouched

Result = TypeVar("Result")

_MAX_PROBLEM_BYTES = 1 << 20


class Handlers:
    """The handlers of all methods, and the state that they keep between calls."""

    def __init__(self, context: ServerContext) -> None:
        self._context, self.streams, self.previews = (
            context,
            StreamManager(context),
            Previews(context),
        )
        self.launches = Launches()
        self._methods = {
            "ListDatasets": self._list,
            "DescribeDataset": self._describe,
            "StreamBatches": self.streams.answer,
            "ReadColumn": self._read_column,
            "CountBatches": self._count_batches,
            "Preview": self._preview,
            "GetStats": self._stats,
            "ProposeInLaunch": self._propose,
            "StayInLaunch": self._stay,
            "DigestFiles": self._digest_files,
        }

    async def answer(self, method: str, call: Call) -> ErrorStatus | None:
        """Handle one call. Return its error status, or None if it succeeded or the caller left."""
        try:
            await self._methods[method](call)
        except grpc.aio.InternalError:
            pass  # A write raises this when the trainer has gone.
        except Exception as error:
            return status_for(error)
        return None

    async def _list(self, call: Call) -> None:
        catalog, may_see = self._context.catalog, self._context.grant(call).covers
        await read_with_timeout(call)
        response = pb.ListDatasetsResponse()
        for name in filter(may_see, catalog.datasets):
            if name in catalog.problems:
                continue
            splits = catalog.datasets[name].values()
            response.datasets.add(
                name=name,
                format=next(iter(splits)).format,
                splits={split.name: len(split.source) for split in splits},
            )
        for name in filter(may_see, catalog.problems):
            response.datasets.add(name=name, problem=shorten(catalog.problems[name], 500))
        await call.write(response.SerializeToString())

    async def _describe(self, call: Call) -> None:
        try:
            await self._send_description(call)
        except NotServed as refusal:
            problem = shorten(printable(str(refusal)), _MAX_PROBLEM_BYTES)
            await call.write(pb.DescribeDatasetResponse(problem=problem).SerializeToString())
            raise

    async def _send_description(self, call: Call) -> None:
        context, request = (
            self._context,
            pb.DescribeDatasetRequest.FromString(await read_with_timeout(call)),
        )
        split = await context.find_checked(request, call)
        if not request.current_only:
            # Without the earlier listing, the client gets the current one and says what differs.
            with contextlib.suppress(SetupError):
                split = await context.catalog.find_version(split, expected_data(request))
        by_blocks = request.shuffle_blocks or (
            request.in_order and is_of_blocks(request.content_digest)
        )
        split = await context.opened_for(split, by_blocks, request.in_order)
        described, source = await self._scanning(describe, split, request)
        if request.fingerprint:
            is_new_job = request.fingerprint != described.fingerprint
        else:
            is_new_job = request.content_digest != described.content_digest
        if is_new_job or request.current_only:
            # This raises if the split is served only to jobs that have already begun.
            context.find(pb.Job(selection=request.selection), call)
        if is_new_job:
            await context.check_index_is_fresh(split)
        await call.write(pb.DescribeDatasetResponse(split=described).SerializeToString())
        for message in class_messages(source):
            await call.write(message.SerializeToString())

    async def _scanning(
        self, function: Callable[..., Result], split: ServedSplit, *arguments: object
    ) -> Result:
        """Run a function that may scan a split's samples, as a setup task."""
        try:
            return await run_setup_task(self._context.sample_timeout, function, split, *arguments)
        except FileTouched:  # If the data proves unchanged, the trainer is told to ask again.
            await self._context.catalog.recheck(split)
            raise

    async def _count_batches(self, call: Call) -> None:
        context, job = self._context, (await read_opening(call)).job
        split = await context.find_checked(job, call)
        upload = await read_upload(call, job)
        split = await context.find_job_listing(split, job)
        batches = await self._scanning(count_batches, split, job, upload)
        await call.write(pb.CountBatchesResponse(batches=batches).SerializeToString())

    async def _read_column(self, call: Call) -> None:
        context, job = self._context, (await read_opening(call)).job
        split = await context.find_checked(job, call)
        upload = await read_upload(call, job)
        split = await context.find_job_listing(split, job)
        await call.write(
            pb.ReadColumnResponse(file_stamps=split.file_digests.stamps).SerializeToString()
        )
        column = await self._scanning(prepare_column, split, job, upload)
        for part in parts_of_column(column):
            context.find(job, call)  # This raises if the token has been revoked since.
            for message in await in_thread(column_messages, column, part):
                await call.write(message)

    async def _digest_files(self, call: Call) -> None:
        context, request = (
            self._context,
            pb.DigestFilesRequest.FromString(await read_with_timeout(call)),
        )
        split = await context.find_checked(request, call)
        # Without the earlier listing, the current one is used, and it refuses the request.
        with contextlib.suppress(SetupError):
            split = await context.catalog.find_version(
                split, ExpectedData("", request.content_digest, "")
            )
        response = await run_setup_task(context.sample_timeout, split.file_digests.answer, request)
        await call.write(response.SerializeToString())

    async def _propose(self, call: Call) -> None:
        request = pb.ProposeInLaunchRequest.FromString(await read_with_timeout(call))
        values = self.launches.propose(
            self._context.grant(call).name, request.member, request.values
        )
        await call.write(pb.ProposeInLaunchResponse(values=values).SerializeToString())

    async def _stay(self, call: Call) -> None:
        request = pb.StayInLaunchRequest.FromString(await read_with_timeout(call))
        await self.launches.stay(self._context.grant(call).name, request.member)

    async def _preview(self, call: Call) -> None:
        request = pb.PreviewRequest.FromString(await read_with_timeout(call))
        job, encoding = request.job, "JPEG" if request.jpeg else "PNG"
        context, members = self._context, member_requests(job)
        splits = [
            await context.find_job_listing(await context.find_checked(each, call), each)
            for each in members
        ]
        trainer = Trainer(call.peer, splits, job, take_upload(job))
        span, tenant = checked_span(request.batch, job), self.streams.tenant_of(call)
        sheet = await self.previews.draw(trainer, tenant, span, encoding)
        await call.write(pb.PreviewResponse(picture=sheet.picture).SerializeToString())

    async def _stats(self, call: Call) -> None:
        context, scheduler, totals = (
            self._context,
            self._context.scheduler,
            self._context.scheduler.totals,
        )
        context.grant(call).require_everything()
        await read_with_timeout(call)
        response = pb.GetStatsResponse(
            server_version=VERSION,
            uptime_seconds=context.uptime,
            workers=scheduler.pool.size,
            streams_open=len(scheduler.streams),
            ranks_registered=self.launches.staying,
            streams_total=totals.streams,
            streams_by_process=self.streams.balancer.counts().values(),
            samples_computed=totals.samples_computed,
            batches_sent=totals.batches_sent,
            batches_failed=totals.batches_failed,
            bytes_sent=totals.bytes_sent,
            samples_replaced=totals.samples_replaced,
            worker_restarts=scheduler.pool.restarts,
            samples_cached=totals.samples_cached,
            cache_bytes=context.cache.memory_used,
            disk_cache_bytes=context.cache.disk_used,
            samples_sent=totals.samples_sent,
            stages=stage_times(totals.stages),
            buffer_bytes=scheduler.store.used,
            buffer_budget_bytes=scheduler.store.budget,
        )
        await call.write(response.SerializeToString())
