"""Tracks which entries of the state folder are in use, so that no server evicts them.

Each `State` lists its entries in a claims file in `locks/`, and keeps that file locked. So one lock
covers any number of entries, other processes can add to the list, and the claims of a killed server
lapse with its lock.
"""

import contextlib
import fcntl
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from batchwire_server.state.descriptors import MAX_KEPT_OPEN
from batchwire_server.state.entries import mark_used
from batchwire_server.state.locks import abandoned, folder_lock, open_or_create
from batchwire_server.state.map_file import map_file

_open_files: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


class Claims:
    """A list of entries that stay in use until this object is garbage collected.

    A pickled copy in another process adds to the original's list.
    """

    def __init__(self, folder: Path, path: Path | None = None) -> None:
        self._folder = folder
        self._path = path or folder / "locks" / f"{uuid.uuid4().hex}.claims"
        self._has_begun = path is not None
        self._names: set[str] = set()
        self._lock = threading.Lock()
        self._release: Callable[[], object] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        with contextlib.suppress(OSError):
            self._begin()
        return Claims, (self._folder, self._path)

    def add(self, name: str) -> None:
        """Protect an entry from removal. It may already be gone, so check for it afterwards."""
        if name in self._names:
            return
        # A folder that cannot be written to may still have entries to read.
        with contextlib.suppress(OSError):
            self._begin()
            with folder_lock(self._folder), open(self._path, "r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(f"\n{name}".encode())
            self._names.add(name)

    def end(self) -> list[str]:
        """End all claims now, and return their names. Nothing may be added afterwards."""
        names = _names_in(self._path)
        self._release()
        return names

    def _begin(self) -> None:
        """Create and lock the claims file, unless that has been done."""
        with self._lock:
            if self._has_begun:
                return
            with folder_lock(self._folder):
                holder = _hold_lock(self._path)
                self._release = weakref.finalize(self, _release, self._folder, self._path, holder)
            self._has_begun = True


class NoClaims(Claims):
    """Stands in for `Claims` where the entries may be evicted at any time."""

    def __reduce__(self) -> tuple[Any, ...]:
        return NoClaims, (self._folder,)

    def add(self, name: str) -> None:
        """Do nothing."""


def _hold_lock(path: Path) -> memoryview | IO[bytes]:
    """Lock the file for as long as the returned object lives.

    Each dataset has its own claims, so one open file for each could use up the process's
    descriptors. After the first few, a memory mapping that is never read holds the lock instead,
    provided that a test shows that this works on this system.
    """
    if len(_open_files) >= MAX_KEPT_OPEN:
        with contextlib.suppress(OSError):
            with _locked(path) as file:
                mapping = map_file(file.fileno(), 1)
            with abandoned(path) as is_abandoned:
                if not is_abandoned:
                    return mapping
    _open_files.add(file := _locked(path))
    return file


def _locked(path: Path) -> IO[bytes]:
    file = open(open_or_create(path), "rb", buffering=0)  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _names_in(path: Path) -> list[str]:
    try:
        return path.read_text("ascii", "replace").split()
    except FileNotFoundError:
        return []


def _end(folder: Path, path: Path) -> None:
    """Delete a claims file, and mark its entries as used now, however long ago they were opened."""
    for name in _names_in(path):
        mark_used(folder / "cache", name)
    path.unlink(missing_ok=True)


def _release(folder: Path, path: Path, holder: memoryview | IO[bytes]) -> None:
    # This takes no lock, as the garbage collector may call it in a thread that holds the folder's.
    with contextlib.suppress(OSError):
        _end(folder, path)
    if not isinstance(holder, memoryview):
        holder.close()


def claimed(folder: Path) -> set[str]:
    """Return the names that any running server has claimed, and delete dead servers' claims.

    The caller must hold the folder's lock.
    """
    names: set[str] = set()
    for path in (folder / "locks").glob("*.claims"):
        with abandoned(path) as is_abandoned:
            if is_abandoned:
                _end(folder, path)
            else:
                names.update(_names_in(path))
    return names
