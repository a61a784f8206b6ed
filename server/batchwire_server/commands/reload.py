"""`batchwire-server reload`."""

import argparse
import os
import signal

from batchwire_server.commands import arguments as shared
from batchwire_server.commands.running import running_here
from batchwire_server.errors import SetupError
from batchwire_server.service.listener import Address


def define(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    shared.add_state(parser)


def _run(arguments: argparse.Namespace) -> None:
    servers = running_here(arguments.state)
    if not servers:
        raise SetupError(
            f"no server of this machine and user runs with the state folder {arguments.state}"
        )
    for server in servers:
        os.kill(server.pid, signal.SIGHUP)
        print(f"the server on {Address(server.host, server.port)} is reloading; see its log")
