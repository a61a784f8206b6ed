"""The `cifar` format: CIFAR-10 and CIFAR-100, as binary files or as Python pickles.

A binary record is one or two label bytes followed by the pixels. A pickle is converted once into a
derived file with that layout, so that both versions are served by the same code.
"""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Annotated, Any

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from batchwire._shared.fields import Field
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.sources.array_source import RecordDecoder, RecordKeys
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.columns.column_types import label_column
from batchwire_server.sources.layout.media_types import MEDIA_TYPES
from batchwire_server.sources.layout.split_names import splits_by_name
from batchwire_server.sources.sample_table import SampleTable, TableSource
from batchwire_server.state import Arrays, State
from batchwire_server.storage import files, listing_cache, local_copies
from batchwire_server.storage.bulk_reads import probes
from batchwire_server.storage.containers import safe_pickle
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored_arrays import JoinedArrays, StoredArray
from batchwire_server.storage.tables import list_files

Length = Annotated[int, msgspec.Meta(ge=1, le=16_384)]
_NAMES = re.compile(r"(data|train|test|val\w*)_batch(_\d+)?(\.bin)?|(train|test)(\.bin)?", re.I)


@dataclass(frozen=True)
class CifarSettings:
    """The configuration keys of the `cifar` format."""

    shape: tuple[Length, Length, Length] = (3, 32, 32)
    """The stored shape of each image, as (C, H, W)."""


class _Pixels(RecordDecoder):
    """The decoder of a record's pixels, which follow its labels as one plane per channel."""

    def values_of(self, records: NDArray[Any]) -> NDArray[Any]:
        height, width, channels = (axis or 0 for axis in self.field.shape)
        planes = records[:, -height * width * channels :].reshape(len(records), channels, -1)
        # cv2.merge is several times as fast as transposing with NumPy.
        merged = cv2.merge(list(planes.swapaxes(0, 1))) if channels <= 4 else planes.swapaxes(1, 2)
        return merged.reshape(len(records), height, width, channels)


def _source(
    records: JoinedArrays, shape: tuple[int, int, int], classes: Sequence[str], state: State
) -> Source:
    label_bytes, stored = records.sample_shape[0] - math.prod(shape), records.files

    def compute() -> Arrays:
        blocks = (rows[:, :label_bytes].copy() for each in records.arrays for rows in each.blocks())
        return {"labels": np.concatenate([np.zeros((0, label_bytes), np.uint8), *blocks])}

    subject, stamp = [shape, *(each.subject for each in stored)], [each.stamp for each in stored]
    labels = state.remember("cifar-labels", subject, [stamp, label_bytes], compute)["labels"]
    keys = RecordKeys(records.parts, [file.path.name for file in stored])
    if classes and labels[:, -1].max(initial=0) >= len(classes):
        row = int(labels[:, -1].argmax())
        raise SetupError(
            f"{stored[0].path.parent} names {len(classes)} classes, but the record "
            f"{keys.key(row)} has the label {labels[row, -1]}"
        )
    columns = {"label": label_column(labels[:, -1].astype(np.int64), classes)}
    if label_bytes == 2:
        columns["coarse_label"] = label_column(labels[:, 0].astype(np.int64))
    pixels = _Pixels("image", Field("uint8", (*shape[1:], shape[0]), "image", (0, 255)), records)
    by_file = np.split(labels, records.parts.starts[1:-1])
    identity = fingerprint(shape, classes, probes(stored, state), *by_file)
    return TableSource(SampleTable(keys, [pixels], columns), identity)


def _unpickle(path: Location) -> dict[str, Any]:
    file = files.stored(path)
    try:
        entries = safe_pickle.load(file.read(0, file.size)).items()
        return {_text(key): value for key, value in entries}
    except (ValueError, AttributeError, BadSample) as error:
        raise SetupError(f"{path} is not a CIFAR pickle: {error}") from None


def _text(value: Any) -> str:
    """Decode a Python 2 string, which names no encoding, as Latin-1, like other CIFAR readers."""
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


def _write_records(path: Location, pixel_bytes: int, target: IO[bytes]) -> None:
    """Convert a pickle to binary records, after one byte that holds the labels per record."""
    batch = _unpickle(path)
    names = ["labels"] if "labels" in batch else ["coarse_labels", "fine_labels"]
    try:
        pixels = batch["data"].to_uint8()
        labels = np.array([list(bytes(list(batch[name]))) for name in names], np.uint8).T
        if pixels.shape != (len(labels), pixel_bytes):
            raise ValueError(f"data is {pixels.shape}, and there are {len(labels):,} labels")
    except (KeyError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise SetupError(
            f"{path}: expected uint8 `data` of shape (N, {pixel_bytes}) and N labels: {error!r}"
        ) from None
    target.write(bytes([len(names)]) + np.hstack([labels, pixels]).tobytes())


def _open(path: Location, pixel_bytes: int, state: State) -> StoredArray:
    """Return a file's records as a uint8 array with one row per record."""
    file, offset = files.stored(path), 0
    if path.suffix.lower() != ".bin":
        write = functools.partial(_write_records, path, pixel_bytes)
        file, offset = (
            local_copies.derived_from(file, str(pixel_bytes), state, write, "unpacking"),
            1,
        )
        label_bytes = file.read(0, 1)[0]
    else:
        fine = files.exists(path.parent / "fine_label_names.txt")
        by_size = file.size % (pixel_bytes + 1) and not file.size % (pixel_bytes + 2)
        label_bytes = 2 if fine or (by_size and "batch" not in path.name.lower()) else 1
    size = label_bytes + pixel_bytes
    count, odd_bytes = divmod(file.size - offset, size)
    if odd_bytes:
        raise SetupError(
            f"{path} is cut short: expected records of {size:,} bytes, but record {count:,} has "
            f"{odd_bytes:,}"
        )
    return StoredArray(file, np.dtype(np.uint8), (count, size), offset)


def _classes(folder: Location) -> list[str]:
    """Return the class names from CIFAR's metadata files, or [] if there are none."""
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        if files.exists(folder / name):
            return list(
                filter(None, map(str.strip, list_files.read_text(folder / name).splitlines()))
            )
    for name, key in (("batches.meta", "label_names"), ("meta", "fine_label_names")):
        if files.is_file(folder / name):
            listing_cache.current().indexed.append(files.stored(folder / name))
            if isinstance(found := _unpickle(folder / name).get(key), list):
                return [_text(each) for each in found]
    return []


def data_files(path: Location) -> list[Location]:
    """Return the files at a path that are named like CIFAR's batches, in numerical order."""
    found = files.named(path, _NAMES.fullmatch, but_not=MEDIA_TYPES)
    return sorted(found, key=lambda each: (len(each.name), each.name))


class CifarFormat(Format[CifarSettings]):
    """CIFAR's batch files, which are sorted into splits by their names."""

    name = "cifar"
    settings = CifarSettings

    def find_splits(self, path: Location, settings: CifarSettings) -> Splits:
        return splits_by_name(data_files(path) or [path], path, otherwise="train")

    def open_split(self, paths: list[Location], settings: CifarSettings, state: State) -> Source:
        arrays = [_open(path, math.prod(settings.shape), state) for path in paths]
        classes = _classes(paths[0].parent)
        return _source(JoinedArrays(arrays, state), settings.shape, classes, state)
