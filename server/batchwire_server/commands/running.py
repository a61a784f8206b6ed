"""A note in the state folder by which `url` and `reload` find the servers that are running."""

import contextlib
import logging
import os
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

import msgspec

from batchwire_server.state import locks

log = logging.getLogger(__name__)


class Running(msgspec.Struct, frozen=True):
    pid: int
    machine: str
    """Where that pid means something. The folder may be shared by machines and containers."""
    host: str
    port: int | None
    is_secure: bool
    has_own_certificate: bool
    keys: str
    """The folder, if it is secure."""


def this_machine() -> str:
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {os.readlink(namespace) if namespace.is_symlink() else ''}"


@contextlib.contextmanager
def announced(state: Path, server: Running) -> Iterator[None]:
    """The note counts only while it is locked, so a killed server leaves nothing that misleads."""
    path = state / "running" / f"{uuid.uuid4().hex}.json"
    with contextlib.ExitStack() as held:
        try:
            draft = path.with_suffix(".part")
            descriptor = locks.open_or_create(draft)
            held.callback(os.close, descriptor)
            held.callback(draft.unlink, missing_ok=True)
            locks.try_lock(descriptor)
            os.write(descriptor, msgspec.json.encode(server))
            draft.rename(path)
            held.callback(path.unlink, missing_ok=True)
            running_here(state)  # which clears away the notes of killed servers
        except OSError as error:
            log.warning("`url` and `reload` will not find this server: %s", error)
        yield


def running_here(state: Path) -> list[Running]:
    found = []
    for path in sorted(state.glob("running/*.json")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            server = msgspec.json.decode(path.read_bytes(), type=Running)
            with locks.abandoned(path) as is_abandoned:
                if is_abandoned:
                    path.unlink()
                elif server.machine == this_machine():
                    found.append(server)
    return found
