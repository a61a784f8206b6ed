"""Keeps the state folder's `cache/` within its size budget, across all servers that share it.

A writer reserves space by extending its file, and fills the space afterwards. The file's length and
a running total of all files change together, under the folder's lock. So the running total equals
what a scan of the files would find, and a scan is needed only when the folder is full.
"""

import contextlib
import enum
import errno
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from batchwire._shared.message_text import byte_size
from batchwire_server.state.claims import claimed
from batchwire_server.state.entries import BLOCK_BYTES, Entry, cost, files_of, sweep, whole_blocks
from batchwire_server.state.locks import folder_lock

_UNUSED_SECONDS = 30 * 86400
_DISK_MARGIN = 1 << 20  # These bytes are left free for the files in `keys/` and `locks/`.
# Making room needs a scan of all files, so each time an additional 1/16 of the budget is freed.
_SPARE_SHARE = 16
_EXTRA_SHARE = 64  # A writer may reserve at most 1/64 of the budget ahead of its need.
_PAUSE_FACTOR = 20  # Scans that fail to make room may take at most a twentieth of the time.

log = logging.getLogger(__name__)


class Need(enum.Enum):
    """What space is needed for, which decides what may be evicted to make room."""

    FETCHED = enum.auto()
    """Bytes for a blob cache, which can be fetched again. Only unused entries are evicted."""
    INDEX = enum.auto()
    """An index. Blob caches that are in use may also be truncated."""
    FILE = enum.auto()
    """A derived file, without which the server cannot start. It evicts what an index does."""


class OverBudget(OSError):
    """The error for a write that does not fit in the budget, even after eviction."""

    def __init__(self, size: int, is_default: bool) -> None:
        origin = ", which is half of the available disk space" if is_default else ""
        super().__init__(None, f"it does not fit in --state-size ({byte_size(size)}{origin})")


