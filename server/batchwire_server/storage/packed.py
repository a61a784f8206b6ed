"""Files that hold many samples, read in place."""

import errno
import functools
import gzip
import hashlib
import io
import math
import mmap
import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire._core.text import byte_size
from batchwire_server.core import timers
from batchwire_server.core.arrays import Indices, fingerprint
from batchwire_server.core.limits import MAX_FILE_BYTES
from batchwire_server.core.parallel import parallel_map
from batchwire_server.core.progress import progress
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.state import State
from batchwire_server.storage import readahead
from batchwire_server.storage.files import Version

_MOST_NPY_HEADER_BYTES = 1 << 14
_PROBES, _PROBE_BYTES = 32, 2048


@dataclass(frozen=True)
class PackedFile:
    """A file as it was when indexed. Every read checks that it still is."""

    path: Path
    version: Version
    origin: "PackedFile | None" = None
    """What it was unpacked from."""

    @classmethod
    def at(cls, path: Path, origin: "PackedFile | None" = None) -> "PackedFile":
        if not path.is_file():
            path.stat()
            raise OSError(errno.EINVAL, "not a regular file", str(path))
        with open(path, "rb") as file:
            version = Version.of(os.fstat(file.fileno()))
        # A replica that shares the state folder may write the same copy again.
        return cls(path, version._replace(touched=0) if origin else version, origin)

    @property
    def size(self) -> int:
        return self.version.size

    @property
    def stamp(self) -> str:
        """Changes when the file does, and differs between copies."""
        stored = self.origin or self
        return fingerprint(os.path.realpath(stored.path), stored.version, self.size)

    @property
    def shown(self) -> Path:
        """The path that the user knows it by."""
        return (self.origin or self).path

    @property
    def name(self) -> str:
        return self.shown.name

    def check(self) -> None:
        if self.origin:
            self.origin.check()
        self.version.check(self.path, os.stat(self.path))

    def read(self, offset: int, size: int) -> bytes:
        """Raises BadSample, without allocating, if the file cannot hold what is asked for."""
        if min(offset, size) < 0 or offset + size > self.size:
            raise BadSample(
                f"{self.name} is cut short: expected {size:,} bytes at offset {offset:,}, "
                f"but it has {self.size:,} in all"
            )
        if size > MAX_FILE_BYTES:
            raise BadSample(
                f"a record of {byte_size(size)}; the limit is {byte_size(MAX_FILE_BYTES)}"
            )
        return readahead.fetch(self._read, offset, size)

    def reads(self, *extents: tuple[int, int]) -> list[readahead.Read]:
        return [(self._read, *extent) for extent in extents if extent[1] <= MAX_FILE_BYTES]

    def _read(self, offset: int, size: int) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), size, offset)
        self.check()
        return data

    def mapped(self) -> NDArray[np.uint8]:
        self.check()
        return _map(self, os.stat(self.path).st_ino)  # a rebuilt copy keeps its size and time

    def probe(self) -> str:
        """A digest of the size and some of the content, for a fingerprint."""
        digest = hashlib.sha256(str(self.size).encode())
        size = min(self.size, _PROBE_BYTES)
        for number in range(_PROBES):
            digest.update(self.read((self.size - size) * number // (_PROBES - 1), size))
        return digest.hexdigest()


def probes(stored: Sequence[PackedFile], state: State) -> list[str]:
    """Each file's probe, read only if the files are new to this server."""

    def compute() -> list[str]:
        what = f"indexing {stored[0].shown.parent}"
        return list(parallel_map(PackedFile.probe, stored, what, "files"))

    subject, stamp = [file.path for file in stored], [file.stamp for file in stored]
    return state.remember_value("probes", subject, stamp, compute) if stored else []


@functools.lru_cache(128)
def _map(file: PackedFile, inode: int) -> NDArray[np.uint8]:
    if not file.size:
        return np.zeros(0, np.uint8)
    with open(file.path, "rb") as opened:
        return np.frombuffer(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


class FilePart(NamedTuple):
    file: PackedFile
    offset: int
    size: int

    @property
    def stamp(self) -> str:
        return fingerprint(self.file.stamp, self.offset, self.size)


@dataclass(frozen=True)
class StoredArray:
    """An array that lies in a file."""

    file: PackedFile
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0
    fortran_order: bool = False

    def __post_init__(self) -> None:
        expected = self.offset + math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape, default=0) < 0 or expected > self.file.size:
            raise SetupError(
                f"{self.file.shown} is cut short: {self.dtype.name} values of "
                f"shape {self.shape} need {expected:,} bytes, but it has {self.file.size:,}"
            )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def part(self) -> FilePart:
        return FilePart(self.file, self.offset, math.prod(self.shape) * self.dtype.itemsize)

    def view(self) -> NDArray[Any]:
        order: Any = "F" if self.fortran_order else "C"
        return np.ndarray(self.shape, self.dtype, self.file.mapped(), self.offset, order=order)

    def take(self, index: Any) -> NDArray[Any]:
        """A copy of some of the values, in this machine's byte order."""
        with timers.reading():
            values = self.view()[index]
            values = values.astype(self.dtype.newbyteorder("="), copy=not values.flags.owndata)
        self.file.check()
        return np.asarray(values)


class Parts:
    """Numbers the samples of several files, one after the other."""

    def __init__(self, lengths: Sequence[int] | Indices) -> None:
        self.starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def find(self, index: int) -> tuple[int, int]:
        """The part, and the place in it."""
        part = int(self.starts.searchsorted(index, "right")) - 1
        return part, int(index - self.starts[part])


class JoinedArrays:
    """Stored arrays of one kind, joined along their first axis."""

    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        self.arrays = arrays
        self.dtype, self.sample_shape = arrays[0].dtype.newbyteorder("="), arrays[0].shape[1:]
        for array in arrays:
            if (array.dtype.newbyteorder("="), array.shape[1:]) != (self.dtype, self.sample_shape):
                raise SetupError(
                    f"{array.file.shown} holds {array.dtype.name} "
                    f"{array.shape[1:]}, but is joined with {self.dtype} {self.sample_shape}"
                )
        self.parts = Parts([len(array) for array in arrays])

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def files(self) -> list[PackedFile]:
        return [array.file for array in self.arrays]

    def take(self, indices: Indices) -> NDArray[Any]:
        if len(self.arrays) == 1:
            return self.arrays[0].take(indices)
        starts = self.parts.starts
        parts = starts.searchsorted(indices, "right") - 1
        result = np.empty((len(indices), *self.sample_shape), self.dtype)
        for part in np.unique(parts).tolist():
            rows = np.flatnonzero(parts == part)
            result[rows] = self.arrays[part].take(indices[rows] - starts[part])
        return result


def copy_at_most(source: Any, target: IO[bytes], size: int) -> None:
    """Copy in blocks, so that a header's claim is never allocated."""
    while size and (block := source.read(min(size, 1 << 20))):
        size -= target.write(block)


def gunzipped(path: Path, state: State) -> PackedFile:
    """The file itself, or a plain copy if it is gzipped."""
    file = PackedFile.at(path)

    def unpack(target: IO[bytes]) -> None:
        try:
            with gzip.open(path) as packed, progress(f"unpacking {path}", "bytes") as bar:
                while block := packed.read(1 << 20):
                    bar.update(target.write(block))
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise SetupError(f"{path} is cut short or damaged: {error}") from None

    if file.read(0, min(file.size, 3)) != b"\x1f\x8b\x08":
        return file
    return PackedFile.at(state.unpacked(path, "", unpack), file)


def npy_header(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The shape, whether it is in Fortran order, the dtype, and where the values start."""
    stream, formats = io.BytesIO(data), np.lib.format
    try:
        is_old = formats.read_magic(stream) == (1, 0)
        read = formats.read_array_header_1_0 if is_old else formats.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except Exception as error:  # NumPy parses the header as Python, and raises as that does
        raise BadSample(f"not in NumPy's .npy format: {error}") from None
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise BadSample(f"it holds {dtype}; expected plain numbers")
    return shape, fortran_order, dtype, stream.tell()


def open_npy(file: PackedFile, start: int = 0) -> StoredArray:
    try:
        data = file.read(start, min(file.size - start, _MOST_NPY_HEADER_BYTES))
        shape, fortran_order, dtype, offset = npy_header(data)
    except BadSample as error:
        raise SetupError(f"{file.shown}: {error}") from None
    return StoredArray(file, dtype, shape, start + offset, fortran_order)


def npz_names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise SetupError(f"{path} is not a whole .npz archive: {error}") from None


def open_npz_member(path: Path, name: str, state: State) -> StoredArray:
    """Mapped in place if it is stored plainly, and otherwise unpacked once."""
    file = PackedFile.at(path)
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            entry = archive.getinfo(f"{name}.npy")
            if entry.compress_type != zipfile.ZIP_STORED:
                copy = state.unpacked(
                    path, name, lambda to: copy_at_most(member, to, entry.file_size)
                )
                return open_npy(PackedFile.at(copy, file))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise SetupError(f"{path}: {name} cannot be unpacked: {error}") from None
    name_and_extra = np.frombuffer(file.read(entry.header_offset + 26, 4), "<u2")
    return open_npy(file, entry.header_offset + 30 + sum(name_and_extra.tolist()))
