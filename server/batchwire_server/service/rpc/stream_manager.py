"""The life cycle of streams of batches: opening them, closing them, and ending them early.

To open a stream, the manager finds the job's splits, prepares the job, leases the sample caches and
registers the stream with the scheduler. A `StreamHandler` then serves it.
"""

import contextlib
import logging
import time
from collections.abc import Hashable

from batchwire._shared.message_text import printable
from batchwire._shared.system.machine import machine_id
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.jobs.job_builder import PreparedJob, member_requests, prepare_job
from batchwire_server.catalog.jobs.member_builder import cache_key
from batchwire_server.engine.scheduler.stream import Stream, Tenant
from batchwire_server.errors import Refused, Unavailable
from batchwire_server.runtime.setup_tasks import run_setup_task
from batchwire_server.service.context import ServerContext
from batchwire_server.service.job_activity import Activities
from batchwire_server.service.rpc.call import Call
from batchwire_server.service.rpc.opened_message import opened_message
from batchwire_server.service.rpc.request_reader import read_opening, read_upload
from batchwire_server.service.rpc.stream_handler import DIAL_AGAIN, StreamHandler, Trainer
from batchwire_server.service.serving_processes.balancer import Balancer, Placement
from batchwire_server.storage.base import FileTouched

_OPENED = "stream %(stream)d opened: %(dataset)s, seed %(seed)d, for %(trainer)s at %(peer)s"
_CLOSED = "stream %(stream)d closed: %(samples)d samples in %(seconds).1f s"

log = logging.getLogger(__name__)


class StreamManager:
    """The handler of StreamBatches, which also keeps track of all open streams."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self.sessions: dict[StreamHandler, None] = {}
        """The handlers of the open streams. The dict is an ordered set."""
        self.balancer, self.activities = Balancer(lambda: context.serving.loads), Activities()
        self._tenants: dict[str, Tenant] = {}
        self._draining = False

    def drain(self) -> None:
        """End all streams and refuse new ones, because the server is stopping."""
        self._draining = True
        self.review()

    def review(self) -> None:
        """End each stream that may no longer go on, and update the share of each tenant.

        A stream ends if its token was revoked, if its data is no longer served, or if the server
        cannot make batches.
        """
        for handler in self.sessions:
            try:
                self._check_may_stream(handler.trainer, handler.call)
                self.tenant_of(handler.call)
                if handler.is_offered_the_store and not self._may_share(handler.call):
                    raise Unavailable("the token no longer covers all datasets")
            except Refused as reason:
                handler.end(reason)

    async def answer(self, call: Call) -> None:
        """Handle one StreamBatches call from start to end."""
        # This comes before the greeting, which would restart the trainer's timeout.
        self._check_can_serve()
        await call.greet()
        opening = await read_opening(call)
        lane = opening.lane if opening.HasField("lane") else None
        trainer: Hashable = (call.token, lane.trainer_id) if lane else object()
        if lane and self.balancer.should_redial(call.process, trainer, lane):
            await call.write(DIAL_AGAIN)
            return
        with self.balancer.place(call.process, trainer, lane) as placement:
            await self._prepare_and_serve(call, opening, placement)

    def _check_can_serve(self) -> None:
        if self._draining:
            raise Unavailable("the server is stopping")
        if problem := self._context.scheduler.pool.problem:
            raise Unavailable(problem)

    def _check_may_stream(self, trainer: Trainer, call: Call) -> None:
        self._check_can_serve()
        for split in trainer.splits:
            self._context.catalog.check_still_served(split, self._context.grant(call).covers)

    def _may_share(self, call: Call) -> bool:
        """Return True if the caller may see every batch in the store."""
        return self._context.grant(call).datasets is None

    def tenant_of(self, call: Call) -> Tenant:
        """Return the tenant of the call's token, with its share updated from the current tokens."""
        grant = self._context.grant(call)
        tenant = self._tenants.setdefault(grant.name, Tenant(grant.name))
        tenant.share = grant.share
        return tenant

    async def _prepare_and_serve(
        self, call: Call, opening: pb.StreamBatchesRequest, placement: Placement
    ) -> None:
        context, job, asked = self._context, opening.job, member_requests(opening.job)
        splits = [await context.find_checked(each, call) for each in asked]
        upload = await read_upload(call, job)
        splits = [await context.find_job_listing(*pair) for pair in zip(splits, asked, strict=True)]
        try:
            prepared = await run_setup_task(
                context.sample_timeout, prepare_job, splits, job, upload
            )
        except FileTouched:
            # A scan met a touched file. If the data is unchanged, the trainer is told to ask again.
            for split in splits:
                await context.catalog.recheck(split)
            raise
        except Refused as error:
            if error.traceback:  # A traceback is too long for a gRPC status.
                failure = pb.Failure(traceback=error.traceback)
                await call.write(pb.StreamBatchesResponse(failure=failure).SerializeToString())
            raise
        trainer = Trainer(printable(job.trainer[:100]) or call.peer, splits, job, upload)
        async with contextlib.AsyncExitStack() as leases:
            caches = []
            for split, member in zip(splits, prepared.members, strict=True):
                key = cache_key(split, member.member, member.plan)
                samples = len(member.plan.source) if member.plan.cached else 0
                lease = context.cache.lease(key, samples, member.plan.is_disk_cacheable)
                caches.append(await leases.enter_async_context(lease))
            self._check_may_stream(trainer, call)
            prepared = prepared._replace(job=prepared.job.in_use(context.timed, caches))
            is_here = bool(opening.machine) and opening.machine == machine_id()
            await self._serve(call, prepared, trainer, placement, is_here and self._may_share(call))

    async def _serve(
        self,
        call: Call,
        prepared: PreparedJob,
        trainer: Trainer,
        placement: Placement,
        shares: bool,
    ) -> None:
        """Run the stream. If `shares` is set, the trainer is offered the batch store."""
        scheduler, job = self._context.scheduler, prepared.job
        stream = Stream(
            job, prepared.plan, trainer.job.rank, self.tenant_of(call), placement.trainer
        )
        scheduler.open(stream)
        facts = {
            "stream": scheduler.totals.streams,
            "trainer": trainer.name,
            "peer": call.peer,
            "token_name": stream.tenant.name,
            "dataset": job.label,
            "seed": job.seed,
        }
        gate = self._context.gate(stream, prepared)
        handler = StreamHandler(call, self._context, stream, trainer, self.activities, gate)
        self.sessions[handler], placement.move = None, handler.move
        log.info(_OPENED, facts, extra={"facts": {"event": "stream_opened", **facts}})
        try:
            opened = opened_message(prepared, trainer.splits)
            opened.machine = machine_id()
            opened.serving_process, opened.serving_processes = (
                call.process,
                self._context.serving.size,
            )
            opened.max_group_samples = handler.max_group_samples(prepared.read_bytes)
            sharing = self._context.sharing
            with sharing.offer(stream.slot) if shares else contextlib.nullcontext() as offer:
                if offer is not None:
                    opened.shared_memory.CopyFrom(offer)
                    handler.is_offered_the_store = True
                await call.write(pb.StreamBatchesResponse(opened=opened).SerializeToString())
                await handler.run()
        finally:
            del self.sessions[handler]
            self.activities.leave(handler.activity, stream)
            scheduler.close(stream)
            facts |= {
                "samples": handler.samples_sent,
                "seconds": time.monotonic() - handler.opened_at,
            }
            log.info(_CLOSED, facts, extra={"facts": {"event": "stream_closed", **facts}})
