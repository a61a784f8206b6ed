"""`Storage` for objects in S3, Google Cloud Storage or Azure, and for files on a web server.

An object's version is its size and a hash of its ETag, which every read checks. Requests are
retried during an outage.
"""

import contextlib
import errno
import logging
import posixpath
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from batchwire_server.runtime import setup_tasks
from batchwire_server.runtime.processes.parallel import in_threads
from batchwire_server.storage.base import Entry, FileChanged, Folder, Kind, Version
from batchwire_server.storage.buckets import irregular_s3_names, web_paths
from batchwire_server.storage.buckets.bucket_clients import bucket_client, web_client
from batchwire_server.storage.buckets.bucket_errors import (
    IrregularKey,
    Outage,
    translated,
)
from batchwire_server.storage.buckets.bucket_settings import Route
from batchwire_server.storage.buckets.remote_storage import RemoteStorage, tagged_version

Result = TypeVar("Result")

_CHUNK_BYTES = 1 << 17
_NO_KEY = re.compile("^/|^[.][.](/|$)|[\x00-\x1f\x7f\ud800-\udfff]")
_TAKEN_AS_ABSENT = (
    "access to %s is denied, and its folder cannot be listed. It is treated as absent, as are "
    "other such objects"
)

log = logging.getLogger(__name__)

waits_out_outages = True
"""Whether a request is retried during an outage.

A worker turns this off, so that it can serve other jobs while its task waits to be retried.
"""
on_arrival: Callable[[], None] = setup_tasks.report_progress
"""A function that is called whenever bytes arrive, so a slow transfer is not taken for a hang."""
_have_answered: set[tuple[str, str]] = set()
_have_denied: set[tuple[str, str]] = set()


def retried(
    place: tuple[str, str], attempt: Callable[[], Result], received: Callable[[], int] = lambda: 0
) -> Result:
    """Call `attempt`, and call it again for as long as the store at `place` has an outage.

    `received` returns how many bytes have arrived that a retry need not request again. An
    endpoint that has never answered is not waited for, as it is more likely mistyped than down.
    """
    began, is_logged = time.monotonic(), False
    while True:
        before = received()
        try:
            result = attempt()
        except Outage as error:
            if received() > before:
                began = time.monotonic()
                continue
            is_over = time.monotonic() - began > error.patience
            if is_over or not waits_out_outages or place not in _have_answered:
                raise
            if not is_logged:
                log.warning("%s: %s; trying again", error.filename, error.strerror)
                is_logged = True
            time.sleep(1)
        else:
            _have_answered.add(place)
            return result


def _version(described: Any) -> Version | None:
    """Return the version in an object's metadata, or None if it has no ETag and no time."""
    tag = (described["e_tag"] or "").removeprefix("W/").strip('"')
    if not tag and not (tag := int(described["last_modified"].timestamp())):
        return None
    return tagged_version(described["size"], str(tag))


