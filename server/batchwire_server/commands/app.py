"""Starting, running, reloading and stopping the server."""

import asyncio
import contextlib
import gc
import logging
import multiprocessing
import signal
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from batchwire_server.catalog.loading import DataRoot, NamedPaths
from batchwire_server.catalog.served import Catalog
from batchwire_server.catalog.splits import summary
from batchwire_server.core.limits import MAX_REQUEST_BYTES, MAX_STREAMS
from batchwire_server.core.threads import in_thread
from batchwire_server.engine.memory.cache import SampleCache
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.engine.memory.store import Store
from batchwire_server.engine.pool import TICK_SECONDS, InlinePool, Pool, ProcessPool
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.errors import SetupError
from batchwire_server.kernels.library import instruction_set
from batchwire_server.monitor.web import Monitor
from batchwire_server.service.access import Access, Tls
from batchwire_server.service.handlers import SERVICE, Handlers
from batchwire_server.service.keys import Keys
from batchwire_server.service.listener import Address, listen
from batchwire_server.service.own_user import OwnUser, OwnUserInterceptor
from batchwire_server.service.streaming import WireBudget
from batchwire_server.state import State

_DRAIN_SECONDS = 3
_WIRE_SHARE = 8  # an eighth of the budget is for gRPC's own buffers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    data: NamedPaths | DataRoot
    state: State
    address: Address
    monitor: Address | None
    monitor_is_default: bool
    health: Address | None
    """A plain listener with nothing but the health check, for probes that cannot do TLS."""
    keys: Keys | None
    tls: Tls | None
    own_user_only: bool
    """Neither --secure nor --insecure is in force."""
    workers: int
    memory: int
    caches: SampleCache
    sample_timeout: float
    peer_timeout: float
    timers: bool


def _grpc_server(peer_timeout: float, *guards: grpc.aio.ServerInterceptor) -> grpc.aio.Server:
    half_ms = int(500 * peer_timeout)
    options = {
        "grpc.so_reuseport": 0,  # or a second server would silently take half of the trainers
        "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
        "grpc.keepalive_time_ms": half_ms,
        "grpc.keepalive_timeout_ms": half_ms,
        "grpc.http2.ping_timeout_ms": half_ms,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.http2.min_ping_interval_without_data_ms": 100,
        "grpc.http2.max_ping_strikes": 0,
    }
    return grpc.aio.server(
        options=list(options.items()),
        interceptors=guards,
        maximum_concurrent_rpcs=2 * MAX_STREAMS,
    )


