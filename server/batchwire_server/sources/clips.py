"""What the video formats share."""

import copy
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, Generic, TypeVar

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from batchwire._core.text import byte_size
from batchwire_server.core import tables
from batchwire_server.core.arrays import fingerprint
from batchwire_server.core.limits import MAX_FILE_BYTES
from batchwire_server.sources.base import Source

Width = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Options = TypeVar("Options")


class Clips(Source, Generic[Options]):
    """A source whose clips are cut according to the trainer's options."""

    takes_options = True

    def __init__(self, content: str, defaults: Options) -> None:
        self._content = content
        self._use(defaults)

    def with_options(self, options: Mapping[str, Any]) -> Source:
        changed = copy.copy(self)
        changed._use(tables.convert(options, type(self.options), what="option"))
        return changed

    def _use(self, options: Any) -> None:
        self.options: Options = options
        self.fingerprint = fingerprint(self._content, asdict(options))
        self._cut()
        if (size := self.schema["frames"].sample_bytes or 0) > MAX_FILE_BYTES:
            raise ValueError(
                f"a clip of {byte_size(size)}; the limit is {byte_size(MAX_FILE_BYTES)}"
            )

    @abstractmethod
    def _cut(self) -> None:
        """Set the schema and the list of clips from `self.options`."""


def to_width(frames: NDArray[Any], width: int | None) -> NDArray[Any]:
    """(T, H, W, C) frames made square with OpenCV's bilinear resize, as PredRNN does."""
    if width is None or frames.shape[1:3] == (width, width):
        return frames
    resized = [cv2.resize(frame, (width, width)) for frame in frames]
    return np.reshape(resized, (len(frames), width, width, -1))
