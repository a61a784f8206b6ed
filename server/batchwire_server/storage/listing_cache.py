"""Remembers the answers from storage while a dataset is opened.

Each path is looked up or listed only once, so a bucket is not listed again by every format that
examines it. The answers are also recorded for snapshots: opening the dataset again with the
recorded answers reproduces the samples that it had at that time. The functions in files.py use
whichever cache is current in their context.
"""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from batchwire_server.kernels.file_status import stat_files
from batchwire_server.runtime.arrays import Indices
from batchwire_server.storage.base import Entry, Folder, Kind
from batchwire_server.storage.buckets import irregular_s3_names
from batchwire_server.storage.globs import Ignored
from batchwire_server.storage.locations import Location, address_of
from batchwire_server.storage.saved_listings import SavedListings
from batchwire_server.storage.tables.compressed_buffer import CompressedBuffer

_LITTER = {"__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN", "Thumbs.db"}


class Checkable(Protocol):
    """A file or a set of files that can be checked for changes, such as a `StoredFile`."""

    @property
    def stamp(self) -> str:
        """A digest of the version that was indexed."""

    def check(self) -> None:
        """Raise OSError if a file has changed since it was indexed."""


@dataclass
class Answers:
    """The recorded answers that a snapshot stores. Each dictionary is keyed by a path as text."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    folders: dict[str, Folder] = field(default_factory=dict)
    lists: dict[str, CompressedBuffer] = field(default_factory=dict)
    """The content of the list files and manifests that were read."""


def is_litter(name: str) -> bool:
    """Return whether a name is hidden or left by a tool, and so is never part of a dataset."""
    return name.startswith(".") or name in _LITTER


def _without_litter(names: Sequence[str]) -> list[str]:
    """Return the sorted names for which `is_litter` is false, without a loop over all of them."""
    kept = sorted(names)
    # "/" is the character after ".", so the first range holds all names that begin with a dot.
    for first, end in [(".", "/"), *((name, f"{name}\0") for name in _LITTER)]:
        del kept[bisect.bisect_left(kept, first) : bisect.bisect_left(kept, end)]
    return kept


class ListingCache:
    """A cache of folder listings and path lookups, in two layers.

    `folder` and `kind` use the recorded answers, which may come from a snapshot and which leave out
    ignored files. `folder_now` and `entry_now` report the storage's present state, and share their
    results with the `outer` cache.
    """

    def __init__(
        self,
        answers: Answers | None = None,
        outer: "ListingCache | None" = None,
        ignored: Ignored | None = None,
        saved: SavedListings | None = None,
    ) -> None:
        self.answers = answers or Answers()
        self.ignored: Ignored = (
            (outer.ignored if outer else Ignored()) if ignored is None else ignored
        )
        """The files to leave out of `answers`. Results shared with other caches stay complete."""
        self.indexed: list[Checkable] = []
        """The files that were read to build an index.

        No sample is read from them afterwards, so only a check of this list notices an edit.
        """
        self.grouped: dict[int, tuple[Sequence[str], dict[str, Sequence[str]]]] = (
            outer.grouped if outer else {}
        )
        """Large listings and their names by extension, by the `id` of the listing."""
        self._saved: SavedListings | None = saved or (outer._saved if outer else None)
        self._folders: dict[Location, Folder] = outer._folders if outer else {}
        self._entries: dict[Location, Entry] = outer._entries if outer else {}

    def folder(self, path: Location) -> Folder:
        """Return a folder's recorded listing, sorted and without litter or ignored files."""
        if str(path) not in self.answers.folders:
            self.answers.folders[str(path)] = self.ignored.filtered(path, self.folder_now(path))
        return self.answers.folders[str(path)]

    def kind(self, path: Location) -> Kind:
        """Return the recorded kind of a path. An ignored path is MISSING."""
        if str(path) not in self.answers.kinds:
            kind = self.entry_now(path).kind
            is_hidden = self.ignored and self.ignored.pattern_for(path, kind is Kind.FOLDER)
            self.answers.kinds[str(path)] = Kind.MISSING if is_hidden else kind
        return self.answers.kinds[str(path)]

    def has_listed(self, path: Location) -> bool:
        """Return whether `folder_now` can answer for this folder without asking the storage."""
        return path in self._folders

    def folder_now(self, path: Location) -> Folder:
        """Return a folder's present listing, regardless of recorded answers and `ignore`."""
        if path not in self._folders:
            storage, address = address_of(path)
            lister = self._saved.folder if self._saved and not storage.is_remote else storage.list
            found = lister(address)
            self._folders[path] = found._replace(
                files=_without_litter(found.files), folders=_without_litter(found.folders)
            )
        return self._folders[path]

    def entry_now(self, path: Location) -> Entry:
        """Return what is at a path at present, regardless of recorded answers and `ignore`."""
        if path not in self._entries:
            storage, address = address_of(path)
            inferred = self._infer_from_listing(path) if storage.is_remote and address else None
            self._entries[path] = inferred or storage.entry(address)
        return self._entries[path]

    def stat_files(self, folder: str, names: bytes) -> tuple[Indices, NDArray[np.int32]]:
        """Look up local files, as `kernels.file_status.stat_files` does."""
        return (self._saved.stat_files if self._saved else stat_files)(folder, names)

    def _infer_from_listing(self, path: Location) -> Entry | None:
        """Infer what is at a path from the cached listings above it. Return None if they cannot."""
        beside = self._folders.get(path.parent)
        if beside is None and path.parent.parent != path.parent:
            above = self._infer_from_listing(path.parent)
            return above if above == Entry(Kind.MISSING) else None
        if beside is None or beside.versions is None or is_litter(path.name):
            return None
        if irregular_s3_names.is_marked(path.name):
            return None
        if version := beside.versions.get(path.name):
            return Entry(Kind.FILE, version)
        place = bisect.bisect_left(beside.folders, path.name)
        return Entry(
            Kind.FOLDER if path.name in beside.folders[place : place + 1] else Kind.MISSING
        )


_current: ContextVar[ListingCache | None] = ContextVar("view", default=None)


def current() -> ListingCache:
    """Return the listing cache of this context, or a new, empty one if there is none."""
    return _current.get() or ListingCache()


@contextlib.contextmanager
def fresh_cache(
    answers: Answers | None = None,
    ignored: Ignored | None = None,
    saved: SavedListings | None = None,
) -> Iterator[ListingCache]:
    """Make a new listing cache current inside the block, and yield it.

    The new cache records its own answers, or adds to the given ones, but repeats no request that an
    enclosing cache has made. By default it ignores the same files as the enclosing cache, and
    uses the same `saved` listings.
    """
    cache = ListingCache(answers, _current.get(), ignored, saved)
    token = _current.set(cache)
    try:
        yield cache
    finally:
        _current.reset(token)
