"""Arrays that lie in files, such as .npy and .npz files, read in place."""

import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from batchwire_server.core import timers
from batchwire_server.core.arrays import Indices, Parts
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.state import State
from batchwire_server.storage import copies, files
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored import ByteRange, StoredFile

_MOST_NPY_HEADER_BYTES = 1 << 14


@dataclass(frozen=True)
class StoredArray:
    """An array that lies in a file."""

    file: StoredFile
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0
    fortran_order: bool = False

    def __post_init__(self) -> None:
        expected = self.offset + math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape, default=0) < 0 or expected > self.file.size:
            raise SetupError(
                f"{self.file.path} is cut short: {self.dtype.name} values of "
                f"shape {self.shape} need {expected:,} bytes, but it has {self.file.size:,}"
            )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def part(self) -> ByteRange:
        return ByteRange(self.file, self.offset, math.prod(self.shape) * self.dtype.itemsize)

    def view(self) -> NDArray[Any]:
        order: Any = "F" if self.fortran_order else "C"
        return np.ndarray(self.shape, self.dtype, self.file.mapped(), self.offset, order=order)

    def loaded(self) -> NDArray[Any]:
        """All of it, read and not mapped."""
        order: Any = "F" if self.fortran_order else "C"
        return np.ndarray(self.shape, self.dtype, self.part.read(), order=order)

    def take(self, index: Any) -> NDArray[Any]:
        """A copy of some of the values, in this machine's byte order."""
        with timers.reading():
            values = self.view()[index]
            values = values.astype(self.dtype.newbyteorder("="), copy=not values.flags.owndata)
        self.file.check()
        return np.asarray(values)


class JoinedArrays:
    """Stored arrays of one kind, joined along their first axis."""

    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        self.arrays = arrays
        self.dtype, self.sample_shape = arrays[0].dtype.newbyteorder("="), arrays[0].shape[1:]
        for array in arrays:
            if (array.dtype.newbyteorder("="), array.shape[1:]) != (self.dtype, self.sample_shape):
                raise SetupError(
                    f"{array.file.path} holds {array.dtype.name} "
                    f"{array.shape[1:]}, but is joined with {self.dtype} {self.sample_shape}"
                )
        self.parts = Parts([len(array) for array in arrays])

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def files(self) -> list[StoredFile]:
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


def open_npy(file: StoredFile, start: int = 0) -> StoredArray:
    try:
        data = file.read(start, min(file.size - start, _MOST_NPY_HEADER_BYTES))
        shape, fortran_order, dtype, offset = npy_header(data)
    except BadSample as error:
        raise SetupError(f"{file.path}: {error}") from None
    return StoredArray(file, dtype, shape, start + offset, fortran_order)


def npz_names(path: Location) -> list[str]:
    try:
        with files.stored(path).open() as opened, zipfile.ZipFile(opened) as archive:
            return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise SetupError(f"{path} is not a whole .npz archive: {error}") from None


def open_npz_member(path: Location, name: str, state: State) -> StoredArray:
    """Mapped in place if it is stored plainly, and otherwise unpacked once."""
    file = copies.local(files.stored(path), state)
    try:
        with (
            file.open() as opened,
            zipfile.ZipFile(opened) as archive,
            archive.open(f"{name}.npy") as member,
        ):
            entry = archive.getinfo(f"{name}.npy")

            def unpack(target: IO[bytes]) -> None:
                copy_at_most(member, target, entry.file_size)

            if entry.compress_type != zipfile.ZIP_STORED:
                return open_npy(copies.made_from(file, f"{name}.npy", state, unpack, "unpacking"))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise SetupError(f"{path}: {name} cannot be unpacked: {error}") from None
    name_and_extra = np.frombuffer(file.read(entry.header_offset + 26, 4), "<u2")
    return open_npy(file, entry.header_offset + 30 + sum(name_and_extra.tolist()))
