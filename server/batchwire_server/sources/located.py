"""The source of most formats: it says where a sample's bytes lie, and decodes them.

Fetching, reading ahead, keeping, and noticing a change then need nothing from the format.
"""

import copy
import functools
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire_server.core.arrays import Indices, Samples
from batchwire_server.decoders.jpeg_window import Window
from batchwire_server.sources.base import Source
from batchwire_server.storage.fetching import fetch
from batchwire_server.storage.stored import ByteRange


class Hints(NamedTuple):
    """How a decoder may save work. It is free to ignore them."""

    window: Window | None = None
    """Pixels outside it will not be looked at."""
    draft_side: int = 0
    """A JPEG may be shrunk as long as both sides stay at least so long."""
    decoded_before: bool = False
    """The main picture has been decoded to its end, so it is known to be undamaged."""


class LocatedSource(Source):
    main_picture = ""
    """The field that `Hints.decoded_before` is about."""
    _decoded_before: NDArray[np.bool_]
    _draft_side = 0

    @abstractmethod
    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]: ...

    @abstractmethod
    def decode(
        self, index: int, blobs: Sequence[bytes], fields: Collection[str], hints: Hints
    ) -> Samples:
        """One sample's fields, each with a first axis of length 1. `blobs` are what was located.

        Raises BadSample for wrong content.
        """

    def indexed_fields(self, indices: Indices) -> Samples:
        """Those that need no reading, such as labels."""
        return {}

    def set_main_picture(self, name: str) -> None:
        """Call once the length is known."""
        self.main_picture = name
        self._decoded_before = np.zeros(len(self), bool)  # shared by all workers

    def drafted(self, side: int) -> Source:
        changed = copy.copy(self)
        changed._draft_side = side
        return changed

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        return self.read_window(indices, fields, None)

    def read_window(
        self, indices: Indices, fields: Collection[str], window: Window | None
    ) -> Samples:
        samples = self.indexed_fields(indices)
        if all(name in samples for name in fields):
            return samples
        read = functools.partial(self._read_one, fields, window)
        first, *others = map(read, indices.tolist())
        if not others:
            return samples | first
        return samples | {n: np.concatenate([each[n] for each in (first, *others)]) for n in first}

    def _read_one(self, fields: Collection[str], window: Window | None, index: int) -> Samples:
        blobs = fetch(self.locate(index, fields), self.kept)
        has_picture = self.main_picture in fields
        hints = Hints(window, self._draft_side, has_picture and self._decoded_before[index])
        sample = self.decode(index, blobs, fields, hints)
        if has_picture:
            self._decoded_before[index] = True
        return sample
