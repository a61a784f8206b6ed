"""Reaching a server: addresses, channels, retries, and turning gRPC's errors into ours."""

from __future__ import annotations

import itertools
import logging
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from batchwire import _checks as check
from batchwire._errors import DataError, Error, RequestError, UnavailableError
from batchwire._forks import claim_process
from batchwire._text import printable

DEFAULT_PORT = 50051
_HOST_AND_PORT = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?")
_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
_UNSPECIFIC = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
_ERRORS: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: RequestError,
    grpc.StatusCode.NOT_FOUND: RequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: RequestError,
    grpc.StatusCode.FAILED_PRECONDITION: DataError,
    grpc.StatusCode.DATA_LOSS: DataError,
}

log = logging.getLogger("batchwire")
Result = TypeVar("Result")


class Interrupted(Exception):
    """A server could not be reached, or went away. Asking again may work."""


def translate(error: grpc.RpcError, address: str) -> Exception:
    details = printable(error.details() or error.code().name)
    # gRPC words some broken connections as INTERNAL or UNKNOWN; our handlers' own faults differ.
    is_transport = error.code() in _UNSPECIFIC and not details.startswith("Unexpected")
    if error.code() in _PASSING or is_transport:
        return Interrupted(details)
    if error.code() in _ERRORS:
        return _ERRORS[error.code()](details)
    return Error(f"{address} answered {error.code().name}: {details}")


def parse_addresses(url: str) -> list[str]:
    if not isinstance(url, str):
        raise check.wrong("url", "text such as '127.0.0.1:50051'", url)
    addresses = []
    for part in map(str.strip, url.split(",")):
        match = _HOST_AND_PORT.fullmatch(part)
        if part.startswith("unix:") and part != "unix:":
            addresses.append(part)
        elif match and 0 < int(match[2] or DEFAULT_PORT) < 65536:
            addresses.append(f"{match[1]}:{match[2] or DEFAULT_PORT}")
        else:
            raise check.wrong("url", "host:port or unix:PATH", part)
    return addresses


class Connection:
    """The way to a server and its replicas. It holds no socket itself."""

    def __init__(self, url: str, timeout: float) -> None:
        self._addresses = parse_addresses(url)
        self.timeout = check.positive("timeout", timeout)

    def __str__(self) -> str:
        return ", ".join(self._addresses)

    def addresses(self) -> list[str]:
        return self._addresses

    def open_channel(self, address: str) -> grpc.Channel:
        """A channel of its own, which shares neither a socket nor a back-off with another."""
        claim_process()
        patience_ms = int(1000 * min(10, max(0.5, self.timeout / 4)))
        options: dict[str, Any] = {
            "grpc.use_local_subchannel_pool": 1,
            "grpc.enable_http_proxy": 0,
            "grpc.enable_retries": 0,
            "grpc.min_reconnect_backoff_ms": patience_ms,  # gRPC's name for the connect timeout
            "grpc.keepalive_time_ms": patience_ms,
            "grpc.keepalive_timeout_ms": patience_ms,
            "grpc.http2.ping_timeout_ms": patience_ms,
            "grpc.http2.max_pings_without_data": 0,
        }
        return grpc.insecure_channel(address, list(options.items()))

    def report(self, address: str, cause: Exception) -> None:
        several = len(self.addresses()) > 1
        outlook = "using the other replicas" if several else f"trying for {self.timeout:g} s"
        log.warning("cannot use %s (%s); %s", address, cause, outlook)

    def unavailable(self, waited: float, cause: Exception) -> UnavailableError:
        return UnavailableError(
            f"no batchwire server answered at {self} in {waited:.1f} s: {cause}"
        )

    def call(self, ask: Callable[[grpc.Channel], Result]) -> Result:
        """Make a short call to the first replica that answers it, trying for the timeout."""
        began = time.monotonic()
        for round_number in itertools.count():
            causes = []
            for address in self.addresses():
                with self.open_channel(address) as channel:
                    try:
                        return ask(channel)
                    except grpc.RpcError as error:
                        causes.append(translate(error, address))
            for cause in causes:
                if not isinstance(cause, Interrupted):
                    raise cause
            waited = time.monotonic() - began
            if waited >= self.timeout:
                break
            if not round_number:
                log.warning("no answer from %s; trying for %g s", self, self.timeout)
            time.sleep(min(pause_after(round_number), self.timeout - waited))
        raise self.unavailable(waited, causes[0])


def pause_after(failures: int) -> float:
    return (0, 0.05, 0.1, 0.2, 0.5)[min(failures, 4)]
