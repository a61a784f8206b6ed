"""`Storage` for the file systems that are mounted on the server."""

import errno
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

from batchwire_server.kernels.file_status import stat_files
from batchwire_server.storage.base import (
    Entry,
    FileChanged,
    FileTouched,
    Folder,
    Kind,
    Storage,
    Version,
)

_MEANS_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)

LOOKED_UP_AT_ONCE = 4096
"""How many files are looked up as one part of the work."""


def scan_folder(address: str) -> tuple[list[str], list[str], list[str]]:
    """Return the names of a folder's files, of its subfolders, and of the links among both."""
    files, folders, links = list[str](), list[str](), list[str]()
    with os.scandir(address) as entries:
        for entry in entries:
            (folders if entry.is_dir() else files).append(entry.name)
            if entry.is_symlink():
                links.append(entry.name)
    return files, folders, links


def packed_names(folder: str, names: Sequence[str]) -> bytes:
    """Return the names of files in a folder in the form that `stat_files` takes."""
    packed = os.fsencode("\0".join([*names, ""]))
    if packed.count(0) != len(names):
        raise OSError(errno.EINVAL, "the name of a file in it holds a NUL", folder)
    return packed


def regular_files(
    folder: str, names: Sequence[str], errors: NDArray[np.int32]
) -> NDArray[np.bool_]:
    """Return which files are regular, by the errors of `stat_files`. Raise for a missing one."""
    for row in np.flatnonzero(errors).tolist():
        if (number := int(errors[row])) != errno.EINVAL:
            raise OSError(number, os.strerror(number), os.path.join(folder, names[row]))
    return np.equal(errors, 0)


@dataclass(frozen=True)
class LocalFiles(Storage):
    """The local file system. Each read also checks that the file has not changed."""

    def shown(self, address: str) -> str:
        return address

    def resolved(self, address: str) -> str:
        return os.path.realpath(address)

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def entry(self, address: str) -> Entry:
        try:
            status = os.stat(address)
        except ValueError:  # The name holds a NUL, as a table cell that is tried as a name may.
            return Entry(Kind.MISSING)
        except OSError as error:
            if error.errno in _MEANS_MISSING:
                return Entry(Kind.MISSING)
            raise
        if stat.S_ISREG(status.st_mode):
            return Entry(Kind.FILE, Version(status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return Entry(Kind.FOLDER if stat.S_ISDIR(status.st_mode) else Kind.OTHER)

    def list(self, address: str) -> Folder:
        status, (files, folders, _) = os.stat(address), scan_folder(address)
        return Folder(files, folders, (status.st_dev, status.st_ino))

    def versions(self, folder: str, names: Sequence[str]) -> Sequence[Version | None]:
        versions, errors = stat_files(folder, packed_names(folder, names))
        rows = zip(versions.tolist(), regular_files(folder, names, errors), strict=True)
        return [Version(*row) if is_regular else None for row, is_regular in rows]

    def read(self, address: str, version: Version, offset: int, size: int) -> bytes:
        descriptor = os.open(address, os.O_RDONLY)
        try:
            data = os.pread(descriptor, size, offset)
            while len(data) < size:  # A network file system may return a short read.
                if not (more := os.pread(descriptor, size - len(data), offset + len(data))):
                    break
                data += more
            self._compare(address, version, os.fstat(descriptor))
        finally:
            os.close(descriptor)
        if len(data) < size:
            raise OSError(errno.EIO, "it holds fewer bytes than its size says", address)
        return data

    def open(self, address: str, version: Version) -> IO[bytes]:
        return open(address, "rb")

    def check(self, address: str, version: Version) -> None:
        self._compare(address, version, os.stat(address))

    def _compare(self, path: str, version: Version, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (version.size, version.modified):
            raise FileChanged(path)
        if status.st_ctime_ns != version.touched:
            raise FileTouched(path)


@dataclass(frozen=True)
class DerivedFiles(LocalFiles):
    """The storage for derived files, which the server has written into its state folder.

    Here a version holds the inode number in place of the status change time, so chmod and chown do
    not disturb readers. Any other change raises FileTouched, after which the server verifies the
    file or writes it again.
    """

    def version_of(self, status: os.stat_result) -> Version:
        """Return the version of a derived file that has this status."""
        return Version(status.st_size, status.st_mtime_ns, status.st_ino % 2**63)

    def read(self, address: str, version: Version, offset: int, size: int) -> bytes:
        try:
            return super().read(address, version, offset, size)
        except FileNotFoundError:
            raise FileTouched(address) from None

    def check(self, address: str, version: Version) -> None:
        try:
            super().check(address, version)
        except FileNotFoundError:
            raise FileTouched(address) from None

    def _compare(self, path: str, version: Version, status: os.stat_result) -> None:
        if self.version_of(status) != version:
            raise FileTouched(path)


LOCAL, DERIVED = LocalFiles(), DerivedFiles()
