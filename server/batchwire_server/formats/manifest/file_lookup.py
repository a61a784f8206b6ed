"""Looks up the files that a manifest lists, on local disk or in a bucket.

A missing file is an error, unless the configuration has `incomplete = "skip"`. Its row is then
reported to the caller, which leaves it out.
"""

import contextlib
import errno
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwire_server.errors import SetupError, cannot_read
from batchwire_server.runtime.arrays import Indices
from batchwire_server.runtime.processes.parallel import in_threads, parallel_map, waiting_on_network
from batchwire_server.sources.config_proposals import NeedsKeys
from batchwire_server.sources.layout.file_pairs import Incomplete
from batchwire_server.storage import files, listing_cache
from batchwire_server.storage.base import Kind
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.locations import BucketPath, Location
from batchwire_server.storage.tables import list_files
from batchwire_server.storage.tables.text_table import MAX_ROWS_IN_CHUNK, Chunk, Column, batched

_MEANS_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)

log = logging.getLogger(__name__)


class Found(NamedTuple):
    """The result of looking up a manifest's files."""

    files: FileTable
    """The files that exist, in the order of their rows."""
    missing: Indices
    """The numbers of the rows whose files are missing."""


def joined(parts: Sequence[Found]) -> Found:
    """Concatenate the results for several manifests, and renumber their missing rows."""
    if len(parts) == 1:
        return parts[0]
    starts = itertools.accumulate((len(rows) + len(missing) for rows, missing in parts), initial=0)
    missing = [start + part.missing for start, part in zip(starts, parts, strict=False)]
    return Found(FileTable(part.files for part in parts), np.concatenate(missing))


def look_up(
    listed_in: Location,
    root: Location,
    names: Column | Sequence[str],
    incomplete: Incomplete = "refuse",
    place: Callable[[int], str] | None = None,
    extension: str = "",
) -> Found:
    """Look up `root / (name + extension)` for each name.

    `listed_in` is the manifest's path, and `place` turns a row's number into its file and line.
    Both are for messages. Raises SetupError or NeedsKeys for missing files, unless they may be
    skipped.
    """
    listings, missing = listing_cache.current(), dict[int, str]()
    # Files that the listing cache records as missing stay missing. A snapshot restores that cache,
    # so it keeps the same rows even if such a file appears later.
    answers = listings.answers.kinds.items() if incomplete == "skip" else ()
    absent = {path.removeprefix(f"{root}/") for path, kind in answers if kind is Kind.MISSING}

    def look_up_part(part: Chunk | Sequence[str]) -> tuple[FileTable, dict[int, str]]:
        cells = part.cells() if isinstance(part, Chunk) else part
        text = list_files.listed_path(f"{extension}\0".join([*cells, ""]))
        return (_in_bucket if isinstance(root, BucketPath) else _on_disk)(root, text, absent)

    def tables() -> Iterator[FileTable]:
        parts: Sequence[Chunk | Sequence[str]]
        if isinstance(root, BucketPath):
            # All names are looked up together, so that each folder is listed only once.
            parts = [list(names)]
        else:
            parts = (
                names.chunks if isinstance(names, Column) else [*batched(names, MAX_ROWS_IN_CHUNK)]
            )
        done = 0
        for table, own in parallel_map(look_up_part, parts, f"indexing {listed_in}", "parts"):
            missing.update((done + row, name) for row, name in own.items())
            done += len(table) + len(own)
            yield table

    try:
        # This makes `parallel_map` use threads, which suffice as the look-up runs outside Python.
        with waiting_on_network(True):
            found = Found(FileTable(tables()), np.fromiter(missing, np.int64))
    except OSError as error:
        raise SetupError(f"{listed_in}: {cannot_read(root, error)}") from None
    if not missing:
        return found
    row, name = next(iter(missing.items()))
    count = f"{len(missing):,} of the {len(names):,} listed files"
    if incomplete == "skip" and len(found.files):
        listings.answers.kinds.update((f"{root}/{each}", Kind.MISSING) for each in missing.values())
        log.warning("%s: left out %s, which are missing, such as %s", listed_in, count, name)
        return found
    cause = f"{place(row) if place else listed_in}: {_why_missing(root / name)}"
    if not len(found.files):
        raise SetupError(f"{cause}. None of the listed files is there.")
    advice = f"{cause}. {count} cannot be found. To leave their rows out"
    raise NeedsKeys(advice, {"incomplete": "skip"})


def _why_missing(path: Location) -> object:
    try:
        files.stored(path)
    except OSError as error:
        return cannot_read(path, error)
    return f"{path} was missing"


def _on_disk(root: Location, text: str, absent: set[str]) -> tuple[FileTable, dict[int, str]]:
    """Return the files that exist, and the names of the missing ones by row.

    Each name in `text` ends in a NUL. The names in `absent` count as missing even if they exist.
    """
    versions, errors = listing_cache.current().stat_files(str(root), packed := os.fsencode(text))
    if not ((ignored := listing_cache.current().ignored) or absent or errors.any()):
        return FileTable.of_text(root, packed, versions), {}
    names = text.split("\0")[:-1]
    if ignored:
        errors[[bool(ignored.pattern_for(root / name)) for name in names]] = errno.ENOENT
    errors[list(map(absent.__contains__, names))] = errno.ENOENT
    missing = {row: names[row] for row in np.flatnonzero(errors).tolist()}
    for row in (row for row in missing if errors[row] not in _MEANS_MISSING):
        raise OSError(errors[row], os.strerror(errors[row]), str(root / names[row]))
    packed = os.fsencode("\0".join([*itertools.compress(names, errors == 0), ""]))
    return FileTable.of_text(root, packed, versions[errors == 0]), missing


def _in_bucket(root: Location, text: str, absent: set[str]) -> tuple[FileTable, dict[int, str]]:
    """Do the same as `_on_disk`, for a root in a bucket."""
    names = text.split("\0")[:-1]
    if absent.isdisjoint(names):
        with contextlib.suppress(FileNotFoundError):
            return FileTable([files.list_files(root, "", names)]), {}
    are_there = list(in_threads(lambda n: n not in absent and files.is_file(root / n), names))
    missing = {row: name for row, name in enumerate(names) if not are_there[row]}
    present = files.list_files(root, "", itertools.compress(names, are_there))
    return FileTable([present]), missing
