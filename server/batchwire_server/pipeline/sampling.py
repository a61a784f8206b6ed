"""The map from a job's positions to its samples, with its subset, weights, repeats and grouping.

This builds on the plain shuffled order in `order.py`, and is likewise a pure function.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire._shared.draws import Purpose, Words, hash_of, unit
from batchwire._shared.wire.span import positions_in
from batchwire_server.pipeline import order
from batchwire_server.pipeline.block_order import BlockOrder, Window, Windows
from batchwire_server.pipeline.bucket_order import Batching, BucketOrder
from batchwire_server.pipeline.length_groups import Kept, LengthGroups, LengthOrder
from batchwire_server.runtime.arrays import Indices
from batchwire_server.sources.selection.bit_table import select

# Repeats come this far apart, so that MixUp never pairs a sample with itself.
_REPEAT_SPACING = 16


class Subset(NamedTuple):
    """The samples of a split that a job uses. The subset numbers them from 0 to `size` - 1."""

    size: int
    among: int
    """The subset is chosen from the first `among` samples of the split."""
    start: int = 0
    seed: int | None = None
    """The seed of a fixed permutation of those samples, or None to take the first `size` of them.

    With a seed, the subset is the range of the permutation that begins at `start`.
    """
    picked: Indices | None = None
    """An explicit list of sample indices, which overrides `start` and `seed`.

    It never crosses a pipe. The process that uses the subset fills it in.
    """

    is_bit_table: bool = False
    """True if `picked` is a table from `bit_table`, and not a list."""

    def indices(self, numbers: Indices) -> Indices:
        """Convert numbers within the subset to indices of samples in the split."""
        if self.picked is not None:
            return select(self.picked, numbers) if self.is_bit_table else self.picked[numbers]
        if self.seed is None:
            return numbers
        keys = np.broadcast_to(hash_of(self.seed, Purpose.SUBSET), len(numbers))
        return order.permute((numbers + self.start).astype(np.uint64), self.among, keys)


class Sampling(NamedTuple):
    """A job's map from positions to the indices of samples."""

    subset: Subset
    seed: int = 0
    shuffle: bool = False
    repeats: int = 1
    buckets: LengthGroups | None = None
    batching: Batching | None = None
    """If set, `subset.picked` has the samples sorted into buckets, and `runs` says how."""
    runs: Indices | None = None
    """The table for `BucketOrder` or `BlockOrder`. Like `Subset.picked`, it is not sent."""
    windows: Windows | None = None
    """Set if the split is read by blocks."""

    @property
    def block_order(self) -> BlockOrder:
        assert self.windows
        assert self.runs is not None
        return BlockOrder(self.windows, self.seed, self.shuffle, self.runs)

    def windows_in(self, ranges: Sequence[tuple[int, int]]) -> list[Window]:
        """Return the windows from which (start, count) ranges of positions take their samples."""
        if (
            self.buckets
        ):  # A sample may come from anywhere in the positions that are sorted with it.
            reach, size = self.buckets.window, self.subset.size
            origins = [0 if self.buckets.across_passes else at - at % size for at, _ in ranges]
            ranges = [
                (end, 1)
                for (at, count), origin in zip(ranges, origins, strict=True)
                for first in range(at - (at - origin) % reach, at + count, reach)
                for end in (first, first + reach - 1)
            ]
        return self.block_order.windows_at(self._without_repeats(positions_in(ranges)))

    @property
    def _bucket_order(self) -> BucketOrder:
        assert self.batching
        assert self.runs is not None
        return BucketOrder(self.batching, self.runs, self.seed, self.shuffle)

    @property
    def pass_length(self) -> int:
        """The number of samples in a pass, or with `batching` the number of batches."""
        return self.batching.batches if self.batching else self.subset.size

    def pass_of(self, position: int) -> int:
        """Return the number of the pass that a position belongs to."""
        return (
            self._bucket_order.pass_of(position) if self.batching else position // self.subset.size
        )

    def at(self, positions: Words, cumulative: NDArray[np.float64] | None) -> Indices:
        """Return the index of the sample at each position, before any grouping by length.

        `cumulative` is the running sum of the weights of the subset's samples. If it is given,
        samples are drawn with replacement.
        """
        positions = self._without_repeats(positions)
        if self.windows:
            return self.subset.indices(self.block_order.numbers(positions))
        if cumulative is None:
            return self.subset.indices(
                order.sample_indices(positions, self.subset.size, self.seed, self.shuffle)
            )
        draws = unit(hash_of(self.seed, Purpose.WEIGHTS, positions))
        return self.subset.indices(cumulative.searchsorted(draws * cumulative[-1], "right"))

    def _without_repeats(self, positions: Words) -> Words:
        """Return the positions that these samples would have if none were repeated."""
        if self.repeats == 1:
            return positions
        places, spacing = positions % np.uint64(self.subset.size), np.uint64(_REPEAT_SPACING)
        rounds = places // np.uint64(self.repeats * _REPEAT_SPACING)
        return positions - places + rounds * spacing + places % spacing

    def indices_in(
        self,
        ranges: Sequence[tuple[int, int]],
        lengths: Indices | None,
        cumulative: NDArray[np.float64] | None,
        kept: Kept = lambda key, sort: sort(),
    ) -> Indices:
        """Return the sample indices in (start, count) ranges of positions, grouped if asked.

        `lengths` has the length of each sample in the split, and `cumulative` is as for `at`.
        `kept` may remember sorted windows between calls.
        """
        if self.batching:
            places = [self._bucket_order.places(*each) for each in ranges]
            return self.subset.indices(np.concatenate(places))
        if self.buckets is None or lengths is None:
            return self.at(positions_in(ranges), cumulative)
        at, seed = functools.partial(self.at, cumulative=cumulative), self.seed
        grouped = LengthOrder(
            at, self.subset.size, lengths, seed if self.shuffle else None, self.buckets, kept
        )
        return np.concatenate([grouped.run(*each) for each in ranges])

    def pass_draws(self, positions: Words) -> NDArray[np.float64]:
        """Return a random number for each position, equal within a pass. Packed sources use it."""
        return unit(hash_of(self.seed, Purpose.PACKING, positions // np.uint64(self.subset.size)))

    def substitutes(self, position: int) -> list[int]:
        """Return the samples to try, in order, if the sample at this position is bad."""
        if self.batching:
            numbers = self._bucket_order.substitutes(position)
        elif self.windows:
            numbers = self.block_order.substitutes(self._window_at(position), position)
        else:
            numbers = order.substitutes(position, self.subset.size, self.seed)
        return list(self.subset.indices(numbers).tolist())

    def spread_around(self, position: int, count: int) -> list[int]:
        """Return up to `count` evenly spaced samples of those that could be at this position."""
        if self.windows:
            numbers = self.block_order.spread_in(self._window_at(position), count)
        else:
            count = min(count, size := self.subset.size)
            numbers = np.array([number * size // count for number in range(count)])
        return list(self.subset.indices(numbers).tolist())

    def _window_at(self, position: int) -> Window:
        positions = self._without_repeats(np.array([position], np.uint64))
        return self.block_order.windows_at(positions)[0]
