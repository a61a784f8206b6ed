"""Fills the catalog at start-up, and again on each reload.

`NamedPaths` serves the paths on the command line, and `DataRoot` serves whatever is found in the
folder of `--root`. Both open their datasets side by side, and serve each as soon as it is ready.
They differ in what a failure does.
"""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from batchwire_server.catalog import config
from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.catalog.data_root import discover
from batchwire_server.catalog.datasets import INDEXING, Catalog
from batchwire_server.catalog.local_refusals import with_python_proposals
from batchwire_server.catalog.opening_slots import OpeningSlots
from batchwire_server.catalog.served_split import ServedSplits
from batchwire_server.discovery.refusals import Unrecognised
from batchwire_server.errors import SetupError
from batchwire_server.runtime.blocking_calls import in_thread
from batchwire_server.state import State
from batchwire_server.storage import listing_cache
from batchwire_server.storage.locations import resolved
from batchwire_server.storage.saved_listings import SavedListings

# A start gives each named dataset 3 s to show a mistake, but holds the others back for 10 at most.
_MISTAKE_SECONDS, _MAX_HELD_SECONDS = 3, 10
_ONLY_EARLIER = "is served only to the jobs that began on an earlier listing"

OnChange = Callable[[Iterable[str]], None]
"""A callback that receives the names of datasets that may have been added, changed or removed."""

log = logging.getLogger(__name__)


class _Prepared(NamedTuple):
    """A dataset that is ready to be added to the catalog."""

    splits: ServedSplits
    unchecked: SavedListings | None
    """The saved listings, if the index rests on file versions from them."""


class CatalogLoader(ABC):
    """The base class of the loaders, which opens datasets independently of each other."""

    def __init__(self, state: State) -> None:
        self._state, self._slots = state, OpeningSlots()
        self._opening: dict[str, asyncio.Task[str]] = {}
        """The task that opens and checks each dataset. It returns a message if that fails."""
        self._changed = asyncio.Event()
        """Set whenever a dataset has been added to the catalog, or has failed to open."""

    @abstractmethod
    async def load(self, catalog: Catalog, on_change: OnChange) -> None:
        """Load or reload the datasets, or raise SetupError. Some may go on opening."""

    @abstractmethod
    def _note_failure(self, catalog: Catalog, name: str, outcome: str, error: Exception) -> str:
        """Report that a dataset did not open. Return the message for `failures`, or ""."""

    @property
    def is_opening(self) -> bool:
        """True while some dataset is being opened or checked in the background."""
        return not all(task.done() for task in self._opening.values())

    async def failures(self) -> list[str]:
        """Wait for the datasets of the last `load`, and return a message for each that failed."""
        if tasks := list(self._opening.values()):
            await asyncio.wait(tasks)
        return [failure for task in tasks if not task.cancelled() and (failure := task.result())]

    def _prepare(self, catalog: Catalog, dataset: DatasetConfig, may_assume: bool) -> _Prepared:
        """Index a dataset with the help of its saved listings. Call this off the event loop."""
        subject = [dataset.name, list(map(resolved, dataset.all_paths))]
        saved = SavedListings(self._state, subject, may_assume)
        try:
            with listing_cache.fresh_cache(saved=saved):
                splits = catalog.prepare(dataset)
        except Exception:
            if not saved.has_assumed:
                raise
        else:
            saved.save()
            return _Prepared(splits, saved if saved.has_assumed else None)
        # The cause may be a file that no longer has its saved version.
        return self._prepare(catalog, dataset, may_assume=False)

    def _cancel_openings(self) -> None:
        for task in self._opening.values():
            task.cancel()
        self._opening = {}

    def _open_each(
        self, catalog: Catalog, datasets: Mapping[str, DatasetConfig], on_change: OnChange
    ) -> None:
        """Remove all other datasets from the catalog, and open these in the background."""
        self._cancel_openings()
        removed = [name for name in catalog.datasets if name not in datasets]
        for name in removed:
            _withdraw(catalog, name)
        catalog.problems = {
            name: INDEXING if name not in catalog.datasets else catalog.problems[name]
            for name in datasets
            if name not in catalog.datasets or name in catalog.problems
        }
        catalog.awaited = set(catalog.problems)
        on_change(removed)
        self._opening = {
            name: asyncio.create_task(self._open(catalog, each, on_change))
            for name, each in datasets.items()
        }

    async def _next_change(self, seconds: float | None = None) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)

    async def _open(self, catalog: Catalog, dataset: DatasetConfig, on_change: OnChange) -> str:
        """Open one dataset and add it to the catalog. Return why that failed, or ""."""
        name = dataset.name
        try:
            # A dataset that is being served loses nothing by waiting for its files' versions.
            if not await self._serve(catalog, dataset, name not in catalog.datasets, on_change):
                log.info("files of %s have changed since it was indexed; indexing it again", name)
                _withdraw(catalog, name)
                on_change([name])
                await self._serve(catalog, dataset, False, on_change)
            return ""
        except Exception as error:
            if name in catalog.unchecked:  # A reload has cut its check short.
                _withdraw(catalog, name)
                on_change([name])
            is_served = name in catalog.datasets and name not in catalog.problems
            is_refused = name not in catalog.datasets and isinstance(error, SetupError)
            if is_refused and (earlier := await in_thread(catalog.earlier.last_used, dataset)):
                self._add(catalog, name, earlier)
            outcome = _ONLY_EARLIER if name in catalog.datasets else "is not served"
            if not is_served:
                catalog.problems[name] = str(error)
            self._changed.set()
            return self._note_failure(
                catalog, name, "stays as it was" if is_served else outcome, error
            )

    async def _serve(
        self, catalog: Catalog, dataset: DatasetConfig, may_assume: bool, on_change: OnChange
    ) -> bool:
        """Index and serve a dataset. Then return whether its files are as the index has them."""
        name = dataset.name
        splits, unchecked = await self._slots.run(self._prepare, catalog, dataset, may_assume)
        self._add(catalog, name, splits)
        catalog.earlier.forget()
        catalog.problems.pop(name, None)
        catalog.awaited.discard(name)
        if unchecked:
            catalog.unchecked.add(name)
        on_change([name])
        self._changed.set()
        if unchecked and not await in_thread(unchecked.assumptions_hold):
            return False
        catalog.unchecked.discard(name)
        return True

    def _add(self, catalog: Catalog, name: str, splits: ServedSplits) -> None:
        """Add a dataset to the catalog, whose order does not depend on which opened first."""
        served = catalog.datasets | {name: splits}
        catalog.datasets = {each: served[each] for each in self._opening if each in served}


