"""The base class of every `Storage` that is read with range requests over a network."""

import errno
import hashlib
import io
import posixpath
from abc import abstractmethod
from typing import IO, Any

from batchwire_server.runtime.processes.parallel import in_threads
from batchwire_server.storage.base import Storage, Version

_PART_BYTES = 8 << 20
"""The most bytes that one request asks for, so that a large range uses several connections."""
_BUFFER_BYTES = 4 << 20


def tagged_version(size: int, tag: str) -> Version:
    """Return the version of a file that has this size, and this ETag or content hash."""
    digest = hashlib.blake2b(tag.encode(), digest_size=7).digest()
    return Version(size, int.from_bytes(digest, "little"))


class RemoteStorage(Storage):
    """A storage whose addresses are keys below a root, which has the address ""."""

    scheme: str
    name: str
    """The name of the root folder."""

    is_remote = True

    @abstractmethod
    def _read_part(self, address: str, version: Version, start: int, end: int) -> bytes:
        """Read the bytes from `start` up to `end` over one connection."""

    def join(self, folder: str, name: str) -> str:
        joined = posixpath.normpath(posixpath.join(folder, name))
        return "" if joined == "." else joined

    def read(self, address: str, version: Version, offset: int, size: int) -> bytes:
        def read_part(start: int) -> bytes:
            return self._read_part(address, version, start, min(start + _PART_BYTES, offset + size))

        if 0 < size <= _PART_BYTES:
            return read_part(offset)
        return b"".join(in_threads(read_part, range(offset, offset + size, _PART_BYTES), 8))

    def open(self, address: str, version: Version) -> IO[bytes]:
        return io.BufferedReader(_Reader(self, address, version), _BUFFER_BYTES)

    def check(self, address: str, version: Version) -> None:
        """Do nothing, as each read checks the version, and cached bytes of a version stay valid."""


class _Reader(io.RawIOBase):
    """A seekable file object that reads one version of an object with range requests."""

    def __init__(self, storage: RemoteStorage, address: str, version: Version) -> None:
        self._storage, self._address, self._version = storage, address, version
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._version.size}[whence]
        if origin + offset < 0:
            raise OSError(errno.EINVAL, "negative position", self._storage.shown(self._address))
        self._at = origin + offset
        return self._at

    def readall(self) -> bytes:
        return self._next(self._version.size)

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _next(self, max_bytes: int) -> bytes:
        size = max(0, min(max_bytes, self._version.size - self._at))
        data = self._storage.read(self._address, self._version, self._at, size)
        self._at += size
        return data
