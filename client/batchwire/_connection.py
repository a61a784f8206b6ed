"""Reaching a server: addresses, channels, retries, and turning gRPC's errors into ours."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from batchwire import _checks as check
from batchwire._errors import DataError, Error, RequestError, UnavailableError
from batchwire._text import printable

DEFAULT_PORT = 50051
_HOST_AND_PORT = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?")
_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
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
    if error.code() in _PASSING:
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
    """The way to a server. It holds no socket itself."""

    def __init__(self, url: str, timeout: float) -> None:
        self._addresses = parse_addresses(url)
        self._timeout = check.positive("timeout", timeout)
        self._current = 0

    @property
    def address(self) -> str:
        return self._addresses[self._current]

    def open_channel(self) -> grpc.Channel:
        """A channel of its own, which shares neither a socket nor a back-off with another."""
        patience_ms = int(1000 * min(10, max(0.5, self._timeout / 4)))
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
        return grpc.insecure_channel(self.address, list(options.items()))

    def retry(self, attempt: Callable[[], Result]) -> Result:
        """Repeat `attempt` while it is interrupted, for at most the timeout."""
        deadline = None
        began = time.monotonic()
        for pause in _pauses():
            try:
                return attempt()
            except Interrupted as cause:
                if deadline is None:
                    deadline = time.monotonic() + self._timeout
                    log.warning("no answer from %s; trying for %g s", self.address, self._timeout)
                if time.monotonic() >= deadline:
                    raise UnavailableError(
                        f"no batchwire server answered at {', '.join(self._addresses)} in "
                        f"{time.monotonic() - began:.1f} s: {cause}"
                    ) from None
                self._current = (self._current + 1) % len(self._addresses)
                time.sleep(max(0, min(pause, deadline - time.monotonic())))
        raise AssertionError("the pauses never end")

    def call(self, ask: Callable[[grpc.Channel], Result]) -> Result:
        """Make a short call on a channel that is closed afterwards."""

        def attempt() -> Result:
            with self.open_channel() as channel:
                try:
                    return ask(channel)
                except grpc.RpcError as error:
                    raise translate(error, self.address) from None

        return self.retry(attempt)


def _pauses() -> Iterator[float]:
    yield from (0, 0.02, 0.05, 0.1, 0.2)
    while True:
        yield 0.5
