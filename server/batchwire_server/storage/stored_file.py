"""`StoredFile` and `ByteRange`, through which formats read one fixed version of a file."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire._shared.message_text import byte_size
from batchwire_server.errors import BadSample
from batchwire_server.runtime import timers
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.runtime.server_limits import MAX_FILE_BYTES
from batchwire_server.state.map_file import map_file
from batchwire_server.storage import mmap_policy
from batchwire_server.storage.base import Storage, Version
from batchwire_server.storage.locations import Location, location_of, resolved


class StoredFile(NamedTuple):
    """A file at the version that was indexed. A read returns that version's bytes, or raises."""

    storage: Storage
    address: str
    version: Version
    origin: "StoredFile | None" = None
    """For a derived file in the state folder, the file that it was unpacked or fetched from."""
    part: str = ""
    """What distinguishes a derived file from others of the same origin, such as a name in a zip."""

    @property
    def original(self) -> "StoredFile":
        """The file that this one was derived from, or else this file itself."""
        return self.origin or self

    @property
    def path(self) -> Location:
        """The path that the user knows, which for a derived file is the path of its origin."""
        return location_of(self.original.storage, self.original.address)

    @property
    def name(self) -> str:
        return self.original.address.rpartition("/")[2]

    @property
    def size(self) -> int:
        return self.version.size

    @property
    def whole(self) -> "ByteRange":
        """The byte range that covers the whole file."""
        return ByteRange(self, 0, self.version.size)

    @property
    def is_remote(self) -> bool:
        return self.storage.is_remote

    @property
    def stamp(self) -> str:
        """A digest that changes when the file does, and that differs for a copy at another path."""
        stored = self.original
        return fingerprint(stored.storage.resolved(stored.address), stored.version, self.part)

    @property
    def subject(self) -> str:
        """A name for the file that is the same for all its versions, as `State.remember` needs."""
        return f"{resolved(self.path)} {self.part}"

    def check(self) -> None:
        """Raise OSError if the file or its origin has changed since it was indexed.

        A file in a bucket always passes, because each read from a bucket checks the version.
        """
        if self.origin:
            self.origin.check()
        self.storage.check(self.address, self.version)

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`.

        Raises BadSample, before allocating memory, if the range is outside the file or too large.
        Raises OSError if the file has changed or cannot be read.
        """
        if fault := ByteRange(self, offset, size).fault():
            raise BadSample(fault)
        if not size:
            self.check()
            return b""
        with timers.reading():
            data = self.storage.read(self.address, self.version, offset, size)
            if self.origin:
                self.origin.check()
        return data

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file, for a library that needs a file object or for long sequential reads.

        On exit, this raises OSError if the file has changed.
        """
        try:
            with self.storage.open(self.address, self.version) as opened:
                yield opened
        finally:
            self.check()  # This runs after an error too, as a change is its likeliest cause.

    def mapped(self) -> NDArray[np.uint8]:
        """Return the whole file as a read-only, memory-mapped array of bytes.

        The file must be local; see `local_copies.local`. Raises NeedsOwnProcess in a process that
        may not map files; see `mmap_policy`.
        """
        mmap_policy.check_allowed(self.original.address)
        self.check()
        return _map(self)


@functools.lru_cache(128)
def _map(file: StoredFile) -> NDArray[np.uint8]:
    if not file.size:
        return np.zeros(0, np.uint8)
    with file.open() as opened:
        return np.frombuffer(map_file(opened.fileno(), file.size), np.uint8)


def forget_mappings() -> None:
    """Unmap the files that nothing uses. A removed file keeps its disk space while it is mapped."""
    _map.cache_clear()


class ByteRange(NamedTuple):
    """A range of `size` bytes at `offset` in one version of a file."""

    file: StoredFile
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def is_remote(self) -> bool:
        return self.file.is_remote

    @property
    def stamp(self) -> str:
        """A digest that identifies the range, and that changes when the file does."""
        return fingerprint(self.file.stamp, self.offset, self.size)

    def fault(self) -> str:
        """Return why the range cannot be read, or "" if it is inside the file and not too large."""
        file, offset, size = self
        if offset < 0 or size < 0 or offset + size > file.version.size:
            return (
                f"{file.name} is cut short: expected {size:,} bytes at offset {offset:,}, "
                f"but it has {file.size:,} in all"
            )
        if size > MAX_FILE_BYTES:
            what = "the file" if size == file.size else "a record"
            return f"{what} is {byte_size(size)}, and the limit is {byte_size(MAX_FILE_BYTES)}"
        return ""

    def read(self) -> bytes:
        """Read the range's bytes. See `StoredFile.read` for the errors."""
        return self.file.read(self.offset, self.size)

    def cut_from(self, outer: "ByteRange", data: bytes) -> bytes:
        """Return this range's bytes out of `data`, the bytes of the enclosing range `outer`."""
        return data[self.offset - outer.offset : self.end - outer.offset]


class Joined(NamedTuple):
    """Neighbouring ranges (`parts`), which are read together as one enclosing range (`outer`)."""

    outer: ByteRange
    parts: list[ByteRange]

    def read(self) -> list[bytes]:
        """Read the enclosing range, and return the bytes of each part."""
        data = self.outer.read()
        return [part.cut_from(self.outer, data) for part in self.parts]


_MAX_GAP_BYTES = 1 << 14
_MAX_JOINED_BYTES = 4 << 20


def join_neighbours(ranges: Iterable[ByteRange], gap: int = _MAX_GAP_BYTES) -> list[Joined]:
    """Group consecutive ranges, so that each group can be read with one request.

    A range joins the previous group if it starts inside that group or at most `gap` bytes after its
    end, and if the group stays within a size limit. The order is kept.
    """
    joined: list[Joined] = []
    for each in ranges:
        if joined and _may_join(last := joined[-1].outer, each, gap):
            size = max(last.end, each.end) - last.offset
            joined[-1] = Joined(ByteRange(last.file, last.offset, size), joined[-1].parts)
            joined[-1].parts.append(each)
        else:
            joined.append(Joined(each, [each]))
    return joined


def _may_join(first: ByteRange, second: ByteRange, gap: int) -> bool:
    return (
        first.file == second.file
        and first.offset <= second.offset <= first.end + gap
        and second.end - first.offset <= _MAX_JOINED_BYTES
        and not first.fault()
        and not second.fault()
    )
