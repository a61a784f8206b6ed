"""Finds the shards of a sharded dataset, and sorts them into splits.

The formats for Parquet, tar, TFRecord, text and token files share these rules, and so does
discovery. docs/containers.md states them for users.
"""

import itertools
import logging
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar

from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Format, Settings, Source, Splits
from batchwire_server.sources.layout.split_names import (
    is_usual_split_folder,
    prevailing_split,
    series_of,
    split_of_folder,
    split_of_shard,
    splits_by_name,
    splits_in_name,
)
from batchwire_server.sources.layout.unsupported_formats import refuse_unreadable
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.locations import Location, below

_PADDED_NUMBER = re.compile(r"[-_.]0\d+\.")

log = logging.getLogger(__name__)


class ShardKind:
    """One type of shard file, with methods to find such files and assign them to splits."""

    name: ClassVar[str]
    endings: ClassVar[tuple[str, ...]]
    """The file name endings of this type, in lower case."""

    def is_shard(self, name: str) -> bool:
        """Return whether a file with this name is a shard of this type."""
        return name.lower().endswith(self.endings)

    def shards(self, folder: Location) -> list[Location]:
        """Return the shards directly in `folder`, in the order in which they are served."""
        refuse_unreadable(folder)
        return files.named(folder, self.is_shard)

    def check_folder(self, folder: Location) -> None:
        """Raise SetupError if a folder that the configuration names must not be read."""

    def shards_below(self, root: Location) -> list[Location]:
        """Return the shards at any depth below `root`."""
        found = (self.shards(root / folder) for folder, _ in files.tree(root))
        return list(dict.fromkeys(itertools.chain.from_iterable(found)))

    def top_folder(self, path: Location) -> Location | None:
        """Return `path` or its `data` folder, whichever holds shards or split folders of shards.

        Returns None if neither does.
        """
        if self.shards(path):
            return path
        for top in filter(files.is_folder, (path / "data", path)):
            if self.shards(top) or self._usual_split_folders(top):
                return top
        return None

    def _usual_split_folders(self, top: Location) -> list[Location]:
        named = (each for each in files.subfolders(top) if is_usual_split_folder(each.name))
        return list(filter(self.shards, named))

    def find(self, path: Location, is_corpus: bool = False) -> Splits:
        """Return the shards of each split at `path`, or an empty dictionary if there are none.

        Normally the shards of a split must be named alike. Set `is_corpus` for a text corpus, which
        may combine differently named files from many origins.
        """
        if not files.is_folder(path):
            return {"train": [path]}
        self.check_folder(path)
        if top := self.top_folder(path):
            return self._find_at_top(top, is_corpus)
        return _by_split(self.shards_below(path), path, is_corpus)

    def _find_at_top(self, top: Location, is_corpus: bool) -> Splits:
        """Find the splits in a top folder, taking each split from only one place.

        The first choice is a folder with the split's usual name, the second is the shards directly
        in `top`, and the last is a folder with a rarer name. So a copy of the data in `old/` or
        `train2/` does not double a split.
        """
        usual, own = self._usual_split_folders(top), self.shards(top)
        for one, other in itertools.combinations(usual, 2):
            if (name := split_of_folder(one.name)) == split_of_folder(other.name):
                raise SetupError(
                    f"{one} and {other} would both be the split {name!r}. Name them "
                    "with the key `splits` in a .toml file."
                )
        splits = _by_split([s for each in usual for s in self.shards_below(each)], top, is_corpus)
        if usual:
            # Next to split folders, only the shards that add another split matter. The others are
            # dropped first, so that their names cannot cause an error.
            own = [each for each in own if each.parent == top]
            own = [each for each in own if (split_of_shard(each.name) or "train") not in splits]
        splits = _by_split(own, top, is_corpus) | splits
        named_splits = {each: split_of_folder(each.name) for each in files.subfolders(top)}
        rarer = [each for each, name in named_splits.items() if name and name not in splits]
        more = _by_split([s for each in rarer for s in self.shards_below(each)], top, is_corpus)
        return splits | {name: shards for name, shards in more.items() if name not in splits}


