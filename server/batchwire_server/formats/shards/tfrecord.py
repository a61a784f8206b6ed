"""The `tfrecord` format: TFRecord files of `Example` or `SequenceExample` messages.

Each record is a sample, and each feature is a field. The files have no index or schema, so all
records are parsed once. That finds each record's offset and the type and length of each feature,
and the result is cached in the state folder.
"""

import copy
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from batchwire_server.errors import BadSample, SetupError
from batchwire_server.fields.kind_inference import is_coordinates_name
from batchwire_server.formats.shards.stream_blocks import StreamBlocks
from batchwire_server.runtime.arrays import PartIndex
from batchwire_server.runtime.processes.parallel import parallel_map
from batchwire_server.sources.blocks.block_format import ContainerFormat
from batchwire_server.sources.blocks.block_reader import (
    Loaded,
)
from batchwire_server.sources.containers.container_probe import Survey
from batchwire_server.sources.containers.container_settings import ContainerSettings
from batchwire_server.sources.containers.container_source import ContainerSource
from batchwire_server.state import Arrays, State
from batchwire_server.storage.bulk_reads import probes
from batchwire_server.storage.containers.tfrecords import (
    CHECKSUM_BYTES,
    TFRECORD_EXTENSIONS,
    parse_features,
    record_range,
    records,
    starts_with_record,
)
from batchwire_server.storage.index_cache import remember_index
from batchwire_server.storage.local_copies import decompressed, uncompressed
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored_file import ByteRange, StoredFile

_NUMBERED = re.compile(r"(.*\.(tf)?records?|train|validation|test)-\d+-of-\d+(\.gz|\.zlib|\.zz)?")
_DTYPES = {"float_list": np.float32, "int64_list": np.int64}
_BYTES = "bytes_list"


@dataclass
class _Tally:
    """Statistics of one feature over many records, from which its field is inferred."""

    count: int = 0
    examples: dict[str, int] = field(default_factory=dict)
    """For each list type, such as `int64_list`, the first record that has a value of that type."""
    lengths: dict[str, int] = field(default_factory=dict)
    """The first record whose list has "none", "one" or "several" values."""
    has_line_breaks: bool = False
    """True if a string in a list of several strings contains a line break."""

    def add(self, record: int, steps: Sequence[Any]) -> None:
        """Count one record. A feature of an `Example` has one step, and a sequence has many."""
        self.count += 1
        strings = []
        for kind, values in map(_contents, steps):
            self.lengths.setdefault(("none", "one", "several")[min(len(values), 2)], record)
            if values:
                self.examples.setdefault(kind, record)
            if kind == _BYTES and (len(values) > 1 or len(steps) > 1):
                strings += values
        self.has_line_breaks = self.has_line_breaks or any(b"\n" in each for each in strings)

    def merge(self, later: "_Tally", first_record: int) -> None:
        """Add the tally of a later file, whose records are numbered from `first_record`."""
        self.count += later.count
        self.has_line_breaks |= later.has_line_breaks
        for own, other in ((self.examples, later.examples), (self.lengths, later.lengths)):
            for key, record in other.items():
                own.setdefault(key, first_record + record)


def _contents(feature: Any) -> tuple[str, Any]:
    """Return a feature's list type and its values."""
    for kind in (_BYTES, *_DTYPES):
        if feature.HasField(kind):
            return kind, getattr(feature, kind).value
    return "", ()


_Tallies = dict[str, _Tally]


def _index_file(file: StoredFile) -> Arrays:
    """Return the offset and size of each record in a file, and the tally of each feature."""
    places, tallies = [], _Tallies()
    for record, (offset, data) in enumerate(records(file)):
        places.append((offset, len(data) - CHECKSUM_BYTES))
        try:
            features = parse_features(data)
        except BadSample:
            continue  # A corrupt record is reported when a trainer reads that sample.
        for name, feature in features.items():
            if name not in tallies:
                tallies[name] = _Tally()
            tallies[name].add(record, feature if isinstance(feature, list) else [feature])
    encoded = np.frombuffer(msgspec.json.encode(tallies), np.uint8)
    return {"places": np.array(places, np.int64).reshape(-1, 2), "tallies": encoded}


def _tallies_in(index: Arrays) -> _Tallies:
    return msgspec.json.decode(index["tallies"].tobytes(), type=_Tallies)


def _merged_tallies(stored: Sequence[StoredFile], indexes: Sequence[Arrays]) -> _Tallies:
    merged, count = _Tallies(), 0
    for index in indexes:
        for name, tally in _tallies_in(index).items():
            merged.setdefault(name, _Tally()).merge(tally, count)
        count += len(index["places"])
    if count and not merged:
        # No record had features. Parsing the first again raises the cause, unless it is just empty.
        file, index = next(
            each for each in zip(stored, indexes, strict=True) if len(each[1]["places"])
        )
        parse_features(record_range(file, *index["places"][0].tolist()).read())
    return dict(sorted(merged.items()))


