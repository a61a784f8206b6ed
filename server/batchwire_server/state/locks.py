"""Locks between servers. The kernel ends a dead process's locks, so none is ever stale."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


def open_or_create(path: Path) -> int:
    flags = os.O_RDWR | os.O_CREAT  # NFS locks only what is open for writing
    try:
        return os.open(path, flags, 0o600)
    except FileNotFoundError:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        return os.open(path, flags, 0o600)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_at(descriptor: int, path: Path) -> bool:
    """False if whoever held the lock before has renamed or removed the file."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def folder_lock(folder: Path) -> Iterator[int]:
    """Held briefly to claim, grow, rename or remove anything. Its file holds the total size."""
    descriptor = open_or_create(folder / "locks/total")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def abandoned(path: Path) -> Iterator[bool]:
    """Whether the file is there and nobody has locked it. If so, it is locked meanwhile."""
    try:
        descriptor = os.open(path, os.O_RDWR)
    except FileNotFoundError:
        yield False
        return
    try:
        yield try_lock(descriptor) and is_at(descriptor, path)
    finally:
        os.close(descriptor)
