"""A stand-in for S3 on loopback, whose objects are served from a few template files.

So it can hold terabytes. It runs in a process of its own, delays every request, and checks no
signatures.
"""

import asyncio
import bisect
import contextlib
import multiprocessing
import os
import re
import socket
import urllib.parse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUCKET = "data"
_PAGE = 1000


@dataclass(frozen=True)
class Store:
    """A running store, and its counters."""

    endpoint: str
    pid: int
    _counters: Any

    @property
    def requests(self) -> int:
        return int(self._counters[0])

    @property
    def sent_bytes(self) -> int:
        """The bytes of objects that have been sent."""
        return int(self._counters[1])


class _Server:
    def __init__(self, objects: Mapping[str, Path], delay: float, counters: Any) -> None:
        self._objects, self._keys = objects, sorted(objects)
        self._sizes = {path: path.stat().st_size for path in set(objects.values())}
        self._delay, self._counters = delay, counters

    def _listing(self, query: Mapping[str, str]) -> bytes:
        prefix, rows = query.get("prefix", ""), list[str]()
        at = int(query.get("continuation-token") or bisect.bisect_left(self._keys, prefix))
        while at < len(self._keys) and (key := self._keys[at]).startswith(prefix):
            if len(rows) == min(_PAGE, int(query.get("max-keys", _PAGE))):
                rows.append(f"<NextContinuationToken>{at}</NextContinuationToken>")
                break
            name, slash, _ = key[len(prefix) :].partition("/")
            if slash and "delimiter" in query:
                rows.append(f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
                at = bisect.bisect_left(self._keys, f"{prefix}{name}0")
                continue
            rows.append(
                f"<Contents><Key>{key}</Key><Size>{self._sizes[self._objects[key]]}</Size>"
                '<LastModified>2020-01-01T00:00:00Z</LastModified><ETag>"1"</ETag></Contents>'
            )
            at += 1
        return f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode()

    async def _answer(self, head: str, writer: asyncio.StreamWriter) -> None:
        def begin(status: str, size: int, more: str = "") -> None:
            dated = 'ETag: "1"\r\nLast-Modified: Wed, 01 Jan 2020 00:00:00 GMT\r\n'
            writer.write(
                f"HTTP/1.1 {status}\r\nContent-Length: {size}\r\n{dated}{more}\r\n".encode()
            )

        method, target = head.split()[:2]
        address, _, query = target.partition("?")
        path = self._objects.get(urllib.parse.unquote(address).removeprefix(f"/{BUCKET}/"))
        self._counters[0] += 1
        await asyncio.sleep(self._delay)
        if "list-type" in query:
            begin("200 OK", len(body := self._listing(dict(urllib.parse.parse_qsl(query)))))
            writer.write(body)
            return
        if path is None:
            begin("404 Not Found", 0)
            return
        start, end = 0, (size := self._sizes[path])
        if wanted := re.search(r"(?i)\r\nrange: bytes=(\d+)-(\d*)", head):
            start, end = int(wanted[1]), min(size, int(wanted[2] or size) + 1)
            begin(
                "206 Partial Content",
                end - start,
                f"Content-Range: bytes {start}-{end - 1}/{size}\r\n",
            )
        else:
            begin("200 OK", size)
        if method == "GET":
            self._counters[1] += end - start
            with open(path, "rb") as file:
                if end - start <= 1 << 16:
                    writer.write(os.pread(file.fileno(), end - start, start))
                else:
                    await asyncio.get_running_loop().sendfile(
                        writer.transport, file, start, end - start
                    )

    async def _connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError, RuntimeError), contextlib.closing(writer):
            while True:
                await self._answer((await reader.readuntil(b"\r\n\r\n")).decode(), writer)

    async def _serve(self, listener: socket.socket) -> None:
        await (
            await asyncio.start_server(self._connection, sock=listener, backlog=1024)
        ).serve_forever()

    def run(self, listener: socket.socket) -> None:
        asyncio.run(self._serve(listener))


@contextlib.contextmanager
def store(objects: Mapping[str, Path], delay: float) -> Iterator[Store]:
    """Serve each key with the bytes of its template, after `delay` seconds for each request."""
    context = multiprocessing.get_context("spawn")
    counters = context.RawArray("q", 2)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = context.Process(target=_Server(objects, delay, counters).run, args=[listener])
        process.start()
        try:
            yield Store(f"http://127.0.0.1:{listener.getsockname()[1]}", process.pid or 0, counters)
        finally:
            process.kill()
            process.join()
