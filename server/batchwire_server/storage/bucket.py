"""Objects in S3, Google Cloud Storage or Azure, and files on a web server."""

import errno
import hashlib
import io
import logging
import posixpath
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from batchwire_server.core.parallel import in_threads
from batchwire_server.storage.base import Entry, FileChanged, Folder, Kind, Storage, Version
from batchwire_server.storage.bucket_clients import Access, client_for
from batchwire_server.storage.bucket_errors import OUTAGE_SECONDS, Outage, translated

Result = TypeVar("Result")

_PART_BYTES = 8 << 20
"""The most that one request asks for, so that each ends within its time limit."""
_BUFFER_BYTES = 4 << 20
_NO_KEY = re.compile("^/|^[.][.](/|$)|[\x00-\x1f\x7f\ud800-\udfff]")

log = logging.getLogger(__name__)

waits_out_outages = True
"""A worker turns this off. Its run is tried again later, and it serves others meanwhile."""
_have_answered: set["Bucket"] = set()


def _version(described: Any) -> Version | None:
    """None if a change would not show."""
    tag = (described["e_tag"] or "").removeprefix("W/").strip('"')
    if not tag and not (tag := int(described["last_modified"].timestamp())):
        return None
    digest = hashlib.blake2b(str(tag).encode(), digest_size=7).digest()
    return Version(described["size"], int.from_bytes(digest, "little"))


@dataclass(frozen=True)
class Bucket(Storage):
    """It holds no credential, so it can be logged, and sent to a worker."""

    scheme: str
    name: str
    """Of the bucket or container, or the web server's host."""
    access: Access

    is_remote = True

    @property
    def can_list(self) -> bool:  # type: ignore[override]
        return self.scheme not in ("http", "https")

    def shown(self, address: str) -> str:
        return f"{self.scheme}://{self.name}/{address}".removesuffix("/")

    def resolved(self, address: str) -> str:
        server = self.access.server(self.scheme)
        return f"{self.shown(address)} at {server}" if server else self.shown(address)

    def join(self, folder: str, name: str) -> str:
        joined = posixpath.normpath(posixpath.join(folder, name))
        return "" if joined == "." else joined

    def _ask(self, address: str, request: Callable[[Any], Result]) -> Result:
        """An endpoint that has never answered is more likely mistyped than out of order."""
        began, is_logged = time.monotonic(), False
        while True:
            try:
                with translated(self.shown(address)):
                    result = request(client_for(self.scheme, self.name, self.access))
            except Outage as error:
                is_over = time.monotonic() - began > OUTAGE_SECONDS
                if is_over or not waits_out_outages or self not in _have_answered:
                    raise
                if not is_logged:
                    log.warning("%s: %s; trying again", error.filename, error.strerror)
                    is_logged = True
                time.sleep(1)
            else:
                _have_answered.add(self)
                return result

    def _head(self, address: str) -> Version:
        _check_key(self, address)
        if version := _version(self._ask(address, lambda client: client.head(address))):
            return version
        cause = (
            "the server gives it no ETag and no Last-Modified, so a change would not show. If it "
            "is a folder, name its files: a web server lists no folders"
        )
        raise OSError(errno.EINVAL, cause, self.shown(address))

    def entry(self, address: str) -> Entry:
        found, fault = Entry(Kind.MISSING), None
        try:
            found = Entry(Kind.FILE, self._head(address)) if address else found
        except FileNotFoundError:
            pass
        except OSError as error:
            if not self.can_list or isinstance(error, Outage):
                raise
            fault = error  # an answer to HEAD has no body, so a listing says more
        # Some tools make a folder as an empty object of its name.
        if not self.can_list or not _is_key(address) or (found.version and found.version.size):
            return found
        first = self._ask(address, lambda client: next(iter(client.list(address, chunk_size=1)), 0))
        if first or not address:
            return Entry(Kind.FOLDER)
        if fault:
            raise fault
        return found

    def list(self, address: str) -> Folder:
        if not self.can_list:
            cause = "a web server lists no folders. Name the files, as in shard-{000..099}.tar"
            raise OSError(errno.ENOTDIR, cause, self.shown(address))
        _check_key(self, address)
        found = self._ask(address, lambda client: client.list_with_delimiter(address))
        folders = [posixpath.basename(prefix) for prefix in found["common_prefixes"]]
        versions = {}
        for each in found["objects"]:
            # A folder's own empty object is no file.
            if each["path"] != address and (version := _version(each)):
                versions[posixpath.basename(each["path"])] = version
        for name in folders:
            if name in versions and not versions[name].size:
                del versions[name]
        return Folder([*versions], folders, None, versions)

    def versions(self, folder: str, names: Sequence[str]) -> Sequence[Version | None]:
        return [*in_threads(self._head, [self.join(folder, name) for name in names])]

    def read(self, address: str, version: Version, offset: int, size: int) -> bytes:
        def read_part(start: int) -> bytes:
            return self._get(address, version, start, min(start + _PART_BYTES, offset + size))

        if 0 < size <= _PART_BYTES:
            return read_part(offset)
        return b"".join(in_threads(read_part, range(offset, offset + size, _PART_BYTES), 8))

    def _get(self, address: str, version: Version, start: int, end: int) -> bytes:
        options = {} if end - start == version.size else {"range": (start, end)}

        def get(client: Any) -> bytes | None:
            answer = client.get(address, options=options)
            return bytes(answer.bytes()) if _version(answer.meta) == version else None

        data = self._ask(address, get)
        if data is None or len(data) != end - start:
            raise FileChanged(self.shown(address))
        return data

    def open(self, address: str, version: Version) -> IO[bytes]:
        return io.BufferedReader(_Reader(self, address, version), _BUFFER_BYTES)

    def check(self, address: str, version: Version) -> None:
        """Each read checks its own version, and what was kept of that version stays right."""


def _is_key(address: str) -> bool:
    """A list may name what no object can be called, such as a path of another machine."""
    return not _NO_KEY.search(address)


def _check_key(bucket: Bucket, address: str) -> None:
    if not _is_key(address):
        raise FileNotFoundError(errno.ENOENT, f"it is no key in {bucket.shown('')}", address)


class _Reader(io.RawIOBase):
    def __init__(self, bucket: Bucket, address: str, version: Version) -> None:
        self._bucket, self._address, self._version = bucket, address, version
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._version.size}[whence]
        if origin + offset < 0:
            raise OSError(errno.EINVAL, "negative position", self._bucket.shown(self._address))
        self._at = origin + offset
        return self._at

    def readall(self) -> bytes:
        return self._next(self._version.size)

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _next(self, most: int) -> bytes:
        size = max(0, min(most, self._version.size - self._at))
        data = self._bucket.read(self._address, self._version, self._at, size)
        self._at += size
        return data
