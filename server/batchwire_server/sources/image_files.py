"""A source with an image file for each sample, and perhaps a label."""

import copy
import os
from collections.abc import Collection, Sequence

import numpy as np

from batchwire._core.fields import Field
from batchwire_server.core.arrays import Indices, Samples, fingerprint, stack
from batchwire_server.decoders.images import ImageSettings, Pixels, decode_rgb
from batchwire_server.decoders.jpeg_window import Window
from batchwire_server.sources.base import Source, label_field
from batchwire_server.storage import files
from batchwire_server.storage.readahead import Read


class ImageFiles(Source):
    cacheable = True
    _draft_side = 0

    def __init__(
        self,
        table: files.FileTable,
        labels: Indices | None,
        classes: Sequence[str],
        settings: ImageSettings,
    ) -> None:
        self._table = table
        self._labels = labels
        self._upright = settings.exif == "apply"
        self._sound = np.zeros(len(table), bool)  # which files any worker has decoded before
        self.classes = classes
        self.schema = {"image": Field("uint8", (None, None, 3), "image", (0, 255))}
        if labels is not None:
            self.schema["label"] = label_field(classes)
        names = table.names.text
        if table.names[0].startswith("/"):  # a list of absolute paths must survive a move
            names = files.Names([os.path.basename(table.names[n]) for n in range(len(table))]).text
        self.fingerprint = fingerprint(names, table.sizes, labels, classes, settings.exif)
        self.files = [table]

    def __len__(self) -> int:
        return len(self._table)

    def verify(self, index: int) -> None:
        self._table.verify(index)

    def reads(self, index: int, fields: Collection[str]) -> list[Read]:
        return self._table.reads(index) if "image" in fields else []

    def drafted(self, side: int) -> Source:
        changed = copy.copy(self)
        changed._draft_side = side
        return changed

    def key(self, index: int) -> str:
        return self._table.names[index]

    def lasting_key(self, index: int) -> str:
        return self._table.relative_name(index)

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        return self.read_window(indices, fields, None)

    def read_window(
        self, indices: Indices, fields: Collection[str], window: Window | None
    ) -> Samples:
        samples: Samples = {}
        if "image" in fields:
            samples["image"] = stack([self._decode(index, window) for index in indices.tolist()])
        if self._labels is not None:
            samples["label"] = self._labels[indices]
        return samples

    def _decode(self, index: int, window: Window | None) -> Pixels:
        pixels = decode_rgb(
            self._table.read(index), self._upright, window, self._sound[index], self._draft_side
        )
        self._sound[index] = True
        return pixels
