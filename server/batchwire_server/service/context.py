"""The components that all handlers share, and the lookup of the split that a request names."""

import time
from dataclasses import dataclass, field

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.datasets import Catalog
from batchwire_server.catalog.identity.snapshot_loader import ExpectedData
from batchwire_server.catalog.jobs.job_builder import PreparedJob
from batchwire_server.catalog.served_split import ServedSplit
from batchwire_server.engine.blocks.block_gate import BlockGate
from batchwire_server.engine.blocks.block_keeper import BlockKeeper
from batchwire_server.engine.cache.sample_cache import SampleCache
from batchwire_server.engine.scheduler.scheduler import Scheduler
from batchwire_server.engine.scheduler.stream import Stream
from batchwire_server.errors import NoRoom, OtherData, Refused, SetupError
from batchwire_server.runtime.setup_tasks import run_setup_task
from batchwire_server.service.auth.access import Access, Grant
from batchwire_server.service.rpc.call import Call
from batchwire_server.service.serving_processes.supervisor import Supervisor
from batchwire_server.service.store_sharing import StoreSharing


def expected_data(asked: pb.Job | pb.DescribeDatasetRequest) -> ExpectedData:
    """Return the identity of the data that a request expects. It is blank for a new job."""
    options, columns = asked.selection.options_json, dict(asked.column_digests)
    return ExpectedData(asked.fingerprint, asked.content_digest, options, columns)


@dataclass(frozen=True)
class ServerContext:
    """The components and settings of a running server."""

    catalog: Catalog
    scheduler: Scheduler
    cache: SampleCache
    blocks: BlockKeeper
    serving: Supervisor
    access: Access
    sharing: StoreSharing
    timed: bool
    """True if workers measure the time of each stage of a task."""
    sample_timeout: float
    started_at: float = field(default_factory=time.monotonic)

    @property
    def uptime(self) -> float:
        return time.monotonic() - self.started_at

    def grant(self, call: Call) -> Grant:
        """Return what the call's token permits, or raise as `Access.grant` does."""
        return self.access.grant(call.token)

    def gate(self, stream: Stream, prepared: PreparedJob) -> BlockGate:
        """Return the gate through which a stream's requests reach the scheduler."""
        members = [(each.plan.source, each.sampling) for each in prepared.members]
        return BlockGate(self.blocks, self.scheduler, stream, members)

    def find(
        self, asked: pb.Job | pb.DescribeDatasetRequest | pb.DigestFilesRequest, call: Call
    ) -> ServedSplit:
        """Return the current listing of the split that a request names, if the caller may see it.

        A request that has a fingerprint or a content digest counts as part of a job that has
        already begun.
        """
        selection, may_see = asked.selection, self.grant(call).covers
        has_begun = bool(asked.content_digest or getattr(asked, "fingerprint", ""))
        return self.catalog.find(selection.dataset, selection.split, may_see, has_begun)

    async def find_checked(
        self, asked: pb.Job | pb.DescribeDatasetRequest | pb.DigestFilesRequest, call: Call
    ) -> ServedSplit:
        """Like `find`, but wait for the check of a dataset that was opened from saved listings.

        Only a running job on exactly the saved data does not wait. A checkpoint does, because a
        client describes the dataset when it loads one.
        """
        split = self.find(asked, call)
        is_running = isinstance(asked, pb.Job) and asked.content_digest
        if is_running and asked.content_digest == split.identity.content:
            return split
        await self.catalog.unchecked.wait_for(split.config.name)
        return self.find(asked, call)

    async def check_index_is_fresh(self, split: ServedSplit) -> None:
        """Check that the split's index still matches its files, and have it rechecked if not.

        Only a new job needs this. A job that has begun keeps the labels that it began with.
        """
        try:
            await run_setup_task(self.sample_timeout, split.indexed.check)
        except OSError:
            await self.catalog.recheck(split)
            raise

    async def opened_for(self, split: ServedSplit, by_blocks: bool, in_order: bool) -> ServedSplit:
        """Return the opening of a split that a new job needs.

        A job that reads `in_order` gets the same batches from both. It takes the blocks only if
        there is no room for the full index.
        """
        try:
            return await self.catalog.others.get(split, by_blocks)
        except NoRoom as error:
            if in_order and split.opening.by_blocks:
                return split
            raise Refused(str(error)) from None

    async def find_job_listing(self, split: ServedSplit, job: pb.Job) -> ServedSplit:
        """Return the listing of the split that the job began on, which may be an earlier one.

        Raises OtherData if the server can no longer serve that listing.
        """
        try:
            split = await self.catalog.find_version(split, expected_data(job))
        except SetupError as error:
            raise OtherData(
                f"this server holds other data for {split.label}, and can no longer serve "
                f"what the job began on: {error}"
            ) from None
        if job.shuffle_blocks or not (job.fingerprint or job.content_digest):
            in_order = not (job.shuffle or job.HasField("indices") or job.HasField("batching"))
            split = await self.opened_for(split, job.shuffle_blocks, in_order)
        if not job.fingerprint:
            await self.check_index_is_fresh(split)
        return split
