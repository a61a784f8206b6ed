"""Reads the counts that other tools write beside tar and TFRecord shards, which state none.

A file of a known name but of another shape states nothing. Its shards are then counted by reading
them, which is slow but always right.
"""

import logging
import posixpath
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec

from batchwire_server.runtime.processes.parallel import in_threads
from batchwire_server.runtime.progress_bar import progress
from batchwire_server.sources.blocks.block_reader import Statements
from batchwire_server.sources.blocks.block_table import Counted, Extent
from batchwire_server.storage import files
from batchwire_server.storage.base import Version
from batchwire_server.storage.locations import location_of
from batchwire_server.storage.stored_file import StoredFile

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
_Counts = dict[str, int]
"""The number of samples by the name of each shard."""

_READ_AT_ONCE = 128  # img2dataset has a tiny file for each shard, so only the latency matters.
_MAX_LIST_BYTES, _MAX_STATS_BYTES = 256 << 20, 2 << 20

log = logging.getLogger(__name__)


class _Stats(msgspec.Struct):
    successes: _Count


class _WidsShard(msgspec.Struct):
    url: str
    nsamples: _Count


class _Wids(msgspec.Struct):
    shardlist: list[_WidsShard]


class _TimmSplit(msgspec.Struct):
    filenames: list[str] = []
    shard_lengths: list[_Count] = []


class _Timm(msgspec.Struct):
    splits: dict[str, _TimmSplit]


class _TfdsSplit(msgspec.Struct, rename="camel"):
    name: str
    shard_lengths: list[_Count] = []


class _Tfds(msgspec.Struct):
    name: str
    splits: list[_TfdsSplit]


def _decoded(data: bytes, shape: Any) -> Any:
    """Parse JSON. TensorFlow Datasets writes its numbers as text, which `strict` would refuse."""
    return msgspec.json.decode(data.decode("utf-8-sig"), type=shape, strict=False)


def _open_clip(data: bytes) -> _Counts:
    return dict(_decoded(data, dict[str, _Count]))


def _wids(data: bytes) -> _Counts:
    shards = _decoded(data, _Wids).shardlist
    return {each.url.removeprefix("./"): each.nsamples for each in shards}


def _timm(data: bytes) -> _Counts:
    splits = _decoded(data, _Timm).splits.values()
    return {n: c for s in splits for n, c in zip(s.filenames, s.shard_lengths, strict=True)}


def _tfds(data: bytes) -> _Counts:
    info = _decoded(data, _Tfds)
    return {
        f"{info.name}-{split.name}.tfrecord-{number:05}-of-{len(split.shard_lengths):05}": count
        for split in info.splits
        for number, count in enumerate(split.shard_lengths)
    }


_OF_FOLDERS: dict[str, Callable[[bytes], _Counts]] = {
    "sizes.json": _open_clip,
    **dict.fromkeys(("shardindex.json", "wids.json", "index.json"), _wids),
    **dict.fromkeys(("_info.json", "info.json"), _timm),
    "dataset_info.json": _tfds,
}


def _by_folder(shards: Sequence[StoredFile]) -> dict[tuple[Any, str], list[int]]:
    numbers: dict[tuple[Any, str], list[int]] = {}
    for number, shard in enumerate(shards):
        numbers.setdefault((shard.storage, posixpath.dirname(shard.address)), []).append(number)
    return numbers


def _present(storage: Any, address: str, names: Sequence[str]) -> dict[str, StoredFile]:
    """Return those of the named files that are in a folder."""
    folder = location_of(storage, address)
    if files.can_list(folder):
        listed = set(files.names_in(folder))
        found = [name for name in names if name in listed]
    else:
        exist = in_threads(lambda name: files.is_file(folder / name), names)
        return {n: files.stored(folder / n) for n, is_so in zip(names, exist, strict=True) if is_so}
    listing = files.list_files(folder, "", found, skips_irregular=True)
    versions = map(Version._make, listing.versions.tolist())
    return {
        name: StoredFile(storage, storage.join(address, name), version)
        for name, version in zip(listing.names, versions, strict=True)
    }


def files_beside(shards: Sequence[StoredFile], ending: str) -> list[StoredFile | None]:
    """Return for each shard the file that has its stem and this ending, if there is one.

    A folder is passed over if its first shard has none.
    """
    found: list[StoredFile | None] = [None] * len(shards)
    for place, numbers in _by_folder(shards).items():
        names = [shards[number].name.partition(".")[0] + ending for number in numbers]
        if len(set(names)) == len(names) and _present(*place, names[:1]):
            present = _present(*place, names)
            for number, name in zip(numbers, names, strict=True):
                found[number] = present.get(name)
    return found


def _read(file: StoredFile, parse: Callable[[bytes], Any], max_bytes: int) -> Any:
    try:
        return parse(file.whole.read()) if file.size <= max_bytes else None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        log.info("%s states no counts of samples: %s", file.path, error)
        return None


def statements_about(shards: Sequence[StoredFile]) -> Statements:
    """Find the files that state the counts of these shards."""
    stats, folders = files_beside(shards, "_stats.json"), _by_folder(shards)
    lists = {place: _present(*place, list(_OF_FOLDERS)) for place in folders}

    def counted(number: int, samples: int, file: StoredFile) -> Counted:
        return Counted([Extent(samples, shards[number].size)], stated_in=file.name)

    def from_stats(number: int) -> Counted | None:
        file = stats[number]
        found = file and _read(file, lambda data: _decoded(data, _Stats), _MAX_STATS_BYTES)
        return counted(number, found.successes, file) if file and found else None

    def counts(numbers: Sequence[int]) -> dict[int, Counted]:
        wanted, found = set(numbers), dict[int, Counted]()
        for place, present in lists.items():
            for name, file in present.items():
                by_name = _read(file, _OF_FOLDERS[name], _MAX_LIST_BYTES) or {}
                for number in wanted.intersection(folders[place]):
                    if (samples := by_name.get(shards[number].name)) is not None:
                        found.setdefault(number, counted(number, samples, file))
        rest = [number for number in numbers if stats[number] and number not in found]
        with progress("reading the shards' counts", "files", len(rest)) as bar:
            for number, own in zip(rest, in_threads(from_stats, rest, _READ_AT_ONCE), strict=True):
                found |= {number: own} if own else {}
                bar.update()
        return found

    listed = [file for present in lists.values() for file in present.values()]
    return Statements(counts, [*listed, *filter(None, stats)])
