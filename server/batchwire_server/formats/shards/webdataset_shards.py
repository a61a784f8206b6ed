"""The source for one split of WebDataset shards, which reads members by their byte ranges."""

import contextlib
import copy
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from batchwire_server.errors import BadSample
from batchwire_server.formats.shards.webdataset_members import (
    Ending,
    parse_ending,
)
from batchwire_server.formats.shards.webdataset_parts import WITH_PARTS, part_of
from batchwire_server.runtime.arrays import PartIndex
from batchwire_server.runtime.server_limits import MAX_FILE_BYTES
from batchwire_server.sources.containers.container_probe import Survey
from batchwire_server.sources.containers.container_source import ContainerSource
from batchwire_server.state import Arrays
from batchwire_server.storage.containers.npy import load_npz
from batchwire_server.storage.file_table import Names
from batchwire_server.storage.stored_file import ByteRange, StoredFile


def _inflate(data: bytes) -> bytes:
    inflater = zlib.decompressobj(31)  # A `wbits` of 16 + 15 selects the gzip format.
    try:
        content = inflater.decompress(data, MAX_FILE_BYTES)
    except zlib.error as error:
        raise BadSample(f"a .gz member is damaged: {error}") from None
    if not inflater.eof:
        raise BadSample("a .gz member is cut short, or unpacks to over 1 GiB")
    return content


class Shards(ContainerSource):
    """One split of WebDataset shards."""

    def __init__(self, stored: Sequence[StoredFile], indexes: Sequence[Arrays]) -> None:
        self._inside: dict[str, str] = {}
        """Maps a field inside a member, such as `json.label`, to that member's field, `json`."""
        self._joined: dict[str, str] = {}
        """Maps each field that `join_fields` has merged to the merged field."""
        self._index(stored, indexes)

    def over(self, stored: Sequence[StoredFile], indexes: Sequence[Arrays]) -> "Shards":
        """Return a source with this one's fields, which reads other shards."""
        other = copy.copy(self)
        other._index(stored, indexes)
        return other

    def _index(self, stored: Sequence[StoredFile], indexes: Sequence[Arrays]) -> None:
        self._files, self._indexes = stored, indexes
        parsed = (map(parse_ending, each["endings"].tolist()) for each in indexes)
        self._endings: list[list[Ending]] = [
            [each._replace(field=self._joined.get(each.field, each.field)) for each in endings]
            for endings in parsed
        ]
        self._parts = PartIndex([len(index["ends"]) for index in indexes])

    def add_parts(self, surveys: dict[str, Survey], wanted: Collection[str]) -> None:
        """Add the fields that are inside members to `surveys`.

        These are the ones that `wanted` (the key `fields`) names, such as `json.label`. If `wanted`
        is empty, they are all the arrays of each .npz member.
        """
        for outer, survey in list(surveys.items()):
            ending, first = next(iter(survey.examples.items()))
            if (last := parse_ending(ending).last) not in WITH_PARTS:
                continue
            names = [name for name in wanted if name.startswith(f"{outer}.")]
            if last == "npz" and not wanted:
                with contextlib.suppress(BadSample):
                    names = [f"{outer}.{n}" for n in load_npz(self.values(first, [outer])[outer])]
                    del surveys[outer]
            for name in [name for name in names if name not in surveys]:
                self._inside[name] = outer
                surveys[name] = Survey(survey.count, survey.examples)

    def join_fields(self, surveys: dict[str, Survey], names: Collection[str], joined: str) -> None:
        """Merge the fields `names` into the field `joined`. No sample may have more than one."""
        parts = [surveys.pop(name) for name in names]
        examples = {ending: first for part in parts for ending, first in part.examples.items()}
        surveys[joined] = Survey(sum(part.count for part in parts), examples)
        self._joined = dict.fromkeys(names, joined)
        self._index(self._files, self._indexes)

    def __len__(self) -> int:
        return len(self._parts)

    def _members(self, index: int, names: Collection[str]) -> list[tuple[Ending, ByteRange]]:
        names = {self._inside.get(name, name) for name in names}
        part, place = self._parts.find(index)
        start, end = self._indexes[part]["firsts"][place : place + 2].tolist()
        return [
            (self._endings[part][number], ByteRange(self._files[part], offset, size))
            for number, offset, size in self._indexes[part]["members"][start:end].tolist()
            if self._endings[part][number].field in names
        ]

    def ranges(self, index: int, names: Collection[str]) -> Sequence[ByteRange]:
        return [where for _, where in self._members(index, names)]

    def only_member(self, names: Collection[str], index: int) -> ByteRange:
        """Return the byte range of a sample's one member among these fields, or raise BadSample."""
        if len(found := self.ranges(index, names)) != 1:
            raise BadSample(f"it has {len(found)} members that end in {' or '.join(names)}")
        return found[0]

    def key(self, index: int) -> str:
        part, place = self._parts.find(index)
        return f"{self._files[part].name}/{Names.from_arrays(self._indexes[part])[place]}"

    def lasting_key(self, index: int) -> str:
        return self.key(index).partition("/")[2]

    def unpack(self, index: int, blobs: Sequence[bytes], names: Collection[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for (member, _), data in zip(self._members(index, names), blobs, strict=True):
            name, ending, role = member
            if name in values:
                raise BadSample(f"two of its members would both be {name!r}")
            values[name] = data = _inflate(data) if ending.endswith(".gz") else data
            for inner in (each for each in names if self._inside.get(each) == name):
                values[inner] = part_of(data, member.last, inner[len(name) + 1 :])
            if (name == "label" and role not in ("picture", "npy")) or ending.endswith("cls"):
                if not data.strip().removeprefix(b"-").isdigit() or len(data) > 18:
                    raise BadSample(f"expected an integer in its .{ending}, found {data[:20]!r}")
                values[name] = np.int64(int(data))
        return values
