"""The one compatibility check between a client and a server.

The protocol only grows, so a server serves clients of any earlier version. The reverse is unsafe:
a server ignores request fields that it does not know, and would then send the wrong samples.
"""

from batchwire._shared.exceptions import DataError

PROTOCOL_VERSION = 6
"""Raise this when the client starts to rely on a new part of the protocol."""


def check_protocol_version(version: int, server: str = "the server") -> None:
    """Raise DataError if a server that reports this version is older than this client."""
    if version < PROTOCOL_VERSION:
        raise DataError(
            f"{server} runs an earlier release of batchwire than this client, which needs "
            f"protocol version {PROTOCOL_VERSION}. Upgrade the server."
        )
