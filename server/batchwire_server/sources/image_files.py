"""A source with an image file for each sample, and perhaps a label."""

import os
from collections.abc import Collection, Sequence

from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.decoders.baseline import Encoded
from batchwire_server.decoders.images import ImageSettings
from batchwire_server.sources.base import label_field
from batchwire_server.sources.located import Hints, LocatedSource
from batchwire_server.sources.native_pixels import decode_as
from batchwire_server.sources.pixels import check_image_files
from batchwire_server.state import State
from batchwire_server.storage.file_table import FileTable, Names
from batchwire_server.storage.stored import ByteRange


class ImageFiles(LocatedSource):
    cacheable = True

    def __init__(
        self,
        table: FileTable,
        labels: Indices | None,
        classes: Sequence[str],
        settings: ImageSettings,
        state: State,
    ) -> None:
        self._table = table
        self._labels = labels
        self._upright = settings.exif == "apply"
        self._is_native = settings.pixels == "native"
        self.main_picture = "" if self._is_native else "image"
        self.classes = classes
        self.schema = {"image": check_image_files(table, settings, state)}
        if labels is not None:
            self.schema["label"] = label_field(classes)
        names = table.names.text
        if table.names[0].startswith("/"):  # a list of absolute paths must survive a move
            names = Names([os.path.basename(table.names[n]) for n in range(len(table))]).text
        self.fingerprint = fingerprint(names, table.sizes, labels, classes, settings.exif)
        self.files = [table]

    def __len__(self) -> int:
        return len(self._table)

    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        return [self._table.whole(index)] if "image" in fields else []

    def key(self, index: int) -> str:
        return self._table.names[index]

    def lasting_key(self, index: int) -> str:
        return self._table.relative_name(index)

    def indexed_fields(self, indices: Indices) -> Samples:
        return {} if self._labels is None else {"label": self._labels[indices]}

    def decode(
        self, index: int, blobs: Sequence[bytes], fields: Collection[str], hints: Hints
    ) -> Samples:
        if self._is_native:
            return {"image": decode_as(self.schema["image"], blobs[0], self._upright)[None]}
        return {"image": hints.picture(Encoded(blobs[0], self._upright))}
