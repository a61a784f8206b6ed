"""One worker process, seen from the server."""

import asyncio
import mmap
import os
import pickle
import signal
import socket
import subprocess
from collections import deque
from typing import Any, Protocol

from batchwire_server.core.interpreter import module_command
from batchwire_server.core.threads import in_thread
from batchwire_server.engine.memory.mappings import anonymous_file
from batchwire_server.engine.messages import Cancel, Expect, Heartbeat, Lost, Report, Task

_TASKS_PER_WORKER = 2  # one waits in the pipe, so a worker never idles while the server is busy


class Assignment(Protocol):
    """A task in a worker's hands."""

    task: Task

    def stuck(self) -> None:
        """It is taking very long."""

    def finish(self, outcome: Report | Lost) -> None:
        """Called once, when the worker can no longer write to the task's memory."""


class WorkerProcess:
    def __init__(self, descriptors: tuple[int, int]) -> None:
        self.is_ready = self.is_stuck = self.is_hung = self.is_retired = False
        self.silence = 0.0  # counted in ticks, so that a frozen server blames no worker
        self.at: Heartbeat | None = None
        self._assignments: deque[Assignment] = deque()
        self._taken_back = 0  # tasks after those, which it has yet to skip
        self._writer: asyncio.StreamWriter | None = None
        self._socket, theirs = socket.socketpair()
        with theirs, open(anonymous_file("flag"), "r+b") as flag:
            os.ftruncate(flag.fileno(), 1)
            # In memory, since the pipe of a stuck worker may be full.
            self._must_skip = mmap.mmap(flag.fileno(), 1)
            inherited = (theirs.fileno(), flag.fileno(), *descriptors)
            self.process = subprocess.Popen(
                [*module_command("batchwire_server.engine.worker"), *map(str, inherited)],
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server, which then ends its workers
            )

    @property
    def load(self) -> int:
        return len(self._assignments) + self._taken_back

    @property
    def has_room(self) -> bool:
        return self.load < _TASKS_PER_WORKER

    def submit(self, assignment: Assignment) -> None:
        if not self.load:
            self.silence = 0
        self._assignments.append(assignment)
        self._send(assignment.task)

    def expect(self, task: Task) -> None:
        self._send(Expect(task))

    def cancel(self, task: Task) -> None:
        self._send(Cancel(task.id))

    def mark_stuck(self) -> None:
        """From now on it skips the tasks in its queue, and gets no more until that is empty."""
        self.is_stuck, self._must_skip[0] = True, 1
        self._assignments[0].stuck()

    def take_back_queue(self) -> None:
        """For a later tick than `mark_stuck`: by then we know of every task that it has begun."""
        while len(self._assignments) > 1:
            self._taken_back += 1
            self._assignments.pop().finish(Lost())

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        await self._receive()
        self.is_ready = True

    async def listen(self) -> bool:
        """Take one message. True if a stuck worker has become usable again."""
        message = await self._receive()
        self.at = message if isinstance(message, Heartbeat) else None
        if self.at is not None:
            return False
        assignment = self._assignments.popleft() if self._assignments else None
        if assignment is None:
            self._taken_back -= 1
        has_recovered = self.is_stuck and not self.load
        if has_recovered:
            self.is_stuck, self._must_skip[0] = False, 0
        if assignment is not None:
            assignment.finish(message)
        return has_recovered

    def kill(self) -> None:
        self.is_ready = False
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

    def give_up_tasks(self, cause: str) -> None:
        """Once it is dead. Only the first can be to blame."""
        lost = Lost(cause, self.at, self.is_hung, self.silence)
        while self._assignments:
            self._assignments.popleft().finish(lost)
            lost = Lost()

    def _send(self, message: Task | Expect | Cancel) -> None:
        data = pickle.dumps(message)
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(len(data).to_bytes(4, "big") + data)  # as multiprocessing frames it

    async def _receive(self) -> Any:
        size = int.from_bytes(await self._reader.readexactly(4), "big")
        message = pickle.loads(await self._reader.readexactly(size))
        self.silence = 0
        return message
