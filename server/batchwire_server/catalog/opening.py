"""The two ways to open a sharded dataset, and the choice between them at start-up.

A small dataset gets its full index at once. A large one is opened by blocks, from its counts. The
other way is taken only when a job needs it; see `other_openings.py`. So the choice decides when the
work is done, and never what a batch holds.
"""

import logging
from typing import NamedTuple

from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_format import BlockFormat
from batchwire_server.sources.blocks.block_reader import NeedsFullIndex
from batchwire_server.state import State

log = logging.getLogger(__name__)


class Opening(NamedTuple):
    """How a dataset is opened. Snapshots save these fields by name."""

    by_blocks: bool = False
    only: str = ""
    """The one split that is opened, or "" for all."""


def open_splits(
    config: DatasetConfig, state: State, wanted: Opening | None
) -> tuple[dict[str, Source], Opening]:
    """Open the splits of a configuration that has no globs, and say in which way that was done.

    Without `wanted`, the size of the data decides. Data that has no blocks gets its full index.
    """
    chosen, settings = config.format, config.settings
    if not isinstance(chosen, BlockFormat):
        if config.splits:
            return chosen.open(config.splits, settings, state), Opening()
        return chosen.open_paths(config.paths, settings, state), Opening()
    splits = config.splits or chosen.splits_at(config.paths, settings)
    opening = wanted or Opening(chosen.is_large(splits, settings, state))
    if opening.only in splits:
        splits = {opening.only: splits[opening.only]}
    if opening.by_blocks:
        try:
            return chosen.by_blocks().open(splits, settings, state), opening
        except NeedsFullIndex:
            log.info("%s holds videos, so it cannot be read by blocks", config.name)
    return chosen.open(splits, settings, state), opening._replace(by_blocks=False)
