"""`BlockFormat`, the base class of the formats that can also be opened by blocks."""

import copy
import itertools
from abc import abstractmethod
from typing import Any

from batchwire._shared.message_text import byte_size
from batchwire_server.errors import NoRoom
from batchwire_server.runtime.processes.resources import default_budget
from batchwire_server.sources.base import Settings, Source, Splits
from batchwire_server.sources.blocks.block_counts import count_blocks
from batchwire_server.sources.blocks.block_reader import BlockReader
from batchwire_server.sources.blocks.block_source import BlockSource
from batchwire_server.sources.containers.container_settings import ContainerSettings
from batchwire_server.sources.layout.sharded_format import ShardedFormat
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.locations import Location

_MAX_INDEXED_AT_ONCE = 1 << 30
_MAX_EXPANSION = 32
"""Until it has been measured, unpacking is assumed to make data up to this many times larger."""


class BlockFormat(ShardedFormat[Settings]):
    """A sharded format with two ways to open a split.

    `open_shards` builds the full index, which a full shuffle needs. The copy that `by_blocks`
    returns opens a `BlockSource` instead.
    """

    _is_by_blocks = False

    @abstractmethod
    def block_reader(self, settings: Settings) -> BlockReader[Any]:
        """Return the reader of this format's blocks."""

    def by_blocks(self) -> "BlockFormat[Settings]":
        """Return this format in the form that opens its splits from their counts."""
        changed = copy.copy(self)
        changed._is_by_blocks = True
        return changed

    def open_split(self, paths: list[Location], settings: Settings, state: State) -> Source:
        if not self._is_by_blocks:
            return super().open_split(paths, settings, state)
        reader, stored = self.block_reader(settings), list(map(files.stored, self.shards_at(paths)))
        return BlockSource(reader, count_blocks(reader, stored, state), state)

    def is_large(self, splits: Splits, settings: Settings, state: State) -> bool:
        """Return whether the full index should wait until a job needs it.

        That is so if it would take long, or if its unpacked copies might not fit.
        """
        reader, stored, packed = self.block_reader(settings), 0, 0
        for path in itertools.chain(*splits.values()):
            for file in map(files.stored, self.shards_at([path])):
                stored, packed = (
                    stored + file.size,
                    packed + file.size * reader.is_unpacked(file.name),
                )
                if stored > _MAX_INDEXED_AT_ONCE:
                    return True
        return packed > 0 and packed * _MAX_EXPANSION > state.size > 0


class ContainerFormat(BlockFormat[ContainerSettings]):
    """A sharded format whose samples are records of named values."""

    settings = ContainerSettings


def check_room_for_index(label: str, source: BlockSource) -> None:
    """Raise NoRoom if the split's full index would not fit, before any of it is built."""
    advice = 'Pass shuffle="blocks", which holds only a few blocks at a time'
    needed, budget = int(source.copy_bytes(of_remote=False).sum()), source.state.largest_size
    if needed > budget:
        raise NoRoom(
            f"{label}: reading its samples in any order needs unpacked copies of about "
            f"{byte_size(needed)}, and --state-size is {byte_size(budget)}. {advice}, or raise "
            "--state-size."
        )
    needed, budget = len(source) * source.reader.index_bytes, 2 * default_budget()
    if needed > budget:
        raise NoRoom(
            f"{label}: reading its {len(source):,} samples in any order needs an index of about "
            f"{byte_size(needed)}, and half of the memory is {byte_size(budget)}. {advice}."
        )
