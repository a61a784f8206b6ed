"""The address that the server listens on."""

import ipaddress
import os
import socket
from dataclasses import dataclass

import grpc

from batchwire_server.errors import SetupError


@dataclass(frozen=True)
class Address:
    host: str
    """Or a Unix socket's path."""
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:") and text != "unix:":
            return cls(text.removeprefix("unix:"), None)
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise SetupError(f"expected HOST:PORT or unix:PATH, got {text!r}")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        if self.port is None or self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def _check_free(address: Address) -> None:
    """gRPC gives no reason when it cannot bind, and would take over a live server's Unix socket."""
    if address.port is None:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address.host) == 0:
                raise OSError("Address already in use")
    else:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        socket.create_server((address.host, address.port), family=family).close()


def _bind_socket_file(server: grpc.aio.Server, address: Address, for_everyone: bool) -> None:
    usual = os.umask(0o077)  # so that it is never open to others, not even for a moment
    try:
        server.add_insecure_port(str(address))
    finally:
        os.umask(usual)
    os.chmod(address.host, 0o666 if for_everyone else 0o600)


def listen(
    server: grpc.aio.Server,
    address: Address,
    credentials: grpc.ServerCredentials | None,
    for_everyone: bool,
) -> Address:
    """Bind, and give the address with the port that was chosen.

    A Unix socket is for the server's user alone, unless it is `for_everyone`.
    """
    try:
        _check_free(address)
        if address.port is None:
            _bind_socket_file(server, address, for_everyone)
            return address
        if credentials is None:
            port = server.add_insecure_port(str(address))
        else:
            port = server.add_secure_port(str(address), credentials)
    except (OSError, RuntimeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        reason = reason.replace("Address already in use", "address in use")
        raise SetupError(f"cannot listen on {address}: {reason}") from None
    return Address(address.host, port)
