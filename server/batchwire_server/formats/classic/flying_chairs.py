"""The `flying-chairs` format: pairs of frames, and the optical flow from the first to the second.

A sample is a triple of files: two images and a `.flo` file. Triples are found by their file names,
or are read from a list. Pixels whose flow is unknown get a flow of 0, and are False in `valid`.
"""

import math
import re
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from batchwire._shared.fields import Field
from batchwire_server.decoders.image.rgb import Pixels, decode_rgb
from batchwire_server.decoders.image.size_limits import check_size
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.runtime.arrays import Samples, fingerprint
from batchwire_server.sources.base import Format, Source
from batchwire_server.sources.layout.file_pairs import check_partners
from batchwire_server.sources.layout.media_types import MEDIA_TYPES
from batchwire_server.sources.located_source import Hints
from batchwire_server.sources.sample_table import Decoder, SampleTable, TableSource
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored_file import ByteRange
from batchwire_server.storage.tables import list_files

Triple = tuple[Location, Sequence[str]]
"""A folder, and the paths of the two frames and the flow relative to it."""

# The full release uses the first set of endings, and FlowNet's examples use the second.
_NAMINGS = (("_img1.ppm", "_img2.ppm", "_flow.flo"), ("-img0.ppm", "-img1.ppm", "-gt.flo"))
_TRIPLES_LIST = "FlyingChairs_release.list"
_SPLIT_FILES = ("FlyingChairs_train_val.txt", "FlyingChairs_release_test_train_split.list")
_DEFAULT_TRAIN_RATIO = 0.9
_UNKNOWN_ABOVE = 1e9  # In a .flo file, a larger magnitude means that the flow is unknown.
_PLAIN_PPM = re.compile(rb"P6\s([1-9]\d{0,4})\s([1-9]\d{0,4})\s255\s")


@dataclass(frozen=True)
class ChairsSettings:
    """The configuration keys of the `flying-chairs` format, which say how to split the data."""

    split_file: Location | None = None
    """A file with a line for each triple: 1 for `train`, or 2 for `val`."""
    train_ratio: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    """The fraction of the triples, from the start, that is `train`. The rest is `test`."""

    def __post_init__(self) -> None:
        if self.split_file and self.train_ratio:
            raise ValueError("split_file and train_ratio exclude each other")


def decode_flo(data: bytes) -> NDArray[np.float32]:
    """Decode a `.flo` file as (H, W, 2)."""
    if len(data) < 12 or not data.startswith(b"PIEH"):
        raise BadSample(f"expected a .flo file, which starts with PIEH; found {data[:4]!r}")
    width, height = struct.unpack_from("<ii", data, 4)
    if min(width, height) < 1 or len(data) != 12 + 8 * width * height:
        raise BadSample(
            f"a flow of {width} x {height} needs {12 + 8 * width * height:,} bytes, but the file "
            f"has {len(data):,}"
        )
    return np.frombuffer(data, "<f4", offset=12).reshape(height, width, 2)


def _decode_frame(data: bytes) -> Pixels:
    """Decode a frame. An 8-bit PPM is used in place, because Pillow would copy it three times."""
    if header := _PLAIN_PPM.match(data):
        width, height = int(header[1]), int(header[2])
        if len(data) == header.end() + 3 * width * height:
            check_size(width, height)
            return np.frombuffer(data, np.uint8, offset=header.end()).reshape(height, width, 3)
    return decode_rgb(data, False)


def _files_for(fields: Collection[str]) -> dict[str, int]:
    """Return the position in a triple of each file that these fields need."""
    wanted = {"flow" if name == "valid" else name for name in fields}
    return {name: n for n, name in enumerate(("image1", "image2", "flow")) if name in wanted}


class _Triples(Decoder):
    """The decoder of triples, which also supplies the sample keys.

    A sample's three files are consecutive rows of one file table. The first file's name is the key.
    """

    def __init__(self, triples: Sequence[Triple], origin: Location) -> None:
        listings = []
        for root in dict.fromkeys(root for root, _ in triples):
            names = [name for folder, names in triples if folder == root for name in names]
            listings += files.look_up_listed(origin, root, names)
        self.table = FileTable(listings)
        image = Field("uint8", (None, None, 3), "image", (0, 255))
        self.schema = {
            "image1": image,
            "image2": image,
            "flow": Field("float32", (None, None, 2), "flow"),
            "valid": Field("bool", (None, None), "mask"),
        }
        self.files = [self.table]

    def __len__(self) -> int:
        return len(self.table) // 3

    def locate(self, row: int, fields: Collection[str]) -> Sequence[ByteRange]:
        return [self.table.whole(3 * row + place) for place in _files_for(fields).values()]

    def key(self, row: int) -> str:
        return self.table.names[3 * row]

    lasting_key = key

    def decode(
        self, row: int, blobs: Sequence[bytes], fields: Collection[str], hints: Hints
    ) -> Samples:
        samples: Samples = {}
        for (name, place), data in zip(_files_for(fields).items(), blobs, strict=True):
            try:
                values = decode_flo(data) if name == "flow" else _decode_frame(data)
            except BadSample as error:
                raise BadSample(f"{self.table.names[3 * row + place]}: {error}") from None
            samples[name] = values[None]
        sizes = {name: array.shape[1:3] for name, array in samples.items()}
        if len(set(sizes.values())) > 1:
            raise BadSample(f"expected frames and flow of one size, found {sizes}")
        if "flow" in samples:
            known = np.abs(samples["flow"]) <= _UNKNOWN_ABOVE  # false for NaN too
            samples["valid"] = np.ones(known.shape[:-1], bool)
            if not known.all():
                samples["valid"] = known[..., 0] & known[..., 1]
                samples["flow"] = np.where(
                    samples["valid"][..., None], samples["flow"], np.float32(0)
                )
        return samples


