"""The samples that one member of a job contributes to a task, and their random numbers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from batchwire._shared.draws import Draws, Purpose, hash_of, unit
from batchwire._shared.message_text import shorten
from batchwire._shared.wire.span import positions_in
from batchwire_server.engine.memory.shared_objects import Handle
from batchwire_server.engine.messages import Member
from batchwire_server.pipeline.carried_order import packed_indices
from batchwire_server.pipeline.length_groups import SortedWindows
from batchwire_server.runtime.arrays import Indices
from batchwire_server.runtime.user_code.sample_info import SampleInfo
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_source import blocks_of

Rows = slice | list[int]

_KEY_BYTES = 500


class MemberTask(NamedTuple):
    """One member's share of a task."""

    member: Member
    ranges: list[tuple[int, int]]
    """The start and the length of each range of positions, in the member's own order."""
    length: int
    id: tuple[int, int, int]
    """Identifies this share among all that a worker has been given or told to expect."""


class MemberSamples:
    """The rows of a MemberTask. Each row has a position, and the index of the sample there."""

    def __init__(
        self,
        task: MemberTask,
        source: Source,
        shared: Callable[[Handle], Any],
        windows: SortedWindows,
    ) -> None:
        member = task.member
        weights = shared(member.weights) if member.weights else None
        picked = shared(member.picked) if member.picked else None
        self._source, self._seed = source, member.draw_seed
        self._draws: dict[int, Draws] = {}
        subset = member.sampling.subset._replace(picked=picked)
        runs = shared(member.runs) if member.runs else None
        self.sampling = member.sampling._replace(subset=subset, runs=runs)
        self.positions = positions_in(task.ranges)
        lengths = shared(member.lengths) if member.lengths else source.lengths
        self.indices = self.sampling.indices_in(
            task.ranges, lengths, weights, functools.partial(windows.get, member)
        )

    def open_blocks(self, ranges: list[tuple[int, int]]) -> None:
        """Open the windows of these ranges, if the split is read by blocks."""
        if (windows := self.sampling.windows) and (source := blocks_of(self._source)):
            for window in self.sampling.windows_in(ranges):
                numbers = self.sampling.block_order.blocks_in(window)
                source.open_window(numbers, windows.checks_side_tables)

    def reorder(self, rows: Indices) -> None:
        """Put the rows into the given order."""
        self.positions, self.indices = self.positions[rows], self.indices[rows]
        self._draws.clear()

    def draws(self, rows: Rows, slot: int) -> Draws:
        """Return the random numbers of these rows for the step in `slot`."""
        if slot not in self._draws:  # Making them for all rows at once is much faster.
            self._draws[slot] = Draws(self._seed, slot, self.positions)
        return self._draws[slot][rows]

    def to_read(self, rows: Rows) -> Indices:
        """Return the indices to pass to the source for these rows.

        They are the sample indices, unless the source combines each with a random draw. A video
        source does that to choose a clip, and a packed source to arrange its documents anew in each
        pass.
        """
        if self._source.is_packed:
            positions = self.positions[rows]
            indices = packed_indices(self._source, self.sampling, positions, self.indices[rows])
            return self._source.with_carried(indices, positions)
        if not self._source.takes_draws:
            return self.indices[rows]
        draws = unit(hash_of(self._seed, Purpose.SOURCE, self.positions[rows]))
        return self._source.drawn(self.indices[rows], draws)

    def source_seed(self, rows: Rows) -> int:
        """Return the seed for a source that uses the global random generators.

        Such a source reads one row at a time, so `rows` has only one.
        """
        return int(hash_of(self._seed, Purpose.SOURCE, self.positions[rows])[0])

    def info(self, row: int) -> SampleInfo:
        """Describe the row's sample for user code."""
        epoch = self.sampling.pass_of(int(self.positions[row]))
        return SampleInfo(int(self.indices[row]), self._source.key, epoch)

    def keys(self) -> list[str]:
        """Return the key of each row's sample."""
        return [self._source.key(index) for index in self.indices.tolist()]

    def key(self, row: int) -> str:
        """Return the key of the row's sample, shortened for use in a message."""
        return shorten(self._source.key(int(self.indices[row])), _KEY_BYTES)
