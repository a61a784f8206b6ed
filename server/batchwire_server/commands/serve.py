"""`batchwire-server serve`: parse and check the server's options, and run it.

The server itself is in `server_app.py`. Private servers reuse this parser through
`private_options`.
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import uvloop

from batchwire_server.catalog.catalog_loader import CatalogLoader, DataRoot, NamedPaths
from batchwire_server.commands import shared_arguments
from batchwire_server.commands.server_app import Options, serve
from batchwire_server.engine.cache.sample_cache import SampleCache
from batchwire_server.errors import SetupError
from batchwire_server.runtime.processes import version_guard
from batchwire_server.runtime.processes.resources import (
    default_budget,
    default_serving_processes,
    default_workers,
)
from batchwire_server.runtime.user_code import inline_mode
from batchwire_server.service.auth.access import Tls
from batchwire_server.service.rpc.grpc_server import Listening
from batchwire_server.service.rpc.listener import Address
from batchwire_server.state import State
from batchwire_server.storage import mmap_policy

_MAX_WORKERS, _MAX_SERVING_PROCESSES = 1024, 64
_MIN_MEMORY = 16 << 20
_MONITOR_PORT_STEP = 1000


def define(parser: argparse.ArgumentParser) -> None:
    """Define the `serve` subcommand."""
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="data, its URL, or a .toml configuration")
    add(
        "--root",
        type=Path,
        metavar="DIR",
        help="serve the datasets in this folder, instead of PATH",
    )
    shared_arguments.add_config(parser)
    shared_arguments.add_keys(parser)
    shared_arguments.add_state_use(parser)

    add = parser.add_argument_group("network").add_argument
    add(
        "--listen",
        type=shared_arguments.address,
        default="127.0.0.1:50051",
        metavar="ADDRESS",
        help="HOST:PORT or unix:PATH; port 0 picks a free one (default: %(default)s)",
    )
    add(
        "--monitor",
        metavar="HOST:PORT",
        help="the address of the status page and /metrics, or 'off' (default: the port of "
        "--listen plus 1000)",
    )
    add(
        "--health",
        type=shared_arguments.address,
        metavar="ADDRESS",
        help="also answer gRPC health checks at this address, without TLS",
    )
    add("--key", type=Path, metavar="FILE", help="the private key of --certificate")
    add("--client-ca", type=Path, metavar="FILE", help="require client certificates from this CA")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--secure",
        action="store_true",
        help="use TLS and tokens even on loopback, and admit any user who has a token",
    )
    add(
        "--insecure",
        action="store_true",
        help="admit everyone without TLS or tokens, even beyond loopback",
    )

    add = parser.add_argument_group("resources").add_argument
    add(
        "--workers",
        type=shared_arguments.count_from(0, _MAX_WORKERS),
        metavar="N",
        help="the number of worker processes; with 0 the main process does the work, which suits "
        "a debugger (default: the CPU quota)",
    )
    add(
        "--serving-processes",
        type=shared_arguments.count_from(1, _MAX_SERVING_PROCESSES),
        metavar="N",
        help="the number of processes that hold connections and send batches (default: one for "
        "every 4 CPUs, or one in all below 8 CPUs)",
    )
    add(
        "--memory",
        type=shared_arguments.size,
        metavar="SIZE",
        help="memory for batch buffers, such as 2G (default: a quarter of the memory limit)",
    )
    add(
        "--cache",
        type=shared_arguments.size,
        metavar="SIZE",
        help="memory for caching decoded samples; 0 turns off all reuse (default: a quarter of "
        "the memory limit)",
    )
    add("--disk-cache", type=Path, metavar="DIR", help="also cache decoded samples in this folder")
    add(
        "--disk-cache-size",
        type=shared_arguments.size,
        metavar="SIZE",
        help="the size limit of --disk-cache",
    )
    add(
        "--sample-timeout",
        type=shared_arguments.seconds,
        default=60,
        metavar="SECONDS",
        help="end a worker that spends longer than this on one sample (default: %(default)s)",
    )
    add(
        "--peer-timeout",
        type=shared_arguments.seconds,
        default=30,
        metavar="SECONDS",
        help="disconnect a trainer that answers no ping for this long (default: %(default)s)",
    )
    add("--log-format", choices=["text", "json"], default="text")
    add("--no-timers", action="store_true", help="do not time the workers' stages")


def _monitor(arguments: argparse.Namespace) -> Address | None:
    """Return the address of the status page, or None if there is to be none."""
    host, port = arguments.listen.host, arguments.listen.port
    if arguments.monitor is None:
        has_room = port and port + _MONITOR_PORT_STEP < 65536
        return Address(host, port + _MONITOR_PORT_STEP) if has_room else None
    address = None if arguments.monitor == "off" else Address.parse(arguments.monitor)
    if address and address.port is None:
        raise SetupError("--monitor must be HOST:PORT or off")
    return address


def _is_secure(arguments: argparse.Namespace, monitor: Address | None) -> bool:
    """Return whether the server needs TLS and tokens. Raise SetupError if the options conflict.

    A server that listens beyond loopback is secure, unless --insecure is given.
    """
    if bool(arguments.certificate) != bool(arguments.key):
        raise SetupError("give --certificate together with --key")
    asked = arguments.secure or arguments.certificate or arguments.client_ca
    if asked and (arguments.insecure or arguments.listen.port is None):
        raise SetupError("TLS cannot be combined with --insecure or a Unix socket")
    if not (
        asked
        or arguments.insecure
        or (monitor or arguments.listen).is_local
        or not arguments.listen.is_local
    ):
        raise SetupError("--monitor beyond loopback needs --secure")
    return bool(asked or not (arguments.listen.is_local or arguments.insecure))


def _data(arguments: argparse.Namespace, state: State, is_private: bool) -> CatalogLoader:
    if bool(arguments.paths) == bool(arguments.root):
        raise SetupError("give one or more paths, or --root")
    if arguments.paths:
        return NamedPaths(
            lambda: shared_arguments.datasets(arguments, arguments.paths), state, is_private
        )
    if arguments.config:
        raise SetupError("--config goes with one path, and not with --root")
    if re.match(r"[a-z0-9]+:/", str(arguments.root)) and not arguments.root.exists():
        raise SetupError("--root takes a local folder. Give a URL as a path, or in a .toml file.")
    # In a Docker container the folder is always /data. BATCHWIRE_DATA holds its path on the host.
    name = Path(os.environ.get("BATCHWIRE_DATA", "")).name or arguments.root.resolve().name
    return DataRoot(arguments.root, name or "data", state)


def _caches(arguments: argparse.Namespace) -> SampleCache:
    budget = default_budget() if arguments.cache is None else arguments.cache
    if bool(arguments.disk_cache) != bool(arguments.disk_cache_size):
        raise SetupError("give --disk-cache together with --disk-cache-size")
    if arguments.disk_cache and not budget:
        raise SetupError("--cache 0 turns off all reuse, so it cannot go with --disk-cache")
    return SampleCache(budget, arguments.disk_cache_size or 0, arguments.disk_cache)


def _serving_processes(arguments: argparse.Namespace, workers: int) -> int:
    can_share = sys.platform == "linux" and arguments.listen.port is not None
    if arguments.serving_processes is None:
        return default_serving_processes(workers) if can_share else 1
    if arguments.serving_processes > 1 and not can_share:
        raise SetupError("--serving-processes above 1 needs Linux, and HOST:PORT for --listen")
    return int(arguments.serving_processes)


def options_from(arguments: argparse.Namespace, is_private: bool = False) -> Options:
    """Check the parsed arguments, fill in the defaults, and return the server's options."""
    memory = default_budget() if arguments.memory is None else arguments.memory
    if memory < _MIN_MEMORY:
        raise SetupError(f"--memory must be at least {_MIN_MEMORY >> 20}M")
    state = shared_arguments.state(arguments)
    data, monitor = _data(arguments, state, is_private), _monitor(arguments)
    keys = tls = None
    if _is_secure(arguments, monitor):
        keys = shared_arguments.keys(arguments)
        certificate, key = arguments.certificate or keys.certificate, arguments.key or keys.key
        tls = Tls(certificate, key, arguments.client_ca)
    workers = default_workers() if arguments.workers is None else arguments.workers
    return Options(
        data=data,
        state=state,
        listening=Listening(
            arguments.listen, arguments.peer_timeout, tls, not (tls or arguments.insecure)
        ),
        monitor=monitor,
        monitor_is_default=arguments.monitor is None,
        health=arguments.health,
        keys=keys,
        workers=workers,
        serving_processes=_serving_processes(arguments, workers),
        memory=memory,
        caches=_caches(arguments),
        sample_timeout=arguments.sample_timeout,
        timers=not arguments.no_timers,
        is_private=is_private,
    )


def private_options(paths: Sequence[str], *options: str) -> Options:
    """Return the options of a private server, which only this user's local programs can use.

    `options` are command-line options of `serve`, such as "--workers=2".
    """
    parser = argparse.ArgumentParser(prog="batchwire-server serve", exit_on_error=False)
    define(parser)
    try:
        arguments = parser.parse_args(["--monitor=off", *options, "--", *paths])
    except argparse.ArgumentError as error:
        raise SetupError(str(error)) from None
    return options_from(arguments, is_private=True)


def set_up_process(options: Options) -> None:
    """Make the process-wide settings for a process that does nothing but run the server."""
    version_guard.record()
    if options.workers:
        mmap_policy.forbid()
    else:  # Without workers, this process computes the samples itself.
        inline_mode.turn_on()


def _run(arguments: argparse.Namespace) -> None:
    options = options_from(arguments)
    set_up_process(options)
    uvloop.run(serve(options))
