"""The components that all handlers share, and the lookup of the split that a request names."""

import time
from dataclasses import dataclass, field

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.datasets import Catalog
from batchwire_server.catalog.identity.snapshot_loader import ExpectedData
from batchwire_server.catalog.served_split import ServedSplit
from batchwire_server.engine.cache.sample_cache import SampleCache
from batchwire_server.engine.scheduler.scheduler import Scheduler
from batchwire_server.errors import OtherData, SetupError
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

    async def find_job_listing(self, split: ServedSplit, job: pb.Job) -> ServedSplit:
        """Return the listing of the split that the job began on, which may be an earlier one.

        Raises OtherData if the server can no longer serve that listing.
        """
        try:
            split = await self.catalog.earlier.find(split, expected_data(job))
        except SetupError as error:
            raise OtherData(
                f"this server holds other data for {split.label}, and can no longer serve "
                f"what the job began on: {error}"
            ) from None
        if not job.fingerprint:
            await self.check_index_is_fresh(split)
        return split
