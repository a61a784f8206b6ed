"""Memory that workers inherit as a file descriptor."""

import mmap
import os
import sys
import tempfile


def anonymous_file(name: str) -> int:
    """It is outside /dev/shm's small limit, and nothing is left behind after a crash."""
    if sys.platform == "linux":
        return os.memfd_create(f"batchwire-{name}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def give_back(memory: mmap.mmap, start: int, size: int) -> None:
    """Return pages to the system, for every process that maps them."""
    if sys.platform == "linux" and size:
        memory.madvise(mmap.MADV_REMOVE, start, size)


def round_up(size: int, unit: int = mmap.ALLOCATIONGRANULARITY) -> int:
    return -(-size // unit) * unit
