"""Finding the files of a dataset that is cut into shards."""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Format, Settings, Source, Splits
from batchwire_server.sources.splits import split_named, splits_by_name
from batchwire_server.state import State
from batchwire_server.storage import files


class ShardedFormat(Format[Settings]):
    """Shards lie in one folder, named by split or not at all, or in a folder per split."""

    endings: ClassVar[tuple[str, ...]]

    def is_shard(self, path: Path) -> bool:
        return path.name.lower().endswith(self.endings)

    def _shards(self, path: Path) -> list[Path]:
        return list(filter(self.is_shard, files.contents(path)))

    def _by_folder(self, path: Path) -> Splits:
        named = ((split_named(each.name), each) for each in files.subfolders(path))
        return {name: [each] for name, each in named if name and self._shards(each)}

    def recognises(self, path: Path) -> bool:
        if not path.is_dir():
            return self.is_shard(path)
        roots = (each for each in (path, path / "data") if each.is_dir())
        return any(self._shards(root) or self._by_folder(root) for root in roots)

    def find_splits(self, path: Path, settings: Settings) -> Splits:
        if not path.is_dir():
            return {"train": [path]}
        root = path / "data" if not self._shards(path) and (path / "data").is_dir() else path
        shards = self._shards(root)
        return self._by_folder(root) or splits_by_name(shards or [path], path, otherwise="train")

    def open_split(self, paths: list[Path], settings: Settings, state: State) -> Source:
        shards = []
        for path in paths:
            if not (found := self._shards(path) if path.is_dir() else [path]):
                raise SetupError(f"{path}: expected files ending in {' or '.join(self.endings)}")
            shards += found
        return self.open_shards(shards, settings, state)

    @abstractmethod
    def open_shards(self, paths: list[Path], settings: Settings, state: State) -> Source: ...