class Server:
    def __init__(self, options: Options) -> None:
        self._options = options
        wire_bytes = options.memory // _WIRE_SHARE
        objects, store = SharedObjects(), Store(options.memory - wire_bytes)
        self._pool: Pool = (
            ProcessPool(options.workers, objects, store, options.sample_timeout)
            if options.workers
            else InlinePool(objects, store)
        )
        shares = options.caches.memory_budget > 0
        self._scheduler = Scheduler(self._pool, store, shares, asyncio.get_running_loop())
        self._catalog = Catalog(objects, options.state)
        self._access = Access(options.keys)
        uses_tcp = options.address.port is not None or options.monitor is not None
        self._own_user = OwnUser() if options.own_user_only and uses_tcp else None
        self._handlers = Handlers(
            self._catalog,
            self._scheduler,
            self._access,
            WireBudget(wire_bytes),
            options.timers,
            options.caches,
        )
        self._monitor = Monitor(
            self._catalog, self._scheduler, self._handlers, self._access, self._own_user
        )
        self._health = health.aio.HealthServicer()
        self._started: list[grpc.aio.Server] = []
        self._reload_wanted = asyncio.Event()
        self._announced: dict[str, str] | None = None
        """What the log has said of each dataset; None until the server is ready."""

    async def run(self) -> None:
        """Until it is cancelled."""
        options = self._options
        credentials = options.tls.for_grpc() if options.tls else None
        try:
            await self._report_health(health_pb2.HealthCheckResponse.NOT_SERVING)
            if options.health:
                await self._start_probes(options.health)
            await asyncio.gather(self._load(), self._pool.start(self._scheduler.dispatch))
            address = await self._start_service(credentials)
            await self._start_monitor()
            await self._report_health(health_pb2.HealthCheckResponse.SERVING)
            if options.tls:
                log.info("TLS and a token are required; `batchwire-server url` prints the URL")
            elif not address.is_local:
                log.warning("anyone who can reach this server can read its data")
            self._announce_ready(address)
            await asyncio.gather(self._keep_time(), self._reload_on_request())
        finally:
            await self._health.enter_graceful_shutdown()
            self._handlers.drain()
            await asyncio.gather(*(each.stop(_DRAIN_SECONDS) for each in self._started))
            await asyncio.gather(self._monitor.stop(), self._pool.stop())

    def reload(self) -> None:
        """Tokens come first and by themselves: no slow or broken dataset may delay a revocation."""
        try:
            self._access.reload()
            self._handlers.review_streams()
        except SetupError as error:
            log.error("the tokens stay as they were: %s", error)
        self._reload_wanted.set()

    async def _start_probes(self, address: Address) -> None:
        server = _grpc_server(self._options.peer_timeout)
        address = listen(server, address, None, for_everyone=True)
        await self._start(server)
        log.info("health check on %s", address)

    async def _start_service(self, credentials: grpc.ServerCredentials | None) -> Address:
        options = self._options
        guards: list[grpc.aio.ServerInterceptor] = [] if self._access.is_open else [self._access]
        by_user = None
        if self._own_user and options.address.port is not None:  # a Unix socket has its mode
            by_user = OwnUserInterceptor(self._own_user)
            guards.append(by_user)
        server = _grpc_server(options.peer_timeout, *guards)
        server.add_generic_rpc_handlers([self._handlers.for_grpc()])
        services = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server)
        address = listen(server, options.address, credentials, not options.own_user_only)
        if by_user:
            by_user.listens_on(address)
        await self._start(server)
        return address

    async def _start(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        await server.start()
        self._started.append(server)

    async def _start_monitor(self) -> None:
        options = self._options
        if options.monitor is None:
            return
        try:
            address = await self._monitor.start(
                options.monitor, options.tls.for_http() if options.tls else None
            )
            log.info("status page on %s://%s/", "https" if options.tls else "http", address)
        except SetupError as error:
            if not options.monitor_is_default:
                raise
            log.warning("%s; choose another address with --monitor", error)

    async def _report_health(self, status: Any) -> None:
        for service in ("", SERVICE):
            await self._health.set(service, status)

    async def _load(self) -> None:
        await self._options.data.load(self._catalog, self._on_change)
        await in_thread(self._options.state.clean)

    def _on_change(self) -> None:
        self._handlers.review_streams()
        if self._announced is not None:
            for line in self._new_summaries():
                log.info("serving %s", line)

    def _new_summaries(self) -> list[str]:
        before = self._announced or {}
        self._announced = {name: summary(each) for name, each in self._catalog.datasets.items()}
        return [line for name, line in self._announced.items() if line != before.get(name)]

    def _announce_ready(self, address: Address) -> None:
        *others, last = self._new_summaries()
        for line in others:
            log.info("serving %s", line)
        log.info(
            "ready on %s with %d workers (%s), serving %s",
            address,
            self._pool.size,
            instruction_set(),
            last,
        )

    async def _reload_on_request(self) -> None:
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            gc.collect()  # ended streams may still hold room in the state folder
            try:
                await self._load()
                log.info("reloaded")
            except Exception as error:
                unexpected = not isinstance(error, SetupError)
                log.error("the datasets were not reloaded: %s", error, exc_info=unexpected)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._pool.tick()
            self._scheduler.tick()
            self._monitor.status.tick()


async def serve(options: Options) -> None:
    """Run until SIGINT or SIGTERM."""
    server = Server(options)
    running = asyncio.create_task(server.run())
    loop = asyncio.get_running_loop()

    def stop() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, log.info, "still stopping")
        running.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    loop.add_signal_handler(signal.SIGHUP, server.reload)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    finally:
        for helper in multiprocessing.active_children():  # still indexing
            helper.kill()
    log.info("stopped")
