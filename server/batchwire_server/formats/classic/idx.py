"""The `idx` format: MNIST's IDX files, either plain or gzipped."""

import re
import struct

import numpy as np

from batchwire._shared.fields import Field
from batchwire_server.errors import SetupError
from batchwire_server.formats.classic.named_files import NamedFilesFormat
from batchwire_server.sources.array_source import Records
from batchwire_server.sources.base import NoKeys, Source
from batchwire_server.sources.layout.media_types import MEDIA_TYPES
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.index_cache import remember_about
from batchwire_server.storage.local_copies import decompressed
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored_arrays import StoredArray
from batchwire_server.storage.stored_file import StoredFile

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGES = re.compile(r"(.*)images([-_.]idx)\d(.*?)(\.gz)?", re.IGNORECASE)


def _header(file: StoredFile) -> tuple[str, list[int]]:
    """Return the dtype and shape that an IDX file declares."""
    magic = file.read(0, min(file.size, 4))
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not magic[3]:
        raise SetupError(
            f"{file.path}: expected an IDX magic number like 00000803, found {magic.hex()!r}"
        )
    if file.size < 4 + 4 * magic[3]:
        raise SetupError(f"{file.path} is cut short in its header")
    return _DTYPES[magic[2]], [*struct.unpack(f">{magic[3]}I", file.read(4, 4 * magic[3]))]


def _open(path: Location, state: State) -> StoredArray:
    (file,) = decompressed([path], state)
    dtype, shape = remember_about(state, "idx", [file], lambda: _header(file))
    array = StoredArray(file, np.dtype(dtype), tuple(shape), 4 + 4 * len(shape))
    if file.size > array.part.end:
        raise SetupError(f"{path} holds more data than its header's shape {array.shape}")
    return array


def _labels_of(images: Location) -> Location:
    """Return the path of the labels that belong to a file of images, even if it does not exist."""
    match = _IMAGES.fullmatch(images.name)
    if not match:
        raise SetupError(f"{images}: expected a name such as train-images-idx3-ubyte")
    name = f"{match[1]}labels{match[2]}1{match[3]}".lower()
    names = (name, f"{name}.gz")
    if files.can_list(images):
        found = iter(files.named(images.parent, lambda each: each.lower() in names))
    else:
        found = filter(files.is_file, map(images.with_name, names))
    return next(found, images.with_name(name))


class IdxFormat(NamedFilesFormat[NoKeys]):
    """Pairs of image and label files, named like `train-images-idx3-ubyte`."""

    name = "idx"
    settings = NoKeys

    def data_files(self, path: Location) -> list[Location]:
        found = files.named(path, _IMAGES.fullmatch, but_not=MEDIA_TYPES)
        return [each for each in found if each.suffix != ".gz" or each.with_suffix("") not in found]

    def open_split(self, paths: list[Location], settings: NoKeys, state: State) -> Source:
        labels = [_open(_labels_of(path), state) for path in paths]
        images = [_open(path, state) for path in paths]
        for path, image, label in zip(paths, images, labels, strict=True):
            if len(image.shape) not in (3, 4) or 0 in image.shape:
                raise SetupError(f"{path}: expected images, (N, H, W); found {image.shape}")
            if len(label.shape) != 1 or label.dtype.kind == "f":
                raise SetupError(f"{_labels_of(path)}: expected one integer for each image")
        dtype, shape = images[0].dtype.name, (*images[0].shape[1:], 1)[:3]
        image_field = Field(dtype, shape, "image", (0, 255) if dtype == "uint8" else None)
        schema = {"image": image_field, "label": Field("int64")}
        return Records({"image": images, "label": labels}, schema, state)
