"""The list of a split's blocks."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwire_server.errors import SetupError
from batchwire_server.runtime.arrays import Indices, PartIndex, fingerprint
from batchwire_server.storage.locations import paths_within
from batchwire_server.storage.stored_file import StoredFile

# Checkpoints rely on these numbers, which decide the blocks and the default window.
_BLOCKS_PER_FILE, _SMALL_BLOCK_BYTES, _LARGE_BLOCK_BYTES = 64, 256 << 10, 16 << 20
_MIN_BLOCKS, _USUAL_BLOCKS, _MAX_BLOCKS = 8, 32, 256
_USUAL_BYTES, _MAX_BYTES = 2 << 30, 16 << 30


class Extent(NamedTuple):
    """The size of one block, and its place in its file."""

    samples: int
    size: int
    """The bytes that it takes in the file."""
    start: int = 0
    end: int = 0
    """Its range in the file, in a unit that suits the format. Both are 0 for the whole file."""


def blocks_from(pieces: Iterable[Extent], file_size: int) -> list[Extent]:
    """Join a file's consecutive pieces, such as row groups, into blocks that are not too small."""
    least = min(max(file_size // _BLOCKS_PER_FILE, _SMALL_BLOCK_BYTES), _LARGE_BLOCK_BYTES)
    blocks: list[Extent] = []
    for piece in pieces:
        if blocks and blocks[-1].size < least:
            samples, size, start, _ = blocks.pop()
            piece = Extent(samples + piece.samples, size + piece.size, start, piece.end)
        blocks.append(piece)
    return blocks if len(blocks) > 1 else [Extent(sum(e.samples for e in blocks), file_size)]


class Counted(NamedTuple):
    """What is known about one file without its samples."""

    extents: Sequence[Extent]
    layout: str = ""
    """A digest of the file's stated columns. One file of each layout is probed."""
    stated_in: str = ""
    """The name of the file that states the count, or "" if that is the file itself."""


class Block(NamedTuple):
    """Everything that is needed to load one block, in any process."""

    file: StoredFile
    extent: Extent
    first_sample: int
    """The number of its first sample within the file."""
    stated_in: str
    detail: Any
    """What `BlockReader.details` returned for the file."""

    def __str__(self) -> str:
        start = f" (the block from row {self.first_sample:,})" if self.extent.end else ""
        return f"{self.file.path}{start}"

    def check_count(self, found: int) -> None:
        """Raise SetupError unless the block has as many samples as was stated."""
        if found != self.extent.samples:
            raise SetupError(
                f"{self} has {found:,} samples, but {self.stated_in or 'the file'} states "
                f"{self.extent.samples:,}. Correct that, and run `batchwire-server reload`."
            )


class BlockTable:
    """The blocks of one split that have any samples, in stored order."""

    def __init__(
        self, files: Sequence[StoredFile], counted: Sequence[Counted], details: Sequence[Any]
    ) -> None:
        self.files, self.details = files, details
        self._stated_in = [each.stated_in for each in counted]
        rows = [(n, *e) for n, each in enumerate(counted) for e in each.extents if e.samples]
        self._rows = np.array(rows, np.int64).reshape(-1, 1 + len(Extent._fields))
        self.samples = PartIndex(self._rows[:, 1])
        layouts = [counted[file].layout for file in self.file_numbers.tolist()]
        firsts = {layout: block for block, layout in reversed(list(enumerate(layouts)))}
        self.probed = sorted({*firsts.values(), len(rows) - 1}) if rows else []
        """The blocks that show the fields: the first of each layout, and the last of all."""

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def file_numbers(self) -> Indices:
        return self._rows[:, 0]

    @property
    def counts(self) -> Indices:
        return self._rows[:, 1]

    @property
    def sizes(self) -> Indices:
        return self._rows[:, 2]

    @property
    def digest(self) -> str:
        """A digest of the blocks' names, sizes and counts, which is the same for every copy."""
        return fingerprint(paths_within([file.address for file in self.files]), self._rows)

    @property
    def default_window(self) -> int:
        """The `shuffle_window` of a job that gives none. It depends only on the data.

        Sorted data trains the better, the more blocks a window has. So it has as many as are quick
        to fetch, and a usual number of larger ones unless those would fill a disk.
        """
        blocks, size = len(self), max(1, int(self.sizes.sum()))
        wanted = min(max(_USUAL_BLOCKS, _USUAL_BYTES * blocks // size), _MAX_BLOCKS)
        affordable = max(_MIN_BLOCKS, _MAX_BYTES * blocks // size)
        return min(wanted, affordable, blocks) * len(self.samples) // blocks

    def block(self, number: int) -> Block:
        """Return one block."""
        file, *extent = self._rows[number].tolist()
        starts, first_of_file = self.samples.starts, self.file_numbers.searchsorted(file)
        first_sample = int(starts[number] - starts[first_of_file])
        return Block(
            self.files[file],
            Extent(*extent),
            first_sample,
            self._stated_in[file],
            self.details[file],
        )
