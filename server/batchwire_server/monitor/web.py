"""The HTTP side: the status page and /metrics."""

import contextlib
import ipaddress
import socket
import ssl
from base64 import b64decode
from importlib import resources

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from batchwire_server.catalog.served import Catalog
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.errors import (
    BadSample,
    Forbidden,
    Refused,
    SetupError,
    Unauthenticated,
    Unavailable,
)
from batchwire_server.monitor.metrics import registry_for
from batchwire_server.monitor.status import Status
from batchwire_server.service.access import Access
from batchwire_server.service.handlers import Handlers
from batchwire_server.service.listener import Address
from batchwire_server.service.own_user import OwnUser
from batchwire_server.service.peers import end_at
from batchwire_server.service.preview import draw_batch

_FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _token(request: web.Request) -> str:
    """Prometheus sends it as a bearer; a browser sends it as the password."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return b64decode(value).decode().partition(":")[2]
    return value if scheme.lower() == "bearer" else ""


def _is_our_name(request: web.Request) -> bool:
    """Another name would let a foreign page, whose name now leads here, read an open server."""
    try:
        host = request.url.host or ""
        if host not in ("localhost", socket.gethostname().lower()):
            ipaddress.ip_address(host)  # raises for a name
    except ValueError:
        return False
    return True


class Monitor:
    def __init__(
        self,
        catalog: Catalog,
        scheduler: Scheduler,
        handlers: Handlers,
        access: Access,
        own_user: OwnUser | None,
    ) -> None:
        self._scheduler, self._handlers, self._access = scheduler, handlers, access
        self._own_user = own_user
        self.status = Status(catalog, scheduler, handlers)
        self._registry = registry_for(catalog, scheduler, handlers.cache)
        self._runner: web.AppRunner | None = None

    async def start(self, address: Address, tls: ssl.SSLContext | None) -> Address:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            refusal = await self._refusal(request)
            response = await handler(request) if refusal is None else refusal
            response.headers.update(_HEADERS)
            return response

        application = web.Application(middlewares=[guard])
        application.add_routes(web.get(path, self._file) for path in _FILES)
        application.router.add_get("/status.json", self._snapshot)
        application.router.add_get("/metrics", self._metrics)
        application.router.add_get(r"/batches/{number:\d{1,18}}.png", self._picture)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, address.host, address.port, ssl_context=tls).start()
        except OSError as error:
            raise SetupError(
                f"cannot serve the status page on {address}: {error.strerror}"
            ) from None
        return Address(address.host, self._runner.addresses[0][1])

    async def stop(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _refusal(self, request: web.Request) -> web.Response | None:
        if self._access.is_open and not _is_our_name(request):
            return web.Response(status=421, text="Use localhost, or this machine's address.\n")
        try:
            await self._admit_user(request)
            self._access.grant(_token(request)).require_everything()
        except Unauthenticated:
            challenge = {"WWW-Authenticate": 'Basic realm="batchwire"'}
            return web.Response(
                status=401, text="Give a token as the password.\n", headers=challenge
            )
        except Forbidden as error:
            return web.Response(status=403, text=f"{error}\n")
        except Unavailable as error:
            return web.Response(status=503, text=f"{error}\n")
        return None

    async def _admit_user(self, request: web.Request) -> None:
        if self._own_user is None:
            return
        theirs, ours = request.get_extra_info("peername"), request.get_extra_info("sockname")
        if not theirs or not ours:
            raise Unavailable("the connection has closed")
        await self._own_user.admit(end_at(*theirs[:2]), [end_at(*ours[:2])])

    async def _file(self, request: web.Request) -> web.Response:
        name, kind = _FILES[request.path]
        text = (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")
        return web.Response(text=text, content_type=kind)

    async def _snapshot(self, request: web.Request) -> web.Response:
        return web.json_response(self.status.snapshot())

    async def _metrics(self, request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})

    async def _picture(self, request: web.Request) -> web.Response:
        number = int(request.match_info["number"])
        session = next((each for each in self._handlers.sessions if each.number == number), None)
        if session is None or session.last_sent is None:
            return web.Response(status=404, text="That trainer has gone, or has no batch yet.\n")
        try:
            picture = await draw_batch(
                self._scheduler, session.splits, session.job, session.last_sent
            )
        except (Refused, BadSample) as error:
            return web.Response(status=409, text=f"{error}\n")
        return web.Response(body=picture, content_type="image/png")
