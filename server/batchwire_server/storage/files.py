"""Finding many files, and remembering them in flat arrays."""

import errno
import functools
import itertools
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchwire._core.text import byte_size
from batchwire_server.core.arrays import Indices, fingerprint
from batchwire_server.core.limits import MAX_FILE_BYTES
from batchwire_server.core.parallel import in_ranges, parallel_map
from batchwire_server.errors import BadSample, SetupError, cannot_read
from batchwire_server.state import Arrays
from batchwire_server.storage import readahead

_LITTER = {"__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN", "Thumbs.db"}


class FileChanged(OSError):
    """The file is no longer the one that was indexed."""

    def __init__(self, path: Path | str) -> None:
        message = "it has changed since the server indexed it; reload the server with SIGHUP"
        super().__init__(errno.ESTALE, message, str(path))


class FileTouched(FileChanged):
    """Only its status time differs: it was moved, linked or given other permissions, or it was
    rewritten and had its modification time put back."""


class Version(NamedTuple):
    """What tells a file from a later one at the same path."""

    size: int
    modified: int
    touched: int
    """The status time, which no program can put back. 0 means that it is not watched."""

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def check(self, path: Path | str, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise FileChanged(path)
        if self.touched and status.st_ctime_ns != self.touched:
            raise FileTouched(path)


def is_litter(name: str) -> bool:
    """Left by an operating system or a tool, and never part of a dataset."""
    return name.startswith(".") or name in _LITTER


def extension(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot > 0 else ""


def subfolders(path: Path) -> list[Path]:
    with os.scandir(path) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not is_litter(entry.name)]
    return [path / name for name in sorted(names)]


def contents(path: Path, *extensions: str) -> list[Path]:
    """The files in a folder, or the one file given, that have any of the extensions."""
    folder, names = (path, next(walk(path))[1]) if path.is_dir() else (path.parent, [path.name])
    return [folder / n for n in sorted(names) if not extensions or extension(n) in extensions]


def walk(root: Path, below: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each folder's path below `root`, ending in "/" unless empty, and its files' names.

    Links are followed, except back into a folder above.
    """
    top = os.stat(root)
    pending = [(below, ((top.st_dev, top.st_ino),) * bool(below))]
    while pending:
        folder, above = pending.pop()
        status = os.stat(root / folder)
        identity = (status.st_dev, status.st_ino)
        if identity in above:
            continue
        names = []
        with os.scandir(root / folder) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                if entry.is_dir():
                    pending.append((f"{folder}{entry.name}/", (*above, identity)))
                else:
                    names.append(entry.name)
        yield folder, names


def holds(root: Path, extensions: Collection[str]) -> bool:
    return any(extension(name) in extensions for _, names in walk(root) for name in names)


@dataclass
class Listing:
    """Some files of one folder."""

    root: Path
    folder: str
    """Below `root`, and the start of each file's key."""
    names: list[str] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """The three numbers of each file's Version, end to end."""


def list_files(
    root: Path, folder: str, names: Iterable[str], passed_over: Counter[str] | None = None
) -> Listing:
    """Look up the named files. One that is not a regular file is counted, or else an error."""
    listing = Listing(root, folder)
    descriptor = os.open(root / folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            try:
                status = os.stat(name, dir_fd=descriptor)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(root / folder / name)) from None
            if stat.S_ISREG(status.st_mode):
                listing.names.append(name)
                listing.versions += status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif passed_over is None:
                raise OSError(errno.EINVAL, "not a regular file", str(root / folder / name))
            else:
                passed_over["not regular files"] += 1
    finally:
        os.close(descriptor)
    return listing


def look_up_listed(listed_in: Path, root: Path, names: Sequence[str]) -> list[Listing]:
    """The files that a list names, in its order."""
    parts = [names[part.start : part.stop] for part in in_ranges(len(names), 4096)]
    look_up = functools.partial(list_files, root, "")
    try:
        return list(parallel_map(look_up, parts, f"indexing {listed_in}", "parts"))
    except OSError as error:
        raise SetupError(f"{listed_in}: {cannot_read(root, error)}") from None


class Names:
    """Many strings as two arrays, which workers share. A list would be copied into each."""

    def __init__(self, names: Sequence[str] | Sequence[bytes]) -> None:
        encoded = [
            name if isinstance(name, bytes) else name.encode(errors="surrogateescape")
            for name in names
        ]
        # In parts, since a join takes 80 bytes for each item.
        parts = (
            b"\0".join([*encoded[r.start : r.stop], b""]) for r in in_ranges(len(encoded), 4096)
        )
        self.text = np.frombuffer(b"".join(parts), np.uint8)
        self._ends = (np.fromiter(map(len, encoded), np.int64, len(encoded)) + 1).cumsum() - 1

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

    def __init__(self, listings: Sequence[Listing]) -> None:
        roots = {root: n for n, root in enumerate(dict.fromkeys(each.root for each in listings))}
        self._roots = [str(root) for root in roots]
        self._root_of = np.repeat(
            np.array([roots[each.root] for each in listings], np.int32),
            [len(each.names) for each in listings],
        )
        self.names = Names([each.folder + name for each in listings for name in each.names])
        numbers = itertools.chain.from_iterable(each.versions for each in listings)
        self._versions = np.fromiter(numbers, np.int64).reshape(-1, 3)

    def __len__(self) -> int:
        return len(self._versions)

    @property
    def sizes(self) -> Indices:
        return self._versions[:, 0]

    @property
    def times(self) -> Indices:
        return self._versions[:, 1]

    @property
    def stamp(self) -> str:
        """Changes when any of the files does, and differs between copies."""
        roots = [os.path.realpath(root) for root in self._roots]
        return fingerprint(roots, self._root_of, self.names.text, self._versions)

    def version(self, index: int) -> Version:
        return Version(*self._versions[index].tolist())

    def path(self, index: int) -> str:
        return os.path.join(self._roots[self._root_of[index]], self.names[index])

    def relative_name(self, index: int) -> str:
        """Its name, less the folders of an absolute path, which differ between copies."""
        name = self.names[index]
        return os.path.basename(name) if name.startswith("/") else name

    def verify(self, *indices: int) -> None:
        for index in indices:
            path = self.path(index)
            self.version(index).check(path, os.stat(path))

    def check(self) -> None:
        self.verify(*range(len(self)))

    def reads(self, *indices: int) -> list[readahead.Read]:
        return [(self._read, index) for index in indices]

    def read(self, index: int) -> bytes:
        return readahead.fetch(self._read, index)

    def read_part(self, index: int, offset: int, size: int) -> bytes:
        with open(path := self.path(index), "rb", buffering=0) as file:
            data = os.pread(file.fileno(), size, offset)
            self.version(index).check(path, os.fstat(file.fileno()))
        return data

    def _read(self, index: int) -> bytes:
        path, version = self.path(index), self.version(index)
        if version.size > MAX_FILE_BYTES:
            raise BadSample(
                f"the file is {byte_size(version.size)}, and the limit is "
                f"{byte_size(MAX_FILE_BYTES)}"
            )
        with open(path, "rb", buffering=0) as file:
            data = file.readall()
            version.check(path, os.fstat(file.fileno()))
        return data
