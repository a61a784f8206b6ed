"""The `batchwire-server` command."""

import argparse
import re
import sys
from pathlib import Path

import uvloop

from batchwire._text import printable
from batchwire_server.check import check
from batchwire_server.demo import run_demo
from batchwire_server.engine.resources import default_workers, usable_memory
from batchwire_server.errors import SetupError
from batchwire_server.logs import start_logging
from batchwire_server.service.listener import Address
from batchwire_server.service.server import Options, serve
from batchwire_server.state import State, default_folder

_MOST_WORKERS = 1024
_LEAST_MEMORY = 16 << 20


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 512M or 8G, got {text!r}")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def _workers(text: str) -> int:
    if not text.isdecimal() or int(text) > _MOST_WORKERS:
        raise argparse.ArgumentTypeError(f"expected 0 to {_MOST_WORKERS}, got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text) or float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1 second, got {text!r}")
    return float(text)


def _serve(arguments: argparse.Namespace) -> None:
    memory = usable_memory() // 4 if arguments.memory is None else arguments.memory
    if memory < _LEAST_MEMORY:
        raise SetupError(f"--memory must be at least {_LEAST_MEMORY >> 20}M")
    options = Options(
        paths=arguments.paths,
        address=Address.parse(arguments.listen),
        workers=default_workers() if arguments.workers is None else arguments.workers,
        memory=memory,
        sample_timeout=arguments.sample_timeout,
        peer_timeout=arguments.peer_timeout,
        state=State(arguments.state, arguments.rebuild),
    )
    uvloop.run(serve(options))


def _check(arguments: argparse.Namespace) -> None:
    sys.exit(1 if check(arguments.paths, State(arguments.state, arguments.rebuild)) else 0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="batchwire-server", description="Serve batches to remote trainers."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    data = argparse.ArgumentParser(add_help=False)
    data.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="data, or a .toml configuration"
    )
    data.add_argument(
        "--state",
        type=Path,
        default=default_folder(),
        metavar="DIR",
        help="where indexes and statistics are kept (default: %(default)s)",
    )
    data.add_argument("--rebuild", action="store_true", help="compute them again")

    command = commands.add_parser("serve", parents=[data], help="serve datasets")
    command.add_argument(
        "--listen",
        default="127.0.0.1:50051",
        metavar="ADDRESS",
        help="HOST:PORT or unix:PATH; port 0 picks a free one (default: %(default)s)",
    )
    command.add_argument(
        "--workers",
        type=_workers,
        metavar="N",
        help="worker processes; 0 works inline, for a debugger (default: the CPU quota)",
    )
    command.add_argument(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="budget for buffers, such as 2G (default: a quarter of the memory limit)",
    )
    command.add_argument(
        "--sample-timeout",
        type=_seconds,
        default=60,
        metavar="SECONDS",
        help="a worker that spends longer on one sample is ended (default: %(default)s)",
    )
    command.add_argument(
        "--peer-timeout",
        type=_seconds,
        default=30,
        metavar="SECONDS",
        help="a trainer that answers no ping for so long is dropped (default: %(default)s)",
    )
    command.set_defaults(run=_serve)

    command = commands.add_parser("check", parents=[data], help="read every sample; list bad ones")
    command.set_defaults(run=_check)

    command = commands.add_parser("demo", help="train a small model on generated images")
    command.set_defaults(run=lambda arguments: run_demo())
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    start_logging()
    try:
        arguments.run(arguments)
    except SetupError as error:
        sys.exit(f"batchwire-server: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
