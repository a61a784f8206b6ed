"""The formats, by name. A new one is a file here and a line in FORMATS."""

import os
from pathlib import Path
from typing import Any

from batchwire._text import unknown_name
from batchwire_server.errors import SetupError, cannot_read
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.image_folder import ImageFolderFormat

__all__ = ["FORMATS", "Format", "Source", "Splits", "find_format", "recognise"]

# In the order in which they are tried on a path: most layouts also hold some image.
FORMATS: list[Format[Any]] = [ImageFolderFormat()]


def find_format(name: str) -> Format[Any]:
    by_name = {known.name: known for known in FORMATS}
    if name not in by_name:
        raise ValueError(unknown_name("format", name, sorted(by_name)))
    return by_name[name]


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
