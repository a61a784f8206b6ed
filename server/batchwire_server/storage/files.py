"""Functions to find and look up files, which work alike for local paths and for buckets.

Formats use these in place of `os` and `pathlib`. While a dataset is opened, the answers go through
the listing cache, so no folder is listed twice and a snapshot can replay them. Listings leave out
hidden files, and files that match the dataset's `ignore` patterns.
"""

import errno
import itertools
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from batchwire_server.errors import SetupError, cannot_read
from batchwire_server.runtime.processes.parallel import (
    in_ranges,
    in_threads,
    parallel_map,
    waiting_on_network,
)
from batchwire_server.runtime.progress_bar import progress
from batchwire_server.storage import globs, listing_cache
from batchwire_server.storage.base import Folder, Kind, Version
from batchwire_server.storage.file_table import Listing
from batchwire_server.storage.local_files import LOOKED_UP_AT_ONCE, packed_names, regular_files
from batchwire_server.storage.locations import BucketPath, Location, address_of
from batchwire_server.storage.stored_file import StoredFile

Part = TypeVar("Part")

_MIN_NAMES_TO_LIST = 32
"""A bucket's folder is listed if this many names in it are needed. Fewer are looked up singly."""
_LISTED_AT_ONCE = 32
_MIN_NAMES_TO_KEEP_GROUPED = 10_000


def extension(name: str) -> str:
    """Return a file name's last extension in lower case and with its dot, or "" if it has none."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot > 0 else ""


def by_extension(names: Sequence[str]) -> dict[str, Sequence[str]]:
    """Group the names by extension, and keep their order within each group."""
    if len(names) < _MIN_NAMES_TO_KEEP_GROUPED:
        return _grouped(names)
    known = listing_cache.current().grouped
    if id(names) not in known:
        known[id(names)] = names, _grouped(names)
    return known[id(names)][1]


def _grouped(names: Sequence[str]) -> dict[str, Sequence[str]]:
    first = extension(names[0]) if names else ""
    if first and "\0".join([*names, ""]).count(f"{names[0][-len(first) :]}\0") == len(names):
        return {first: names}  # All names end alike, so a million photos need no Python loop.
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(extension(name), []).append(name)
    return dict(found)


def is_folder(path: Location) -> bool:
    """Return whether the path is a folder. In a bucket, that is a prefix with objects below it."""
    return listing_cache.current().kind(path) is Kind.FOLDER


def is_file(path: Location) -> bool:
    """Return whether the path is a regular file or an object in a bucket."""
    return listing_cache.current().kind(path) is Kind.FILE


def exists(path: Location) -> bool:
    """Return whether anything is at the path. An ignored file counts as missing."""
    return listing_cache.current().kind(path) is not Kind.MISSING


def can_list(path: Location) -> bool:
    """Return whether this folder, or this file's folder, can be listed. A bucket may deny it."""
    if not isinstance(path, BucketPath):
        return True
    if not path.bucket.can_list:
        return False
    try:
        listing_cache.current().folder(path if is_folder(path) else path.parent)
    except PermissionError:
        return False
    return True


def _refuse_if_ignored(path: Location | str, is_folder: bool = False) -> None:
    if pattern := listing_cache.current().ignored.pattern_for(path, is_folder):
        cause = f"the pattern {pattern!r} in `ignore` hides it"
        raise FileNotFoundError(errno.ENOENT, cause, str(path))


def _missing(path: Location) -> OSError:
    cause = os.strerror(errno.ENOENT)
    if isinstance(path, BucketPath):
        if denial := listing_cache.current().entry_now(path).denial:
            cause = f"it is absent, or {denial.strerror}"
            return PermissionError(errno.EACCES, cause, str(path))
        cause = "there is no such object or folder"
        if not path.bucket.can_list:
            cause = "there is no such file. A web server lists no folders, so name each file"
    return FileNotFoundError(errno.ENOENT, cause, str(path))


def require(paths: Sequence[Location]) -> None:
    """Raise OSError for the first of the paths that is missing or ignored."""
    _look_up_in_buckets(paths)
    for path in paths:
        if not exists(path):
            _refuse_if_ignored(path, listing_cache.current().entry_now(path).kind is Kind.FOLDER)
            raise _missing(path)


def stored(path: Location) -> StoredFile:
    """Return the current version of a file. Raises OSError unless it is a regular file."""
    if listing_cache.current().ignored:
        _refuse_if_ignored(path)
    kind, version, _ = listing_cache.current().entry_now(path)
    if kind is Kind.MISSING:
        raise _missing(path)
    if version is None:
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return StoredFile(*address_of(path), version)


def names_in(folder: Location) -> Sequence[str]:
    """Return the sorted names of the files directly in a folder."""
    return listing_cache.current().folder(folder).files


def subfolders(folder: Location) -> list[Location]:
    """Return the sorted paths of the folders directly in a folder."""
    return [folder / name for name in listing_cache.current().folder(folder).folders]


