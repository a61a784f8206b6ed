"""Computing a run of samples: order, read, transform, write. The same in a worker and inline."""

import contextlib
import errno
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from batchwire._core.draws import Draws, Purpose, hash_of
from batchwire._core.fields import Field
from batchwire._core.text import shorten
from batchwire_server.core import timers
from batchwire_server.core.arrays import Samples
from batchwire_server.core.failures import Failed, Fault, failed
from batchwire_server.core.user_code import UserError, registered, seed_everything
from batchwire_server.engine.layout import RunWriter, UnequalShapes
from batchwire_server.engine.memory.cache_file import CacheFile, Place
from batchwire_server.engine.memory.shared_objects import Handle, SharedObjects
from batchwire_server.engine.messages import Done, Extent, Progress, Report, Task
from batchwire_server.errors import BadSample
from batchwire_server.pipeline.planner import IS_REAL, Plan, Recipe, make_plan
from batchwire_server.pipeline.sampling import Subset
from batchwire_server.sources.base import Source
from batchwire_server.storage import readahead
from batchwire_server.storage.files import FileChanged, FileTouched
from batchwire_server.transforms.custom import own_sample

_HEARTBEAT_SECONDS = 0.5
_SAMPLES_PROBED = 64
# For how long a read is tried again. A file that is missing is less likely to come back.
_FAULT_SECONDS, _MISSING_SECONDS = 60, 4


