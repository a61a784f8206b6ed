"""The worker processes, seen from the server."""

import asyncio
import logging
import pickle
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from batchwire_server.engine.executor import Executor, failed
from batchwire_server.engine.messages import Report, Task
from batchwire_server.engine.shelf import Shelf
from batchwire_server.engine.store import Store
from batchwire_server.errors import SetupError
from batchwire_server.threads import in_thread

log = logging.getLogger(__name__)

Finish = Callable[[Report], None]
_TASKS_PER_WORKER = 2  # one waits in the pipe, so a worker never idles while the server is busy


class Pool(Protocol):
    size: int

    async def start(self, on_room: Callable[[], None]) -> None: ...
    def has_room(self) -> bool: ...
    def submit(self, task: Task, finish: Finish) -> None: ...
    async def stop(self) -> None: ...


class InlinePool:
    """Runs tasks in a thread of the server, where a debugger can reach them."""

    size = 0

    def __init__(self, shelf: Shelf, store: Store) -> None:
        self._executor = Executor(shelf, store.memory)
        self._running: asyncio.Future[Report] | None = None

    async def start(self, on_room: Callable[[], None]) -> None:
        pass

    def has_room(self) -> bool:
        return self._running is None

    def submit(self, task: Task, finish: Finish) -> None:
        def done(future: asyncio.Future[Report]) -> None:
            self._running = None
            finish(future.result())

        self._running = in_thread(self._executor.run, task)
        self._running.add_done_callback(done)

    async def stop(self) -> None:
        pass


class _Worker:
    def __init__(self, descriptors: tuple[int, int]) -> None:
        self.tasks: deque[tuple[Task, Finish]] = deque()
        self._socket, theirs = socket.socketpair()
        with theirs:
            inherited = (theirs.fileno(), *descriptors)
            self.process = subprocess.Popen(
                [sys.executable, "-m", "batchwire_server.engine.worker", *map(str, inherited)],
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server, which then ends its workers
            )
        self._writer: asyncio.StreamWriter | None = None

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        await self.receive()

    def send(self, task: Task) -> None:
        data = pickle.dumps(task)
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(len(data).to_bytes(4, "big") + data)  # as multiprocessing frames it

    async def receive(self) -> Any:
        size = int.from_bytes(await self._reader.readexactly(4), "big")
        return pickle.loads(await self._reader.readexactly(size))

    async def end(self) -> int:
        self.process.kill()
        (self._writer or self._socket).close()
        return await in_thread(self.process.wait)


class ProcessPool:
    def __init__(self, size: int, shelf: Shelf, store: Store) -> None:
        self.size = size
        self._descriptors = (shelf.descriptor, store.descriptor)
        self._ready: list[_Worker] = []
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self, on_room: Callable[[], None]) -> None:
        self._on_room = on_room
        started = [asyncio.get_running_loop().create_future() for _ in range(self.size)]
        self._keepers = [asyncio.create_task(self._keep(each)) for each in started]
        if not all(await asyncio.gather(*started)):
            raise SetupError("a worker process could not start; its own message is above")

    def has_room(self) -> bool:
        return any(len(worker.tasks) < _TASKS_PER_WORKER for worker in self._ready)

    def submit(self, task: Task, finish: Finish) -> None:
        worker = min(self._ready, key=lambda worker: len(worker.tasks))
        worker.tasks.append((task, finish))
        worker.send(task)

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep(self, started: asyncio.Future[bool]) -> None:
        """Keep one worker running."""
        while True:
            worker = _Worker(self._descriptors)
            try:
                await worker.connect()
                if not started.done():
                    started.set_result(True)
                await self._serve(worker)
            except (asyncio.IncompleteReadError, ConnectionError):
                pass
            finally:
                status = await worker.end()
            if not started.done():
                started.set_result(False)
                return
            log.warning("worker %d ended with status %d", worker.process.pid, status)
            for task, finish in worker.tasks:
                finish(Report(failed(f"{task.job.label}: a worker died with status {status}"), 0))

    async def _serve(self, worker: _Worker) -> None:
        self._ready.append(worker)
        try:
            self._on_room()
            while True:
                report = await worker.receive()
                worker.tasks.popleft()[1](report)
        finally:
            self._ready.remove(worker)
