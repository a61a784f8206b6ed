"""Computing a batch once for all the jobs that ask for it at about the same time."""

import time
from collections import defaultdict
from typing import NamedTuple

from batchwire._core.span import Span
from batchwire_server.engine.batches import Batch, Stream
from batchwire_server.engine.memory.store import Store
from batchwire_server.engine.messages import Job

_KEPT_SECONDS = 10
_MOST_KEPT_BYTES = 1 << 30

Key = tuple[Job, Span]


class _Kept(NamedTuple):
    batch: Batch
    wanted_by: set[Stream]
    until: float


class Sharing:
    """Nobody ever waits for a slow job: one that comes too late computes the batch itself."""

    def __init__(self, store: Store, enabled: bool) -> None:
        self._store, self._enabled = store, enabled
        self._twins: defaultdict[tuple[Job, int], set[Stream]] = defaultdict(set)
        self._under_way: dict[Key, Batch] = {}
        self._kept: dict[Key, _Kept] = {}
        self._kept_bytes = 0

    def open(self, stream: Stream) -> None:
        if self._enabled:
            self._twins[stream.job, stream.rank].add(stream)

    def close(self, stream: Stream) -> None:
        twins = self._twins[stream.job, stream.rank]
        twins.discard(stream)
        if not twins:
            del self._twins[stream.job, stream.rank]
        for key in [key for key, kept in self._kept.items() if stream in kept.wanted_by]:
            self._strike_off(key, stream)

    def join(self, stream: Stream, batch: Batch) -> bool:
        """Give `batch` another's result, now or once it is ready, if there is one."""
        key = (stream.job, batch.span)
        if key in self._kept:
            _copy(self._kept[key].batch, batch)
            self._strike_off(key, stream)
        elif key in self._under_way:
            batch.follows = True
            self._under_way[key].followers.append((stream, batch))
        return batch.started

    def lead(self, stream: Stream, batch: Batch) -> None:
        if self._enabled:
            self._under_way[stream.job, batch.span] = batch

    def settle(self, stream: Stream, batch: Batch) -> list[Stream]:
        """`batch` is finished, or was given up. Gives the streams that were waiting for it."""
        key = (stream.job, batch.span)
        if self._under_way.get(key) is not batch:
            return []
        del self._under_way[key]
        followers = [(other, its) for other, its in batch.followers if its in other.batches]
        batch.followers = []
        for other, its in followers:
            its.follows = False
            if isinstance(batch.result, list) and not other.evicted:
                _copy(batch, its)
        if isinstance(batch.result, list) and batch.block:
            twins = self._twins[stream.job, stream.rank] - {stream}
            behind = {twin for twin in twins if twin.has_yet_to_start(batch.span)}
            if behind and self._kept_bytes + batch.block.size <= _MOST_KEPT_BYTES:
                self._kept[key] = _Kept(Batch(batch.span), behind, time.monotonic() + _KEPT_SECONDS)
                _copy(batch, self._kept[key].batch)
                self._kept_bytes += batch.block.size
        return [other for other, _ in followers]

    def drop_oldest(self) -> bool:
        """False if nothing is kept."""
        if not self._kept:
            return False
        self._drop(next(iter(self._kept)))
        return True

    def tick(self) -> None:
        while self._kept and next(iter(self._kept.values())).until < time.monotonic():
            self.drop_oldest()

    def _strike_off(self, key: Key, stream: Stream) -> None:
        self._kept[key].wanted_by.discard(stream)
        if not self._kept[key].wanted_by:
            self._drop(key)

    def _drop(self, key: Key) -> None:
        if block := self._kept.pop(key).batch.block:
            self._kept_bytes -= block.size
            self._store.release(block)


def _copy(finished: Batch, batch: Batch) -> None:
    assert finished.block is not None
    finished.block.holders += 1
    batch.block, batch.result, batch.replaced = finished.block, finished.result, finished.replaced
    batch.cached = batch.span.size
