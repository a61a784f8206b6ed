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
    return _by_name(_parsed(file, offset, size).features.feature)


def read_features(file: PackedFile, offset: int, size: int) -> dict[str, Any]:
    """With a SequenceExample's lists of Features."""
    example = _parsed(file, offset, size)
    features, lists = map(_by_name, (example.features.feature, example.feature_lists.feature_list))
    if twice := features.keys() & lists.keys():
        raise BadSample(f"{min(twice)!r} is both a feature and a list of features")
    return features | {name: list(steps.feature) for name, steps in lists.items()}


def _parsed(file: PackedFile, offset: int, size: int) -> Any:
    payload = file.read(offset, size)
    if masked_crc(payload) != int.from_bytes(file.read(offset + size, 4), "little"):
        raise BadSample("the record fails its checksum")
    return protobufs.parse("Example", payload)


def _by_name(entries: Any) -> dict[str, Any]:
    try:
        return {entry.key.decode(): entry.value for entry in entries}
    except UnicodeDecodeError as error:
        raise BadSample(f"a feature's name is not UTF-8: {error.object[:50]!r}") from None
