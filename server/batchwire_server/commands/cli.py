"""The `batchwire-server` command."""

import argparse
import sys

from batchwire._shared.message_text import printable
from batchwire._shared.system.broken_pipe import exit_after_broken_pipe
from batchwire._shared.system.installation import version
from batchwire_server.commands import (
    check,
    credentials,
    demo,
    health,
    inspect,
    prepare,
    reload,
    serve,
    serve_local,
)
from batchwire_server.discovery.refusals import Refusal
from batchwire_server.errors import SetupError
from batchwire_server.runtime.logs import start_logging
from batchwire_server.runtime.processes import version_guard

_COMMANDS = {
    "serve": (serve.define, "serve datasets"),
    "url": (credentials.define_url, "print the URL to give to trainers"),
    "token": (credentials.define_token, "add, revoke or list named tokens"),
    "reload": (reload.define, "make the running server load new datasets and tokens"),
    "inspect": (inspect.define, "show what would be served, and why"),
    "check": (check.define, "read every sample, and list the bad ones"),
    "prepare": (prepare.define, "do the one-time work on large data, in parts if you like"),
    "health": (health.define, "exit with status 0 if a server is serving"),
    "demo": (demo.define, "train a small model on generated images"),
}


def main() -> None:
    """Run the subcommand on the command line, and print a SetupError without a traceback."""
    parser = argparse.ArgumentParser(
        prog="batchwire-server", description="Serve batches to remote trainers."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (define, purpose) in _COMMANDS.items():
        define(commands.add_parser(name, help=purpose))
    serve_local.define(commands.add_parser("local"))  # Without a help text, it is not listed.
    arguments = parser.parse_args()
    version_guard.forget_inherited()
    start_logging(getattr(arguments, "log_format", "text"))
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except SetupError as error:
        lines = error.lines() if isinstance(error, Refusal) else [str(error)]
        sys.exit("batchwire-server: " + "\n".join(map(printable, lines)))
    except BrokenPipeError:
        exit_after_broken_pipe()
    except KeyboardInterrupt:
        sys.exit(130)
