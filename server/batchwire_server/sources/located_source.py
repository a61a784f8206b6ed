"""`LocatedSource`, the base class of most sources.

A subclass says which byte ranges hold a sample, and decodes the sample from those bytes. Shared
code does the I/O: it fetches the ranges from a disk or a bucket, reads ahead, uses the blob cache,
and notices when a file has changed.
"""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwire_server.decoders.image.kernel_jpeg import Encoded
from batchwire_server.decoders.image.rgb import Pixels, decode_encoded
from batchwire_server.runtime.arrays import Indices, Samples
from batchwire_server.sources.base import DraftingSource
from batchwire_server.storage.range_reads import fetch
from batchwire_server.storage.stored_file import ByteRange


class Hints(NamedTuple):
    """Shortcuts that `decode` may take with images. A source is free to ignore them."""

    keep_encoded: bool = False
    """True if the source's `main_picture` may be returned undecoded, as a list of one `Encoded`.

    The C kernel then decodes only the part of the image that the pipeline needs.
    """
    draft_side: int = 0
    """If not 0, a JPEG may be decoded at a reduced scale, down to this many pixels on each side."""

    def picture(self, file: Encoded) -> list[Encoded] | Pixels:
        """Return the value of one sample's `main_picture` field, taking the allowed shortcuts."""
        return [file] if self.keep_encoded else decode_encoded(file, self.draft_side)[None]


class LocatedSource(DraftingSource):
    """A source that locates each sample as byte ranges, and decodes it from those bytes.

    A subclass sets `schema` and `fingerprint`, and implements `__len__`, `locate` and `decode`. It
    does not need to implement `read`.
    """

    @abstractmethod
    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        """Return the byte ranges that `decode` needs for these fields of one sample.

        This may be called several times for one sample, for example to read ahead.
        """

    @abstractmethod
    def decode(
        self, index: int, blobs: Sequence[bytes], fields: Collection[str], hints: Hints
    ) -> Samples:
        """Decode one sample, and return its fields, each with a first axis of length 1.

        `blobs` holds the bytes of each range that `locate` returned, in the same order. Raises
        `BadSample` if the sample is corrupt.
        """

    def indexed_fields(self, indices: Indices) -> Samples:
        """Return the fields that are held in the index, such as labels, for these samples.

        If a job needs only such fields, nothing is fetched or decoded.
        """
        return {}

    def _indexed(self, indices: Indices, fields: Collection[str]) -> Samples:
        """Like `indexed_fields`, but an override may skip the fields that are not in `fields`."""
        return self.indexed_fields(indices)

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        return self._read(indices, fields, Hints(False, self._draft_side))

    def read_encoded(self, indices: Indices, fields: Collection[str]) -> Samples:
        return self._read(indices, fields, Hints(not self._draft_side, self._draft_side))

    def _read(self, indices: Indices, fields: Collection[str], hints: Hints) -> Samples:
        samples = self._indexed(indices, fields)
        if all(name in samples for name in fields):
            return samples
        decoded = [
            self.decode(index, fetch(self.locate(index, fields), self.kept), fields, hints)
            for index in indices.tolist()
        ]
        return samples | {name: _joined([each[name] for each in decoded]) for name in decoded[0]}


def _joined(parts: list[Any]) -> Any:
    """Concatenate one field's values from several samples. They make a list if shapes differ."""
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, list) or part.shape != parts[0].shape for part in parts):
        return [value for part in parts for value in part]
    return np.concatenate(parts)