def named(
    path: Location, fits: Callable[[str], object], but_not: Collection[str] = ()
) -> list[Location]:
    """Return the files in a folder whose names pass the test `fits`, sorted.

    If `path` is not a folder, it is itself the only candidate. Otherwise files with an extension in
    `but_not` are left out untested, which is quick even for a million photos.
    """
    if not is_folder(path):
        return [path] if fits(path.name) else []
    names = _with_extension(path, lambda each: each not in but_not) if but_not else names_in(path)
    return [path / name for name in filter(fits, names)]


def _with_extension(folder: Location, is_wanted: Callable[[str], bool]) -> list[str]:
    groups = by_extension(names_in(folder))
    return sorted(name for each in groups if is_wanted(each) for name in groups[each])


def contents(path: Location, *extensions: str) -> list[Location]:
    """Return the files in a folder that have one of the extensions, or all if none is given.

    Extensions are in lower case, such as ".jpg". If `path` is not a folder, it is itself the only
    candidate.
    """
    if extensions and is_folder(path):
        return [path / name for name in _with_extension(path, extensions.__contains__)]
    return named(path, lambda name: not extensions or extension(name) in extensions)


_Pending = tuple[str, tuple[Hashable, ...]]
"""A folder's path below the root, and the identities of the folders above it."""


def _inside(pending: _Pending, folder: Folder) -> list[_Pending]:
    return [(f"{pending[0]}{name}/", (*pending[1], folder.identity)) for name in folder.folders]


def _is_loop(pending: _Pending, folder: Folder) -> bool:
    return folder.identity is not None and folder.identity in pending[1]


def walk(root: Location, below: str = "") -> Iterator[tuple[str, Sequence[str]]]:
    """Yield the path below `root` and the file names of each folder, depth first.

    Each path ends in "/" unless it is empty. The walk starts at the subfolder `below`. Folders are
    listed lazily, so stopping early is cheap. Symbolic links are followed, unless they lead back to
    an enclosing folder.
    """
    cache = listing_cache.current()
    stack: list[_Pending] = [(below, (cache.folder(root).identity,) if below else ())]
    while stack:
        if not cache.has_listed(root / stack[-1][0]):
            list_ahead([root / below for below, _ in stack[-_LISTED_AT_ONCE:]])
        pending = stack.pop()
        folder = cache.folder(root / pending[0])
        if not _is_loop(pending, folder):
            stack += reversed(_inside(pending, folder))
            yield pending[0], folder.files


def tree(root: Location) -> list[tuple[str, Sequence[str]]]:
    """Return everything that `walk` yields, sorted. Many folders are listed concurrently."""
    cache, found = listing_cache.current(), []
    level: list[_Pending] = [("", ())]
    with progress(f"listing {root}", "folders") as bar:
        while level:
            folders = in_threads(cache.folder, [root / below for below, _ in level])
            listed, level = zip(level, folders, strict=True), []
            for pending, folder in listed:
                bar.update()
                if not _is_loop(pending, folder):
                    level += _inside(pending, folder)
                    found.append((pending[0], folder.files))
    return sorted(found)


def names_below(root: Location) -> list[str]:
    """Return the paths of all files below a folder, relative to it, in the order of `tree`."""
    return [below + name for below, names in tree(root) for name in names]


def split_glob(pattern: Location) -> tuple[Location, list[str]]:
    """Return the folder at which a glob starts, and the glob's components below that folder.

    A path that exists is taken literally, even if it contains a wildcard character. For a path that
    is not a glob, the list of components is empty.
    """
    start, parts = pattern, list[str]()
    while _has_wildcards(start) and not exists(start):
        start, parts = start.parent, [start.name, *parts]
    return start, parts


def _has_wildcards(path: Location) -> bool:
    return globs.has_wildcards(address_of(path)[1])


def matching(pattern: Location) -> list[Location]:
    """Return the files and folders that a glob matches, sorted.

    Matches inside a matched folder are left out. `**` at the end matches only files. Raises
    ValueError for an invalid pattern.
    """
    start, parts = split_glob(pattern)
    found = [start] if not parts or is_folder(start) else []
    for number, part in enumerate(parts, 1):
        is_last = number == len(parts)
        if part == "**":
            trees = [(root, *each) for root in found for each in tree(root)]
            found = [
                root / f"{folder}{name}"
                for root, folder, names in trees
                for name in (names if is_last else [""])
            ]
        else:
            list_ahead(found)
            found = [path for folder in found for path in _matching_in(folder, part, is_last)]
    chosen = set(found)
    return sorted(path for path in chosen if chosen.isdisjoint(path.parents))


def _matching_in(folder: Location, part: str, with_files: bool) -> list[Location]:
    listing = listing_cache.current().folder(folder)
    names = [*listing.folders, *(listing.files if with_files else ())]
    fits = globs.compiled(globs.translate(part), part).fullmatch
    return [folder / name for name in ([part] if part in names else filter(fits, names))]


