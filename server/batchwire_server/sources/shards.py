"""Finding the files of a dataset that is cut into shards."""

import logging
from abc import abstractmethod
from typing import Any, ClassVar

from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Format, Settings, Source, Splits
from batchwire_server.sources.feature_settings import FeatureSettings
from batchwire_server.sources.proposals import toml
from batchwire_server.sources.splits import split_named, splits_by_name
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.locations import Location, below

log = logging.getLogger(__name__)


class ShardedFormat(Format[Settings]):
    """Shards lie in one folder, named by split or not at all, or in a folder per split."""

    endings: ClassVar[tuple[str, ...]]

    def is_shard(self, path: Location) -> bool:
        return path.name.lower().endswith(self.endings)

    def shards(self, path: Location) -> list[Location]:
        """Those in a folder that are served together."""
        return list(filter(self.is_shard, files.contents(path)))

    def split_of(self, folder: Location) -> str | None:
        return split_named(folder.name)

    def _by_folder(self, path: Location) -> Splits:
        splits: Splits = {}
        for folder in files.subfolders(path):
            if (name := self.split_of(folder)) and self.shards(folder):
                splits.setdefault(name, []).append(folder)
        return splits

    def _holds_shards(self, path: Location) -> bool:
        roots = (each for each in (path, path / "data") if files.is_folder(each))
        return any(self._by_folder(root) or self.shards(root) for root in roots)

    def recognises(self, path: Location) -> bool:
        if not files.is_folder(path):
            return self.is_shard(path)
        return self._holds_shards(path)

    def find_splits(self, path: Location, settings: Settings) -> Splits:
        if not files.is_folder(path):
            return {"train": [path]}
        root = path / "data" if not self.shards(path) and files.is_folder(path / "data") else path
        by_folder = self._by_folder(root)
        for name, folders in by_folder.items():
            if len(folders) > 1:
                raise SetupError(
                    f"{folders[0]} and {folders[1]} would both be the split {name!r}. Name them "
                    "with the key `splits` in a .toml file."
                )
        splits = by_folder or splits_by_name(self.shards(root) or [path], path, otherwise="train")
        self._tell_of_others(root, splits)
        return splits

    def _tell_of_others(self, root: Location, splits: Splits) -> None:
        served = {
            shard for paths in splits.values() for path in paths for shard in self.shards(path)
        }
        nearby = (shard for each in (root, *files.subfolders(root)) for shard in self.shards(each))
        if others := sorted(set(nearby) - served):
            log.warning(
                "%s: passed over %s shards that are in no split, such as %s",
                root,
                f"{len(others):,}",
                below(others[0], root),
            )

    def open_split(self, paths: list[Location], settings: Settings, state: State) -> Source:
        shards = []
        for path in paths:
            if not (found := self.shards(path) if files.is_folder(path) else [path]):
                raise SetupError(
                    f"{path}: expected files ending in {' or '.join(self.endings[:5])}"
                )
            shards += found
        return self.open_shards(shards, settings, state)

    @abstractmethod
    def open_shards(self, paths: list[Location], settings: Settings, state: State) -> Source: ...


class ContainerFormat(ShardedFormat[FeatureSettings]):
    """Its shards hold named values."""

    settings = FeatureSettings

    def recognises(self, path: Location) -> bool:
        if not super().recognises(path):
            return False
        kinds = _descendants(ContainerFormat) if files.is_folder(path) else []
        if len(found := [kind.name for kind in kinds if kind()._holds_shards(path)]) > 1:
            lines = (f"datasets.data = {toml({'format': name, 'path': path})}" for name in found)
            raise SetupError(
                f"{path} holds both {' and '.join(found)} shards, and only one kind can be served. "
                f"Serve a .toml file with one of these lines: {' or '.join(lines)}"
            )
        return True


def _descendants(kind: Any) -> list[Any]:
    return [each for child in kind.__subclasses__() for each in (child, *_descendants(child))]
