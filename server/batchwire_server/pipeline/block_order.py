"""The order of `shuffle="blocks"`: a pure function from a position to a sample, like `order.py`.

A pass deals the blocks to windows, and permutes the samples within each window. The blocks are
dealt like cards, in stored order from a random start: each round gives one block to every window,
in an order of its own. So a window holds blocks from all over the split, which matters if the data
is sorted. Checkpoints rely on this order, so fixed test vectors pin it.
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from batchwire._shared.draws import Purpose, Words, hash_of
from batchwire_server.pipeline.order import permute, substitutes
from batchwire_server.runtime.arrays import Indices, PartIndex

Window = tuple[int, int]
"""The number of a pass, and of a window in it."""


class Windows(NamedTuple):
    """How a job's blocks are grouped."""

    per_pass: int
    """The number of windows in a pass."""
    key: str
    """Identifies one copy of the job's table of blocks, whose layouts are cached under it."""
    checks_side_tables: bool = False
    """True if the job's filter has relied on side tables, which each block must then confirm."""


class _Pass(NamedTuple):
    rows: Indices
    """The rows of the table of blocks, window by window."""
    first_rows: Indices
    """Where each window begins in `rows`, and then their number."""
    slots: Indices
    """How many samples come before each entry of `rows`, and then the number of all."""
    window_starts: Indices


@dataclass(frozen=True)
class BlockOrder:
    """The order of one job. Without `shuffle`, windows are runs of blocks in stored order."""

    windows: Windows
    seed: int
    shuffle: bool
    table: Indices = field(compare=False)
    """Two rows, with a column for each block of which the job has samples, and a last one.

    They hold the block's number, and the number of its first sample among the job's samples. The
    last column has the number of all those.
    """

    def windows_at(self, positions: Words) -> list[Window]:
        """Return the windows that hold these positions, in order."""
        return [window for window, _, _ in self._by_window(positions)]

    def after(self, window: Window) -> Window:
        """Return the window that follows."""
        return divmod(window[0] * self.windows.per_pass + window[1] + 1, self.windows.per_pass)

    def blocks_in(self, window: Window) -> tuple[int, ...]:
        """Return the numbers of a window's blocks, in ascending order."""
        rows, first_rows, _, _ = _laid_out(self, window[0])
        return tuple(
            self.table[0, rows[first_rows[window[1]] : first_rows[window[1] + 1]]].tolist()
        )

    def numbers(self, positions: Words) -> Indices:
        """Return the sample at each position, by its number among the job's samples."""
        numbers = np.empty(len(positions), np.int64)
        for window, rows, places in self._by_window(positions):
            if self.shuffle:
                key = hash_of(self.seed, Purpose.WINDOWS, *window)
                keys = np.broadcast_to(key, len(places))
                places = permute(places.astype(np.uint64), self._size(window), keys)
            numbers[rows] = self._numbers_in(window, places)
        return numbers

    def substitutes(self, window: Window, position: int) -> Indices:
        """Return the samples of a window to try if the one at this position is bad."""
        return self._numbers_in(window, substitutes(position, self._size(window), self.seed))

    def spread_in(self, window: Window, count: int) -> Indices:
        """Return up to `count` evenly spaced samples of a window."""
        count = min(count, size := self._size(window))
        return self._numbers_in(window, np.arange(count) * size // count)

    def _size(self, window: Window) -> int:
        start, end = _laid_out(self, window[0]).window_starts[window[1] : window[1] + 2].tolist()
        return int(end - start)

    def _numbers_in(self, window: Window, places: Indices) -> Indices:
        rows, _, slots, window_starts = _laid_out(self, window[0])
        places = places + window_starts[window[1]]
        entries = slots.searchsorted(places, "right") - 1
        return np.asarray(self.table[1, rows[entries]] + places - slots[entries])

    def _by_window(self, positions: Words) -> list[tuple[Window, Indices, Indices]]:
        """Return each window, with the rows of `positions` in it and their places in it."""
        size = max(1, self.table[1, -1])  # The table is zeros for a task whose stream has ended.
        passes, places = np.divmod(positions.astype(np.int64), size)
        found = []
        for number, rows in _rows_by_value(passes):
            starts = _laid_out(self, number).window_starts
            for window, own in _rows_by_value(starts.searchsorted(places[rows], "right") - 1):
                found.append(((number, window), rows[own], places[rows[own]] - starts[window]))
        return found


def _rows_by_value(values: Indices) -> list[tuple[int, Indices]]:
    if values.min() == values.max():
        return [(int(values[0]), np.arange(len(values)))]
    order = np.argsort(values, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(values[order])) + 1)
    return [(int(values[rows[0]]), rows) for rows in groups]


@functools.lru_cache(256)
def _laid_out(order: BlockOrder, number: int) -> _Pass:
    counts, windows = np.diff(order.table[1]), order.windows.per_pass
    rows = np.arange(blocks := len(counts))
    window_of = rows * windows // blocks
    if order.shuffle:
        key = hash_of(order.seed, Purpose.BLOCKS, number)
        rounds = (rows + int(key.item() % blocks)) % blocks // windows
        dealt = np.lexsort((hash_of(key, rows), rounds))
        window_of[dealt] = rows % windows
        rows = np.argsort(window_of, kind="stable")
    first_rows, slots = PartIndex(np.bincount(window_of)).starts, PartIndex(counts[rows]).starts
    return _Pass(rows, first_rows, slots, slots[first_rows])