class _Run:
    def __init__(self, task: Task, executor: "Executor") -> None:
        self._task, self._executor, job = task, executor, task.job
        self._plan = plan = executor.plan(job.handle, job.recipe, job.mean)
        self._memory, self._tell = executor.memory, executor.tell
        self._caches = executor.caches(job.caches, tuple(plan.cached.items()))
        weights = job.weights and executor.shared(job.weights)
        picked = job.picked and executor.shared(job.picked)
        self._sampling = job.sampling._replace(subset=job.sampling.subset._replace(picked=picked))
        self._positions = np.arange(task.length, dtype=np.uint64) + np.uint64(task.start)
        self._real = np.arange(task.length) < task.real
        self._indices = self._sampling.run(task.start, task.length, plan.source.lengths, weights)
        self._collator = plan.steps[-1].step.collate if plan.steps else None
        self._to_collate: list[dict[str, Any]] = []
        self._cached = 0
        self._replaced: list[str] = []
        self._doing = ""
        self._last_told = time.monotonic()

    def execute(self) -> Done | Failed:
        outcome = self._write_all()
        if self._replaced and self._plan.longest_first and isinstance(outcome, Done):
            outcome = self._write_all()  # the stand-ins have other lengths
        return outcome

    def _write_all(self) -> Done | Failed:
        task, plan, lengths = self._task, self._plan, self._plan.source.lengths
        if plan.longest_first and lengths is not None:
            rows = np.lexsort((self._positions, -(lengths[self._indices] // plan.longest_first)))
            self._positions, self._indices = self._positions[rows], self._indices[rows]
            self._real = self._real[rows]
        self._draws = [
            Draws(task.job.sampling.seed, step.slot, self._positions) for step in plan.steps
        ]
        self._writer = RunWriter(plan, task.length, self._memory, Extent(task.offset, task.room))
        group_size = 1 if task.careful or self._caches else plan.group_size
        for start in range(0, task.length, group_size):
            if failure := self._attempt(start, min(start + group_size, task.length)):
                return failure
        if self._collator:
            timers.switch(plan.steps[-1].name)
            for group in self._collator(self._to_collate, self._draws[-1]):
                self._writer.write(slice(None), group)
        extras: Samples = {}
        if "index" in plan.extras:
            extras["index"] = self._indices
        if "key" in plan.extras:
            extras["key"] = [plan.source.key(index) for index in self._indices.tolist()]
        if IS_REAL in plan.extras:
            extras[IS_REAL] = self._real
        self._writer.write_extras(extras)
        return Done(
            self._writer.finish(),
            self._key(0),
            self._writer.needed,
            self._replaced,
            min(self._cached, task.length),
        )

    def _attempt(self, start: int, stop: int) -> Failed | None:
        try:
            self._write(slice(start, stop))
        except Exception as error:
            if stop - start > 1:  # go through the group one by one, to find the sample at fault
                attempts = (self._attempt(row, row + 1) for row in range(start, stop))
                return next(filter(None, attempts), None)
            if isinstance(error, BadSample) and self._task.job.replace_bad:
                return self._replace(start, self._explain(error, start).message)
            return self._explain(error, start)
        return None

    def _replace(self, row: int, cause: str) -> Failed | None:
        plan = self._plan
        try:
            if not _is_mostly_bad(plan.source, _evenly_spaced(self._sampling.subset), plan.read):
                for index in self._sampling.stand_ins(int(self._positions[row])):
                    self._indices[row] = index
                    try:
                        self._write(slice(row, row + 1))
                    except BadSample:
                        continue
                    self._replaced += [cause] * bool(self._real[row])
                    self._real[row] = False
                    return None
        except Exception as error:
            return self._explain(error, row)
        return failed(
            Fault.BAD_SAMPLE, f"most samples are bad, so none is replaced. One of them: {cause}"
        )

    def _write(self, rows: slice) -> None:
        plan = self._plan
        if self._task.careful or time.monotonic() - self._last_told > _HEARTBEAT_SECONDS:
            self._tell(Progress(int(self._positions[rows.start]), self._key(rows.start)))
            self._last_told = time.monotonic()
        if readahead.active and readahead.active.is_needed:
            self._read_ahead(readahead.active, rows.start)
        self._doing = ""
        samples = self._apply(
            self._fixed_part(rows), rows, range(plan.fixed_steps, len(plan.steps))
        )
        timers.switch("batch")
        if self._collator:
            self._to_collate.append(own_sample(samples))
        else:
            self._writer.write(rows, samples)

    def _fixed_part(self, rows: slice) -> Samples:
        plan, indices = self._plan, self._indices[rows]
        to_fill = []
        for cache in self._caches:
            timers.switch("cache")
            if (samples := cache.get(int(indices[0]))) is not None:
                plan.source.verify(int(indices[0]))
                self._cached += 1
                break
            to_fill += [cache] * cache.has_room
        else:
            samples = self._apply(
                self._read(rows, whole=bool(to_fill)), rows, range(plan.fixed_steps)
            )
        for cache in to_fill:
            timers.switch("cache")
            cache.put(int(indices[0]), samples)
        return samples

    def _read(self, rows: slice, whole: bool) -> Samples:
        plan, indices = self._plan, self._indices[rows]
        timers.switch("decode")
        if plan.source.is_random:
            seed = hash_of(self._task.job.sampling.seed, Purpose.SOURCE, self._positions[rows])
            seed_everything(int(seed[0]))
        if len(indices) == 1 and not whole and plan.steps and (window := plan.steps[0].step.window):
            looked_at = functools.partial(window, self._draws[0][rows])
            samples = plan.source.read_window(indices, plan.read, looked_at)
        else:
            samples = plan.source.read(indices, plan.read)
        return {name: samples[name] for name in plan.read}

    def _apply(self, samples: Samples, rows: slice, numbers: range) -> Samples:
        for number in numbers:
            planned = self._plan.steps[number]
            self._doing = f"{planned.name}: "
            timers.switch(planned.name)
            samples.update(planned.step.apply(samples, self._draws[number][rows]))
        self._doing = ""
        return samples

    def _read_ahead(self, ahead: readahead.ReadAhead, row: int) -> None:
        ahead.expect(self._task[1:], functools.partial(self._reads, row))
        for task in self._executor.upcoming():
            if task.job == self._task.job:
                ahead.expect(task[1:], functools.partial(self._reads_of, task))

    def _reads_of(self, task: Task) -> Iterator[readahead.Read]:
        return _Run(task, self._executor)._reads(0)

    def _reads(self, first_row: int) -> Iterator[readahead.Read]:
        for index in self._indices[first_row:].tolist():
            holder = next((cache for cache in self._caches if cache.locate(index)), None)
            yield from (
                holder.reads(index) if holder else self._plan.source.reads(index, self._plan.read)
            )

    def _key(self, row: int) -> str:
        return shorten(self._plan.source.key(int(self._indices[row])), 500)

    def _explain(self, error: Exception, row: int) -> Failed:
        label, key = self._task.job.label, self._key(row)
        if isinstance(error, UnequalShapes):
            return failed(Fault.UNEQUAL_SHAPES, f"{label}: {error.explain(self._key(0), key)}")
        if type(error) is ValueError and self._doing:
            error = BadSample(str(error))
        return failure_of(error, f"{label}: {key}", self._doing)._replace(key=key)


def failure_of(error: Exception, where: str, doing: str = "") -> Failed:
    if isinstance(error, UserError):
        return failed(Fault.CODE, f"{where}: {doing}{error}", error.__cause__)
    if isinstance(error, FileChanged):
        fault = Fault.TOUCHED if isinstance(error, FileTouched) else Fault.CHANGED
        return failed(fault, f"{where}: {error}")
    if isinstance(error, OSError):
        is_missing = error.errno in (errno.ENOENT, errno.EACCES, None)
        patience = _MISSING_SECONDS if is_missing else _FAULT_SECONDS
        return failed(Fault.STORAGE, f"{where}: {error}")._replace(patience=patience)
    if isinstance(error, BadSample):
        return failed(Fault.BAD_SAMPLE, f"{where}: {doing}{error}")
    return failed(Fault.CODE, f"{where}: {doing}{type(error).__name__}: {error}", error)


def _evenly_spaced(subset: Subset) -> tuple[int, ...]:
    count = min(subset.size, _SAMPLES_PROBED)
    members = np.array([number * subset.size // count for number in range(count)])
    return tuple(subset.indices(members).tolist())


@functools.lru_cache(64)
def _is_mostly_bad(source: Source, indices: tuple[int, ...], fields: frozenset[str]) -> bool:
    """Judged from fixed samples, so that the answer is the same in every worker."""
    bad = 0
    for index in indices:
        try:
            source.read(np.array([index]), fields)
        except BadSample:
            bad += 1
        except UserError:
            continue  # it is named when a trainer reaches it
    return 2 * bad > len(indices)


def _open_caches(
    places: tuple[Place, ...], fields: tuple[tuple[str, Field], ...]
) -> list[CacheFile]:
    opened = []
    for place in places:
        with contextlib.suppress(OSError):  # it has been given up since; the batch is the same
            opened.append(CacheFile(place, dict(fields)))
    return opened


class Executor:
    def __init__(
        self,
        objects: SharedObjects,
        memory: memoryview,
        tell: Callable[[Progress], None],
        upcoming: Callable[[], Sequence[Task]] = lambda: (),
    ) -> None:
        """`upcoming` gives the tasks that come next, as far as they are known."""
        self.memory, self.tell, self.upcoming = memory, tell, upcoming
        self.shared = functools.lru_cache(64)(objects.get)
        self.plan = functools.lru_cache(256)(self._make_plan)
        self.caches = functools.lru_cache(64)(_open_caches)

    def _make_plan(self, handle: Handle, recipe: Recipe, mean: Handle | None) -> Plan:
        self.tell(Progress(-1, "setting up the job", setting_up=True))
        plan = make_plan(self.shared(handle), recipe, mean and self.shared(mean))
        plan.source.set_up()
        if recipe.outlines:
            registered(plan.source.code)
        self.tell(Progress(-1, "the start of a run"))
        return plan

    def run(self, task: Task) -> Report:
        began = timers.own_time()
        with timers.measured(task.job.timed) as times:
            try:
                outcome = _Run(task, self).execute()
            except Exception as error:
                outcome = failure_of(error, task.job.label)
        if readahead.active:
            readahead.active.forget(task[1:])
        return Report(outcome, timers.own_time() - began, times)