def holds(root: Location, extensions: Collection[str]) -> bool:
    """Return whether any file below `root`, at any depth, has one of the extensions."""
    return any(each in extensions for _, names in walk(root) for each in by_extension(names))


def list_ahead(folders: Sequence[Location]) -> None:
    """List the folders that are in buckets concurrently, so that later lookups need no request."""
    cache = listing_cache.current()

    def try_to_list(folder: Location) -> None:
        try:
            cache.folder_now(folder)
        except (PermissionError, FileNotFoundError):
            return  # Its objects are then looked up singly, and an error names the first to fail.

    remote = [each for each in folders if isinstance(each, BucketPath) and each.bucket.can_list]
    list(in_threads(try_to_list, remote))


def _list_where_worth_it(counts: Counter[Location]) -> None:
    list_ahead([folder for folder, count in counts.items() if count >= _MIN_NAMES_TO_LIST])


def _look_up_in_buckets(paths: Sequence[Location]) -> None:
    """Look up the bucket paths concurrently, so that the listing cache has their answers."""
    remote = [path for path in paths if isinstance(path, BucketPath)]
    _list_where_worth_it(Counter(path.parent for path in remote))
    list(in_threads(listing_cache.current().entry_now, remote))


def _versions_in_bucket(folder: BucketPath, names: Sequence[str]) -> list[Version | None]:
    places = [posixpath.split(name) for name in names]
    counts = Counter(below for below, _ in places)
    folders = {below: folder / below for below in counts}
    _list_where_worth_it(Counter({folders[below]: count for below, count in counts.items()}))
    cache = listing_cache.current()
    listed = {
        below: cache.folder_now(path).versions or {}
        for below, path in folders.items()
        if cache.has_listed(path)
    }
    found = [listed[below].get(name) if below in listed else None for below, name in places]
    unknown = [number for number, version in enumerate(found) if version is None]
    asked = folder.bucket.versions(folder.key, [names[number] for number in unknown])
    for number, version in zip(unknown, asked, strict=True):
        found[number] = version
    return found


def list_files(
    root: Location, folder: str, names: Iterable[str], skips_irregular: bool = False
) -> Listing:
    """Look up the versions of the named files in `root / folder`.

    A missing or ignored file raises OSError. So does one that is not a regular file, unless
    `skips_irregular` is set, which leaves it out.
    """
    names = list(names)
    if listing_cache.current().ignored:
        place = str(root / folder)
        for name in names:
            _refuse_if_ignored(posixpath.join(place, name))
    return _look_up(root, folder, names, skips_irregular)


def _look_up(root: Location, folder: str, names: Sequence[str], skips_irregular: bool) -> Listing:
    if isinstance(place := root / folder, BucketPath):
        found = _versions_in_bucket(place, names)
        is_regular = np.array([each is not None for each in found], bool)
        versions = np.array([each or Version(0, 0) for each in found], np.int64).reshape(-1, 3)
    else:
        address = str(place)
        versions, errors = listing_cache.current().stat_files(address, packed_names(address, names))
        is_regular = regular_files(address, names, errors)
    if is_regular.all():
        return Listing(root, folder, names, versions)
    if not skips_irregular:
        first = names[int(is_regular.argmin())]
        raise OSError(errno.EINVAL, "not a regular file", str(place / first))
    return Listing(root, folder, list(itertools.compress(names, is_regular)), versions[is_regular])


def _in_parts(names: Sequence[str]) -> list[Sequence[str]]:
    return [names[part.start : part.stop] for part in in_ranges(len(names), LOOKED_UP_AT_ONCE)]


def _in_parallel(look_up: Callable[[Part], Listing], parts: list[Part], what: str) -> list[Listing]:
    # Threads share the listing cache, and they suffice because the look-up runs outside Python.
    with waiting_on_network(True):
        return list(parallel_map(look_up, parts, what, "parts"))


def look_up_tree(root: Location, folders: Iterable[tuple[str, Sequence[str]]]) -> list[Listing]:
    """Look up files that `tree` has listed, and leave out those that are not regular.

    Each folder gets at least one listing, even if it is empty. A large folder gets several.
    """
    parts = [(folder, part) for folder, names in folders for part in _in_parts(names) or [[]]]
    return _in_parallel(lambda part: _look_up(root, *part, True), parts, f"indexing {root}")


def look_up_listed(listed_in: Location, root: Location, names: Sequence[str]) -> list[Listing]:
    """Look up the files below `root` that the list file `listed_in` names, in the list's order.

    Raises SetupError if one of them cannot be read.
    """
    try:
        if isinstance(root, BucketPath):
            # All names are looked up together, so that each folder is listed only once.
            return [list_files(root, "", names)] if names else []
        what = f"indexing {listed_in}"
        return _in_parallel(lambda part: list_files(root, "", part), _in_parts(names), what)
    except OSError as error:
        raise SetupError(f"{listed_in}: {cannot_read(root, error)}") from None
