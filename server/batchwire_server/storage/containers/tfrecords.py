"""TFRecord files of Examples, read without TensorFlow."""

import struct
from collections.abc import Iterator
from typing import Any

from batchwire_server.errors import BadSample, SetupError
from batchwire_server.storage.containers import protobufs
from batchwire_server.storage.containers.checksums import masked_crc
from batchwire_server.storage.packed import PackedFile

TFRECORD_EXTENSIONS = (".tfrecord", ".tfrecords", ".tfrec")


def record_places(file: PackedFile) -> Iterator[tuple[int, int]]:
    """Each payload's offset and size."""
    at = number = 0
    while at < file.size:
        try:
            header = file.read(at, 12)
            size, crc = struct.unpack("<QI", header)
            if masked_crc(header[:8]) != crc:
                raise BadSample("expected a TFRecord's length, but its checksum is wrong")
            if size + 16 > file.size - at:
                raise BadSample(f"it is cut short: {file.size - at:,} of {size + 16:,} bytes")
        except BadSample as error:
            raise SetupError(f"{file.shown}, record {number}: {error}") from None
        yield at + 12, size
        at, number = at + size + 16, number + 1


def read_example(file: PackedFile, offset: int, size: int) -> dict[str, Any]:
    """The Features by name."""
    payload = file.read(offset, size)
    if masked_crc(payload) != int.from_bytes(file.read(offset + size, 4), "little"):
        raise BadSample("the record fails its checksum")
    entries = protobufs.parse("Example", payload).features.feature
    return {entry.key.decode(errors="replace"): entry.value for entry in entries}
