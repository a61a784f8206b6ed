"""Getting samples from a cache, or else from the source, and putting them through their steps."""

import contextlib
import functools
from collections.abc import Callable, Sequence

from batchwire._core.fields import Field
from batchwire_server.core import timers
from batchwire_server.core.arrays import Indices, Samples
from batchwire_server.core.user_code import seed_everything
from batchwire_server.engine.memory.cache_file import CacheAddress, CacheFile
from batchwire_server.engine.messages import Task
from batchwire_server.engine.runs import Run
from batchwire_server.kernels.pictures import Pixels
from batchwire_server.pipeline.fusing import Chain
from batchwire_server.pipeline.planner import Plan
from batchwire_server.storage import readahead
from batchwire_server.storage.fetching import requests_for


def open_caches(
    addresses: tuple[CacheAddress, ...], fields: tuple[tuple[str, Field], ...]
) -> list[CacheFile]:
    opened = []
    for address in addresses:
        with contextlib.suppress(OSError):  # it has been given up since; the batch is the same
            opened.append(CacheFile(address, dict(fields)))
    return opened


class Reader:
    """Reads one task's samples."""

    def __init__(
        self,
        task: Task,
        plan: Plan,
        run: Run,
        caches: Sequence[CacheFile],
        upcoming: Callable[[], Sequence[Task]],
        run_of: Callable[[Task], Run],
    ) -> None:
        """`upcoming` gives the worker's next tasks, and `run_of` the samples of one of them."""
        self._task, self._plan, self._run, self._caches = task, plan, run, caches
        self._upcoming, self._run_of = upcoming, run_of
        self.cache_hits = 0
        self.group_size = 1 if caches else plan.group_size
        """The most rows that `read` takes at once."""

    def read(self, rows: slice, out: Pixels | None) -> Samples:
        """The rows' samples after all steps but a collating one. `out` is as for a Chain."""
        plan, ahead = self._plan, readahead.active
        if ahead and (plan.source.is_remote or ahead.has_met_slow_reads):
            self._read_ahead(ahead, rows.start)
        index = int(self._run.indices[rows.start])
        draws_of = functools.partial(self._run.draws, rows)
        samples, to_fill = self._look_up(index)
        if samples is None and not to_fill:
            return plan.whole_chain.apply(self._decode(rows, plan.whole_chain), draws_of, out)
        if samples is None:
            samples = plan.fixed_chain.apply(self._decode(rows, plan.fixed_chain), draws_of)
        for cache in to_fill:
            timers.switch("cache")
            cache.put(index, samples)
        return plan.random_chain.apply(samples, draws_of, out)

    def close(self) -> None:
        """Drop what was read ahead for this task and not used."""
        if readahead.active:
            readahead.active.forget(self._task.id)

    def _look_up(self, index: int) -> tuple[Samples | None, list[CacheFile]]:
        """The sample, if a cache holds it, and the nearer caches that have room for it."""
        to_fill: list[CacheFile] = []
        for cache in self._caches:
            timers.switch("cache")
            if (samples := cache.get(index)) is not None:
                self._plan.source.verify(index)
                self.cache_hits += 1
                return samples, to_fill
            if cache.has_room:
                to_fill.append(cache)
        return None, to_fill

    def _decode(self, rows: slice, chain: Chain) -> Samples:
        source, fields = self._plan.source, self._plan.read
        timers.switch("decode")
        if source.is_random:
            seed_everything(self._run.source_seed(rows.start))
        read = source.read_encoded if chain.fused else source.read
        samples = read(self._run.indices[rows], fields)
        return {name: samples[name] for name in fields}

    def _read_ahead(self, ahead: readahead.ReadAhead, row: int) -> None:
        upcoming = self._upcoming()
        ahead.begin(self._task.id, [task.id for task in upcoming])
        ahead.expect(self._task.id, lambda: self._requests(self._run.indices[row:]))
        for task in upcoming:
            if task.job == self._task.job:
                ahead.expect(task.id, functools.partial(self._requests_of, task))

    def _requests_of(self, task: Task) -> list[readahead.Request]:
        return self._requests(self._run_of(task).indices)

    def _requests(self, indices: Indices) -> list[readahead.Request]:
        source, cached, located = self._plan.source, [], []
        for index in indices.tolist():
            if holder := next((cache for cache in self._caches if cache.locate(index)), None):
                cached += [readahead.Request.of(read, read[2]) for read in holder.reads(index)]
            else:
                located.append(source.locate(index, self._plan.read))
        return cached + requests_for(located, source.kept)
