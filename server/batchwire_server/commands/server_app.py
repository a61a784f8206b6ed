"""Puts the server together in the main process, and starts, reloads and stops it.

`Server` connects the catalog, the scheduler, the worker pool, the gRPC handlers and the status
page. `serve` runs it until a signal arrives. Private servers use `Server` directly.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
from collections.abc import Iterable
from dataclasses import dataclass

from batchwire_server.catalog.catalog_loader import CatalogLoader
from batchwire_server.catalog.datasets import INDEXING, Catalog
from batchwire_server.catalog.served_split import summary
from batchwire_server.commands.reloader import Reloader
from batchwire_server.commands.server_registry import RunningServer, registered, this_machine
from batchwire_server.engine.blocks.block_keeper import BlockKeeper
from batchwire_server.engine.cache.sample_cache import SampleCache
from batchwire_server.engine.memory.batch_store import BatchStore
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.engine.pool.worker_pool import TICK_SECONDS, InlinePool, Pool, ProcessPool
from batchwire_server.engine.scheduler.scheduler import Scheduler
from batchwire_server.errors import SetupError
from batchwire_server.kernels.library import instruction_set
from batchwire_server.monitor.http_server import Monitor
from batchwire_server.runtime.blocking_calls import in_thread
from batchwire_server.runtime.processes import version_guard
from batchwire_server.service.auth.access import Access, grants_in
from batchwire_server.service.auth.credential_store import Keys
from batchwire_server.service.auth.own_user import OwnUser
from batchwire_server.service.context import ServerContext
from batchwire_server.service.rpc.grpc_server import (
    ALL_DATASETS,
    SERVICE,
    GrpcServer,
    Health,
    Listening,
)
from batchwire_server.service.rpc.handlers import Handlers
from batchwire_server.service.rpc.listener import Address, reserved
from batchwire_server.service.serving_processes.supervisor import (
    InProcess,
    ServingProcesses,
    Shared,
    Supervisor,
)
from batchwire_server.service.store_sharing import StoreSharing
from batchwire_server.state import State

_WIRE_SHARE = 8  # An eighth of the memory budget is for gRPC's own buffers.
_MAX_BLOCK_HELPERS = 16
_SECONDS_BEFORE_CLEANING = 600

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """The server's settings, which `serve.py` builds from the command line."""

    data: CatalogLoader
    state: State
    listening: Listening
    monitor: Address | None
    monitor_is_default: bool
    """True if --monitor was not given. Failing to start the status page is then only a warning."""
    health: Address | None
    """The address of a listener with only the health check, for probes that cannot use TLS."""
    keys: Keys | None
    """The folder of tokens and TLS keys, or None if the server needs no token."""
    workers: int
    serving_processes: int
    memory: int
    """The budget for batch buffers and gRPC's buffers together, in bytes."""
    caches: SampleCache
    sample_timeout: float
    timers: bool
    is_private: bool = False
    """True if a program started the server for itself. `url` and `reload` ignore such a server."""


