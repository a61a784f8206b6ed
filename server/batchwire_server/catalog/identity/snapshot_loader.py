"""Opens snapshots, so that a job keeps the data that it began with after files have been added.

A running or resuming job states which data it expects. If the current listing differs, the server
looks for a snapshot that matches, indexes the dataset from it, and serves both versions.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.catalog.dataset_opener import OpenedDataset, Replay, open_dataset
from batchwire_server.catalog.identity.snapshots import Snapshot, Snapshots
from batchwire_server.catalog.served_split import ServedSplit, ServedSplits
from batchwire_server.errors import Refused, SetupError, Unavailable
from batchwire_server.pipeline.recipe import apply_options
from batchwire_server.runtime.blocking_calls import in_thread
from batchwire_server.sources.compat import accepted_fingerprints
from batchwire_server.state import State

_MAX_OPEN = 8
"""How many opened snapshots are cached, in addition to those that streams still hold."""
_MAX_TRIED = 4
_WAIT_SECONDS = 2
_RETRY_SECONDS = 4  # A read of a missing file is retried for just as long.
_FAILURE_CACHE_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExpectedData:
    """The data that a job or a checkpoint expects. Checkpoints of 0.1.0 have no content digest."""

    fingerprint: str
    content_digest: str
    options_json: str
    column_digests: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, split: ServedSplit) -> "ExpectedData":
        """Return a description that matches this split's data."""
        return cls(split.source.fingerprint, split.identity.content, "")

    def is_in(self, split: ServedSplit) -> bool:
        """Return whether the split holds the expected data."""
        if not split.identity.has_columns(self.column_digests):
            return False
        if self.content_digest:
            return self.content_digest == split.identity.content
        try:
            source = apply_options(split.source, self.options_json)
        except Refused:
            return False
        return self.fingerprint in accepted_fingerprints(source)

    def may_be_in(self, snapshot: Snapshot, split: ServedSplit) -> bool:
        """Return whether the snapshot may hold the expected data, judging by its header alone."""
        identity = snapshot.identities.get(split.name)
        if identity is None or not identity.has_columns(self.column_digests):
            return False
        if self.content_digest:
            return self.content_digest == identity.content
        # Options change the fingerprint, so only opening the snapshot can tell.
        if split.source.takes_options:
            return identity.content != split.identity.content
        return self.fingerprint in snapshot.fingerprints[split.name]


@dataclass
class _Opening:
    """An attempt to open a snapshot, which may still be running."""

    result: asyncio.Future[ServedSplits]
    began: float = field(default_factory=time.monotonic)

    @property
    def has_lapsed(self) -> bool:
        """True if it failed long enough ago to try again, as the files may have been restored."""
        has_failed = self.result.done() and self.result.exception() is not None
        return has_failed and time.monotonic() - self.began > _FAILURE_CACHE_SECONDS


def _replay_of(snapshot: Snapshot) -> Replay:
    has_config = snapshot.config is not None
    return Replay(
        snapshot.file.stem, snapshot.answers(), snapshot.identities, has_config, snapshot.opening
    )


class SnapshotLoader:
    """Opens earlier versions of datasets from their snapshots, and caches the results."""

    def __init__(
        self, state: State, share: Callable[[DatasetConfig, OpenedDataset, Path], ServedSplits]
    ) -> None:
        self.snapshots = Snapshots(state)
        self._state, self._share = state, share
        self._openings: dict[tuple[Path, str], _Opening] = {}
        """The attempts by snapshot file and split name, with the most recently used last."""

    def forget(self) -> None:
        """Empty the cache. Running streams keep their splits, and new ones open snapshots again."""
        self._openings = {}

    def last_used(self, written: DatasetConfig) -> ServedSplits | None:
        """Open the snapshot that jobs last used, for a dataset whose current files fail to open.

        Return None if there is no such snapshot, or if the files that it lists have changed too.
        """
        used = (
            each for each in self.snapshots.of(written) if each.is_used and not each.opening.only
        )
        found = ((each, config) for each in used if (config := each.config_for(written)))
        for snapshot, config in itertools.islice(found, _MAX_TRIED):
            with contextlib.suppress(SetupError):
                opened = open_dataset(config, self._state, None, _replay_of(snapshot))
                if opened.identities.keys() == snapshot.identities.keys() and all(
                    identity.holds_same_bytes(snapshot.identities[name])
                    for name, identity in opened.identities.items()
                ):
                    opened.state.claim(snapshot.file.name)
                    return self._share(opened.config, opened, snapshot.file)
        return None

    async def find(self, current: ServedSplit, wanted: ExpectedData) -> ServedSplit:
        """Return the version of the split that holds the expected data, or else `current`.

        Raise Unavailable while a matching snapshot is being opened, and SetupError if its files
        have changed.
        """
        if not (wanted.fingerprint or wanted.content_digest) or await in_thread(
            wanted.is_in, current
        ):
            return current

        def candidates() -> list[tuple[Snapshot, DatasetConfig]]:
            fitting = (s for s in self.snapshots.of(current.config) if wanted.may_be_in(s, current))
            written = current.config.as_written
            return [(s, config) for s in fitting if (config := s.config_for(written))]

        failure = None
        for snapshot, config in (await in_thread(candidates))[:_MAX_TRIED]:
            try:
                split = (await self._opened(snapshot, config, current))[current.name]
            except SetupError as error:
                failure = failure or error
                continue
            if await in_thread(wanted.is_in, split):
                return split
        if failure:
            raise failure
        return current

    async def _opened(
        self, snapshot: Snapshot, config: DatasetConfig, current: ServedSplit
    ) -> ServedSplits:
        key = snapshot.file, current.name
        opening = self._openings.pop(key, None)
        if opening is None or opening.has_lapsed:
            opening = _Opening(in_thread(self._open, snapshot, config, current))
        self._openings[key] = opening
        if len(self._openings) > _MAX_OPEN:
            del self._openings[next(iter(self._openings))]
        await asyncio.wait([opening.result], timeout=_WAIT_SECONDS)
        if not opening.result.done():
            raise Unavailable(f"an earlier listing of {current.label} is being indexed")
        return opening.result.result()

    def _open(
        self, snapshot: Snapshot, config: DatasetConfig, current: ServedSplit
    ) -> ServedSplits:
        try:
            opened = self._open_with_retries(snapshot, config, current)
            found = opened.identities.get(current.name)
            if not found or not found.holds_same_bytes(snapshot.identities[current.name]):
                raise SetupError("some of its files, or the dataset's settings, have changed since")
        except SetupError as error:
            log.warning("a job asks for an earlier listing of %s, but %s", current.label, error)
            raise
        samples = f"{len(opened.sources[current.name]):,}"
        log.info("serving an earlier listing of %s too, of %s samples", current.label, samples)
        opened.state.claim(snapshot.file.name)
        return self._share(opened.config, opened, snapshot.file)

    def _open_with_retries(
        self, snapshot: Snapshot, config: DatasetConfig, current: ServedSplit
    ) -> OpenedDataset:
        """Open the snapshot, with retries so that a brief outage is not mistaken for lost data."""
        deadline = time.monotonic() + _RETRY_SECONDS
        while True:
            replay = _replay_of(snapshot)
            is_last = time.monotonic() > deadline
            try:
                return open_dataset(config, self._state, current.steps, replay)
            except SetupError:
                if is_last:
                    raise
            time.sleep(0.1)
