"""Finds and summarises the files at a dataset's paths that a configuration does not read."""

import fnmatch
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchwire_server.discovery.survey import Files, folder_address, normalise_address
from batchwire_server.storage.file_table import FileTable, FolderRun
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored_file import ByteRange, StoredFile

_MAX_GROUPS = 30


@dataclass
class LeftOut:
    """A summary of the unread files of one type below one top folder."""

    kind: str
    """The files' extension, or a phrase such as "unlisted folders"."""
    example: str
    """The path of one of the files."""
    count: int = 0


def _addresses(stored: object) -> Iterator[str]:
    if isinstance(stored, FileTable):
        for root, names in stored.names_by_root():
            start, text = normalise_address(root).rstrip("/") + "/", "/".join(["", *names])
            if "/." in text or "//" in text:  # A manifest's paths may not be normalised.
                yield from (normalise_address(posixpath.join(start, name)) for name in names)
            else:
                yield from map(start.__add__, names)
    elif isinstance(stored, Files):
        yield from map(stored.address.__add__, stored.names)
    elif isinstance(stored, ByteRange | StoredFile):
        yield normalise_address(
            (stored.file if isinstance(stored, ByteRange) else stored).original.address
        )


def _sorted_hashes(addresses: Iterable[str]) -> NDArray[np.int64]:
    return np.sort(np.fromiter(itertools.chain([0], map(hash, addresses)), np.int64))


class FileSet:
    """The set of files that a dataset reads.

    A folder that is read whole is recognised by one comparison. Other files are compared by hashes
    of their addresses, because ten million names would take too much memory.
    """

    def __init__(self, stored: Iterable[object]) -> None:
        self._runs: dict[str, list[FolderRun]] = {}
        others = []
        for each in {id(each): each for each in stored}.values():
            if isinstance(each, FileTable) and (runs := each.folder_runs()) is not None:
                for run in runs:
                    address = normalise_address(run.address).rstrip("/") + "/"
                    self._runs.setdefault(address, []).append(run)
            else:
                others.append(each)
        self._hashes = _sorted_hashes(itertools.chain.from_iterable(map(_addresses, others)))

    def divide(self, groups: Sequence[Files]) -> tuple[list[Files], list[Files]]:
        """Return the files that are in the set, and those that are not."""
        are_whole = [
            any(run.has_exactly(group.names) for run in self._runs.get(group.address, ()))
            for group in groups
        ]
        rest = [group for group, is_whole in zip(groups, are_whole, strict=True) if not is_whole]
        is_in, start = self._has_each(rest), 0
        inside, outside = [], []
        for group, is_whole in zip(groups, are_whole, strict=True):
            end = start if is_whole else start + len(group.names)
            own, start = is_in[start:end], end
            if own.all():
                inside.append(group)
            else:
                inside += with_names(group, itertools.compress(group.names, own))
                outside += with_names(group, itertools.compress(group.names, ~own))
        return inside, outside

    def _has_each(self, groups: Sequence[Files]) -> NDArray[np.bool_]:
        """Return whether each file of these groups is in the set."""
        in_runs = (
            map(folder.__add__, run.names())
            for folder in {group.address for group in groups}
            for run in self._runs.get(folder, ())
        )
        addresses = (map(each.address.__add__, each.names) for each in groups)
        hashes = np.fromiter(map(hash, itertools.chain.from_iterable(addresses)), np.int64)
        is_in = np.zeros(len(hashes), bool)
        for known in (self._hashes, _sorted_hashes(itertools.chain.from_iterable(in_runs))):
            is_in |= known[known.searchsorted(hashes).clip(max=len(known) - 1)] == hashes
        return is_in


def with_names(group: Files, names: Iterable[str]) -> list[Files]:
    """Return a list that holds the group with only these names. It is empty if there are none."""
    return [group._replace(names=kept)] if (kept := list(names)) else []


def filter_files(groups: Iterable[Files], is_kept: Callable[[Files, str], object]) -> list[Files]:
    """Return the files for which `is_kept(group, name)` is true."""
    return [
        k for g in groups for k in with_names(g, (name for name in g.names if is_kept(g, name)))
    ]


def exclude_globs(groups: Iterable[Files], root: Location, globs: Sequence[str]) -> list[Files]:
    """Return the files that match none of the globs, which are relative to `root`."""
    if not globs:
        return list(groups)
    matches = re.compile("|".join(map(fnmatch.translate, globs)), re.IGNORECASE).match
    found, top = [], folder_address(root)
    for group in groups:
        start = group.address.removeprefix(top)
        found += with_names(group, (name for name in group.names if not matches(start + name)))
    return found


def summarise(groups: Iterable[Files], unlisted: Sequence[Location]) -> list[LeftOut]:
    """Count the files by top folder and extension, with the most numerous first."""
    counted: dict[tuple[Location, str, str], LeftOut] = {}
    for group in groups:
        key = (group.root, group.folder.partition("/")[0], group.extension)
        if key not in counted:
            example = str(group.path(group.names[0]))
            counted[key] = LeftOut(group.extension or "without extension", example)
        counted[key].count += len(group.names)
    found = sorted(counted.values(), key=lambda each: -each.count)
    if rest := found[_MAX_GROUPS:]:
        found[_MAX_GROUPS:] = [LeftOut("others", rest[0].example, sum(e.count for e in rest))]
    if unlisted:
        found.append(LeftOut("unlisted folders", str(unlisted[0]), len(unlisted)))
    return found


def describe_left_out(left_out: Sequence[LeftOut], max_count: int = 4) -> str:
    """Describe the first `max_count` summaries for a message, and count the remaining files."""
    parts = [f"{each.count:,} {each.kind} ({each.example})" for each in left_out[:max_count]]
    if rest := sum(each.count for each in left_out[max_count:]):
        parts.append(f"{rest:,} more")
    return ", ".join(parts)
