"""A video file for each sample, with further fields that are all in the index."""

import itertools
import zlib
from collections.abc import Collection, Mapping, Sequence

from batchwire._core.fields import Field
from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.errors import SetupError
from batchwire_server.sources.located import Hints, LocatedSource
from batchwire_server.sources.targets import Values
from batchwire_server.sources.video_clips import VideoClips
from batchwire_server.sources.video_sets import Group, VideoSet
from batchwire_server.state import State
from batchwire_server.storage.file_table import FileTable, Names
from batchwire_server.storage.stored import ByteRange

_GROUP_SIZE = 256  # on average

Fields = Mapping[str, tuple[Field, Values]]
Classes = Mapping[str, Sequence[str]]
"""The names, for those fields that have any."""


class _KnownOfFiles(LocatedSource):
    def __init__(self, table: FileTable, fields: Fields, classes: Classes) -> None:
        self._table, self.files = table, [table]
        self._values = {name: values for name, (_, values) in fields.items()}
        self.schema = {name: field for name, (field, _) in fields.items()}
        named = {name: classes[name] for name in fields if classes.get(name)}
        self.classes = named.pop("label" if "label" in fields else next(iter(named), ""), ())
        self.other_classes = named
        names = Names(map(table.relative_name, range(len(table)))).text
        digests = [(name, each.dtype, values.digest()) for name, (each, values) in fields.items()]
        self.fingerprint = fingerprint(names, table.sizes, digests, self.classes, named)

    def __len__(self) -> int:
        return len(self._table)

    def key(self, index: int) -> str:
        return self._table.names[index]

    def lasting_key(self, index: int) -> str:
        return self._table.relative_name(index)

    def indexed_fields(self, indices: Indices) -> Samples:
        return {name: values.take(indices) for name, values in self._values.items()}

    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        return []

    def decode(
        self, index: int, blobs: Sequence[bytes], fields: Collection[str], hints: Hints
    ) -> Samples:
        return {}


def _groups(table: FileTable) -> list[Group]:
    """They begin at certain names, so a file that is added or removed changes only its own."""
    starts = (n for n in range(1, len(table)) if not zlib.crc32(table.names.raw(n)) % _GROUP_SIZE)
    groups = []
    for start, stop in itertools.pairwise([0, *starts, len(table)]):
        stored = [table.file(number) for number in range(start, stop)]
        subject = [stored[0].subject, fingerprint([file.address for file in stored])]
        groups.append(Group(range(start, stop), subject, [file.version for file in stored]))
    return groups


def clips_of_files(table: FileTable, fields: Fields, classes: Classes, state: State) -> VideoClips:
    first = table.file(0).path
    origin = first.parents[table.relative_name(0).count("/")]
    videos = VideoSet(table.whole, _groups(table), origin, state)
    if not videos.lengths.any():
        raise SetupError(f"no video can be read: {videos.first_fault(table.path)}")
    videos.report(table.names.__getitem__)
    return VideoClips(videos, _KnownOfFiles(table, fields, classes))
