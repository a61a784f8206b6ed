"""The formats, by name. A new one is a file here and a line in FORMATS."""

import functools
import importlib.metadata
import os
from pathlib import Path
from typing import Any

from batchwire._core.text import unknown_name
from batchwire_server.errors import SetupError, cannot_read
from batchwire_server.formats.arrays import ArraysFormat
from batchwire_server.formats.bair import BairFormat
from batchwire_server.formats.caffe import CaffeFormat
from batchwire_server.formats.cifar import CifarFormat
from batchwire_server.formats.deepspeech import DeepSpeechFormat
from batchwire_server.formats.demo import DemoFormat
from batchwire_server.formats.flying_chairs import FlyingChairsFormat
from batchwire_server.formats.idx import IdxFormat
from batchwire_server.formats.image_folder import ImageFolderFormat
from batchwire_server.formats.image_list import ImageListFormat
from batchwire_server.formats.image_table import ImageTableFormat
from batchwire_server.formats.kth import KthFormat
from batchwire_server.formats.moving_mnist import MovingMnistFormat
from batchwire_server.formats.parquet import ParquetFormat
from batchwire_server.formats.python import PythonFormat
from batchwire_server.formats.raw import RawFormat
from batchwire_server.formats.segmentation import SegmentationFormat
from batchwire_server.formats.speech import SpeechFormat
from batchwire_server.formats.text import TextFormat
from batchwire_server.formats.tfrecord import TFRecordFormat
from batchwire_server.formats.tokens import TokensFormat
from batchwire_server.formats.webdataset import WebDatasetFormat
from batchwire_server.sources.base import Format

__all__ = ["FORMATS", "find_format", "recognise"]

# In the order in which they are tried on a path: many layouts also hold some image or text.
FORMATS: list[Format[Any]] = [
    CaffeFormat(),
    RawFormat(),
    CifarFormat(),
    IdxFormat(),
    DeepSpeechFormat(),
    MovingMnistFormat(),
    KthFormat(),
    BairFormat(),
    FlyingChairsFormat(),
    SpeechFormat(),
    ImageListFormat(),
    ImageTableFormat(),
    SegmentationFormat(),
    ImageFolderFormat(),
    ParquetFormat(),
    WebDatasetFormat(),
    TFRecordFormat(),
    ArraysFormat(),
    TokensFormat(),
    TextFormat(),
    PythonFormat(),
    DemoFormat(),
]


@functools.cache
def _all_formats() -> list[Format[Any]]:
    """Other packages' come first, as they know their own layouts best."""
    added = []
    for entry in importlib.metadata.entry_points(group="batchwire.formats"):
        try:
            added.append(entry.load()())
        except Exception as error:
            raise SetupError(f"the format {entry.value} cannot be loaded: {error!r}") from None
    return added + FORMATS


def find_format(name: str) -> Format[Any]:
    for known in _all_formats():
        if name in (known.name, *known.aliases):
            return known
    raise ValueError(unknown_name("format", name, sorted(known.name for known in _all_formats())))


def recognise(path: Path) -> Format[Any]:
    try:
        path.stat()
        if path.is_dir() and not any(path.iterdir()):
            raise SetupError(f"{path} is empty, as user id {os.getuid()} sees it. Is it mounted?")
        for known in _all_formats():
            if known.recognises(path):
                return known
    except OSError as error:
        raise cannot_read(path, error) from None
    raise SetupError(
        f"{path} holds no data in a layout that can be recognised, as user id {os.getuid()} sees "
        f'it. Write a .toml file with [datasets.NAME], path = "{path}" and a format: '
        f"{', '.join(sorted(known.name for known in _all_formats()))}."
    )
