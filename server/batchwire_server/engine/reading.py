"""Getting samples as far as their fixed steps take them: from a cache, or else from the source."""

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
from batchwire_server.pipeline.applying import apply_steps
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

    def read(self, rows: slice) -> Samples:
        """The rows' samples, after the plan's fixed steps."""
        ahead = readahead.active
        if ahead and (self._plan.source.is_remote or ahead.has_met_slow_reads):
            self._read_ahead(ahead, rows.start)
        index = int(self._run.indices[rows.start])
        samples, to_fill = self._look_up(index)
        if samples is None:
            decoded = self._decode(rows, whole=bool(to_fill))
            draws_of = functools.partial(self._run.draws, rows)
            samples = apply_steps(self._plan.fixed, decoded, draws_of)
        for cache in to_fill:
            timers.switch("cache")
            cache.put(index, samples)
        return samples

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

    def _decode(self, rows: slice, whole: bool) -> Samples:
        """Unless `whole`, pixels that the first step will not look at may be left out."""
        plan, indices = self._plan, self._run.indices[rows]
        timers.switch("decode")
        if plan.source.is_random:
            seed_everything(self._run.source_seed(rows.start))
        if plan.window and len(indices) == 1 and not whole:
            looked_at = functools.partial(plan.window, self._run.draws(rows, plan.steps[0].slot))
            samples = plan.source.read_window(indices, plan.read, looked_at)
        else:
            samples = plan.source.read(indices, plan.read)
        return {name: samples[name] for name in plan.read}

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
