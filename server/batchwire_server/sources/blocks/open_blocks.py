"""The groups of blocks that this process has open for reading.

A group is usually one window of a job. It holds its blocks' indexes in memory, and may keep removed
files mapped. So a group is closed when it has not been read for a while, or when newer ones of the
same split push it out.
"""

import threading
import time
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from batchwire_server.runtime.arrays import Indices, PartIndex
from batchwire_server.sources.blocks.block_table import BlockTable
from batchwire_server.sources.containers.container_source import ContainerSource
from batchwire_server.storage.stored_file import StoredFile, forget_mappings

_MAX_GROUPS, _IDLE_SECONDS = 32, 20


class OpenBlocks:
    """Some blocks of a split in ascending order, which one container reads."""

    def __init__(
        self,
        table: BlockTable,
        numbers: Sequence[int],
        container: ContainerSource,
        witness: StoredFile,
    ) -> None:
        """`witness` is one of the container's files, whose removal shows that the group is done."""
        self.container, self.witness, self.used_at = container, witness, time.monotonic()
        counts = table.counts[list(numbers)]
        self._starts = table.samples.starts[list(numbers)]
        self._ends, self._shifts = (
            self._starts + counts,
            PartIndex(counts).starts[:-1] - self._starts,
        )

    def locate(self, indices: Indices) -> tuple[NDArray[np.bool_], Indices]:
        """Return which of the split's samples are here, and their indices in the container."""
        places = np.maximum(self._starts.searchsorted(indices, "right"), 1) - 1
        is_here = (indices < self._ends[places]) & (indices >= self._starts[0])
        return is_here, indices + self._shifts[places]

    @property
    def is_removed(self) -> bool:
        try:
            self.witness.check()
        except OSError:
            return True
        return False


_groups: dict[Hashable, dict[Hashable, OpenBlocks]] = {}
"""The groups of each split by their keys, with the most recently used last."""
_lock = threading.Lock()


def groups_of(split: Hashable) -> list[OpenBlocks]:
    """Return a split's open groups, with the most recently used first."""
    with _lock:
        return list(reversed(_groups.get(split, {}).values()))


def touch(split: Hashable, key: Hashable) -> bool:
    """Make a group the most recently used one. Return False if it is not open."""
    with _lock:
        if group := _groups.get(split, {}).pop(key, None):
            _groups[split][key], group.used_at = group, time.monotonic()
        return group is not None


def add(split: Hashable, key: Hashable, group: OpenBlocks) -> None:
    """Add a group, and close those of its split that are no longer of use."""
    older = groups_of(split)
    close(split, [*older[_MAX_GROUPS:], *(each for each in older if each.is_removed)])
    with _lock:
        if not _groups:
            threading.Thread(target=_close_idle_groups, daemon=True).start()
        _groups.setdefault(split, {})[key] = group


def close(split: Hashable, closed: Sequence[OpenBlocks]) -> None:
    """Close these groups of a split."""
    with _lock:
        if split in _groups:
            _groups[split] = {k: each for k, each in _groups[split].items() if each not in closed}
    if closed:
        forget_mappings()


def _close_idle_groups() -> None:
    """Run until no group is open."""
    while True:
        time.sleep(_IDLE_SECONDS / 4)
        for split in list(_groups):
            long_ago = time.monotonic() - _IDLE_SECONDS
            close(split, [each for each in groups_of(split) if each.used_at < long_ago])
        with _lock:
            if not any(_groups.values()):
                _groups.clear()
                return
