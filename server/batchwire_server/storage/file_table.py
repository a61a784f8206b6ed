"""Many files, remembered in flat arrays."""

import array
import copy
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from batchwire_server.core.arrays import Indices, fingerprint
from batchwire_server.state import Arrays
from batchwire_server.storage.base import Version
from batchwire_server.storage.locations import Location, address_of
from batchwire_server.storage.stored import ByteRange, StoredFile


@dataclass
class Listing:
    """Some files of one folder."""

    root: Location
    folder: str
    """Below `root`, and the start of each file's key."""
    names: list[str] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """The three numbers of each file's Version, end to end."""


class Names:
    """Many strings as two arrays, which workers share. A list would be copied into each."""

    def __init__(self, names: Iterable[str] | Iterable[bytes]) -> None:
        text, ends = bytearray(), array.array("q")
        for name in names:
            text += name if isinstance(name, bytes) else name.encode(errors="surrogateescape")
            ends.append(len(text))
            text.append(0)
        self.text, self._ends = np.frombuffer(text, np.uint8), np.frombuffer(ends, np.int64)

    def to_arrays(self) -> Arrays:
        return {"text": self.text, "ends": self._ends}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Names":
        names = cls([])
        names.text, names._ends = arrays["text"], arrays["ends"]
        return names

    def __len__(self) -> int:
        return len(self._ends)

    def raw(self, index: int) -> bytes:
        start = self._ends[index - 1] + 1 if index else 0
        return self.text[start : self._ends[index]].tobytes()

    def __getitem__(self, index: int) -> str:
        return self.raw(index).decode(errors="surrogateescape")


class FileTable:
    """Files as they were when indexed, in the order given."""

    def __init__(self, listings: Iterable[Listing]) -> None:
        """Each listing is packed as it comes, so they need not all be held."""
        roots: dict[Location, int] = {}
        root_of, counts, versions = [], [], array.array("q")

        def names() -> Iterator[str]:
            for each in listings:
                root_of.append(roots.setdefault(each.root, len(roots)))
                counts.append(len(each.names))
                versions.extend(each.versions)
                yield from map(each.folder.__add__, each.names)

        self.names = Names(names())
        self._roots = [address_of(root) for root in roots]
        self._root_of = np.repeat(np.array(root_of, np.min_scalar_type(len(roots))), counts)
        self._versions = np.frombuffer(versions, np.int64).reshape(-1, 3)

    def __len__(self) -> int:
        return len(self._versions)

    @property
    def sizes(self) -> Indices:
        return self._versions[:, 0]

    @property
    def times(self) -> Indices:
        return self._versions[:, 1]

    @property
    def is_remote(self) -> bool:
        return any(storage.is_remote for storage, _ in self._roots)

    @property
    def stamp(self) -> str:
        """Changes when any of the files does, and differs between copies."""
        roots = [storage.resolved(address) for storage, address in self._roots]
        return fingerprint(roots, self._root_of, self.names.text, self._versions)

    def part(self, wanted: range) -> "FileTable":
        """These consecutive files alone."""
        part, rows = copy.copy(self), slice(wanted.start, wanted.stop)
        part.names = Names(map(self.names.raw, wanted))
        part._root_of, part._versions = self._root_of[rows], self._versions[rows]
        return part

    def file(self, index: int) -> StoredFile:
        storage, root = self._roots[self._root_of[index]]
        version = Version(*self._versions[index].tolist())
        return StoredFile(storage, storage.join(root, self.names[index]), version)

    def whole(self, index: int) -> ByteRange:
        return self.file(index).whole

    def path(self, index: int) -> str:
        """For messages."""
        file = self.file(index)
        return file.storage.shown(file.address)

    def relative_name(self, index: int) -> str:
        """Its name, less the folders of an absolute path, which differ between copies."""
        name = self.names[index]
        return os.path.basename(name) if name.startswith("/") else name

    def check(self) -> None:
        for index in range(len(self)):
            self.file(index).check()
