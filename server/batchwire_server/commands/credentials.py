"""`batchwire-server url` and `batchwire-server token`."""

import argparse
import os
import socket
from urllib.parse import quote

from batchwire._core.addresses import DEFAULT_PORT, SCHEME
from batchwire_server.commands import arguments as shared
from batchwire_server.errors import SetupError
from batchwire_server.service.keys import DEFAULT_TOKEN


def define_url(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_print_url)
    shared.add_keys(parser)
    port = os.environ.get("BATCHWIRE_PORT") or DEFAULT_PORT
    parser.add_argument(
        "--host",
        default=f"{socket.gethostname()}:{port}",
        metavar="HOST:PORT",
        help="how trainers reach the server; commas list replicas (default: %(default)s)",
    )
    parser.add_argument("--token", default=DEFAULT_TOKEN, metavar="NAME", help="a named token")


def _print_url(arguments: argparse.Namespace) -> None:
    keys = shared.keys(arguments)
    trust = "" if arguments.certificate else f"?pin={keys.pin()}"
    print(f"{SCHEME}{quote(keys.token(arguments.token).secret, safe='')}@{arguments.host}{trust}")


def define_token(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_change_tokens)
    parser.add_argument("action", choices=["add", "revoke", "list"])
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.add_argument(
        "--datasets", nargs="+", metavar="DATASET", help="limit a new token to these"
    )
    shared.add_keys(parser)


def _change_tokens(arguments: argparse.Namespace) -> None:
    keys = shared.keys(arguments)
    if arguments.action == "list":
        for name, token in keys.tokens().items():
            print(
                f"{name}: {'everything' if token.datasets is None else ', '.join(token.datasets)}"
            )
        return
    if not arguments.name or not arguments.name.isprintable():
        raise SetupError(f"token {arguments.action} needs a name")
    if arguments.action == "add":
        keys.add_token(arguments.name, arguments.datasets)
    else:
        keys.revoke_token(arguments.name)
    print("This takes effect when the server gets SIGHUP.")
