"""The catalog, which holds the datasets that are being served.

Request handlers look up splits here, and the loaders in `catalog_loader.py` fill it. The catalog
also indexes a dataset again when its files were touched, to find out whether their data changed.
"""

import asyncio
import contextlib
import logging
import time
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path

from batchwire._shared.message_text import shorten, unknown_name
from batchwire._shared.wire.block_digests import is_of_blocks
from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.catalog.dataset_opener import OpenedDataset, open_dataset
from batchwire_server.catalog.identity.file_digests import FileDigests
from batchwire_server.catalog.identity.snapshot_loader import ExpectedData, SnapshotLoader
from batchwire_server.catalog.jobs.batch_tables import BatchTables
from batchwire_server.catalog.jobs.block_tables import BlockTables
from batchwire_server.catalog.jobs.statistics import Statistics
from batchwire_server.catalog.jobs.subsets import Subsets
from batchwire_server.catalog.jobs.weights import WeightTables
from batchwire_server.catalog.other_openings import OtherOpenings
from batchwire_server.catalog.served_split import IndexedFiles, ServedSplit, ServedSplits
from batchwire_server.catalog.unchecked_datasets import UncheckedDatasets
from batchwire_server.catalog.whole_columns import WholeColumns
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.errors import NotFound, OtherData, SetupError, Unavailable, chain_of
from batchwire_server.runtime.blocking_calls import in_thread
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_format import BlockFormat
from batchwire_server.sources.derived_source import base_of
from batchwire_server.state import State
from batchwire_server.storage.base import FileTouched

INDEXING = "indexing"
"""The value in `Catalog.problems` for a dataset that is still being opened."""
# Rechecks are limited to 100 in ten minutes. Otherwise a file system whose status times (ctime)
# keep changing would cause an endless loop instead of an error.
_MAX_RECHECKS, _RECHECK_SECONDS = 100, 600
_SETTLING_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.5, 3, 6, 12, 12, 12, 12)  # in seconds, a minute in all

log = logging.getLogger(__name__)


class NotServed(NotFound):
    """The dataset could not be opened. The reason may be too long to fit in a gRPC status."""