def _by_split(shards: Sequence[Location], root: Location, is_corpus: bool) -> Splits:
    """Sort shards into splits by the names of their folders and files.

    Shards whose paths name no split go to `train`. They are left out instead if there are split
    folders, or if other shards name `train` and this is not a corpus.
    """
    by_folder: dict[Location, list[Location]] = {}
    for shard in shards:
        by_folder.setdefault(shard.parent, []).append(shard)
    folder_paths = {
        each: below(each, root).split("/") if each != root else [] for each in by_folder
    }
    named_splits: dict[Location, str | None] = {}
    for (folder, own), above in zip(
        by_folder.items(), _splits_of(folder_paths.values()), strict=True
    ):
        if not above and (folder == root or not is_corpus):
            # This call only checks the names. It raises if they suggest several datasets.
            splits_by_name(_without_further_sources(own) if is_corpus else own, folder, "train")
        named_splits |= {each: prevailing_split([above, split_of_shard(each.name)]) for each in own}
    has_split_folders = any(
        is_usual_split_folder(folder_path[0])
        for folder_path in folder_paths.values()
        if folder_path
    )
    is_complete = has_split_folders or ("train" in named_splits.values() and not is_corpus)
    splits: Splits = {}
    for shard in shards:
        if named_splits[shard] or not is_complete:
            splits.setdefault(named_splits[shard] or "train", []).append(shard)
    return splits


def _splits_of(folder_paths: Collection[list[str]]) -> Iterator[str | None]:
    """Yield the split that each folder path names, or None.

    A split's word inside a longer name counts only if a sibling folder names a split too. So
    `c4_test/` next to `c4_train/` is a split, but `test_tube/` next to `beaker/` is not.
    """
    steps = [
        [(tuple(folder_path[:n]), name) for n, name in enumerate(folder_path)]
        for folder_path in folder_paths
    ]
    with_splits = {
        parent
        for parent, name in itertools.chain.from_iterable(steps)
        if split_of_folder(name) or ("=" not in name and split_of_shard(name) == "train")
    }
    for folder_path in steps:
        yield prevailing_split(
            split_of_shard(name) if parent in with_splits else None for parent, name in folder_path
        )


def _without_further_sources(shards: list[Location]) -> list[Location]:
    """Keep only the first of the numbered series of shards that name no split.

    Series such as `books-0000` and `wiki-0000` form one corpus, so the check of the names must not
    take them for different datasets.
    """
    plain = [each.name for each in shards if not splits_in_name(each.name)]
    numbered = (name for name in plain if _PADDED_NUMBER.search(name) and "-of-" not in name)
    further = set(sorted(set(map(series_of, numbered)))[1:])
    return [each for each in shards if series_of(each.name) not in further]


def log_merged_files(splits: Splits, root: Location, level: int) -> None:
    """Log a message if `train` combines files whose names differ in more than their numbers.

    Partition folders such as `year=2020/` do not count as a difference.
    """
    paths = (below(each, root) for each in splits.get("train", []))
    examples = {series_of(re.sub(r"[^/]*=[^/]*/", "", path)): path for path in paths}
    if len(examples) > 1 and not split_of_folder(min(examples).partition("/")[0]):
        message = "%s: train joins %s differently named sets of files, such as %s"
        log.log(level, message, root, f"{len(examples):,}", ", ".join([*examples.values()][:3]))


class ShardedFormat(ShardKind, Format[Settings]):
    """The base class of formats whose splits are lists of shards.

    A subclass sets `endings` and implements `open_shards`.
    """

    def find_splits(self, path: Location, settings: Settings) -> Splits:
        splits = self.find(path) or {"train": [path]}
        log_merged_files(splits, path, logging.WARNING)
        return splits

    def open_split(self, paths: list[Location], settings: Settings, state: State) -> Source:
        return self.open_shards(self.shards_at(paths), settings, state)

    def shards_at(self, paths: list[Location]) -> list[Location]:
        """Return the shards of one split, given its files and folders."""
        shards = []
        for path in paths:
            if not files.is_folder(path):
                refuse_unreadable(path)
                shards.append(path)
                continue
            self.check_folder(path)
            if not (found := self.shards(path) or self.shards_below(path)):
                raise SetupError(
                    f"{path}: expected files ending in {' or '.join(self.endings[:5])}"
                )
            shards += found
        return shards

    @abstractmethod
    def open_shards(self, paths: list[Location], settings: Settings, state: State) -> Source:
        """Index the shard files of one split, and return its source."""
