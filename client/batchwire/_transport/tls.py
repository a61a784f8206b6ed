"""Trusting a server by its certificate's pin or by a CA, and saying why that failed."""

from __future__ import annotations

import contextlib
import hashlib
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

import grpc

from batchwire._core.errors import AccessError
from batchwire._transport.url import Url

_NOT_TLS = (
    "WRONG_VERSION_NUMBER",
    "RECORD_LAYER_FAILURE",
    "UNKNOWN_PROTOCOL",
    "PACKET_LENGTH_TOO_LONG",
)


def _read(path: str) -> bytes | None:
    try:
        return Path(path).expanduser().read_bytes() if path else None
    except OSError as error:
        raise AccessError(f"cannot read {path}, which the URL names: {error.strerror}") from None


@contextlib.contextmanager
def _handshake(url: Url, address: str, timeout: float) -> Iterator[ssl.SSLSocket]:
    """A connection that trusts anyone, and over which nothing is ever sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    host, _, port = address.rpartition(":")
    if _read(url.cert) and _read(url.key):
        try:
            context.load_cert_chain(Path(url.cert).expanduser(), Path(url.key).expanduser(), "")
        except ssl.SSLError:
            raise AccessError(
                f"{url.cert} and {url.key} are not a certificate and its key"
            ) from None
    try:
        with (
            socket.create_connection((host.strip("[]"), int(port)), timeout) as plain,
            context.wrap_socket(plain) as secured,
        ):
            yield secured
    except ssl.SSLError as error:
        if url.secure and error.reason in _NOT_TLS:
            raise AccessError(
                f"{address} does not use TLS, but the URL asks for it. Connect to it as plain "
                "host:port, or start the server with --secure."
            ) from None
        raise


def _pinned_certificate(url: Url, address: str, secured: ssl.SSLSocket) -> bytes:
    certificate = secured.getpeercert(binary_form=True) or b""
    found = hashlib.sha256(certificate).hexdigest()
    if found != url.pin:
        raise AccessError(
            f"the certificate of {address} does not match the URL's pin, so the token was not "
            f"sent. Its pin is {found}. Get the URL again with `batchwire-server url`."
        )
    return ssl.DER_cert_to_PEM_cert(certificate).encode()


def trusted_root(url: Url, address: str, timeout: float) -> bytes | None:
    """None means the usual public CAs. Raises OSError if the server cannot be reached."""
    if not url.pin:
        return _read(url.ca)
    with _handshake(url, address, timeout) as secured:
        return _pinned_certificate(url, address, secured)


def credentials(url: Url, root: bytes | None) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(root, _read(url.key), _read(url.cert))


def diagnose(url: Url, address: str, details: str) -> None:
    """Raise an AccessError if TLS is why gRPC could not connect: its own words do not say."""
    # One code covers all of these cases. Its words only spare a handshake that could tell nothing.
    is_silent = any(word in details.lower() for word in ("refused", "timed out", "timeout"))
    if is_silent or "failed to connect" not in details:
        return
    with contextlib.suppress(OSError), _handshake(url, address, 2) as secured:
        if not url.secure:
            raise AccessError(
                f"{address} uses TLS, but the URL is a plain one. Use the batchwire:// URL that "
                "`batchwire-server url` prints."
            )
        if url.pin:
            _pinned_certificate(url, address, secured)
        elif any(word in details.lower() for word in ("verif", "hostname", "peer name")):
            raise AccessError(f"the certificate of {address} is not trusted: {details}")
        # Twice, as a server that is just stopping hangs up too.
        if _hangs_up(secured):
            with _handshake(url, address, 2) as again:
                if _hangs_up(again):
                    raise AccessError(
                        f"{address} hangs up after the TLS handshake, so it wants a client "
                        "certificate from its CA: add cert=FILE and key=FILE to the URL"
                    )


def _hangs_up(secured: ssl.SSLSocket) -> bool:
    try:
        return not secured.recv(1)
    except (ssl.SSLError, ConnectionError):
        return True
