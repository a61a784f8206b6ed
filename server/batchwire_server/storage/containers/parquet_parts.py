"""Reads a part of a Parquet file with few requests, and without any byte that it does not need."""

import bisect
import functools
import io
from collections.abc import Collection
from typing import IO, Any, cast

import numpy as np

from batchwire_server.state import State
from batchwire_server.storage.bulk_reads import read_ranges
from batchwire_server.storage.containers.arrow_values import arrow
from batchwire_server.storage.containers.row_readers import ParquetReader
from batchwire_server.storage.stored_file import ByteRange, StoredFile

FOOTER_KIND = "footer"
"""The kind of entry in the state folder that holds a file's footer, which all its blocks need."""

_TAIL_BYTES, _TRAILER_BYTES = 16 << 10, 8
_MAX_FETCHED_AHEAD = 64 << 20


def _footer(file: StoredFile) -> bytes:
    size = min(file.size, _TAIL_BYTES)
    tail = file.read(file.size - size, size)
    needed = int.from_bytes(tail[-_TRAILER_BYTES:-4], "little") + _TRAILER_BYTES
    if tail.endswith(b"PAR1") and size < needed <= file.size:
        return file.read(file.size - needed, needed - size) + tail
    return tail[-needed:]


@functools.lru_cache(32)
def _parsed(footer: bytes) -> Any:
    return arrow().parquet.read_metadata(io.BytesIO(footer))


def metadata_of(file: StoredFile, state: State | None = None) -> Any:
    """Return a file's parsed footer. With `state`, a remote one is fetched only once."""
    if not (state and file.is_remote):
        return _parsed(_footer(file))

    def compute() -> dict[str, Any]:
        return {"footer": np.frombuffer(_footer(file), np.uint8)}

    return _parsed(
        state.remember(FOOTER_KIND, [file.subject], file.stamp, compute)["footer"].tobytes()
    )


class _Parts(io.RawIOBase):
    """A file object that reads exactly what is asked for, unless that was fetched ahead."""

    def __init__(self, file: StoredFile) -> None:
        self._file, self._at = file, 0
        self._starts: list[int] = []
        self._fetched: list[bytes] = []

    def fetch(self, ranges: list[ByteRange]) -> None:
        self._starts, self._fetched = [each.offset for each in ranges], list(read_ranges(ranges))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (
            offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._file.size}[whence]
        )
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, left = self._at, max(0, self._file.size - self._at)
        self._at += (size := left if size < 0 else min(size, left))
        if (part := bisect.bisect(self._starts, start) - 1) >= 0:
            offset = start - self._starts[part]
            if offset + size <= len(self._fetched[part]):
                return self._fetched[part][offset : offset + size]
        return self._file.read(start, size) if size else b""


def part_reader(
    file: StoredFile, groups: range, wanted: Collection[str], state: State | None = None
) -> ParquetReader:
    """Return a reader of these row groups, or of all if there are none.

    The columns that hold the `wanted` fields, by default all, are fetched together in advance.
    """
    parts = _Parts(file)
    reader = ParquetReader(cast(IO[bytes], parts), metadata_of(file, state), groups)
    names = [
        name
        for name in reader.schema.names
        if not wanted or any(each == name or each.startswith(f"{name}.") for each in wanted)
    ]
    ranges = [ByteRange(file, *each) for each in sorted(reader.stored_ranges(names))]
    is_small = sum(each.size for each in ranges) <= _MAX_FETCHED_AHEAD
    if file.is_remote and is_small and not any(each.fault() for each in ranges):
        parts.fetch(ranges)
    return reader
