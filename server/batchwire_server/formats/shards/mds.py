"""The `mds` format: the shards of MosaicML Streaming, read in place.

A folder's `index.json` decides which shards the folder has, and in which order. Opening reads only
the start of each shard, which holds the offsets of its samples, and a few probes.
"""

import copy
import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwire_server.errors import BadSample, SetupError
from batchwire_server.fields.encodings import Role, parts_of
from batchwire_server.formats.shards.webdataset_parts import part_of
from batchwire_server.runtime.arrays import PartIndex, fingerprint
from batchwire_server.runtime.processes.parallel import in_threads
from batchwire_server.sources.base import Splits
from batchwire_server.sources.blocks.block_format import ContainerFormat
from batchwire_server.sources.blocks.block_reader import (
    BlockReader,
    Loaded,
    Statements,
)
from batchwire_server.sources.blocks.block_table import Block, Counted, Extent
from batchwire_server.sources.containers.container_probe import Survey
from batchwire_server.sources.containers.container_settings import ContainerSettings
from batchwire_server.sources.containers.container_source import ContainerSource
from batchwire_server.state import Arrays, State
from batchwire_server.storage import files
from batchwire_server.storage.bulk_reads import probes
from batchwire_server.storage.containers.mds import (
    DECOMPRESSORS,
    INDEX,
    Columns,
    Entry,
    read_index,
    sample_offsets,
    uncompressed,
)
from batchwire_server.storage.containers.mds_values import PICTURES, PaletteIndices, read_sample
from batchwire_server.storage.local_copies import local
from batchwire_server.storage.locations import Location, paths_within
from batchwire_server.storage.stored_file import ByteRange, StoredFile

_ROLES: dict[str, Role] = {"pkl": "bytes", **dict.fromkeys(PICTURES, "picture")}
_UNPACKED_AT_ONCE = 4
"""The number of shards that are decompressed side by side. Each is held in memory whole."""


class _Listed(NamedTuple):
    """What is known about a shard from its index."""

    entry: Entry
    name: str
    """The name with which the keys of its samples begin."""


def _listed(stored: Sequence[StoredFile]) -> list[_Listed]:
    entries = list(_entries_of([file.path for file in stored]))
    # The folders of a merged dataset reuse the same file names, so a key includes its folder.
    paths = [
        str(file.path.parent / posixpath.basename(entry.raw_data.basename))
        for file, entry in zip(stored, entries, strict=True)
    ]
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise SetupError(f"{twice[0]} is named twice, perhaps once in its compressed form")
    return list(map(_Listed, entries, paths_within(paths)))


def _stated(listed: Sequence[_Listed]) -> str:
    return fingerprint(repr([(entry.samples, entry.columns) for entry, _ in listed]))


