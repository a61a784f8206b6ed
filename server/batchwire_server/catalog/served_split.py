"""`ServedSplit`, which gathers everything that the server holds for one split."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from batchwire._shared.message_text import shorten
from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.catalog.identity.file_digests import FileDigests
from batchwire_server.catalog.identity.split_identity import Identity
from batchwire_server.catalog.jobs.batch_tables import BatchTables
from batchwire_server.catalog.jobs.block_tables import BlockTables
from batchwire_server.catalog.jobs.statistics import Statistics
from batchwire_server.catalog.jobs.subsets import Subsets
from batchwire_server.catalog.jobs.weights import WeightTables
from batchwire_server.catalog.opening import Opening
from batchwire_server.catalog.whole_columns import WholeColumns
from batchwire_server.engine.memory.shared_objects import Handle
from batchwire_server.runtime.user_code.code_versions import Code
from batchwire_server.sources import Source
from batchwire_server.storage.listing_cache import Answers, Checkable

_CLASSES_SHOWN = 5
_CHECKING_SHARE = 0.1
"""The largest share of the time that may be spent on checking a dataset's indexed files."""


class IndexedFiles:
    """The list and table files that a dataset's index was built from.

    No sample is read from them later, so only `check` notices that they were edited.
    """

    def __init__(self, files: Sequence[Checkable]) -> None:
        self._files = files
        self._trusted_until = 0.0

    def check(self) -> None:
        """Raise OSError if one of the files has changed. A recent check is not repeated."""
        began = time.monotonic()
        if began < self._trusted_until:
            return
        for file in self._files:
            file.check()
        # A check can be slow, as there may be a transcript file for each sample, and all of a
        # job's ranks ask at once. So its result is trusted for ten times as long as it took.
        self._trusted_until = began + (time.monotonic() - began) / _CHECKING_SHARE


@dataclass(frozen=True, eq=False)
class ServedSplit:
    """An indexed split, with its identity and the caches of what jobs compute from it."""

    config: DatasetConfig
    name: str
    source: Source
    identity: Identity
    handle: Handle
    """The handle by which a worker finds the source in shared memory."""
    indexed: IndexedFiles
    steps: Code
    """The user code for Custom steps, from the configuration's `modules`."""
    statistics: Statistics | None
    """The statistics of the dataset's training split, or None if it has no such split."""
    weights: WeightTables
    subsets: Subsets
    batches: BatchTables
    blocks: BlockTables
    columns: WholeColumns
    file_digests: FileDigests
    snapshot: Path | None
    """The snapshot file that records this listing, or None if the dataset has no paths."""

    opening: Opening
    answers: Answers | None
    """The listings that the split was opened from, if it can also be opened in another way."""

    @property
    def format(self) -> str:
        return str(self.source.found_keys.get("format", self.config.format.name))

    @property
    def label(self) -> str:
        """The split's name in messages, such as "imagenet/train"."""
        return f"{self.config.name}/{self.name}"


ServedSplits = dict[str, ServedSplit]
"""One dataset's splits, by name."""


def summary(splits: ServedSplits) -> str:
    """Return a log line with the dataset's format, splits, fields and first classes.

    It lets the operator see at a glance if the dataset was interpreted wrongly.
    """
    first = splits.get("train") or next(iter(splits.values()))
    sizes = ", ".join(f"{name} ({len(split.source):,})" for name, split in splits.items())
    on_request = first.source.on_request
    fields = shorten(", ".join(name for name in first.source.schema if name not in on_request), 300)
    parts = [f"splits {sizes}", f"fields {fields}"]
    if on_request:
        parts.append(f"on request {shorten(', '.join(on_request), 200)}")
    if classes := first.source.classes:
        names = ", ".join(shorten(name, 40) for name in classes[:_CLASSES_SHOWN])
        more = len(classes) - _CLASSES_SHOWN
        parts.append(f"classes {names}" + (f" and {more:,} more" if more > 0 else ""))
    return f"{first.config.name} as {first.format}: {'; '.join(parts)}"
