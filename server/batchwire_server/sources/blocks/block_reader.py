"""`BlockReader`, the part of a format that counts and loads blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from batchwire_server.sources.blocks.block_table import Block, Counted
from batchwire_server.sources.columns.scalars import Scalars
from batchwire_server.sources.containers.container_settings import ContainerSettings
from batchwire_server.sources.containers.container_source import ContainerSource
from batchwire_server.state import State
from batchwire_server.storage.stored_file import StoredFile

Container = TypeVar("Container", bound=ContainerSource)


class NeedsFullIndex(Exception):
    """The samples cannot be read by blocks, as clips of videos cannot."""


class Loaded(NamedTuple):
    """A block that can be read in any order."""

    block: Block
    file: StoredFile
    """The file that holds its samples, which is the shard itself or a derived file."""
    index: Any


class Statements(NamedTuple):
    """The counts that other files state for a split's shards."""

    counts: Callable[[Sequence[int]], dict[int, Counted]] = lambda numbers: {}
    """Reads the counts of the shards with these numbers, and leaves out those that have none."""
    files: Sequence[StoredFile] = ()
    """The files that `counts` would read."""
    stamp: str = ""
    """A digest of any counts that have been read already."""


class BlockReader(ABC, Generic[Container]):
    """Counts and loads the blocks of one format. It holds only settings, so it is cheap to pickle.

    Each method raises SetupError for a file that is not valid, and OSError if it cannot be read.
    """

    index_bytes: ClassVar[int] = 0
    """Roughly the memory for each sample in an index of all samples."""

    def __init__(self, settings: ContainerSettings) -> None:
        self.settings = settings

    @property
    def counted_as(self) -> str:
        """The format and those of its settings that decide what a sample is."""
        return type(self).__name__

    @abstractmethod
    def is_unpacked(self, name: str) -> bool:
        """Return whether a full shuffle needs an unpacked copy of a file with this name."""

    def details(self, files: Sequence[StoredFile]) -> Sequence[Any]:
        """Return for each file whatever `load` and `joined` need to know about the whole split."""
        return [None] * len(files)

    def statements(self, files: Sequence[StoredFile], details: Sequence[Any]) -> Statements:
        """Find what states the counts of these files. `count` is called for all others."""
        return Statements()

    @abstractmethod
    def count(self, file: StoredFile, state: State) -> Counted:
        """Find a file's blocks, by reading as little of it as the format allows."""

    @abstractmethod
    def load(
        self, block: Block, state: State, fields: Collection[str] = (), in_place: bool = False
    ) -> Loaded:
        """Fetch, unpack and index a block, unless the state folder has it, and check its count.

        If there are `fields`, the others may be left out. With `in_place`, few samples will be
        read, so a remote file is copied only if it must be unpacked.
        """

    @abstractmethod
    def describe(self, loaded: Sequence[Loaded], state: State) -> Container:
        """Return a source of these blocks, whose fields are inferred from their samples."""

    @abstractmethod
    def joined(self, probed: Container, loaded: Sequence[Loaded]) -> Container:
        """Return a source of these blocks with the fields of `probed`, a result of `describe`.

        Raises SetupError if a block stores one of those fields in a way that would be misread.
        """

    def side_columns(self, block: Block, names: Collection[str]) -> Mapping[str, Scalars]:
        """Return those of the named columns that a table beside the shard holds."""
        return {}

    def check_side_table(self, loaded: Loaded, state: State) -> None:
        """Raise SetupError unless the rows of `side_columns` are the block's samples, in order."""
        return