class MdsShards(ContainerSource):
    """One split of uncompressed MDS shards."""

    def __init__(
        self, stored: Sequence[StoredFile], listed: Sequence[_Listed], offsets: Any
    ) -> None:
        self._index(stored, listed, offsets)
        self._inside: dict[str, str] = {}
        """Maps a field inside a column of JSON, such as `meta.label`, to that column."""
        self._pictures = []

    def over(
        self, stored: Sequence[StoredFile], listed: Sequence[_Listed], offsets: Any
    ) -> "MdsShards":
        """Return a source with this one's fields, which reads other shards."""
        other = copy.copy(self)
        other._index(stored, listed, offsets)
        return other

    def _index(self, stored: Sequence[StoredFile], listed: Sequence[_Listed], offsets: Any) -> None:
        self._files, self._offsets, self._names = stored, offsets, [each.name for each in listed]
        self._parts = PartIndex([entry.samples for entry, _ in listed])
        shared: dict[Columns, Columns] = {}
        self._columns = [shared.setdefault(entry.columns, entry.columns) for entry, _ in listed]

    def surveys(self, wanted: Collection[str]) -> dict[str, Survey]:
        """Return what the index says about each column, and about the wanted values inside JSON."""
        surveys: dict[str, Survey] = {}
        starts = self._parts.starts.tolist()
        for columns, first, end in zip(self._columns, starts, starts[1:], strict=False):
            for name, encoding in zip(columns.column_names, columns.column_encodings, strict=True):
                survey = surveys.setdefault(name, Survey())
                survey.count += end - first
                if end > first:
                    survey.examples.setdefault(encoding, first)
        for outer, survey in list(surveys.items()):
            roles = set(map(_ROLES.get, survey.examples))
            survey.role = roles.pop() if len(roles) == 1 else None
            for name in wanted if survey.examples.keys() == {"json"} else ():
                if name.startswith(f"{outer}.") and name not in surveys:
                    self._inside[name], surveys[name] = outer, survey
        return surveys

    def __len__(self) -> int:
        return len(self._parts)

    def ranges(self, index: int, names: Collection[str]) -> Sequence[ByteRange]:
        part = self._parts.find(index)[0]
        # Each shard has one offset more than it has samples.
        start, end = self._offsets[index + part : index + part + 2].tolist()
        return [ByteRange(self._files[part], start, end - start)]

    def key(self, index: int) -> str:
        part, number = self._parts.find(index)
        return f"{self._names[part]}:{number}"

    def unpack(self, index: int, blobs: Sequence[bytes], names: Collection[str]) -> dict[str, Any]:
        columns = self._columns[self._parts.find(index)[0]]
        values = read_sample(blobs[0], columns, {self._inside.get(name, name) for name in names})
        for name, outer in self._inside.items():
            if name in names and outer in values:
                values[name] = part_of(values[outer].encode(), "json", name[len(outer) + 1 :])
        for name in self._pictures:
            if any(isinstance(each, PaletteIndices) for each in parts_of(values.get(name, []))):
                raise BadSample(f"its {name!r} is a palette image, whose colours MDS does not keep")
        return values


def _listed_shards(index: Location) -> list[Location]:
    """Return the shards that an index lists. One that is there in both forms is taken unpacked."""
    folder = index.parent
    entries = read_index(folder)
    inner = {posixpath.dirname(name) for entry in entries for name in entry.names}
    present = {
        posixpath.join(each, name)
        for each in inner
        if files.is_folder(folder / each)
        for name in files.names_in(folder / each)
    }
    found = [next(filter(present.__contains__, entry.names), "") for entry in entries]
    if not found:
        raise SetupError(f"{index} lists no shards")
    if "" in found:
        raise SetupError(
            f"{index} lists {len(found):,} shards, of which {found.count(''):,} are not there, "
            f"such as {entries[found.index('')].names[-1]}. To serve only some shards, list them "
            "in `path`."
        )
    return [folder / name for name in found]


def _entries_of(paths: Sequence[Location]) -> Iterator[Entry]:
    """Yield each shard's entry, from the nearest index in or above its folder that lists it."""
    known: dict[Location, Entry] = {}
    seen: set[Location] = set()
    for path in paths:
        for folder in path.parents:
            if path not in known and folder not in seen:
                seen.add(folder)
                for entry in read_index(folder) if files.is_file(folder / INDEX) else ():
                    for name in entry.names:
                        known.setdefault(folder / name, entry)
        if path not in known:
            raise SetupError(f"{path}: no {INDEX} in or above its folder lists it as an MDS shard")
        yield known[path]


