"""Compact tables of the names and versions of many files.

They are flat NumPy arrays, which workers share. Python lists would be copied into each worker.
"""

import array
import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire_server.runtime.arrays import Indices, fingerprint
from batchwire_server.state import Arrays
from batchwire_server.storage.base import Storage, Version
from batchwire_server.storage.locations import Location, address_of
from batchwire_server.storage.stored_file import ByteRange, StoredFile

_SEARCHED_AT_ONCE = 1 << 20


@dataclass
class Listing:
    """The names and versions of some files below one folder, from which a `FileTable` is built."""

    root: Location
    folder: str
    """The folder's path below `root`, which ends in "/" unless empty. It starts each file's key."""
    names: Sequence[str]
    versions: Indices
    """The three numbers of each file's Version, with a row for each file."""


class Names:
    """A read-only sequence of strings, stored as one array of bytes and one of end offsets."""

    def __init__(self, names: Iterable[str] | Iterable[bytes]) -> None:
        text, ends = bytearray(), array.array("q")
        for name in names:
            text += name if isinstance(name, bytes) else name.encode(errors="surrogateescape")
            ends.append(len(text))
            text.append(0)
        self.text, self._ends = np.frombuffer(text, np.uint8), np.frombuffer(ends, np.int64)

    @classmethod
    def of_text(cls, text: "bytes | array.array[int]") -> "Names":
        """Build from concatenated strings that each end in a NUL and contain no other NUL."""
        packed, done = np.frombuffer(text, np.uint8), 0
        count = len(packed) - np.count_nonzero(packed)
        ends = np.empty(count, np.uint32 if len(packed) < 1 << 32 else np.int64)
        for start in range(0, len(packed), _SEARCHED_AT_ONCE):
            found = np.flatnonzero(packed[start : start + _SEARCHED_AT_ONCE] == 0)
            ends[done : done + len(found)] = start + found
            done += len(found)
        return cls.from_arrays({"text": packed, "ends": ends})

    def to_arrays(self) -> Arrays:
        """Return the two arrays, in the form that `State.remember` stores."""
        return {"text": self.text, "ends": self._ends}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Names":
        """Build from the result of `to_arrays`, without copying."""
        names = cls([])
        names.text, names._ends = arrays["text"], arrays["ends"]
        return names

    def __len__(self) -> int:
        return len(self._ends)

    def raw(self, index: int) -> bytes:
        """Return one string as undecoded bytes."""
        start = self._ends.item(index - 1) + 1 if index else 0
        return self.text[start : self._ends.item(index)].tobytes()

    def joined(self, start: int, end: int) -> str:
        """Return the strings that `between` does, with a NUL between each two."""
        text = self.text[self._ends[start - 1] + 1 if start else 0 : self._ends[end - 1]]
        return text.tobytes().decode(errors="surrogateescape")

    def between(self, start: int, end: int) -> list[str]:
        """Return the strings from `start` up to but excluding `end`. There must be at least one."""
        return self.joined(start, end).split("\0")

    def __getitem__(self, index: int) -> str:
        return self.raw(index).decode(errors="surrogateescape")


class FolderRun(NamedTuple):
    """Consecutive files of a `FileTable` that are directly in one folder."""

    address: str
    """The folder's address."""
    prefix: str
    """The folder's path below the table's root, with which each name in the table starts."""
    table_names: Names
    start: int
    end: int

    def names(self) -> list[str]:
        """Return the files' names within the folder."""
        return [name[len(self.prefix) :] for name in self.table_names.between(self.start, self.end)]

    def has_exactly(self, names: Sequence[str]) -> bool:
        """Return whether `names()` equals these names, without making a string for each file."""
        return len(names) == self.end - self.start and (
            self.prefix + f"\0{self.prefix}".join(names)
            == self.table_names.joined(self.start, self.end)
        )


