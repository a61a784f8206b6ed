"""Reads byte ranges of a repository's files, with one call to the Hub for each file.

The Hub answers a request for a large file with a signed URL on another server, which is kept until
that server refuses it. The Hub sends a small file itself, so the whole file is kept in memory.
"""

import contextlib
import errno
import hashlib
import re
import threading
import time
from collections import OrderedDict
from typing import Any

from batchwire_server.runtime.setup_tasks import OneAtATime
from batchwire_server.storage.base import FileChanged, Version
from batchwire_server.storage.buckets import bucket_storage
from batchwire_server.storage.buckets.bucket_clients import file_client
from batchwire_server.storage.buckets.bucket_errors import Outage, translated
from batchwire_server.storage.buckets.remote_storage import tagged_version
from batchwire_server.storage.hub.hub_errors import LinkRefused
from batchwire_server.storage.hub.hub_requests import Requests

_MAX_SMALL_BYTES = 10 << 20
"""The Hub stores larger files with Git LFS."""
_MAX_KEPT_BYTES = 64 << 20
_MIN_NATIVE_BYTES = 1 << 18
"""A range of this size is read by obstore, which releases the GIL but connects anew for each URL.

Smaller ranges share the connections of the HTTP session.
"""
_CHUNK_BYTES = 1 << 17
_MAX_RENEWALS = 2
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_LFS_TAG = re.compile("[0-9a-f]{64}")

_Source = bytes | str
"""A file's whole content, or the URL that answers range requests for it."""
_Key = tuple[str, Version]


class _Sources:
    """The sources of the files that were read most recently."""

    def __init__(self) -> None:
        self._kept = OrderedDict[_Key, _Source]()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: _Key) -> _Source | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def put(self, key: _Key, source: _Source) -> None:
        with self._lock:
            self._bytes += len(source) - len(self._kept.pop(key, ""))
            self._kept[key] = source
            while self._bytes > _MAX_KEPT_BYTES:
                self._bytes -= len(self._kept.popitem(last=False)[1])

    def drop(self, key: _Key, source: _Source) -> None:
        """Forget a source, unless another thread has replaced it already."""
        with self._lock:
            if self._kept.get(key) is source:
                self._bytes -= len(self._kept.pop(key))


# Each kind has its own budget, so that small files do not push out the signed URLs.
_links, _contents, _resolving = _Sources(), _Sources(), OneAtATime()


class Download:
    """One read of the bytes from `start` up to `end`. A retry continues where it broke off."""

    def __init__(
        self, requests: Requests, url: str, version: Version, start: int, end: int
    ) -> None:
        """`url` is the file's address on the Hub, which names the commit."""
        self._requests, self._url, self._version = requests, url, version
        self._at, self._end = start, end
        self._chunks: list[Any] = []

    def read(self) -> bytes:
        """Return the bytes, or raise OSError."""
        self._requests.retried(self._attempt, lambda: self._at)
        return b"".join(self._chunks)

    def _attempt(self) -> None:
        renewals = 0
        while self._at < self._end:
            source = self._source()
            if isinstance(source, bytes):
                self._take(source[self._at : self._end])
                return
            try:
                self._fetch(source)
            except LinkRefused:
                _links.drop((self._url, self._version), source)
                if (renewals := renewals + 1) > _MAX_RENEWALS:
                    raise

    def _take(self, chunk: Any) -> None:
        self._chunks.append(chunk)
        self._at += len(chunk)
        bucket_storage.on_arrival()

    def _source(self) -> _Source:
        key = self._url, self._version
        if source := _links.get(key) or _contents.get(key):
            return source
        with _resolving(key):
            if not (source := _links.get(key) or _contents.get(key)):
                source = self._resolve()
                (_contents if isinstance(source, bytes) else _links).put(key, source)
            return source

    def _resolve(self) -> _Source:
        """Ask the Hub for the file, and check that it answers with the one that was listed."""
        size = self._version.size
        with self._requests.get(self._url, stays_on_hub=True) as response:
            linked = response.headers.get("x-linked-etag", "")
            tag = (linked or response.headers.get("etag", "")).removeprefix("W/").strip('"')
            if linked and tagged_version(size, tag) != self._version:
                raise FileChanged(self._requests.shown)
            if target := self._requests.target_of(response):
                return target
            if size > _MAX_SMALL_BYTES or _LFS_TAG.fullmatch(tag):  # A mirror sends it itself.
                return str(response.url)
            content = bytearray()
            for chunk in response.iter_bytes():
                bucket_storage.on_arrival()
                content += chunk
                if len(content) > size:
                    break
        # The listing has Git's hash for a plain file, and the SHA-256 for one in Git LFS.
        hashes = hashlib.sha1(b"blob %d\0" % size + content), hashlib.sha256(content)
        if all(tagged_version(len(content), each.hexdigest()) != self._version for each in hashes):
            raise FileChanged(self._requests.shown)
        return bytes(content)

    def _fetch(self, url: str) -> None:
        if self._end - self._at >= _MIN_NATIVE_BYTES and not self._requests.is_on_hub(url):
            self._requests.limit_for(url).wait(self._requests.shown, time.monotonic())
            # obstore hides a response's headers, so the session takes over after any failure.
            with contextlib.suppress(OSError), translated(self._requests.shown):
                self._fetch_natively(url)
        if self._at < self._end:
            self._fetch_in_session(url)

    def _fetch_natively(self, url: str) -> None:
        answer = file_client(url).get("", options={"range": (self._at, self._end)})
        if answer.meta["size"] == self._version.size:
            for chunk in answer.stream(_CHUNK_BYTES):
                self._take_within_range(chunk)

    def _fetch_in_session(self, url: str) -> None:
        shown, expected = self._requests.shown, (self._at, self._end - 1, self._version.size)
        with self._requests.get(url, {"range": f"bytes={self._at}-{self._end - 1}"}) as response:
            if found := _CONTENT_RANGE.fullmatch(response.headers.get("content-range", "")):
                if tuple(map(int, found.groups())) != expected:
                    raise FileChanged(shown)
            elif self._end - self._at != self._version.size:
                cause = "the server does not answer requests for byte ranges"
                raise OSError(errno.EINVAL, cause, shown)
            for chunk in response.iter_bytes():
                self._take_within_range(chunk)
        if self._at < self._end:
            raise Outage(errno.EAGAIN, "the Hub broke off its answer", shown)

    def _take_within_range(self, chunk: Any) -> None:
        if self._at + len(chunk) > self._end:
            raise FileChanged(self._requests.shown)
        self._take(chunk)
