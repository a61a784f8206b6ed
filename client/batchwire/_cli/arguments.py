"""The command-line arguments that several subcommands share, for the server and for the job."""

import argparse
import json
from typing import Any

from batchwire._shared.local_server import local_config
from batchwire.transforms._parser import parse_pipeline


def _config(text: str) -> dict[str, Any]:
    try:
        return local_config.from_text(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_server(parser: argparse.ArgumentParser, timeout: float = 3) -> None:
    """Add the arguments that say how to reach the server. `timeout` is the default, in seconds."""
    parser.add_argument("url", nargs="?", metavar="URL", help="default: $BATCHWIRE_URL")
    parser.add_argument(
        "--config", type=_config, metavar="JSON", help="for local:PATH, the dataset's keys"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=timeout,
        help="seconds to wait for a server (default: %(default)s)",
    )


def add_job(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that describe a job, such as its dataset, transforms and seed."""
    add = parser.add_argument
    add("dataset", metavar="DATASET")
    add("--split")
    add("--batch-size", type=int, default=32, metavar="B", help="default: 32")
    add("--transforms", default="", help='such as "Resize(256), CenterCrop(224)"')
    add("--options", default="{}", metavar="JSON", help="the format's options")
    add("--where", metavar="CONDITION", help='such as "width >= 512"')
    add("--seed", type=int, default=0)
    add("--shuffle", action=argparse.BooleanOptionalAction)
    add(
        "--shuffle-blocks",
        dest="shuffle",
        action="store_const",
        const="blocks",
        help='as shuffle="blocks"',
    )
    add("--shuffle-window", type=int, metavar="SAMPLES", help="goes with --shuffle-blocks")


def loader_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the Loader's keyword arguments for what `add_server` and `add_job` have parsed."""
    try:
        options = json.loads(arguments.options)
    except ValueError as error:
        raise ValueError(f"--options must be a JSON object: {error}") from None
    plain = ("url", "config", "dataset", "split", "batch_size", "seed", "shuffle", "timeout")
    return {
        **{name: getattr(arguments, name) for name in plain},
        "transforms": parse_pipeline(arguments.transforms),
        "options": options,
        "where": arguments.where,
        "shuffle_window": arguments.shuffle_window,
    }