class Examples(ContainerSource):
    """One split of TFRecord files."""

    def __init__(
        self, stored: Sequence[StoredFile], indexes: Sequence[Arrays], settings: ContainerSettings
    ) -> None:
        self._index(stored, indexes)
        self._tallies = _merged_tallies(stored, indexes)
        # An Example stores a scalar as a list of one, so such features are served as scalars.
        self._scalars = {
            name
            for name, tally in self._tallies.items()
            if tally.lengths.keys() == {"one"}
            and name not in settings.shapes
            and not is_coordinates_name(name)
        }

    def _index(self, stored: Sequence[StoredFile], indexes: Sequence[Arrays]) -> None:
        self._files, self.places = stored, np.concatenate([each["places"] for each in indexes])
        self._parts = PartIndex([len(each["places"]) for each in indexes])

    def over(self, stored: Sequence[StoredFile], indexes: Sequence[Arrays]) -> "Examples":
        """Return a source with this one's fields, which reads other files.

        Raises SetupError if a feature has more values there than its field can hold.
        """
        for file, index in zip(stored, indexes, strict=True):
            for name, tally in _tallies_in(index).items():
                if name in self.schema and (record := self._first_misfit(name, tally)) is not None:
                    raise SetupError(
                        f"{file.path}, record {record}: {name!r} has another number of values, or "
                        "other line breaks, than in the first and last files, which decide the "
                        'fields under shuffle="blocks". Put this file first, or leave the feature '
                        "out with the key `fields`."
                    )
        other = copy.copy(self)
        other._index(stored, indexes)
        return other

    def _first_misfit(self, name: str, tally: _Tally) -> int | None:
        """Return a record whose feature `_value` would misread, given the tally of its file."""
        own, is_bytes = self._tallies[name], _BYTES in self._tallies[name].examples
        if tally.has_line_breaks and not own.has_line_breaks:
            return min(tally.lengths.values())
        if is_bytes and "several" not in own.lengths:
            return tally.lengths.get("several")
        return (
            tally.lengths.get("several", tally.lengths.get("none"))
            if name in self._scalars
            else None
        )

    def surveys(self) -> Mapping[str, Survey]:
        """Return what the index knows about each feature."""
        return {
            name: Survey(tally.count, tally.examples or tally.lengths, None, tally.has_line_breaks)
            for name, tally in self._tallies.items()
        }

    def __len__(self) -> int:
        return len(self._parts)

    def ranges(self, index: int, names: Collection[str]) -> Sequence[ByteRange]:
        file = self._files[self._parts.find(index)[0]]
        return [record_range(file, *self.places[index].tolist())]

    def key(self, index: int) -> str:
        part, number = self._parts.find(index)
        return f"{self._files[part].name}:{number}"

    def unpack(self, index: int, blobs: Sequence[bytes], names: Collection[str]) -> dict[str, Any]:
        features = parse_features(blobs[0])
        return {name: self._value(name, features[name]) for name in names if name in features}

    def _value(self, name: str, feature: Any) -> Any:
        """Convert a feature, or a list of them, to an array, a byte string or a list of strings."""
        tally, is_sequence = self._tallies[name], isinstance(feature, list)
        steps = list(map(_contents, feature if is_sequence else [feature]))
        if not is_sequence and steps[0][0] in _DTYPES and steps[0][1]:  # This is the usual case.
            numbers = np.array(steps[0][1], _DTYPES[steps[0][0]])
            return numbers[0] if name in self._scalars else numbers
        kinds = {kind for kind, values in steps if values}
        if len(kinds) > 1:
            raise BadSample(f"the steps of its {name!r} differ in type")
        # An empty list may have no type, in which case other records' values supply it.
        kind = next(iter(kinds or tally.examples or [kind for kind, _ in steps]), "")
        if len({len(values) for _, values in steps}) > 1:
            raise BadSample(f"the steps of its {name!r} differ in length")
        if kind == _BYTES:
            strings = [each for _, values in steps for each in values]
            if not is_sequence and "several" not in tally.lengths:
                return strings[0] if strings else b""
            if is_sequence and "several" in tally.lengths:
                raise BadSample(f"a step of its {name!r} may hold several strings")
            return strings
        dtype = _DTYPES.get(kind, np.int64)
        rows = [np.array(values, dtype) for _, values in steps]
        if name in self._scalars:
            rows = [row[0] for row in rows]
        return np.array(rows, dtype) if is_sequence else rows[0]


class RecordBlocks(StreamBlocks[Examples]):
    """Indexes TFRecord files, for a full index or as blocks."""

    index_bytes = 16

    def uncompressed(self, file: StoredFile, state: State) -> StoredFile:
        return uncompressed(file, state, starts_with_record)

    def index(self, file: StoredFile, state: State) -> tuple[Arrays, int]:
        index = remember_index(state, "records", file, _index_file)
        return index, len(index["places"])

    def describe(self, loaded: Sequence[Loaded], state: State) -> Examples:
        stored = [each.file for each in loaded]
        source = Examples(stored, [each.index for each in loaded], self.settings)
        source.describe(stored, source.surveys(), self.settings, state)
        source.set_fingerprints()
        return source

    def joined(self, probed: Examples, loaded: Sequence[Loaded]) -> Examples:
        return probed.over([each.file for each in loaded], [each.index for each in loaded])


class TFRecordFormat(ContainerFormat):
    """The format of TFRecord files, which may be compressed with gzip or zlib."""

    name = "tfrecord"
    endings = tuple(
        ending + compressed
        for compressed in ("", ".gz", ".zlib", ".zz")
        for ending in (*TFRECORD_EXTENSIONS, ".record", ".records")
    )

    def is_shard(self, name: str) -> bool:
        return super().is_shard(name) or bool(_NUMBERED.fullmatch(name))

    def block_reader(self, settings: ContainerSettings) -> RecordBlocks:
        return RecordBlocks(settings)

    def open_shards(
        self, paths: list[Location], settings: ContainerSettings, state: State
    ) -> Examples:
        stored = decompressed(paths, state, starts_with_record)
        index = functools.partial(RecordBlocks(settings).index, state=state)
        indexes = parallel_map(index, stored, f"indexing {paths[0].parent}", "files")
        source = Examples(stored, [each for each, _ in indexes], settings)
        source.describe(stored, source.surveys(), settings, state)
        source.set_fingerprints(source.places, probes(stored, state))
        return source
