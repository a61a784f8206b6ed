"""The worker processes, seen from the server."""

import asyncio
import logging
import pickle
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from batchwire_server.core.interpreter import module_command
from batchwire_server.core.threads import in_thread
from batchwire_server.engine.executor import Executor
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.engine.memory.store import Store
from batchwire_server.engine.messages import Lost, Progress, Report, Task
from batchwire_server.errors import SetupError

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
_TASKS_PER_WORKER = 2  # one waits in the pipe, so a worker never idles while the server is busy
_STUCK_SECONDS = 1.5
_SET_UP_FACTOR = 30  # a user's dataset may index for minutes as it is made
_SPARE_IDLE_SECONDS = 20


class Assignment(Protocol):
    """A task in a worker's hands."""

    task: Task

    def stuck(self) -> None:
        """It is taking very long."""

    def finish(self, outcome: Report | Lost) -> None:
        """Only the first call counts."""

    def release(self) -> None:
        """The worker will not write to the task's memory again."""


class Pool(Protocol):
    size: int
    restarts: int

    async def start(self, on_room: Callable[[], None]) -> None: ...
    def has_room(self) -> bool: ...
    def submit(self, assignment: Assignment) -> None: ...
    def tick(self) -> None: ...
    async def stop(self) -> None: ...


class InlinePool:
    """Runs tasks in a thread of the server, where a debugger can reach them."""

    size = restarts = 0

    def __init__(self, objects: SharedObjects, store: Store) -> None:
        self._executor = Executor(objects, store.memory, lambda progress: None)
        self._running: asyncio.Future[Report] | None = None

    async def start(self, on_room: Callable[[], None]) -> None:
        pass

    def has_room(self) -> bool:
        return self._running is None

    def submit(self, assignment: Assignment) -> None:
        def done(future: asyncio.Future[Report]) -> None:
            self._running = None
            assignment.release()
            assignment.finish(future.result())

        self._running = in_thread(self._executor.run, assignment.task)
        self._running.add_done_callback(done)

    def tick(self) -> None:
        pass

    async def stop(self) -> None:
        pass


class _Worker:
    def __init__(self, descriptors: tuple[int, int]) -> None:
        self.assignments: deque[Assignment] = deque()
        self.ready = self.stuck = self.hung = self.retired = False
        self.silence = 0.0  # counted in ticks, so that a frozen server blames no worker
        self.at: Progress | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            inherited = (theirs.fileno(), *descriptors)
            self.process = subprocess.Popen(
                [*module_command("batchwire_server.engine.worker"), *map(str, inherited)],
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server, which then ends its workers
            )
        self._writer: asyncio.StreamWriter | None = None

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        await self.receive()
        self.ready = True

    def send(self, task: Task) -> None:
        data = pickle.dumps(task)
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(len(data).to_bytes(4, "big") + data)  # as multiprocessing frames it

    async def receive(self) -> Any:
        size = int.from_bytes(await self._reader.readexactly(4), "big")
        message = pickle.loads(await self._reader.readexactly(size))
        self.silence = 0
        return message

    def kill(self) -> None:
        self.ready = False
        self.process.kill()
        if self._writer is not None:
            self._writer.close()  # a child of the worker could hold the pipe open

    async def end(self) -> str:
        """Wait until it is dead, and say how it died."""
        self.kill()
        if self._writer is None:
            self._socket.close()
        status = await in_thread(self.process.wait)
        return signal.strsignal(-status) or "" if status < 0 else f"exit status {status}"


class ProcessPool:
    """Keeps `size` workers going. A spare stands in for one that is stuck on a sample."""

    def __init__(
        self, size: int, objects: SharedObjects, store: Store, sample_timeout: float
    ) -> None:
        self.size, self.restarts = size, 0
        self._descriptors = (objects.descriptor, store.descriptor)
        self._sample_timeout = sample_timeout
        self._workers: list[_Worker] = []
        self._keepers: set[asyncio.Task[None]] = set()
        self._stopping = False

    async def start(self, on_room: Callable[[], None]) -> None:
        self._on_room = on_room
        self._fill()
        first = list(self._workers)
        while not all(worker.ready for worker in first):
            if any(worker not in self._workers for worker in first):
                raise SetupError("a worker process could not start; its own message is above")
            await asyncio.sleep(0.01)

    def has_room(self) -> bool:
        return any(len(worker.assignments) < _TASKS_PER_WORKER for worker in self._usable())

    def submit(self, assignment: Assignment) -> None:
        worker = min(self._usable(), key=lambda worker: len(worker.assignments))
        if not worker.assignments:
            worker.silence = 0
        worker.assignments.append(assignment)
        worker.send(assignment.task)

    def tick(self) -> None:
        usable = self._usable()
        for worker in self._workers:
            worker.silence += TICK_SECONDS
            if not worker.ready:
                if worker.silence > max(60, self._sample_timeout):
                    worker.kill()
            elif not worker.assignments:
                if worker not in usable and worker.silence > _SPARE_IDLE_SECONDS:
                    worker.retired = True
                    worker.kill()
            elif worker.silence > self._sample_timeout * (
                _SET_UP_FACTOR if worker.at and worker.at.setting_up else 1
            ):
                worker.hung = True
                worker.kill()
            elif worker.silence > _STUCK_SECONDS and not worker.stuck:
                worker.stuck = True
                current, *queued = worker.assignments
                current.stuck()
                for assignment in queued:  # if this worker gets to them too, the bytes are the same
                    assignment.finish(Lost())
        self._fill()

    async def stop(self) -> None:
        self._stopping = True
        for worker in self._workers:
            worker.kill()
        if self._keepers:
            await asyncio.wait(self._keepers, timeout=3)

    def _usable(self) -> list[_Worker]:
        return [w for w in self._workers if w.ready and not w.stuck][: self.size]

    def _fill(self) -> None:
        going = sum(not worker.stuck for worker in self._workers)
        for _ in range(min(self.size - going, 3 * self.size - len(self._workers))):
            try:
                worker = _Worker(self._descriptors)
            except OSError as error:
                log.error("cannot start a worker: %s", error)
                return
            self._workers.append(worker)
            keeper = asyncio.create_task(self._keep(worker))
            self._keepers.add(keeper)
            keeper.add_done_callback(self._keepers.discard)

    async def _keep(self, worker: _Worker) -> None:
        try:
            await worker.connect()
            self._on_room()
            while True:
                message = await worker.receive()
                worker.at = message if isinstance(message, Progress) else None
                if worker.at is None:
                    assignment = worker.assignments.popleft()
                    worker.stuck = False
                    assignment.release()
                    assignment.finish(message)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        did_work = bool(worker.assignments) or worker.ready
        self._workers.remove(worker)
        if did_work and not self._stopping:  # one that cannot even start waits for the next tick
            self._fill()
        how = await worker.end()
        if not (self._stopping or worker.retired):
            self._bury(worker, how)

    def _bury(self, worker: _Worker, how: str) -> None:
        cause = f"hung for {self._sample_timeout:g} s" if worker.hung else f"died ({how})"
        log.warning("worker %d %s, and is replaced", worker.process.pid, cause)
        self.restarts += 1
        lost = Lost(cause, worker.at, worker.hung, worker.silence)
        for assignment in worker.assignments:
            assignment.release()
            assignment.finish(lost)
            lost = Lost()
