"""Computing a run of samples: order, read, transform, write. The same in a worker and inline."""

import functools
import time
import traceback

import numpy as np

from batchwire._draws import Draws
from batchwire._text import printable, shorten
from batchwire_server.engine.layout import RunWriter, UnequalShapes
from batchwire_server.engine.messages import Done, Extent, Failed, Report, Task
from batchwire_server.engine.shelf import Shelf, Ticket
from batchwire_server.errors import BadSample
from batchwire_server.order import bucketed_indices, sample_indices
from batchwire_server.planner import IS_REAL, Plan, Recipe, make_plan
from batchwire_server.sources.base import Samples

_MESSAGE_BYTES = 2000
_TRACEBACK_BYTES = 16_000


class _Run:
    def __init__(self, task: Task, plan: Plan, memory: memoryview) -> None:
        self._task, self._plan = task, plan
        job = task.job
        positions = np.arange(task.length, dtype=np.uint64) + np.uint64(task.start)
        self._real = np.arange(task.length) < task.real
        lengths = plan.source.lengths
        if job.buckets and lengths is not None:
            self._indices = bucketed_indices(
                task.start, task.length, lengths[: plan.samples], job.seed, job.shuffle, job.buckets
            )
        else:
            self._indices = sample_indices(positions, plan.samples, job.seed, job.shuffle)
        if plan.longest_first and lengths is not None:
            rows = np.argsort(-(lengths[self._indices] // plan.longest_first), kind="stable")
            positions, self._indices, self._real = (
                positions[rows],
                self._indices[rows],
                self._real[rows],
            )
        self._draws = [Draws(job.seed, step.slot, positions) for step in plan.steps]
        self._writer = RunWriter(plan, task.length, memory, Extent(task.offset, task.room))
        self._doing = ""

    def execute(self) -> Done | Failed:
        plan, length = self._plan, self._task.length
        for start in range(0, length, plan.group_size):
            failure = self._attempt(start, min(start + plan.group_size, length))
            if failure:
                return failure
        extras: Samples = {}
        if "index" in plan.extras:
            extras["index"] = self._indices
        if "key" in plan.extras:
            extras["key"] = [plan.source.key(index) for index in self._indices.tolist()]
        if self._task.job.recipe.mark_real:
            extras[IS_REAL] = self._real
        self._writer.write(slice(None), extras)
        return Done(self._writer.finish(), self._key(0), self._writer.needed)

    def _attempt(self, start: int, stop: int) -> Failed | None:
        rows = slice(start, stop)
        try:
            self._writer.write(rows, self._compute(rows))
        except Exception as error:
            if stop - start == 1:
                return self._explain(error, start)
            # Go through the group one by one, to find the sample at fault.
            attempts = (self._attempt(row, row + 1) for row in range(start, stop))
            return next(filter(None, attempts), None)
        return None

    def _compute(self, rows: slice) -> Samples:
        plan = self._plan
        self._doing = ""
        indices = self._indices[rows]
        if len(indices) == 1 and plan.steps and (window := plan.steps[0].step.window):
            looked_at = functools.partial(window, self._draws[0][rows])
            samples = plan.source.read_window(indices, plan.read, looked_at)
        else:
            samples = plan.source.read(indices, plan.read)
        samples = {name: samples[name] for name in plan.read}
        for planned, draws in zip(plan.steps, self._draws, strict=True):
            self._doing = f"{planned.name}: "
            samples.update(planned.step.apply(samples, draws[rows]))
        self._doing = ""
        return samples

    def _key(self, row: int) -> str:
        return shorten(self._plan.source.key(int(self._indices[row])), 500)

    def _explain(self, error: Exception, row: int) -> Failed:
        label, key = self._task.job.label, self._key(row)
        if isinstance(error, UnequalShapes):
            return failed(f"{label}: {error.explain(self._key(0), key)}")
        if isinstance(error, BadSample | OSError) or (type(error) is ValueError and self._doing):
            return failed(f"{label}: {key}: {self._doing}{error}")
        return failed(f"{label}: {key}: {self._doing}{type(error).__name__}: {error}", error)


def failed(message: str, cause: Exception | None = None) -> Failed:
    lines = "".join(traceback.format_exception(cause)) if cause else ""
    return Failed(
        printable(shorten(message, _MESSAGE_BYTES)),
        "\n".join(map(printable, shorten(lines, _TRACEBACK_BYTES).splitlines())),
    )


class Executor:
    def __init__(self, shelf: Shelf, memory: memoryview) -> None:
        self._memory = memory
        self._shelved = functools.lru_cache(64)(shelf.get)
        self._plan = functools.lru_cache(256)(self._make_plan)

    def _make_plan(self, ticket: Ticket, recipe: Recipe, mean: Ticket | None) -> Plan:
        return make_plan(self._shelved(ticket), recipe, mean and self._shelved(mean))

    def run(self, task: Task) -> Report:
        began = time.perf_counter()
        try:
            plan = self._plan(task.job.ticket, task.job.recipe, task.job.mean)
            outcome = _Run(task, plan, self._memory).execute()
        except Exception as error:
            outcome = failed(f"{task.job.label}: {type(error).__name__}: {error}", error)
        return Report(outcome, time.perf_counter() - began)