def _withdraw(catalog: Catalog, name: str) -> None:
    """Stop serving a dataset, and have its trainers wait for a new index."""
    catalog.datasets.pop(name, None)
    catalog.problems[name] = INDEXING
    catalog.awaited.add(name)
    catalog.unchecked.discard(name)


def _logged(name: str, outcome: str, error: Exception) -> str:
    """Log that a dataset did not open, and return the message."""
    message = f"{name} {outcome}: {error}"
    log.error("%s", message, exc_info=None if isinstance(error, SetupError) else error)
    return message


class NamedPaths(CatalogLoader):
    """Loads the datasets that the operator has named.

    A dataset that fails to open ends the start, unless the server has begun to serve the others. A
    reload changes all datasets or none. The exception to both is a dataset that can still be opened
    from a snapshot that jobs have used. It is served from that, so that those jobs can continue.
    """

    def __init__(
        self, read: Callable[[], dict[str, DatasetConfig]], state: State, is_private: bool = False
    ) -> None:
        """`read` returns the datasets' configurations, and is called again for each load.

        `is_private` is true for a server that a program started, by `start` or a `local:` URL.
        """
        super().__init__(state)
        self._read, self._is_private = read, is_private
        self._has_started = False
        self._mistakes: dict[str, Exception] = {}
        """The errors that end the start, by the dataset's name."""

    async def load(self, catalog: Catalog, on_change: OnChange) -> None:
        """Open the datasets, or raise SetupError. Only a public server's start may return early."""

        def read() -> dict[str, DatasetConfig]:
            with listing_cache.fresh_cache():
                return self._read()

        datasets = await in_thread(read)
        if self._has_started or self._is_private:
            await self._replace_all(catalog, datasets, on_change)
        else:
            await self._start(catalog, datasets, on_change)

    async def _start(
        self, catalog: Catalog, datasets: dict[str, DatasetConfig], on_change: OnChange
    ) -> None:
        """Return once all datasets are open, or once some are and the rest have proved slow."""
        self._open_each(catalog, datasets, on_change)
        began = time.monotonic()
        while INDEXING in catalog.problems.values() and not self._mistakes:
            due = max(began, self._slots.last_start) + _MISTAKE_SECONDS
            seconds = min(due, began + _MAX_HELD_SECONDS) - time.monotonic()
            if seconds <= 0 and catalog.datasets:
                break
            await self._next_change(seconds if seconds > 0 else None)
        if self._mistakes:
            self._cancel_openings()
            raise next(self._mistakes[name] for name in datasets if name in self._mistakes)
        self._has_started = True

    def _note_failure(self, catalog: Catalog, name: str, outcome: str, error: Exception) -> str:
        if self._has_started or name in catalog.datasets:
            return _logged(name, outcome, error)
        self._mistakes[name] = error
        return ""

    async def _replace_all(
        self, catalog: Catalog, datasets: dict[str, DatasetConfig], on_change: OnChange
    ) -> None:
        """Open all datasets and replace the catalog's contents, or raise and change nothing."""
        # A reload normally needs no fallback to a snapshot, because the old listings are still
        # served if it fails. But a private server reloads for each new Loader, which may be about
        # to resume from a checkpoint.
        may_fall_back = self._is_private or not catalog.datasets
        problems: dict[str, str] = {}

        def prepare(dataset: DatasetConfig) -> ServedSplits:
            try:
                return self._prepare(catalog, dataset, may_assume=False).splits
            except SetupError as error:
                is_only = len(datasets) == 1
                refusal = (
                    with_python_proposals(error, dataset, is_only) if self._is_private else error
                )
                if not may_fall_back or not (earlier := catalog.earlier.last_used(dataset)):
                    raise refusal from error.__cause__
                problems[dataset.name] = str(refusal)
                return earlier

        tasks = [asyncio.create_task(self._slots.run(prepare, each)) for each in datasets.values()]
        try:
            opened = dict(zip(datasets, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()
        for name, problem in problems.items():
            # A private server's users see the problem themselves, when a new job is refused.
            level = logging.INFO if self._is_private else logging.ERROR
            log.log(level, "%s %s: %s", name, _ONLY_EARLIER, problem)
        self._cancel_openings()
        before, catalog.datasets = catalog.datasets, opened
        catalog.problems, catalog.awaited = problems, set(problems)
        for name in before:
            catalog.unchecked.discard(name)
        catalog.earlier.forget()
        on_change(before | opened)


class DataRoot(CatalogLoader):
    """Loads a folder's datasets independently, so that a slow or broken one delays no other."""

    def __init__(self, folder: Path, name: str, state: State) -> None:
        super().__init__(state)
        self._folder, self._name = folder, name
        self._refused_before: set[str] = set()

    async def load(self, catalog: Catalog, on_change: OnChange) -> None:
        """Start opening every dataset in the folder, and return as soon as one is being served.

        The others go on opening in the background. Raise SetupError if none can be served.
        """
        found = await in_thread(discover, self._folder, self._name)
        datasets = {
            name: each if isinstance(each, DatasetConfig) else config.from_data(each, name)
            for name, each in found.items()
        }
        self._refused_before = {name for name, why in catalog.problems.items() if why != INDEXING}
        self._open_each(catalog, datasets, on_change)
        while not catalog.datasets and INDEXING in catalog.problems.values():
            await self._next_change()
        if not catalog.datasets:
            reason = next(iter(catalog.problems.values()), "its folders' names are not printable")
            raise SetupError(f"nothing in {self._folder} can be served: {reason}")

    def _note_failure(self, catalog: Catalog, name: str, outcome: str, error: Exception) -> str:
        """A folder that holds no recognisable dataset counts as a failure only the first time."""
        message = _logged(name, outcome, error)
        if not isinstance(error, Unrecognised):
            return message
        catalog.awaited.discard(name)
        return "" if name in self._refused_before else message
