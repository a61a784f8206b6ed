"""Starting, running, reloading and stopping the server."""

import asyncio
import contextlib
import logging
import multiprocessing
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from batchwire_server import config
from batchwire_server.catalog import Catalog
from batchwire_server.engine.pool import TICK_SECONDS, InlinePool, Pool, ProcessPool
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.engine.shelf import Shelf
from batchwire_server.engine.store import Store
from batchwire_server.errors import SetupError
from batchwire_server.limits import MAX_REQUEST_BYTES, MAX_STREAMS
from batchwire_server.service.handlers import SERVICE, Handlers
from batchwire_server.service.listener import Address, listen
from batchwire_server.service.streaming import WireBudget
from batchwire_server.state import State
from batchwire_server.threads import in_thread

_DRAIN_SECONDS = 3
_WIRE_SHARE = 8  # an eighth of the budget is for gRPC's own buffers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    paths: Sequence[Path]
    address: Address
    workers: int
    memory: int
    state: State
    sample_timeout: float
    peer_timeout: float


def _grpc_server(peer_timeout: float) -> grpc.aio.Server:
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
    return grpc.aio.server(options=list(options.items()), maximum_concurrent_rpcs=2 * MAX_STREAMS)


class Server:
    def __init__(self, options: Options) -> None:
        self._options = options
        wire_bytes = options.memory // _WIRE_SHARE
        shelf, store = Shelf(), Store(options.memory - wire_bytes)
        self._pool: Pool = (
            ProcessPool(options.workers, shelf, store, options.sample_timeout)
            if options.workers
            else InlinePool(shelf, store)
        )
        self._scheduler = Scheduler(self._pool, store)
        self._catalog = Catalog(shelf, options.state)
        self._handlers = Handlers(self._catalog, self._scheduler, WireBudget(wire_bytes))
        self._health = health.aio.HealthServicer()
        self._grpc = _grpc_server(options.peer_timeout)
        self.reload_wanted = asyncio.Event()

    async def run(self) -> None:
        """Until it is cancelled."""
        self._grpc.add_generic_rpc_handlers([self._handlers.for_grpc()])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        services = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, self._grpc)
        try:
            await asyncio.gather(self._load(), self._pool.start(self._scheduler.dispatch))
            address = listen(self._grpc, self._options.address)
            await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
            await self._grpc.start()
            log.info("ready on %s with %d workers", address, self._pool.size)
            await asyncio.gather(self._keep_time(), self._reload_on_request())
        finally:
            await self._health.enter_graceful_shutdown()
            self._handlers.drain()
            await self._grpc.stop(_DRAIN_SECONDS)
            await self._pool.stop()

    async def _load(self) -> None:
        """Nothing changes unless every dataset opens."""
        datasets = await in_thread(config.load, self._options.paths)
        self._catalog.datasets = {
            name: await in_thread(self._catalog.prepare, each) for name, each in datasets.items()
        }
        self._handlers.review_streams()

    async def _reload_on_request(self) -> None:
        while await self.reload_wanted.wait():
            self.reload_wanted.clear()
            try:
                await self._load()
                log.info("reloaded")
            except Exception as error:
                unexpected = not isinstance(error, SetupError)
                log.error("not reloaded, so nothing has changed: %s", error, exc_info=unexpected)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._pool.tick()
            self._scheduler.tick()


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
    loop.add_signal_handler(signal.SIGHUP, server.reload_wanted.set)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    finally:
        for helper in multiprocessing.active_children():  # still indexing
            helper.kill()
    log.info("stopped")
