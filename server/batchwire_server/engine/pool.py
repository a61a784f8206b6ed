"""Keeping enough workers going."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Protocol

from batchwire_server.core.threads import in_thread
from batchwire_server.engine.executor import Executor
from batchwire_server.engine.inbox import with_cpu_time
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.engine.memory.store import Store
from batchwire_server.engine.messages import Report, Task
from batchwire_server.engine.worker_process import Assignment, WorkerProcess
from batchwire_server.errors import SetupError

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
_STUCK_SECONDS = 1.5
_SET_UP_FACTOR = 30  # a user's dataset may index for minutes as it is made
_SPARE_IDLE_SECONDS = 20
_MOST_PROCESSES_FACTOR = 3  # with the stuck ones


class Worker(Protocol):
    @property
    def load(self) -> int:
        """How many tasks it has."""

    @property
    def has_room(self) -> bool: ...

    def submit(self, assignment: Assignment) -> None: ...

    def expect(self, task: Task) -> None:
        """The task will be submitted to it later, or else cancelled."""

    def cancel(self, task: Task) -> None: ...


class Pool(Protocol):
    size: int
    restarts: int

    async def start(self, on_room: Callable[[], None]) -> None: ...
    def usable(self) -> Sequence[Worker]: ...
    def tick(self) -> None: ...
    async def stop(self) -> None: ...


class InlinePool:
    """Runs tasks in a thread of the server, where a debugger can reach them. Its own one worker."""

    size = restarts = 0

    def __init__(self, objects: SharedObjects, store: Store) -> None:
        self._expected: tuple[Task, ...] = ()
        self._executor = Executor(objects, store.memory, lambda _: None, lambda: self._expected)
        self._running: asyncio.Future[Report] | None = None

    async def start(self, on_room: Callable[[], None]) -> None:
        pass

    def usable(self) -> Sequence[Worker]:
        return [self]

    @property
    def load(self) -> int:
        return 0 if self._running is None else 1

    @property
    def has_room(self) -> bool:
        return self._running is None

    def submit(self, assignment: Assignment) -> None:
        def done(future: asyncio.Future[Report]) -> None:
            self._running = None
            assignment.finish(future.result())

        self.cancel(assignment.task)
        self._running = in_thread(with_cpu_time, self._executor.run, assignment.task)
        self._running.add_done_callback(done)

    def expect(self, task: Task) -> None:
        self._expected += (task,)

    def cancel(self, task: Task) -> None:
        self._expected = tuple(each for each in self._expected if each is not task)

    def tick(self) -> None:
        pass

    async def stop(self) -> None:
        pass


class ProcessPool:
    """Keeps `size` workers going. A spare stands in for one that is stuck on a sample."""

    def __init__(
        self, size: int, objects: SharedObjects, store: Store, sample_timeout: float
    ) -> None:
        self.size, self.restarts = size, 0
        self._descriptors = (objects.descriptor, store.descriptor)
        self._sample_timeout = sample_timeout
        self._workers: list[WorkerProcess] = []
        self._keepers: set[asyncio.Task[None]] = set()
        self._stopping = False

    async def start(self, on_room: Callable[[], None]) -> None:
        self._on_room = on_room
        self._fill()
        first = list(self._workers)
        while not all(worker.is_ready for worker in first):
            if any(worker not in self._workers for worker in first):
                raise SetupError("a worker process could not start; its own message is above")
            await asyncio.sleep(0.01)

    def usable(self) -> list[WorkerProcess]:
        return [w for w in self._workers if w.is_ready and not w.is_stuck][: self.size]

    def tick(self) -> None:
        usable = self.usable()
        for worker in self._workers:
            worker.silence += TICK_SECONDS
            if not worker.is_ready:
                if worker.silence > max(60, self._sample_timeout):
                    worker.kill()
            elif not worker.load:
                if worker not in usable and worker.silence > _SPARE_IDLE_SECONDS:
                    worker.is_retired = True
                    worker.kill()
            elif worker.silence > self._timeout_of(worker):
                worker.is_hung = True
                worker.kill()
            elif worker.is_stuck:
                worker.take_back_queue()
            elif worker.silence > _STUCK_SECONDS:
                worker.mark_stuck()
        self._fill()

    async def stop(self) -> None:
        self._stopping = True
        for worker in self._workers:
            worker.kill()
        if self._keepers:
            await asyncio.wait(self._keepers, timeout=3)

    def _timeout_of(self, worker: WorkerProcess) -> float:
        if worker.at and worker.at.setting_up:
            return _SET_UP_FACTOR * self._sample_timeout
        return self._sample_timeout

    def _fill(self) -> None:
        going = [worker for worker in self._workers if not worker.is_stuck]
        allowed = _MOST_PROCESSES_FACTOR * self.size - len(self._workers)
        for _ in range(min(self.size - len(going), allowed)):
            try:
                worker = WorkerProcess(self._descriptors)
            except OSError as error:
                log.error("cannot start a worker: %s", error)
                return
            self._workers.append(worker)
            keeper = asyncio.create_task(self._keep(worker))
            self._keepers.add(keeper)
            keeper.add_done_callback(self._keepers.discard)

    async def _keep(self, worker: WorkerProcess) -> None:
        try:
            await worker.connect()
            self._on_room()
            while True:
                if await worker.listen():
                    self._on_room()
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        had_started = worker.load > 0 or worker.is_ready
        self._workers.remove(worker)
        if had_started and not self._stopping:  # one that cannot even start waits for the next tick
            self._fill()
        how = await worker.end()
        if not (self._stopping or worker.is_retired):
            cause = f"hung for {self._sample_timeout:g} s" if worker.is_hung else f"died ({how})"
            log.warning("worker %d %s, and is replaced", worker.process.pid, cause)
            self.restarts += 1
            worker.give_up_tasks(cause)