class MdsBlocks(BlockReader[MdsShards]):
    """The blocks of MDS, which are its shards. A block's detail is its `_Listed`."""

    index_bytes = 4

    def is_unpacked(self, name: str) -> bool:
        return not name.lower().endswith(".mds")

    def details(self, files: Sequence[StoredFile]) -> Sequence[Any]:
        return _listed(files)

    def statements(self, files: Sequence[StoredFile], details: Sequence[Any]) -> Statements:
        def counted(number: int) -> Counted:
            entry = details[number].entry
            extent = Extent(entry.samples, files[number].size)
            return Counted([extent], fingerprint(repr(entry.columns)), INDEX)

        return Statements(lambda numbers: {n: counted(n) for n in numbers}, stamp=_stated(details))

    def count(self, file: StoredFile, state: State) -> Counted:
        """Check a shard that is said to be empty. All other counts are taken from the index."""
        ((entry, _),) = _listed([file])
        sample_offsets(uncompressed(file, entry, state), entry)
        return Counted([Extent(entry.samples, file.size)])

    def load(
        self, block: Block, state: State, fields: Collection[str] = (), in_place: bool = False
    ) -> Loaded:
        file = uncompressed(block.file, block.detail.entry, state)
        file = file if in_place else local(file, state)
        return Loaded(block, file, sample_offsets(file, block.detail.entry))

    def describe(self, loaded: Sequence[Loaded], state: State) -> MdsShards:
        stored, listed, offsets = _parts_of(loaded)
        source, settings = MdsShards(stored, listed, offsets), self.settings
        surveys = source.surveys(settings.fields)
        source.describe(stored, surveys, settings, state, read_as=[_stated(listed)])
        source.set_fingerprints()
        return source

    def joined(self, probed: MdsShards, loaded: Sequence[Loaded]) -> MdsShards:
        return probed.over(*_parts_of(loaded))


def _parts_of(loaded: Sequence[Loaded]) -> tuple[list[StoredFile], list[_Listed], Any]:
    offsets = np.concatenate([each.index for each in loaded])
    return [each.file for each in loaded], [each.block.detail for each in loaded], offsets


class MdsFormat(ContainerFormat):
    """The format of MDS shards, which may be compressed."""

    name = "mds"
    endings = (".mds", *(f".mds.{each}" for each in DECOMPRESSORS))

    def shards(self, folder: Location) -> list[Location]:
        """Return the folder's index, which stands for its shards until `shards_at` lists them."""
        return files.named(folder, INDEX.__eq__) or files.named(folder, self.is_shard)

    def shards_below(self, root: Location) -> list[Location]:
        """Search at any depth, except below an index, which decides for all folders there."""
        found: list[Location] = []
        decided: tuple[str, ...] = ()
        for folder, names in files.tree(root):
            if not folder.startswith(decided):
                found += self.shards(root / folder)
                decided += (folder,) * (INDEX in names)
        return found

    def find(self, path: Location, is_corpus: bool = False) -> Splits:
        splits = super().find(path, is_corpus)
        for name, paths in splits.items():
            for index in set(splits.get("train", ())) if name != "train" else ():
                is_above = index.name == INDEX and index.parent in paths[0].parents
                if is_above and set(_listed_shards(index)) & set(self.shards_at(paths)):
                    raise SetupError(
                        f"{index} also lists the shards of the split {name!r}. Name each split's "
                        "folders with the key `splits` in a .toml file."
                    )
        return splits

    def shards_at(self, paths: list[Location]) -> list[Location]:
        shards: list[Location] = []
        for path in paths:
            for each in super().shards_at([path]) if files.is_folder(path) else [path]:
                shards += _listed_shards(each) if each.name == INDEX else [each]
        return shards

    def block_reader(self, settings: ContainerSettings) -> MdsBlocks:
        return MdsBlocks(settings)

    def open_shards(
        self, paths: list[Location], settings: ContainerSettings, state: State
    ) -> MdsShards:
        packed = list(map(files.stored, paths))
        listed = _listed(packed)
        entries = [each.entry for each in listed]
        shards = list(zip(packed, entries, strict=True))
        stored = list(
            in_threads(lambda each: uncompressed(*each, state), shards, _UNPACKED_AT_ONCE)
        )
        stated = _stated(listed)

        def compute() -> Arrays:
            pairs = list(zip(stored, entries, strict=True))
            offsets = in_threads(lambda each: sample_offsets(*each), pairs)
            return {"offsets": np.concatenate(list(offsets))}

        stamp = [stated, *(file.stamp for file in stored)]
        index = state.remember("offsets", [file.subject for file in stored], stamp, compute)
        source = MdsShards(stored, listed, index["offsets"])
        source.describe(stored, source.surveys(settings.fields), settings, state, read_as=[stated])
        source.set_fingerprints(index["offsets"], probes(stored, state))
        return source
