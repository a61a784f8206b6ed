"""Finds the record batches of an Arrow file or stream from their headers, without their data.

Both forms are a series of messages. Each has a marker, the size of its header, the header as a
FlatBuffer, and a body. pyarrow offers no way to skip the bodies.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from batchwire_server.storage.stored_file import StoredFile

END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

_FILE_START, _MARKER = b"ARROW1\0\0", END_OF_STREAM[:4]
_RECORD_BATCH = 3
_READ_BYTES = 4096


class Message(NamedTuple):
    """The byte range of one message."""

    start: int
    end: int
    rows: int | None
    """None unless the message is a record batch."""


def _field(header: bytes, table: int, number: int, code: str) -> tuple[int, int]:
    """Return a FlatBuffer table's field and its offset, or zeros if it is absent."""
    fields = table - struct.unpack_from("<i", header, table)[0]
    if 4 + 2 * number >= struct.unpack_from("<H", header, fields)[0]:
        return 0, 0
    at = struct.unpack_from("<H", header, fields + 4 + 2 * number)[0]
    return (struct.unpack_from(code, header, table + at)[0], table + at) if at else (0, 0)


def messages(file: StoredFile) -> Iterator[Message]:
    """Yield the file's messages. Raises ValueError if they are not laid out in the usual way."""
    at = 0
    while not (data := file.read(at, min(_READ_BYTES, file.size - at))).startswith(END_OF_STREAM):
        if not at and data.startswith(_FILE_START):
            at = len(_FILE_START)
            continue
        size = int.from_bytes(data[4:8], "little")
        if not data.startswith(_MARKER) or at + 8 + size > file.size:
            raise ValueError(f"expected a message at offset {at:,}")
        header = data[8 : 8 + size] if 8 + size <= len(data) else file.read(at + 8, size)
        try:
            table = struct.unpack_from("<I", header)[0]
            is_batch = _field(header, table, 1, "<B")[0] == _RECORD_BATCH
            rows = (
                _field(header, sum(_field(header, table, 2, "<I")), 0, "<Q")[0]
                if is_batch
                else None
            )
            end = at + 8 + size + _field(header, table, 3, "<Q")[0]
        except struct.error as error:
            raise ValueError(error) from None
        if end > file.size or (rows or 0) >> 40:
            raise ValueError(f"the message at offset {at:,} is damaged")
        yield Message(at, end, rows)
        at = end