class Server:
    """One server with all its components. It must be created on the running event loop."""

    def __init__(self, options: Options) -> None:
        self._options = options
        wire_bytes = options.memory // _WIRE_SHARE
        objects, store = SharedObjects(), BatchStore(options.memory - wire_bytes)
        self._pool: Pool = (
            ProcessPool(options.workers, objects, store, options.sample_timeout)
            if options.workers
            else InlinePool(objects, store)
        )
        shares = options.caches.memory_budget > 0
        self._scheduler = Scheduler(self._pool, store, shares, asyncio.get_running_loop())
        self._catalog = Catalog(objects, options.state)
        self._access, listening = Access(grants_in(options.keys)), options.listening
        shared = Shared(listening, self._access, wire_bytes, store, self._scheduler.flags)
        count = options.serving_processes
        self._serving: Supervisor = (
            ServingProcesses(count, shared) if count > 1 else InProcess(shared)
        )
        self._sharing = StoreSharing(store, self._scheduler.flags)
        self._blocks = BlockKeeper(min(options.workers, _MAX_BLOCK_HELPERS))
        context = ServerContext(
            blocks=self._blocks,
            catalog=self._catalog,
            scheduler=self._scheduler,
            cache=options.caches,
            serving=self._serving,
            access=self._access,
            sharing=self._sharing,
            timed=options.timers,
            sample_timeout=options.sample_timeout,
        )
        self._handlers = Handlers(context)
        self._streams = self._handlers.streams
        uses_tcp = listening.address.port is not None or options.monitor is not None
        own_user = OwnUser() if listening.own_user_only and uses_tcp else None
        self._monitor = Monitor(context, self._handlers, own_user)
        self._probes: GrpcServer | None = None
        if options.health:
            self._probes = GrpcServer(Listening(options.health, listening.peer_timeout))
        self.ready = asyncio.get_running_loop().create_future()
        """A future that receives the server's address once trainers can connect."""
        self._loading = asyncio.Lock()
        self._cleaning: asyncio.Task[None] | None = None
        self._reported: Health = {}
        self._is_up = self._had_all_datasets = False
        self._reloader = Reloader(
            options.keys, self._access, self._on_new_tokens, self.load, options.data.failures
        )
        self._announced: dict[str, str] | None = None
        """The summary that was last logged for each dataset, or None until the server is ready."""

    async def run(self) -> None:
        """Load the datasets, start the workers and listeners, and serve until cancelled."""
        options, tls = self._options, self._options.listening.tls
        self._check_before_indexing()
        sharing = contextlib.ExitStack()
        try:
            sharing.enter_context(self._sharing.listening())
            await self._report_health()
            await self._start_probes()
            await asyncio.gather(self.load(), self._pool.start(self._scheduler.dispatch))
            address = await self._serving.start(self._handlers.answer)
            self._monitor.status.address = address
            await self._start_monitor()
            self._is_up = True
            await self._report_health()
            if tls:
                log.info("TLS and a token are required; `batchwire-server url` prints the URL")
            elif not address.is_local:
                log.warning("anyone who can reach this server can read its data")
            with contextlib.ExitStack() as registration:
                if not options.is_private:
                    entry = registered(options.state.folder, self._described(address))
                    self._reloader.entry = registration.enter_context(entry)
                self._announce_ready(address)
                self.ready.set_result(address)
                await asyncio.gather(self._run_ticks(), self._reloader.run())
        finally:
            self._is_up = False
            sharing.close()
            await self._report_health()
            self._streams.drain()
            self._handlers.launches.drain()
            await asyncio.gather(*(each.stop() for each in (self._serving, self._probes) if each))
            self._blocks.stop()
            await asyncio.gather(self._monitor.stop(), self._pool.stop())

    def _check_before_indexing(self) -> None:
        """Check the TLS files and the addresses now, because indexing can take hours."""
        options = self._options
        if options.listening.tls:
            options.listening.tls.for_grpc()
        asked = [options.listening.address, options.health]
        asked += [] if options.monitor_is_default else [options.monitor]
        # The addresses are all reserved at once, which also catches one that is given twice.
        with contextlib.ExitStack() as held:
            for address in filter(None, asked):
                held.enter_context(reserved(address, shared=False))

    def reload(self) -> None:
        """Reload the tokens at once, and the datasets in the background."""
        self._reloader.request()

    def _on_new_tokens(self) -> None:
        self._streams.review()
        self._serving.pass_on_tokens()

    def _described(self, address: Address) -> RunningServer:
        keys, tls = self._options.keys, self._options.listening.tls
        return RunningServer(
            pid=os.getpid(),
            machine=this_machine(),
            host=address.host,
            port=address.port,
            is_secure=tls is not None,
            has_own_certificate=bool(keys and tls and tls.certificate != keys.certificate),
            keys=str(keys.folder.resolve()) if keys else "",
        )

    async def _start_probes(self) -> None:
        if self._probes and self._options.health:
            with reserved(self._options.health, shared=False):
                log.info("health check on %s", await self._probes.start_for_probes())

    async def _start_monitor(self) -> None:
        options = self._options
        if options.monitor is None:
            return
        try:
            tls = options.listening.tls
            address = await self._monitor.start(options.monitor, tls.for_http() if tls else None)
            log.info("status page on %s://%s/", "https" if tls else "http", address)
        except SetupError as error:
            if not options.monitor_is_default:
                raise
            log.warning("%s; choose another address with --monitor", error)

    async def _report_health(self) -> None:
        is_serving = self._is_up and not self._pool.problem and bool(self._serving.loads)
        # This flag stays set, so that a reload which adds a dataset does not take the server out
        # of service.
        is_waiting = self._catalog.awaited or self._catalog.unchecked
        self._had_all_datasets |= self._is_up and not is_waiting
        health = {"": is_serving, SERVICE: is_serving}
        health[ALL_DATASETS] = is_serving and self._had_all_datasets
        if health != self._reported:
            self._reported = health
            await self._serving.report(health)
            if self._probes:
                await self._probes.report(health)

    async def load(self) -> None:
        """Load or reload the datasets, and clean the state folder once they are open."""
        async with self._loading:
            if self._cleaning:
                self._cleaning.cancel()
            await self._options.data.load(self._catalog, self._on_change)
            self._cleaning = asyncio.create_task(self._clean())
            if not self._options.data.is_opening:
                await self._cleaning

    async def _clean(self) -> None:
        """Clean the state folder once the datasets are open and have claimed their entries.

        The wait has a time limit, because a dataset may never finish opening.
        """
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._options.data.failures(), _SECONDS_BEFORE_CLEANING)
        await in_thread(self._options.state.clean)
        await in_thread(self._catalog.earlier.snapshots.keep_within_budget)

    async def run_until_ready(self) -> tuple["asyncio.Task[None]", Address]:
        """Start the server, and return its asyncio task and its address once it is ready.

        Cancel the task to stop the server. Any error that prevents the start is raised here.
        """
        running = asyncio.create_task(self.run())
        try:
            await asyncio.wait([running, self.ready], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            running.cancel()
            await asyncio.wait([running])
            raise
        if running.done():
            running.result()
        return running, self.ready.result()

    def _on_change(self, names: Iterable[str]) -> None:
        self._streams.review()
        if self._announced is not None:
            for line in self._new_summaries(self._announced, names):
                log.info("serving %s", line)

    def _new_summaries(self, announced: dict[str, str], names: Iterable[str]) -> list[str]:
        """Return the summaries of these datasets that differ from `announced`, and update it."""
        lines = []
        for name in names:
            before = announced.pop(name, None)
            if name in self._catalog.datasets:
                note = " (only to jobs that have begun)" if name in self._catalog.problems else ""
                announced[name] = summary(self._catalog.datasets[name]) + note
                lines += [announced[name]] if announced[name] != before else []
        return lines

    def _announce_ready(self, address: Address) -> None:
        self._announced = {}
        # The only dataset may be indexing again, after the check of its files found a change.
        lines = self._new_summaries(self._announced, self._catalog.datasets)
        *others, last = lines or ["no dataset yet"]
        for line in others:
            log.info("serving %s", line)
        for name, problem in self._catalog.problems.items():
            if problem == INDEXING:
                log.info("%s is still being indexed", name)
        if self._serving.size > 1:
            log.info("%d serving processes share the port", self._serving.size)
        log.info(
            "ready on %s with %d workers (%s), serving %s",
            address,
            self._pool.size,
            instruction_set(),
            last,
        )

    async def _run_ticks(self) -> None:
        """Run the periodic housekeeping of every component, until cancelled."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._pool.tick()
            self._scheduler.tick()
            self._serving.tick()
            self._streams.balancer.tick()
            if self._pool.problem:
                self._streams.review()
            await self._report_health()
            self._monitor.status.tick()


async def serve(options: Options) -> None:
    """Run a server until SIGINT or SIGTERM, and reload it on SIGHUP.

    Raise SetupError if the installed code changes while the server runs.
    """
    server = Server(options)
    running = asyncio.create_task(server.run())
    loop = asyncio.get_running_loop()
    failure = ""

    def stop() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, log.info, "still stopping")
        running.cancel()

    def stop_if_installation_changed() -> None:
        nonlocal failure
        if not running.cancelling() and (failure := version_guard.stop_reason()):
            stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    loop.add_signal_handler(signal.SIGHUP, server.reload)
    loop.add_signal_handler(version_guard.STOP_SIGNAL, stop_if_installation_changed)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    finally:
        for helper in multiprocessing.active_children():  # These may still be indexing.
            helper.kill()
    if failure:
        raise SetupError(failure)
    log.info("stopped")