@dataclass(frozen=True)
class Bucket(RemoteStorage):
    """One bucket, Azure container or web server.

    The object holds no credentials, so it is safe to log and to send to a worker.
    """

    scheme: str
    name: str
    """The name of the bucket or Azure container, or the web server's host."""
    route: Route
    written: str = ""
    """The start of a web URL's path that must be sent exactly as written. See `web_paths`."""

    @property
    def can_list(self) -> bool:  # type: ignore[override]
        return self.scheme not in ("http", "https")

    def shown(self, address: str) -> str:
        start, rest = web_paths.split(self.written, address) if self.written else ("/", address)
        if irregular_s3_names.is_marked(rest):
            rest = irregular_s3_names.unmarked(rest)
        return f"{self.scheme}://{self.name}{start}{rest}".removesuffix("/")

    def resolved(self, address: str) -> str:
        server = self.route.server
        return f"{self.shown(address)} at {server}" if server else self.shown(address)

    @property
    def _place(self) -> tuple[str, str]:
        return self.name, self.route.server

    def _client(self, address: str) -> tuple[Any, str]:
        """Return the obstore client for an address, and the key by which that client knows it."""
        if self.can_list:
            return bucket_client(self.scheme, self.name, self.route), address
        path, key = web_paths.for_request(self.written, address)
        return web_client(f"{self.scheme}://{self.name}{path}"), key

    def _send(
        self,
        address: str,
        request: Callable[[Any, str], Result],
        received: Callable[[], int] = lambda: 0,
    ) -> Result:
        """Call `request` with a client and a key, and retry it during an outage."""

        def attempt() -> Result:
            with translated(self.shown(address)):
                return request(*self._client(address))

        return retried(self._place, attempt, received)

    def _head(self, address: str) -> Version:
        _check_key(self, address)
        if version := _version(self._send(address, lambda client, key: client.head(key))):
            return version
        cause = (
            "the server sends no ETag or Last-Modified for it, so a change could not be detected. "
            "If it is a folder, name its files: a web server lists no folders"
        )
        raise OSError(errno.EINVAL, cause, self.shown(address))

    def entry(self, address: str) -> Entry:
        found, fault = Entry(Kind.MISSING), None
        try:
            found = Entry(Kind.FILE, self._head(address)) if address else found
        except FileNotFoundError:
            pass
        except OSError as error:
            if isinstance(error, Outage) or irregular_s3_names.is_marked(address):
                raise
            fault = error  # A response to HEAD has no body, so a listing may explain more.
        # Some tools create a folder as an empty object, so an empty object may also be a folder.
        if self.can_list and _is_key(address) and not (found.version and found.version.size):
            try:
                if self._holds_objects(address) or not address:
                    return Entry(Kind.FOLDER)
            except PermissionError as denial:
                fault = fault or (None if found.version else denial)
        if isinstance(fault, PermissionError) and address:
            return self._denied(address, fault)
        if fault:
            raise fault
        return found

    def _denied(self, address: str, denial: PermissionError) -> Entry:
        """Decide whether an address to which access was denied is absent, and raise if it exists.

        If the reader may not list everything, a store denies access to absent objects too.
        """
        folder, name = posixpath.split(address)
        beside = None
        with contextlib.suppress(PermissionError):
            beside = self.list(folder) if self.can_list else None
        if beside is None:
            if self._place in _have_answered and self._place not in _have_denied:
                _have_denied.add(self._place)
                log.warning(_TAKEN_AS_ABSENT, self.shown(address))
            return Entry(Kind.MISSING, denial=denial)
        if name in beside.files or name in beside.folders:
            raise denial
        return Entry(Kind.MISSING)

    def _holds_objects(self, address: str) -> bool:
        try:
            return self._send(address, lambda client, key: any(client.list(key, chunk_size=1)))
        except IrregularKey:
            return True

    def _listing(self, address: str) -> Any:
        try:
            found = self._send(address, lambda client, key: client.list_with_delimiter(key))
        except IrregularKey:
            if self.scheme != "s3":
                raise
        else:
            if "" not in found["common_prefixes"]:  # "" stands for keys with a leading slash.
                return found
            if self.scheme != "s3":
                log.warning("keys that begin with a slash are skipped in %s", self.shown(""))
                return found | {"common_prefixes": [*filter(None, found["common_prefixes"])]}
        shown = self.shown(address)
        return self._send(
            address,
            lambda *_: irregular_s3_names.list_folder(self.name, self.route, address, shown),
        )

    def list(self, address: str) -> Folder:
        if not self.can_list:
            cause = "a web server lists no folders. Name the files, as in shard-{000..099}.tar"
            raise OSError(errno.ENOTDIR, cause, self.shown(address))
        _check_key(self, address)
        found = self._listing(address)
        folders = [posixpath.basename(prefix) for prefix in found["common_prefixes"]]
        versions = {}
        for each in found["objects"]:
            # The empty object that marks the folder itself is not a file.
            if each["path"] != address and (version := _version(each)):
                versions[posixpath.basename(each["path"])] = version
        for name in folders:
            if name in versions and not versions[name].size:
                del versions[name]
        return Folder([*versions, *found.get("odd", ())], folders, None, versions)

    def versions(self, folder: str, names: Sequence[str]) -> Sequence[Version | None]:
        return [*in_threads(self._head, [self.join(folder, name) for name in names])]

    def _read_part(self, address: str, version: Version, start: int, end: int) -> bytes:
        chunks = deque[Any]()
        # A whole file is requested without a range, because some web servers do not support ranges.
        is_whole = end - start == version.size

        def received() -> int:
            return 0 if is_whole else sum(map(len, chunks))

        def get(client: Any, key: str) -> bool:
            if is_whole:
                chunks.clear()
            options = {} if is_whole else {"range": (start + received(), end)}
            answer = client.get(key, options=options)
            if _version(answer.meta) != version:
                return False
            is_small = end - start <= _CHUNK_BYTES
            for chunk in [answer.bytes()] if is_small else answer.stream(_CHUNK_BYTES):
                chunks.append(chunk)
                on_arrival()
            return True

        is_same = self._send(address, get, received)
        data = b"".join(chunks)
        if not is_same or len(data) != end - start:
            raise FileChanged(self.shown(address))
        return data


def _is_key(address: str) -> bool:
    """Return whether this can be an object key. A list may hold another machine's paths."""
    return not _NO_KEY.search(address)


def _check_key(bucket: Bucket, address: str) -> None:
    if irregular_s3_names.is_marked(address):
        raise irregular_s3_names.unreadable(bucket.shown(address))
    if not _is_key(address):
        raise FileNotFoundError(
            errno.ENOENT, f"it is not a valid object key in {bucket.shown('')}", address
        )