def _source(triples: Sequence[Triple], origin: Location) -> Source:
    decoder = _Triples(triples, origin)
    identity = fingerprint(decoder.table.names.text, decoder.table.sizes)
    return TableSource(SampleTable(decoder, [decoder]), identity)


def _data_folder(path: Location) -> Location:
    inside = (path / "FlyingChairs_release/data", path / "data")
    return next((folder for folder in inside if files.is_folder(folder)), path)


def marker_files(path: Location) -> list[Location]:
    """Return the files that show that a path is FlyingChairs: its list, or else its flow files."""
    endings = tuple(naming[2] for naming in _NAMINGS)
    if (listed := files.named(path, _TRIPLES_LIST.__eq__)) or not files.is_folder(path):
        return listed
    return files.named(_data_folder(path), lambda name: name.endswith(endings), but_not=MEDIA_TYPES)


def _parse_triple(cells: list[str]) -> list[str] | None:
    return list(map(list_files.listed_path, cells)) if files.extension(cells[2]) == ".flo" else None


def _triples(path: Location) -> list[Triple]:
    listed = path if files.is_file(path) else path / _TRIPLES_LIST
    if files.is_file(listed):
        rows = list_files.read_rows(listed, 3, "two frames and a .flo file", _parse_triple)
        return [(listed.parent, row) for row in rows]
    folder = _data_folder(path)
    present = set(files.names_in(folder))
    wanted = {
        tuple(name.removesuffix(ending) + other for other in naming)
        for naming in _NAMINGS
        for ending in naming
        for name in present
        if name.endswith(ending)
    }
    complete = sorted(names for names in wanted if present.issuperset(names))
    lone = sorted(present & {name for names in wanted.difference(complete) for name in names})
    check_partners(folder, lone, len(lone) + 3 * len(complete), "complete triple", "skip")
    if not complete:
        raise SetupError(
            f"{folder}: expected files such as 00001_img1.ppm, _img2.ppm and _flow.flo"
        )
    return [(folder, names) for names in complete]


def _parse_split(cells: list[str]) -> bool | None:
    found = re.fullmatch(r'"?([12])(\.0*)?"?[,;]*', cells[0])
    return found[1] == "1" if found else None


class FlyingChairsFormat(Format[ChairsSettings]):
    """A FlyingChairs folder or list, split by a split file or else by a ratio."""

    name = "flying-chairs"
    settings = ChairsSettings

    def open_split(self, paths: list[Location], settings: ChairsSettings, state: State) -> Source:
        return _source([triple for path in paths for triple in _triples(path)], paths[0])

    def open_paths(
        self, paths: list[Location], settings: ChairsSettings, state: State
    ) -> dict[str, Source]:
        triples = [triple for path in paths for triple in _triples(path)]
        split_file = settings.split_file
        if not split_file and not settings.train_ratio:
            folder = triples[0][0]
            beside = [paths[0], folder, *([folder.parent] if folder.name == "data" else [])]
            places = (each / name for name in _SPLIT_FILES for each in beside)
            split_file = next(filter(files.exists, places), None)
        if split_file:
            training = list_files.read_rows(split_file, 1, "1 (train) or 2 (val)", _parse_split)
            if len(training) != len(triples):
                raise SetupError(
                    f"{split_file} has {len(training):,} lines, but there are {len(triples):,} "
                    "complete triples. Set train_ratio to split without it."
                )
        else:
            count = math.floor((settings.train_ratio or _DEFAULT_TRAIN_RATIO) * len(triples) + 0.5)
            training = [number < count for number in range(len(triples))]
        splits = {
            name: [each for each, flag in zip(triples, training, strict=True) if flag == wanted]
            for name, wanted in (("train", True), ("val" if split_file else "test", False))
        }
        return {name: _source(chosen, paths[0]) for name, chosen in splits.items() if chosen}
