"""The files at a dataset's paths that none of its samples, labels or splits come from."""

import posixpath
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.sources import Source
from batchwire_server.storage import files
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.stored import ByteRange, StoredFile

_MOST_GROUPS = 30


@dataclass
class Unused:
    """Files of one extension below one folder."""

    kind: str
    example: str
    count: int = 0


def _paths(used: Iterable[object]) -> Iterator[str]:
    for each in used:
        if isinstance(each, FileTable):
            yield from map(each.path, range(len(each)))
        elif isinstance(each, ByteRange | StoredFile):
            yield str((each.file if isinstance(each, ByteRange) else each).path)


def _hashes(paths: Iterable[str]) -> np.typing.NDArray[np.int64]:
    """Ten million names would not fit in a set."""
    return np.fromiter((hash(posixpath.normpath(path)) for path in paths), np.int64)


def passed_over(
    dataset: DatasetConfig, sources: Collection[Source], indexed: Iterable[object]
) -> list[Unused]:
    """The largest groups. `indexed` are the lists and tables that were read."""
    if not all(source.files for source in sources):  # then it reads whatever is there
        return []
    stored = [each for source in sources for each in (*source.files, *source.label_files)]
    used = np.sort(_hashes(_paths([*stored, *indexed])))
    groups: dict[tuple[str, str], Unused] = {}
    for root in dict.fromkeys(dataset.all_paths):
        if not files.is_folder(root) or not files.can_list(root):
            continue
        for folder, names in files.tree(root):
            hashes = _hashes(f"{root}/{folder}{name}" for name in names)
            places = used.searchsorted(hashes).clip(max=len(used) - 1)
            for number in np.flatnonzero(used[places] != hashes).tolist():
                extension = files.extension(names[number]) or "without extension"
                top = str(root / folder.partition("/")[0])
                first = Unused(extension, str(root / folder / names[number]))
                groups.setdefault((top, extension), first).count += 1
    found = sorted(groups.values(), key=lambda each: -each.count)
    if len(found) <= _MOST_GROUPS:
        return found
    rest = found[_MOST_GROUPS:]
    return [*found[:_MOST_GROUPS], Unused("others", rest[0].example, sum(e.count for e in rest))]
