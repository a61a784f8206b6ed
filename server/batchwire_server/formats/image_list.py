"""Caffe's image lists: a path and an integer label on each line."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import cv2
import msgspec
import numpy as np

from batchwire.transforms._geometry import MAX_SIDE
from batchwire_server.core.arrays import fingerprint
from batchwire_server.decoders.caffe_mean import read_mean
from batchwire_server.decoders.images import (
    IMAGE_EXTENSIONS,
    ImageSettings,
    Pixels,
    decode_like_opencv,
)
from batchwire_server.decoders.jpeg_window import Window
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.image_files import ImageFiles
from batchwire_server.sources.pixels import check_image_files
from batchwire_server.sources.splits import splits_by_name
from batchwire_server.state import State
from batchwire_server.storage import files, lists

Side = Annotated[int, msgspec.Meta(ge=0, le=MAX_SIDE)]
_LABEL = re.compile(r"([+-]?\d{1,18})(\.0*)?", re.ASCII)
_EXTENSIONS = "|".join(map(re.escape, IMAGE_EXTENSIONS))
_LISTED_IMAGE = re.compile(rf"({_EXTENSIONS})[\"\s,;|]+[+-]?\d", re.IGNORECASE)


@dataclass(frozen=True)
class ListSettings(ImageSettings):
    root_folder: Path | None = None
    is_color: bool = True
    new_height: Side = 0
    new_width: Side = 0
    channel_order: Literal["rgb", "bgr"] = "rgb"
    mean_file: Path | None = None

    def __post_init__(self) -> None:
        if bool(self.new_height) != bool(self.new_width):
            raise ValueError("new_height and new_width must both be 0, or both above 0")


class ListedImages(ImageFiles):
    def __init__(self, table: files.FileTable, labels: list[int], settings: ListSettings) -> None:
        super().__init__(table, np.array(labels, np.int64), (), settings)
        self._settings = settings
        self.bgr = settings.channel_order == "bgr"
        size = (settings.new_height or None, settings.new_width or None)
        shape = (*size, 3 if settings.is_color else 1)
        self.schema["image"] = replace(self.schema["image"], shape=shape)
        self.schema["label"] = replace(self.schema["label"], range=(min(labels), max(labels)))
        if settings.mean_file:  # Caffe computed it from BGR images
            mean = read_mean(settings.mean_file)
            self.mean = mean if self.bgr else mean[..., ::-1].copy()
        self.fingerprint = fingerprint(self.fingerprint, shape, self.bgr, self.mean)

    def drafted(self, side: int) -> Source:
        return self if self._settings.new_height else super().drafted(side)

    def _decode(self, index: int, window: Window | None) -> Pixels:
        settings = self._settings
        if settings.is_color:
            pixels = super()._decode(index, None if settings.new_height else window)
            pixels = pixels[..., ::-1] if self.bgr else pixels
        else:
            pixels = decode_like_opencv(self._table.read(index), 1, self._upright)
        if not settings.new_height:
            return pixels
        resized = cv2.resize(pixels, (settings.new_width, settings.new_height))
        return resized.reshape(settings.new_height, settings.new_width, -1).astype(np.uint8)


def _parse(cells: list[str]) -> tuple[str, int] | None:
    label = _LABEL.fullmatch(cells[1])
    return (lists.listed_path(cells[0]), int(label[1])) if label else None


def _is_list(path: Path) -> bool:
    if not path.is_file():
        return False
    lines = [line for line in lists.first_text(path).splitlines() if line.strip(" \t,;|")]
    return 2 * sum(bool(_LISTED_IMAGE.search(line)) for line in lines) >= max(1, len(lines) - 2)


class ImageListFormat(Format[ListSettings]):
    name = "image-list"
    settings = ListSettings

    def recognises(self, path: Path) -> bool:
        return files.extension(path.name) in (".txt", ".lst", ".list", ".csv", ".tsv") and _is_list(
            path
        )

    def find_splits(self, path: Path, settings: ListSettings) -> Splits:
        return splits_by_name(list(filter(self.recognises, files.contents(path))) or [path], path)

    def open_split(self, paths: list[Path], settings: ListSettings, state: State) -> Source:
        listings, labels = [], []
        for path in paths:
            rows = lists.read_rows(path, 2, "a path and an integer label", _parse)
            names = [name for name, _ in rows]
            listings += files.look_up_listed(path, settings.root_folder or path.parent, names)
            labels += [label for _, label in rows]
        table = files.FileTable(listings)
        check_image_files(table, settings, state)
        return ListedImages(table, labels, settings)
