"""`Format` and `Source`, the two classes that add support for a kind of dataset.

When the server opens a dataset, it calls the format to find the splits and index them. Each split
becomes a `Source`, from which the worker processes read samples. Neither class needs to know about
processes or gRPC.

`Source` declares the members that most formats need. It inherits the optional ones from the classes
in `source_traits.py`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import msgspec
from numpy.typing import NDArray

from batchwire._shared.fields import Field, Schema
from batchwire_server.runtime import validation
from batchwire_server.runtime.arrays import Indices, Samples, fingerprint, stack
from batchwire_server.sources.selection.pick import Pick
from batchwire_server.sources.source_traits import (
    FieldFacts,
    Provenance,
    ReadContext,
    Reading,
    Stored,
)
from batchwire_server.state import State
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored_file import ByteRange

__all__ = [
    "Count",
    "Format",
    "Indices",
    "NoKeys",
    "Pick",
    "RecordStore",
    "Samples",
    "Settings",
    "Source",
    "Splits",
    "Stored",
    "fingerprint",
    "label_field",
    "stack",
]

Splits = dict[str, list[Location]]
"""The files or folders of each split, by the split's name."""
Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
"""A positive integer in settings or options. Its range is checked when they are parsed."""
Settings = TypeVar("Settings")
Item = TypeVar("Item")


@dataclass(frozen=True)
class NoKeys:
    """The `settings` of a format that has no configuration keys of its own.

    It also stands for the options of a source that takes none.
    """


class Source(FieldFacts, Provenance, Reading, ReadContext):
    """One split of a dataset, with random access to its samples by index.

    A subclass must set `schema` and `fingerprint`, and implement `__len__` and `read`. Everything
    else has a default.

    The source is pickled and sent to the worker processes, which share its NumPy arrays instead of
    copying them. So keep the index in flat arrays, and open files only when a sample is read.
    """

    schema: Schema
    """The dtype and shape of each field, by the field's name."""
    fingerprint: str
    """A digest that identifies the split's samples.

    Checkpoints store it, and resume only if it still matches. Compute it with the function
    `fingerprint`, from file names, sizes, labels and any settings that change the samples. Leave
    out the root path and timestamps, so that a copy of the data has the same fingerprint.
    """
    files: Sequence[Stored] = ()
    """The files that samples are read from.

    The order must be the same for every copy of the dataset. If the list is empty, the server
    assumes that the source reads all files at the split's paths.
    """
    classes: Sequence[str] = ()
    """The class names, in label order. Empty if the labels have no names."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of samples."""

    @abstractmethod
    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        """Read the samples at `indices`, and return a dictionary with at least the named `fields`.

        Each value has the samples stacked along its first axis. It is a NumPy array, or a list for
        strings. If a requested field varies in shape, the server passes only one index at a time.

        Raises `BadSample` if a sample is corrupt, and `OSError` if the storage fails.
        """

    def key(self, index: int) -> str:
        """Return the sample's name, which messages use to identify it. The default is its index."""
        return str(index)

    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        """Return the byte ranges that hold these fields of one sample.

        The server uses them to read ahead and to notice changed files. A range of size 0 names the
        file without asking for any of its bytes.
        """
        return ()

    def column(self, name: str) -> NDArray[Any] | list[str] | None:
        """Return one field for all samples, if that is possible without reading each sample.

        The default is None, which makes the server scan the samples when it needs the column.
        """
        return None

    def with_options(self, options: Mapping[str, Any]) -> "Source":
        """Return this split with a trainer's options applied, such as the length of a clip.

        Other jobs share this source, so return a changed copy instead of changing it. Raises
        `ValueError` for an unknown or invalid option. The default accepts no options.
        """
        validation.convert(options, NoKeys, what="option")
        return self

    def set_up(self) -> None:
        """Do any slow preparation. A worker calls this before it reads its first sample."""


class DraftingSource(Source):
    """A source that passes the side given to `drafted` on to its decoding."""

    _draft_side = 0

    @property
    def is_drafted(self) -> bool:
        return self._draft_side > 0

    def drafted(self, side: int) -> Source:
        changed = copy.copy(self)
        changed._draft_side = side
        return changed


class RecordStore(Source):
    """A source that is backed by a database, such as LMDB.

    Two databases with the same records can differ as files. So the server computes the content
    digest of such a source from its records.
    """

    @abstractmethod
    def record(self, index: int) -> bytes:
        """Return the stored bytes of one sample's record."""


class Format(ABC, Generic[Settings]):
    """Finds and indexes the files of one kind of dataset.

    A subclass must set `name` and `settings`, and usually implements only `open_split`. One
    instance serves all datasets of its format, so it should keep no state.

    If a configuration gives `path`, the server calls `open_paths`, which finds the splits with
    `find_splits` and then calls `open`. If a configuration gives `splits`, the server calls `open`
    directly. By default, `open` calls `open_split` for each split.
    """

    name: ClassVar[str]
    """The value of the configuration key `format` that selects this format."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """Other accepted values of the configuration key `format`."""
    has_paths: ClassVar[bool] = True
    """False if a dataset of this format needs neither `path` nor `splits` in its configuration."""
    reads_buckets: ClassVar[bool] = False
    """True if a plug-in format can read from buckets. Built-in formats need not set it.

    Such a format must access its paths only through `sources.files`, and never through the file
    system. Other plug-in formats are given only local `Path` objects.
    """
    settings: type[Settings]
    """A dataclass whose fields are the format's own configuration keys, or `NoKeys`."""

    def recognises(self, path: Location) -> bool:
        """Return True if a quick look shows that `path` is clearly a dataset in this format.

        Discovery asks plug-in formats this when a configuration names no format. Built-in formats
        have detectors in `discovery/` instead.
        """
        return False

    def find_splits(self, path: Location, settings: Settings) -> Splits:
        """Return the files or folders of each split at `path`. By default, all of it is `train`."""
        return {"train": [path]}

    def splits_at(self, paths: list[Location], settings: Settings) -> Splits:
        """Find the splits at each of several paths, and merge those that have the same name."""
        return merged_splits(self.find_splits(path, settings) for path in paths)

    def open_paths(
        self, paths: list[Location], settings: Settings, state: State
    ) -> dict[str, Source]:
        """Find the splits at `paths`, index them, and return a source for each by name."""
        return self.open(self.splits_at(paths, settings), settings, state)

    def open(self, splits: Splits, settings: Settings, state: State) -> dict[str, Source]:
        """Index the given splits, and return a source for each by name.

        Override this instead of `open_split` if the splits depend on each other, for example
        because they must number their classes alike.
        """
        return {name: self.open_split(paths, settings, state) for name, paths in splits.items()}

    def open_split(self, paths: list[Location], settings: Settings, state: State) -> Source:
        """Index the files or folders of one split, and return its source.

        `state` is the server's state folder. Use `state.remember` to save a slow index for the next
        start. Raises `SetupError` if the files are not valid, and `OSError` if they cannot be read.
        """
        raise NotImplementedError


def merged_splits(parts: Iterable[Mapping[str, Sequence[Item]]]) -> dict[str, list[Item]]:
    """Merge several mappings of splits into one, by concatenating each split's lists in order."""
    splits: dict[str, list[Item]] = {}
    for part in parts:
        for name, items in part.items():
            splits.setdefault(name, []).extend(items)
    return splits


def label_field(classes: Sequence[str]) -> Field:
    """Return the field for integer class labels. Its range is set if the classes are known."""
    return Field("int64", range=(0, len(classes) - 1) if classes else None)
