"""Starting, running and stopping the server."""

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
from batchwire_server.engine.pool import InlinePool, Pool, ProcessPool
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.engine.shelf import Shelf
from batchwire_server.engine.store import Store
from batchwire_server.limits import MAX_REQUEST_BYTES
from batchwire_server.service.handlers import SERVICE, Handlers
from batchwire_server.service.listener import Address, listen
from batchwire_server.state import State
from batchwire_server.threads import in_thread

_TRIM_SECONDS = 5
_GRPC_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would silently take half of the trainers
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 100,
    "grpc.http2.max_ping_strikes": 0,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    paths: Sequence[Path]
    address: Address
    workers: int
    memory: int
    state: State


async def serve(options: Options) -> None:
    """Run until SIGINT or SIGTERM."""
    running = asyncio.create_task(_run(options))
    loop = asyncio.get_running_loop()

    def stop() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, log.info, "still stopping")
        running.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await running
    for helper in multiprocessing.active_children():  # still indexing
        helper.kill()
    log.info("stopped")


async def _run(options: Options) -> None:
    shelf, store = Shelf(), Store(options.memory)
    pool: Pool = (
        ProcessPool(options.workers, shelf, store) if options.workers else InlinePool(shelf, store)
    )
    scheduler = Scheduler(pool, store)
    catalog = Catalog(shelf, options.state)
    for dataset in (await in_thread(config.load, options.paths)).values():
        await in_thread(catalog.add, dataset)

    server = grpc.aio.server(options=list(_GRPC_OPTIONS.items()))
    server.add_generic_rpc_handlers([Handlers(catalog, scheduler).for_grpc()])
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    services = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(services, server)
    try:
        await pool.start(scheduler.dispatch)
        address = listen(server, options.address)
        await server.start()
        log.info("ready on %s with %d workers", address, pool.size)
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            store.trim()
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(grace=None)
        await pool.stop()
