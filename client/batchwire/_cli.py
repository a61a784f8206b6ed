"""The `batchwire` command."""

import argparse
import logging
import sys

from batchwire._connection import Connection
from batchwire._datasets import datasets, describe, select
from batchwire._errors import Error
from batchwire._text import printable

_CLASSES_SHOWN = 10


def _print_table(rows: list[list[str]], indent: str = "") -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def _list(arguments: argparse.Namespace) -> None:
    rows = [
        [dataset.name, dataset.format, split, f"{samples:,}"]
        for dataset in datasets(arguments.url, timeout=arguments.timeout)
        for split, samples in dataset.splits.items()
    ]
    _print_table([["DATASET", "FORMAT", "SPLIT", "SAMPLES"], *rows])


def _describe(arguments: argparse.Namespace) -> None:
    splits: list[str | None] = [arguments.split]
    if arguments.split is None:
        for summary in datasets(arguments.url, timeout=arguments.timeout):
            if summary.name == arguments.dataset and summary.splits:
                splits = list(summary.splits)
    connection = Connection(arguments.url, arguments.timeout)
    for split in splits:
        dataset = describe(connection, select(arguments.dataset, split, None))
        print(printable(f"{dataset.name}/{dataset.split}"))
        rows = [
            ["format", dataset.format],
            ["samples", f"{len(dataset):,}"],
            ["fingerprint", dataset.fingerprint],
            *([f"field {name}", str(field)] for name, field in dataset.fields.items()),
        ]
        shown = dataset.classes if arguments.classes else dataset.classes[:_CLASSES_SHOWN]
        rows += [[f"class {label}", name] for label, name in enumerate(shown)]
        if len(shown) < len(dataset.classes):
            rows.append(["...", f"{len(dataset.classes):,} classes; --classes lists them all"])
        _print_table(rows, indent="  ")


def _parser() -> argparse.ArgumentParser:
    server = argparse.ArgumentParser(add_help=False)
    server.add_argument("url", metavar="URL", help="host:port or unix:PATH")
    server.add_argument(
        "--timeout", type=float, default=3, help="seconds to wait for a server (default: 3)"
    )
    parser = argparse.ArgumentParser(prog="batchwire", description="Talk to a batchwire server.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("ls", parents=[server], help="list datasets and splits")
    command.set_defaults(run=_list)

    command = commands.add_parser("describe", parents=[server], help="show fields and classes")
    command.add_argument("dataset", metavar="DATASET")
    command.add_argument("--split", help="only this split")
    command.add_argument("--classes", action="store_true", help="list every class")
    command.set_defaults(run=_describe)
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    logging.basicConfig(level=logging.ERROR)
    try:
        arguments.run(arguments)
    except (Error, ValueError) as error:
        sys.exit(f"batchwire: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