class Catalog:
    """The served datasets by name, and the reasons why any others are not served."""

    def __init__(self, objects: SharedObjects, state: State) -> None:
        self._objects, self._state = objects, state
        self.datasets: dict[str, ServedSplits] = {}
        self.problems: dict[str, str] = {}
        """For each dataset that is not served, the reason.

        A dataset that is also in `datasets` is served from a snapshot, but only to jobs that began
        before it was refused.
        """
        self.awaited: set[str] = set()
        """The datasets in `problems` that are indexing, or were recognised but failed to open.

        The health check for all datasets waits until this set is empty.
        """
        self.unchecked = UncheckedDatasets()
        self._rechecks: weakref.WeakKeyDictionary[IndexedFiles, asyncio.Task[None]] = (
            weakref.WeakKeyDictionary()
        )
        self._recheck_times: deque[float] = deque(maxlen=_MAX_RECHECKS)
        self.earlier = SnapshotLoader(state, self._share)
        self.others = OtherOpenings(state, self.earlier.snapshots, self._share)

    def prepare(self, config: DatasetConfig) -> ServedSplits:
        """Index a dataset, save its snapshot and return its splits. Call this off the event loop.

        If nothing has changed, return the splits that are already being served. The caller adds the
        result to `datasets`.
        """
        opened = open_dataset(config, self._state)
        config = opened.config
        snapshot = self.earlier.snapshots.save(config, opened)
        served = self.datasets.get(config.name, {})
        for split in served.values():  # A file that states the counts may have been corrected.
            self.others.forget(split, by_blocks=True)
        before = {n: (s.config, s.identity, s.source.code.key) for n, s in served.items()}
        now = {n: (config, opened.identities[n], s.code.key) for n, s in opened.sources.items()}
        return served if now == before else self._share(config, opened, snapshot)

    def _share(
        self, config: DatasetConfig, opened: OpenedDataset, snapshot: Path | None
    ) -> ServedSplits:
        """Put a dataset's sources into shared memory for the workers, and build its served splits.

        The sources are removed from `opened`, so that a large index is not held twice.
        """
        objects, state = self._objects, opened.state
        handles = {name: objects.put(opened.sources.pop(name)) for name in list(opened.sources)}
        # The main process uses the mapped sources too, so that it keeps no second copy.
        sources: dict[str, Source] = {name: objects.get(each) for name, each in handles.items()}
        training = next(iter(sources)) if len(sources) == 1 else "train"
        statistics = None
        if training in sources:
            label, identity = f"{config.name}/{training}", opened.identities[training]
            statistics = Statistics(label, sources[training], identity, state, objects)
        splits, indexed = {}, IndexedFiles(opened.indexed)
        for name, source in sources.items():
            weakref.finalize(source, objects.remove, handles[name]).atexit = False
            state.hold_for(source)
            identity, label = opened.identities[name], f"{config.name}/{name}"
            data = source.files or opened.unnamed_files[name]
            columns = WholeColumns(identity, objects, state)
            splits[name] = ServedSplit(
                config=config,
                name=name,
                source=source,
                identity=identity,
                handle=handles[name],
                indexed=indexed,
                steps=opened.steps,
                statistics=statistics,
                weights=WeightTables(columns, objects),
                subsets=Subsets(columns, objects),
                batches=BatchTables(columns, objects),
                blocks=BlockTables(objects),
                columns=columns,
                file_digests=FileDigests(label, source, data, identity, state),
                snapshot=snapshot,
                opening=opened.opening,
                answers=opened.answers if isinstance(config.format, BlockFormat) else None,
            )
        return splits

    def find(
        self, dataset: str, split: str, may_see: Callable[[str], bool], has_begun: bool = False
    ) -> ServedSplit:
        """Return a served split, or raise NotFound, or Unavailable while its dataset is indexing.

        An empty `dataset` means the only dataset. An empty `split` means the only split, or else
        "train". A dataset that `may_see` rejects is reported as if it did not exist. `has_begun` is
        true for a job that is running or resuming, which may still use a dataset that is served
        only from a snapshot.
        """
        if not dataset:
            names = list(filter(may_see, {**self.datasets, **self.problems}))
            if len(names) != 1:
                listed = shorten(", ".join(names), 1000) or "none"
                raise NotFound(f"name a dataset. The server has: {listed}")
            dataset = names[0]
        problem = may_see(dataset) and self.problems.get(dataset)
        if problem and not (has_begun and dataset in self.datasets):
            kind = Unavailable if problem == INDEXING else NotServed
            raise kind(f"{dataset} is not served: {problem}")
        if dataset not in self.datasets or not may_see(dataset):
            raise NotFound(unknown_name("dataset", dataset, filter(may_see, self.datasets)))
        splits = self.datasets[dataset]
        if not split and len(splits) == 1:
            return next(iter(splits.values()))
        if (split or "train") not in splits:
            raise NotFound(f"{dataset}: {unknown_name('split', split or 'train', splits)}")
        return splits[split or "train"]

    async def find_version(self, current: ServedSplit, wanted: ExpectedData) -> ServedSplit:
        """Return the opening and listing of a split that has the expected data, or else `current`.

        Raise as `SnapshotLoader.find` and `OtherOpenings.get` do.
        """
        failure = None
        if digest := wanted.content_digest or wanted.fingerprint:
            try:
                current = await self.others.get(current, is_of_blocks(digest))
            except SetupError as error:
                failure = error  # An earlier listing may still open.
        found = await self.earlier.find(current, wanted)
        if failure and found is current:
            raise failure
        return found

    def check_still_served(self, split: ServedSplit, may_see: Callable[[str], bool]) -> None:
        """Raise a subclass of Refused if the streams on this split must end after a reload.

        If the reload only brought other samples or other user code, a running job keeps the version
        that it began with.
        """
        now = self.find(split.config.name, split.name, may_see, has_begun=True)
        if base_of(now.source).outdates(base_of(split.source)):
            raise OtherData(f"the data of {split.label} has changed since the job began")
        if _takes_over_from(now, split):
            raise Unavailable(f"{split.label} was indexed again")

    async def recheck(self, split: ServedSplit) -> None:
        """Index the dataset again, after a read found that one of its files was touched.

        The cause may be harmless, such as chmod or a new hard link. If the data is the same, raise
        Unavailable, so that the trainer asks again and gets the new index. If this returns, the
        data must be treated as changed.
        """
        if split.indexed not in self._rechecks and self._may_recheck():
            self._rechecks[split.indexed] = asyncio.create_task(self._index_again(split))
        if task := self._rechecks.get(split.indexed):
            await asyncio.shield(task)
        now = self.datasets.get(split.config.name, {}).get(split.name)
        if now and now.identity.content != split.identity.content:
            with contextlib.suppress(SetupError):
                now = await self.find_version(now, ExpectedData.of(split))
        if now and now is not split and _is_same_data(now, split):
            raise Unavailable(f"{split.label} was indexed again")

    def _may_recheck(self) -> bool:
        times, now = self._recheck_times, time.monotonic()
        if len(times) == _MAX_RECHECKS and now - times[0] < _RECHECK_SECONDS:
            return False
        times.append(now)
        return True

    async def _open_once_settled(self, split: ServedSplit) -> OpenedDataset:
        """Open the dataset, and retry for about a minute while its files are still being touched.

        The command that touched them, such as `chmod -R`, may still be running.
        """
        pauses = iter(_SETTLING_PAUSES)
        while True:
            try:
                return await in_thread(open_dataset, split.config, self._state, split.steps)
            except SetupError as error:
                was_touched = any(isinstance(each, FileTouched) for each in chain_of(error))
                if not was_touched or (seconds := next(pauses, None)) is None:
                    raise
            await asyncio.sleep(seconds)

    async def _index_again(self, split: ServedSplit) -> None:
        """Replace the split's dataset by a fresh index, if all its splits hold the same bytes."""
        config = split.config
        served = self.datasets.get(config.name, {})
        if (now := served.get(split.name)) is not split:
            self.earlier.forget()
            if now:
                self.others.forget(now, split.opening.by_blocks)
            return
        try:
            opened = await self._open_once_settled(split)
        except SetupError as error:
            log.warning("%s has changed, and cannot be indexed again: %s", config.name, error)
            return
        if opened.identities.keys() == served.keys() and all(
            identity.holds_same_bytes(served[name].identity)
            for name, identity in opened.identities.items()
        ):
            snapshot = await in_thread(self.earlier.snapshots.save, config, opened)
            renewed = await in_thread(self._share, config, opened, snapshot)
            if self.datasets.get(config.name) is served:  # No reload has happened meanwhile.
                self.datasets[config.name] = renewed
                log.info("files of %s were touched, but hold the same data", config.name)


def _takes_over_from(now: ServedSplit, earlier: ServedSplit) -> bool:
    """Return whether jobs on the `earlier` split must move to the split that is served `now`.

    That is so if the data is the same, but the files have new stamps that the earlier index would
    reject.
    """
    new, old = now.identity, earlier.identity
    if new.files == old.files and new.columns != old.columns:
        # Only a column that is served on request was edited. A running job keeps the old values.
        return False
    return new.local != old.local and _is_same_data(now, earlier)


def _is_same_data(now: ServedSplit, earlier: ServedSplit) -> bool:
    return (
        now.identity.holds_same_bytes(earlier.identity)
        and now.config == earlier.config
        and now.source.code.key == earlier.source.code.key
    )
