"""The execution of a task: read its samples, transform them and write them into the batch store.

Worker processes use this code, and so does the server's own process under `--workers 0`.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

from batchwire._shared.fields import IS_REAL
from batchwire_server.engine.memory.shared_objects import Handle, SharedObjects
from batchwire_server.engine.messages import Done, Heartbeat, Member, Region, Report, Task
from batchwire_server.engine.worker.bad_samples import replace_sample
from batchwire_server.engine.worker.batch_writer import BatchWriter
from batchwire_server.engine.worker.member_samples import MemberSamples, MemberTask
from batchwire_server.engine.worker.sample_reader import Reader, open_caches
from batchwire_server.engine.worker.task_errors import failure_at, failure_of, too_many_bad
from batchwire_server.engine.worker.task_samples import TaskSamples
from batchwire_server.errors import BadSample
from batchwire_server.fields.named_values import Sample
from batchwire_server.pipeline.length_groups import SortedWindows
from batchwire_server.pipeline.mixture_plan import SOURCE, mixed_plan
from batchwire_server.pipeline.planner import Plan, make_plan
from batchwire_server.pipeline.recipe import Recipe
from batchwire_server.runtime import timers
from batchwire_server.runtime.arrays import Samples
from batchwire_server.runtime.failures import Failed
from batchwire_server.runtime.user_code.registry import registered
from batchwire_server.state.descriptors import MAX_KEPT_OPEN
from batchwire_server.transforms.custom.custom_step import own_sample

_HEARTBEAT_SECONDS = 0.5


class Executor:
    """A runner of tasks, which caches the sources, plans and cache files that they share."""

    def __init__(
        self,
        objects: SharedObjects,
        memory: memoryview,
        send_heartbeat: Callable[[Heartbeat], None],
        upcoming: Callable[[], Sequence[Task]] = lambda: (),
    ) -> None:
        """`memory` is the batch store, and `send_heartbeat` sends a heartbeat to the main process.

        `upcoming` returns the worker's next tasks, as far as they are known, for reading ahead.
        """
        self._memory, self._send_heartbeat, self._upcoming = memory, send_heartbeat, upcoming
        self._windows = SortedWindows()
        self._shared = functools.lru_cache(64)(objects.get)
        self._plan = functools.lru_cache(256)(self._make_plan)
        self._mixed_plan = functools.lru_cache(64)(self._make_mixed_plan)
        self._caches = functools.lru_cache(MAX_KEPT_OPEN)(open_caches)

    def run(self, task: Task) -> Report:
        """Compute a task and return its report. An exception becomes a `Failed` outcome."""
        began = timers.own_time()
        with timers.measured(task.job.timed) as times:
            try:
                outcome = self._compute(task)
            except Exception as error:
                outcome = failure_of(error, task.job.label)
        return Report(outcome, timers.own_time() - began, times)

    def _compute(self, task: Task) -> Done | Failed:
        job = task.job
        if job.mix_fields is None:
            plan = self._plan_of(job.members[0])
        else:
            members = tuple((each.label, each.handle, each.recipe) for each in job.members)
            plan = self._mixed_plan(members, job.mix_fields)
        samples = TaskSamples(task, plan, self._open_reader, self._upcoming)
        with contextlib.closing(samples):
            return _TaskInProgress(
                task, plan, samples, self._memory, self._send_heartbeat
            ).complete()

    def _plan_of(self, member: Member) -> Plan:
        return self._plan(member.handle, member.recipe, member.mean)

    def _open_reader(
        self, task: MemberTask, upcoming: Callable[[], Sequence[MemberTask]]
    ) -> Reader:
        plan = self._plan_of(task.member)
        caches = self._caches(task.member.caches, tuple(plan.cached.items()))
        samples_of = functools.partial(
            MemberSamples, source=plan.source, shared=self._shared, windows=self._windows
        )
        samples = samples_of(task)
        samples.open_blocks(task.ranges)
        return Reader(task, plan, samples, caches, upcoming, samples_of)

    def _make_mixed_plan(
        self, members: tuple[tuple[str, Handle, Recipe], ...], fields: tuple[str, ...]
    ) -> Plan:
        plans = [(label, self._plan(handle, recipe, None)) for label, handle, recipe in members]
        return mixed_plan(plans, fields)

    def _make_plan(self, handle: Handle, recipe: Recipe, mean: Handle | None) -> Plan:
        self._send_heartbeat(Heartbeat(-1, "setting up the job", setting_up=True))
        plan = make_plan(self._shared(handle), recipe, self._shared(mean) if mean else None)
        plan.source.set_up()
        if recipe.output_schemas:
            registered(plan.source.code)
        self._send_heartbeat(Heartbeat(-1, "the start of a task"))
        return plan


class _TaskInProgress:
    """One task in progress. It moves the rows from their readers into the store, group by group."""

    def __init__(
        self,
        task: Task,
        plan: Plan,
        samples: TaskSamples,
        memory: memoryview,
        send_heartbeat: Callable[[Heartbeat], None],
    ) -> None:
        self._task, self._plan, self._samples = task, plan, samples
        self._memory, self._send_heartbeat = memory, send_heartbeat
        self._replaced: list[str] = []
        self._last_heartbeat = time.monotonic()

    def complete(self) -> Done | Failed:
        outcome = self._make_all()
        if self._replaced and self._plan.sort_length_unit and isinstance(outcome, Done):
            outcome = self._make_all()  # Substitutes have other lengths, so the order changes.
        return outcome

    def _make_all(self) -> Done | Failed:
        task, plan, rows = self._task, self._plan, self._samples
        if plan.sort_length_unit:
            rows.sort_longest_first(plan.sort_length_unit)
        region = Region(task.offset, task.room)
        self._writer = BatchWriter(plan, len(rows), self._memory, region, bool(task.batch_size))
        self._to_collate: list[Sample] = []
        group_size = 1 if task.one_at_a_time else self._samples.group_size
        for start in range(0, len(rows), group_size):
            if failure := self._attempt(start, min(start + group_size, len(rows))):
                return failure
        if plan.batch and (collate := plan.batch.step.collate):
            timers.switch(plan.batch.name)
            size, draws = task.batch_size or len(rows), rows.draws(plan.batch.slot)
            for start in range(0, len(rows), size):
                for group in collate(self._to_collate[start : start + size], draws):
                    self._writer.write(slice(None), group)
        self._writer.write_extras(self._extras())
        columns = self._writer.finish()
        cached = min(self._samples.cache_hits, len(rows))  # A row may have been read twice.
        return Done(columns, rows.key(0), self._writer.needed, self._replaced, cached)

    def _attempt(self, start: int, stop: int) -> Failed | None:
        try:
            self._make(slice(start, stop))
        except Exception as error:
            if stop - start > 1:
                return self._attempt_singly(start, stop)
            failure = failure_at(error, self._task.job.label, self._samples, start)
            if isinstance(error, BadSample) and self._task.job.replace_bad:
                return self._replace(start, failure)
            return failure
        return None

    def _attempt_singly(self, start: int, stop: int) -> Failed | None:
        """Repeat a failed group one row at a time, to find the sample at fault."""
        for row in range(start, stop):
            if failure := self._attempt(row, row + 1):
                return failure
        return None

    def _replace(self, row: int, cause: Failed) -> Failed | None:
        place = self._samples.locate(row)
        try:
            if not replace_sample(*place, lambda _: self._make(slice(row, row + 1))):
                return too_many_bad(cause)
        except Exception as error:
            return failure_at(error, self._task.job.label, self._samples, row)
        if self._samples.is_real[row]:
            self._replaced.append(cause.message)
            self._samples.is_real[row] = False
        return None

    def _make(self, rows: slice) -> None:
        self._announce(rows.start)
        place = self._writer.place_for(self._plan.picture, rows)
        samples = self._samples.read(rows, place)
        timers.switch("batch")
        if self._plan.batch:
            self._to_collate += [own_sample(samples, row) for row in range(rows.stop - rows.start)]
        else:
            self._writer.write(rows, samples)

    def _announce(self, row: int) -> None:
        """Send a heartbeat if one is due, so the server can name the sample if the worker dies."""
        if self._task.one_at_a_time or time.monotonic() - self._last_heartbeat > _HEARTBEAT_SECONDS:
            self._send_heartbeat(
                Heartbeat(int(self._samples.positions[row]), self._samples.key(row))
            )
            self._last_heartbeat = time.monotonic()

    def _extras(self) -> Samples:
        wanted, rows = self._plan.extras, self._samples
        extras: Samples = {}
        if "index" in wanted:
            extras["index"] = rows.indices
        if "key" in wanted:
            extras["key"] = rows.keys()
        if SOURCE in wanted:
            extras[SOURCE] = rows.members
        if IS_REAL in wanted:
            extras[IS_REAL] = rows.is_real
        return extras
