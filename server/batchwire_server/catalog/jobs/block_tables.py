"""Works out the windows of a job on a split that was opened by blocks."""

import contextlib
from typing import NamedTuple

import numpy as np

from batchwire._shared.message_text import byte_size
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.jobs.shared_arrays import SharedArray, SharedArrays
from batchwire_server.catalog.jobs.subsets import Chosen
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.errors import BadSample, OverLimit, Refused
from batchwire_server.pipeline.block_order import Windows
from batchwire_server.runtime.arrays import Indices, fingerprint
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_filter import columns_beside
from batchwire_server.sources.blocks.block_source import BlockSource, blocks_of
from batchwire_server.sources.derived_source import starts_in
from batchwire_server.sources.selection.bit_table import ranks_in

_MAX_WINDOW_BLOCKS = 4096
_BLOCKS_IN_ORDER = 8
_PROBED_LABELS = 16
_HEADROOM = 1.15
"""The blocks' sizes are estimates, and their indexes take room too."""


class BlockPlan(NamedTuple):
    """What `BlockOrder` needs."""

    windows: Windows
    table: SharedArray


def check_suits_blocks(wanted: pb.Job, is_by_blocks: bool) -> None:
    """Refuse the settings that need the samples in an order of their own."""
    if wanted.shuffle_window and not wanted.shuffle_blocks:
        raise Refused('shuffle_window needs shuffle="blocks"')
    if wanted.shuffle_blocks and not wanted.shuffle:
        raise Refused("shuffle_blocks needs shuffle")
    if not (is_by_blocks or wanted.shuffle_blocks):
        return
    if wanted.shuffle and not wanted.shuffle_blocks:
        raise Refused('the split is read by blocks here, so it can be shuffled only with "blocks"')
    for name in ("weights", "batching", "indices"):
        if wanted.HasField(name):
            raise Refused(
                f'shuffle="blocks" cannot go with {name}, which takes samples from all over'
            )


class BlockTables:
    """Builds and caches the tables of blocks for one split's jobs."""

    def __init__(self, objects: SharedObjects) -> None:
        self._arrays = SharedArrays(objects)

    def get(self, source: Source, chosen: Chosen, wanted: pb.Job) -> BlockPlan:
        """Return a job's windows. Raises Refused if two of them do not fit the state folder."""
        blocks = blocks_of(source)
        assert blocks

        def compute() -> Indices:
            starts = starts_in(source, blocks.table.samples.starts)
            starts = ranks_in(chosen.table.values, starts) if chosen.table else starts
            starts = np.minimum(starts, chosen.subset.size)
            numbers = np.append(np.flatnonzero(np.diff(starts)), len(starts) - 1)
            return np.stack([numbers, starts[numbers]])

        table = self._arrays.get(fingerprint(source.fingerprint, chosen.key), compute)
        count = _window_count(blocks, table.values[0, :-1], wanted)
        checks = source is blocks and bool(columns_beside(blocks, wanted.pick.where))
        return BlockPlan(Windows(count, table.id, checks), table)


def notes_on_sorting(source: BlockSource) -> list[str]:
    """Warn if the first block holds a single class and the last another, as in sorted data."""
    field, counts = source.schema.get("label"), source.table.counts
    if not field or field.shape or min(counts[0], counts[-1]) < _PROBED_LABELS:
        return []

    def labels(start: int, count: int) -> set[str]:
        indices = start + np.arange(_PROBED_LABELS)[:, None] * count // _PROBED_LABELS
        return {str(source.read(each, ["label"])["label"][0]) for each in indices}

    with contextlib.suppress(BadSample):
        first, last = labels(0, counts[0]), labels(len(source) - counts[-1], counts[-1])
        if len(first | last) <= _PROBED_LABELS // 2 and first.isdisjoint(last):
            return [
                "the blocks seem to be sorted by label. A window that lacks some classes can lower "
                "a model's accuracy, so make shuffle_window span more blocks than classes."
            ]
    return []


def _window_count(source: BlockSource, numbers: Indices, wanted: pb.Job) -> int:
    """Return the number of windows in a pass over these blocks."""
    samples, sizes = int(source.table.counts[numbers].sum()), source.copy_bytes(of_remote=True)
    budget = source.state.largest_size
    probed = int(source.copy_bytes(False)[source.table.probed].sum())
    # Two windows are held at a time: the one that is read, and the one that is fetched.
    mean, largest = sizes[numbers].mean(), int(sizes[numbers].max())

    def needed(windows: int) -> int:
        blocks = -(-len(numbers) // windows)
        held = min(2 * blocks, len(numbers))
        return int(_HEADROOM * (probed + largest + (held - 1) * mean)) if largest else 0

    def fitting(most_blocks: int, room: int) -> int:
        counts = (-(-len(numbers) // blocks) for blocks in range(most_blocks, 0, -1))
        return next((each for each in counts if needed(each) <= room), 0)

    if wanted.shuffle:
        window = wanted.shuffle_window or source.table.default_window
        count = min(max(1, (samples + window // 2) // window), len(numbers))
        if (blocks := -(-len(numbers) // count)) > _MAX_WINDOW_BLOCKS:
            raise OverLimit(
                f"a shuffle_window of {window:,} samples spans {blocks:,} blocks; the limit is "
                f"{_MAX_WINDOW_BLOCKS:,}"
            )
    else:
        # These windows change no batch, so they leave room for a batch that spans several.
        count = fitting(_BLOCKS_IN_ORDER, budget // 2) or len(numbers)
    if needed(count) > budget:
        fewer = fitting(len(numbers) // count, budget) if wanted.shuffle else 0
        advice = f", or pass shuffle_window={samples // fewer}" if fewer else ""
        raise Refused(
            f"two windows of {samples // count:,} samples need about {byte_size(needed(count))} in "
            f"the state folder, and --state-size is {byte_size(budget)}. Raise it{advice}."
        )
    return count
