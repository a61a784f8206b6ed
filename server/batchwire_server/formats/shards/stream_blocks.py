"""What the blocks of tar and TFRecord files share: each is a whole shard that states no count."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from batchwire_server.formats.shards.stated_counts import statements_about
from batchwire_server.sources.blocks.block_reader import BlockReader, Container, Loaded, Statements
from batchwire_server.sources.blocks.block_table import Block, Counted, Extent
from batchwire_server.state import Arrays, State
from batchwire_server.storage.local_copies import local
from batchwire_server.storage.stored_file import StoredFile

_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zlib", ".zz")


class StreamBlocks(BlockReader[Container]):
    """The blocks of a format whose samples are found by reading a shard from its start."""

    @abstractmethod
    def uncompressed(self, file: StoredFile, state: State) -> StoredFile:
        """Return a shard as it is, or a copy in the state folder if it is compressed."""

    @abstractmethod
    def index(self, file: StoredFile, state: State) -> tuple[Arrays, int]:
        """Return an uncompressed shard's index, and its number of samples."""

    def is_unpacked(self, name: str) -> bool:
        return name.lower().endswith(_COMPRESSED)

    def statements(self, files: Sequence[StoredFile], details: Sequence[Any]) -> Statements:
        return statements_about(files)

    def count(self, file: StoredFile, state: State) -> Counted:
        return Counted([Extent(self.index(self.uncompressed(file, state), state)[1], file.size)])

    def load(
        self, block: Block, state: State, fields: Collection[str] = (), in_place: bool = False
    ) -> Loaded:
        file = self.uncompressed(block.file, state)
        file = file if in_place else local(file, state)
        index, samples = self.index(file, state)
        block.check_count(samples)
        return Loaded(block, file, index)