class FileTable:
    """A sequence of files, each with its name below a root and the version that was indexed."""

    names: Names
    _roots: list[tuple[Storage, str]]
    _root_of: NDArray[Any]
    _versions: Indices
    _folder_starts: Indices | None = None
    """The first row of each run of files in one folder, if the table was built folder by folder."""

    def __init__(self, parts: Iterable["Listing | FileTable"]) -> None:
        """Concatenate the parts. Each is packed as it arrives, so not all need be in memory."""
        roots: dict[tuple[Storage, str], int] = {}
        root_of, counts, text, versions = [], [], array.array("B"), array.array("q")
        starts: list[int] | None = []
        last_folder = None
        for part in parts:
            if isinstance(part, Listing):
                root_of.append(roots.setdefault(address_of(part.root), len(roots)))
                counts.append(len(part.names))
                if not part.names:
                    continue
                names = part.folder + f"\0{part.folder}".join(part.names) + "\0"
                if starts is None or names.count("/") > len(part.names) * part.folder.count("/"):
                    starts = None
                elif last_folder != (last_folder := (root_of[-1], part.folder)):
                    starts.append(len(versions) // 3)
                versions.frombytes(part.versions.tobytes())
                text.frombytes(names.encode(errors="surrogateescape"))
            else:
                starts = None
                numbers = [roots.setdefault(root, len(roots)) for root in part._roots]
                run_starts = np.flatnonzero(np.diff(part._root_of.astype(np.int32), prepend=-1))
                root_of += [numbers[own] for own in part._root_of[run_starts]]
                counts += np.diff(run_starts, append=len(part)).tolist()
                versions.frombytes(part._versions.tobytes())
                text.frombytes(part.names.text.data)
        self.names, self._roots = Names.of_text(text), list(roots)
        self._root_of = np.repeat(np.array(root_of, np.min_scalar_type(len(roots))), counts)
        self._versions = np.frombuffer(versions, np.int64).reshape(-1, 3)
        self._folder_starts = None if starts is None else np.array(starts, np.int64)

    @classmethod
    def of_text(cls, root: Location, names: bytes, versions: Indices) -> "FileTable":
        """Build from NUL-terminated names, and one row of Version numbers for each name."""
        table = cls.__new__(cls)
        table.names, table._roots = Names.of_text(names), [address_of(root)]
        table._root_of, table._versions = np.zeros(len(versions), np.uint8), versions
        return table

    def __len__(self) -> int:
        return len(self._versions)

    @property
    def sizes(self) -> Indices:
        return self._versions[:, 0]

    @property
    def times(self) -> Indices:
        """The `Version.modified` of each file."""
        return self._versions[:, 1]

    @property
    def is_remote(self) -> bool:
        return any(storage.is_remote for storage, _ in self._roots)

    @property
    def stamp(self) -> str:
        """A digest that changes when any file does, and that differs for a copy at another path."""
        roots = [storage.resolved(address) for storage, address in self._roots]
        return fingerprint(roots, self._root_of, self.names.text, self._versions)

    def _name_chunks(self) -> Iterator[tuple[Storage, str, list[str]]]:
        """Yield the names in consecutive chunks, each with its storage and its one root."""
        new_roots = np.flatnonzero(np.diff(self._root_of)) + 1
        cuts = sorted({*range(0, len(self), 1 << 16), *new_roots.tolist(), len(self)})
        for start, end in itertools.pairwise(cuts):
            storage, root = self._roots[self._root_of[start]]
            yield storage, root, self.names.between(start, end)

    def names_by_root(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the names of all files in chunks, each with the address of the root above them."""
        return ((root, names) for _, root, names in self._name_chunks())

    def folder_runs(self) -> list[FolderRun] | None:
        """Divide the files into runs that are each in one folder. Return None if unknown."""
        if self._folder_starts is None:
            return None
        runs = []
        for start, end in itertools.pairwise([*self._folder_starts.tolist(), len(self)]):
            storage, root = self._roots[self._root_of.item(start)]
            folder = "".join(self.names[start].rpartition("/")[:2])
            runs.append(FolderRun(storage.join(root, folder[:-1]), folder, self.names, start, end))
        return runs

    def folders(self) -> Iterator[str]:
        """Yield the addresses of the folders that hold the files. A folder may be repeated."""
        if (runs := self.folder_runs()) is not None:
            yield from (run.address for run in runs)
            return
        for storage, root, names in self._name_chunks():
            for folder in sorted({name.rpartition("/")[0] for name in names}):
                yield storage.join(root, folder)

    def part(self, wanted: range) -> "FileTable":
        """Return a table of only these consecutive files."""
        part, rows = copy.copy(self), slice(wanted.start, wanted.stop)
        part.names = Names(map(self.names.raw, wanted))
        part._root_of, part._versions = self._root_of[rows], self._versions[rows]
        part._folder_starts = None
        return part

    def file(self, index: int) -> StoredFile:
        """Return one file, at the version that was indexed."""
        storage, root = self._roots[self._root_of.item(index)]
        version = Version(*self._versions[index].tolist())
        return StoredFile(storage, storage.join(root, self.names[index]), version)

    def whole(self, index: int) -> ByteRange:
        """Return the byte range that covers all of one file."""
        return self.file(index).whole

    def path(self, index: int) -> str:
        """Return one file's path or URL, for messages."""
        file = self.file(index)
        return file.storage.shown(file.address)

    def relative_name(self, index: int) -> str:
        """Return a file's name in a form that is the same in every copy of the dataset.

        An absolute path is reduced to its last component.
        """
        name = self.names[index]
        return os.path.basename(name) if name.startswith("/") else name

    def check(self) -> None:
        """Raise OSError if any local file has changed since it was indexed."""
        for index in range(len(self)):
            self.file(index).check()
