"""The formats, by name. A new one is a file here and a line in FORMATS."""

import os
from pathlib import Path
from typing import Any

from batchwire._text import unknown_name
from batchwire_server.errors import SetupError, cannot_read
from batchwire_server.sources.bair import BairFormat
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.caffe import CaffeFormat
from batchwire_server.sources.cifar import CifarFormat
from batchwire_server.sources.deepspeech import DeepSpeechFormat
from batchwire_server.sources.demo import DemoFormat
from batchwire_server.sources.flying_chairs import FlyingChairsFormat
from batchwire_server.sources.idx import IdxFormat
from batchwire_server.sources.image_folder import ImageFolderFormat
from batchwire_server.sources.image_list import ImageListFormat
from batchwire_server.sources.kth import KthFormat
from batchwire_server.sources.moving_mnist import MovingMnistFormat
from batchwire_server.sources.raw import RawFormat
from batchwire_server.sources.speech import SpeechFormat
from batchwire_server.sources.text import TextFormat

__all__ = ["FORMATS", "Format", "Source", "Splits", "find_format", "recognise"]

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
    ImageFolderFormat(),
    TextFormat(),
    DemoFormat(),
]


def find_format(name: str) -> Format[Any]:
    for known in FORMATS:
        if name in (known.name, *known.aliases):
            return known
    raise ValueError(unknown_name("format", name, sorted(known.name for known in FORMATS)))


def recognise(path: Path) -> Format[Any]:
    try:
        path.stat()
        if path.is_dir() and not any(path.iterdir()):
            raise SetupError(f"{path} is empty, as user id {os.getuid()} sees it. Is it mounted?")
        for known in FORMATS:
            if known.recognises(path):
                return known
    except OSError as error:
        raise cannot_read(path, error) from None
    raise SetupError(
        f"{path} holds no data in a layout that can be recognised, as user id {os.getuid()} sees "
        f'it. Write a .toml file with [datasets.NAME], path = "{path}" and a format: '
        f"{', '.join(sorted(known.name for known in FORMATS))}."
    )