class Budget:
    """Resizes and renames the files in `cache/`, and evicts entries to stay within the budget.

    `size` is the budget in bytes. None means half of the sum of the disk's free space and what
    `cache/` already takes.
    """

    def __init__(self, folder: Path, size: int | None) -> None:
        self.folder, self.cache, self.given_size = folder, folder / "cache", size
        self._next_scan_at = 0.0
        """The monotonic time before which only `Need.FILE` may cause another scan."""
        self._largest_size = 0

    @property
    def size(self) -> int:
        """The current budget in bytes. The default budget is 0 if the folder cannot be used."""
        if self.given_size is not None:
            return self.given_size
        try:
            with self._total() as total:
                return self._size_at(total.size)
        except OSError:
            return 0

    @property
    def largest_size(self) -> int:
        """The largest budget in bytes that this process has had."""
        return max(self.size, self._largest_size)

    @property
    def size_on_empty_disk(self) -> int:
        """The budget in bytes if nothing else were stored on the disk."""
        if self.given_size is not None:
            return self.given_size
        return shutil.disk_usage(self.folder).total // 2

    def grow(self, descriptor: int, by: int, need: Need, extra: int = 0) -> range:
        """Extend a file by at least `by` bytes, and return the range of the new bytes.

        Up to `extra` further bytes are added if there is room. Raises OverBudget if the budget is
        too small, and OSError if the disk is full.
        """
        with self._total() as total:
            return self._grow(total, descriptor, by, need, extra)

    def grow_to(self, descriptor: int, length: int, need: Need) -> None:
        """Extend a file to at least `length` bytes. Raises the same errors as `grow`."""
        with self._total() as total:
            if (by := length - os.fstat(descriptor).st_size) > 0:
                self._grow(total, descriptor, by, need, 0)

    def shrink(self, descriptor: int, length: int) -> None:
        """Truncate a file to `length` bytes, and return the rest of its space to the budget."""
        with self._total() as total:
            total.resize(descriptor, length)

    def rename(self, pending: Path, path: Path) -> None:
        """Move a pending file to `path`, and release the space of any file that it replaces."""
        with self._total() as total:
            with contextlib.suppress(FileNotFoundError):
                total.size -= cost(path.lstat())
            os.replace(pending, path)

    def remove(self, names: Collection[str]) -> None:
        """Remove these entries, except those that some server uses."""
        found = files_of(self.cache, names)
        with self._total() as total:
            in_use = claimed(self.folder)
            for path in (path for name, path in found if name not in in_use):
                with contextlib.suppress(FileNotFoundError):
                    size = cost(path.lstat())
                    path.unlink()
                    total.size -= size

    def clean(self) -> None:
        """Remove superseded and long unused entries, and then whatever exceeds the budget."""
        with self._total() as total:
            before, in_use = total.size, claimed(self.folder)
            entries, total.size = sweep(self.cache)
            by_age = sorted(entries, key=lambda entry: (entry.name in in_use, entry.created))
            current = {entry.subject: entry for entry in by_age}
            remaining, long_ago = [], time.time() - _UNUSED_SECONDS
            for entry in entries:
                is_outdated = entry is not current[entry.subject] or entry.last_used < long_ago
                if is_outdated and entry.name not in in_use:
                    entry.remove()
                    total.size -= entry.size
                else:
                    remaining.append(entry)
            size = self._size_at(total.size)
            _remove_unused(total, remaining, in_use, size)
            _truncate_blob_caches(total, remaining, in_use, size)
            if before - total.size >= 1 << 20:
                log.info("cleaned %s from %s", byte_size(before - total.size), self.cache)
            if total.size > size and in_use.intersection(entry.name for entry in remaining):
                log.warning(
                    "%s holds %s that running servers use, which is more than --state-size (%s)",
                    *(self.cache, byte_size(total.size), byte_size(size)),
                )

    def _grow(self, total: "_Total", descriptor: int, by: int, need: Need, extra: int) -> range:
        wanted = whole_blocks(by) + BLOCK_BYTES  # The file system's metadata takes space too.
        if total.size + wanted > self._limit_at(total.size):
            self._make_room(total, wanted, need)
        limit = self._limit_at(total.size)
        extra = max(0, min(extra, limit // _EXTRA_SHARE, limit - total.size - wanted))
        start = os.fstat(descriptor).st_size
        end = start + whole_blocks(by) + extra // BLOCK_BYTES * BLOCK_BYTES
        total.resize(descriptor, end)
        return range(start, end)

    def _make_room(self, total: "_Total", wanted: int, need: Need) -> None:
        """Evict until `wanted` more bytes fit. If they never could, raise and evict nothing."""
        began = time.monotonic()
        if need is Need.FILE or began >= self._next_scan_at:
            in_use = claimed(self.folder)
            entries, total.size = sweep(self.cache)
            limit = self._limit_at(total.size)
            removable = sum(
                entry.size
                for entry in entries
                if entry.name not in in_use or (entry.is_blob_cache and need is not Need.FETCHED)
            )
            if total.size - removable + wanted <= limit:
                goal = limit - wanted - limit // _SPARE_SHARE
                _remove_unused(total, entries, in_use, goal)
                if need is not Need.FETCHED and total.size + wanted > limit:
                    _truncate_blob_caches(total, entries, in_use, goal)
                if total.size + wanted <= limit:
                    return
            self._next_scan_at = began + (time.monotonic() - began) * _PAUSE_FACTOR
        size = self._size_at(total.size)
        if total.size + wanted > size:
            raise OverBudget(size, self.given_size is None)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _disk_room(self, used: int) -> int:
        return used + shutil.disk_usage(self.cache if self.cache.exists() else self.folder).free

    def _size_at(self, used: int) -> int:
        size = self._disk_room(used) // 2 if self.given_size is None else self.given_size
        self._largest_size = max(self._largest_size, size)
        return size

    def _limit_at(self, used: int) -> int:
        return min(self._size_at(used), self._disk_room(used) - _DISK_MARGIN)

    @contextlib.contextmanager
    def _total(self) -> Iterator["_Total"]:
        """Lock the folder and yield its running total, which is saved on exit."""
        with folder_lock(self.folder) as descriptor:
            text = os.pread(descriptor, 20, 0)
            total = _Total(int(text) if text.isdigit() else sweep(self.cache)[1])
            try:
                yield total
            finally:
                os.pwrite(descriptor, b"%020d" % max(0, total.size), 0)


class _Total:
    """The running total of the size of `cache/`, in bytes. It is valid under the folder's lock."""

    def __init__(self, size: int) -> None:
        self.size = size

    def resize(self, file: int | Path, length: int) -> None:
        before = cost(os.stat(file))
        os.truncate(file, length)
        self.size += cost(os.stat(file)) - before


def _remove_unused(total: _Total, entries: list[Entry], in_use: set[str], goal: int) -> None:
    for entry in entries:
        if total.size > goal and entry.name not in in_use:
            entry.remove()
            total.size -= entry.size


def _truncate_blob_caches(total: _Total, entries: list[Entry], in_use: set[str], goal: int) -> None:
    """Truncate blob caches that are in use. Their readers then fetch the lost bytes again."""
    paths = [
        path
        for each in entries
        if each.is_blob_cache and each.name in in_use
        for path in each.paths
    ]
    for path in sorted(paths, key=lambda path: path.suffix == ".index"):
        if total.size > goal:
            length = path.stat().st_size - (total.size - goal)
            total.resize(path, max(0, length) // BLOCK_BYTES * BLOCK_BYTES)
