"""Opens a served split in its other way, by blocks or with a full index, when a job needs that.

The other opening is made from the same listings, so both have the same samples.
"""

import asyncio
import logging
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.catalog.dataset_opener import OpenedDataset, Replay, open_dataset
from batchwire_server.catalog.identity.snapshots import Snapshots, mark_as_used
from batchwire_server.catalog.opening import Opening
from batchwire_server.catalog.served_split import IndexedFiles, ServedSplit, ServedSplits
from batchwire_server.errors import SetupError
from batchwire_server.runtime.blocking_calls import in_thread
from batchwire_server.sources.blocks.block_format import check_room_for_index
from batchwire_server.sources.blocks.block_source import BlockSource, blocks_of
from batchwire_server.state import State

_Attempts = dict[Opening, asyncio.Future[ServedSplits]]

log = logging.getLogger(__name__)


class OtherOpenings:
    """The openings that jobs have asked for. Each lasts as long as the one that it came from."""

    def __init__(
        self,
        state: State,
        snapshots: Snapshots,
        share: Callable[[DatasetConfig, OpenedDataset, Path | None], ServedSplits],
    ) -> None:
        self._state, self._snapshots, self._share = state, snapshots, share
        # All splits of one opening share their `IndexedFiles`, which therefore stands for it.
        self._attempts: weakref.WeakKeyDictionary[IndexedFiles, _Attempts] = (
            weakref.WeakKeyDictionary()
        )

    def forget(self, split: ServedSplit, by_blocks: bool) -> None:
        """Have this kind of opening made anew. Running streams keep the one that they have."""
        if attempts := self._attempts.get(split.indexed):
            kept = {how: each for how, each in attempts.items() if how.by_blocks != by_blocks}
            self._attempts[split.indexed] = kept

    async def get(self, split: ServedSplit, by_blocks: bool) -> ServedSplit:
        """Return the split as it is opened in this way, or as it is if it has only one way.

        This waits for as long as the work takes. Raises SetupError if the opening fails, and NoRoom
        at once if a full index would not fit.
        """
        if split.opening.by_blocks == by_blocks or split.answers is None:
            return split
        mark_as_used(split.snapshot)
        # A full index is built for one split alone, unless the splits depend on each other.
        is_apart = not by_blocks and isinstance(split.source, BlockSource)
        opening = Opening(by_blocks, split.name if is_apart else "")
        attempts = self._attempts.setdefault(split.indexed, {})
        attempt = attempts.get(opening)
        if attempt is None or (attempt.done() and attempt.exception()):
            attempt = attempts[opening] = in_thread(self._open, split, opening)
        if (other := (await asyncio.shield(attempt)).get(split.name)) is None:
            raise SetupError(f"{split.label} has no samples when it is opened in this way")
        return other

    def _open(self, split: ServedSplit, opening: Opening) -> ServedSplits:
        assert split.answers
        if blocks := blocks_of(split.source):
            check_room_for_index(split.label, blocks)
            log.info('indexing all samples of %s for a job without shuffle="blocks"', split.label)
        replay = Replay("", split.answers, {}, True, opening)
        opened = open_dataset(split.config, self._state, split.steps, replay)
        splits = self._share(split.config, opened, self._snapshots.save(split.config, opened))
        if opening.only in ("", "train"):
            return splits
        # The training split's statistics are measured on the same samples in either opening.
        return {name: replace(each, statistics=split.statistics) for name, each in splits.items()}
