"""Reading a worker's next files in threads, when the storage has shown itself to be slow.

On a fast disk the threads would cost more than the reads, so there they are never used.
"""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from batchwire_server.core import timers

Read = tuple[Any, ...]
"""A function that gives bytes, and its arguments."""

_SLOW_SECONDS, _SLOW_IN_A_ROW = 0.0004, 3
_SECONDS_BEFORE_MEASURING_AGAIN = 5
_AT_ONCE = 32


class ReadAhead:
    def __init__(self) -> None:
        self._threads: ThreadPoolExecutor | None = None
        self._slow_reads, self._slow_until = 0, 0.0
        self._waiting: deque[tuple[Hashable, Read]] = deque()
        self._started: dict[Read, tuple[Hashable, Future[bytes]]] = {}
        self._owners: set[Hashable] = set()

    @property
    def is_needed(self) -> bool:
        return time.monotonic() < self._slow_until

    def expect(self, owner: Hashable, reads: Callable[[], Iterable[Read]]) -> None:
        """Queue a run's reads, once."""
        if owner not in self._owners:
            self._owners.add(owner)
            self._waiting.extend((owner, read) for read in reads())
            self._start_more()

    def forget(self, owner: Hashable) -> None:
        if owner in self._owners:
            self._owners.remove(owner)
            self._waiting = deque(each for each in self._waiting if each[0] != owner)
            self._started = {read: each for read, each in self._started.items() if each[0] != owner}
            self._start_more()

    def fetch(self, *read: Any) -> bytes:
        if self._started and (started := self._started.pop(read, None)):
            self._start_more()
            return started[1].result()
        began = time.perf_counter()
        data: bytes = read[0](*read[1:])
        self._slow_reads = (
            self._slow_reads + 1 if time.perf_counter() - began > _SLOW_SECONDS else 0
        )
        if self._slow_reads >= _SLOW_IN_A_ROW:
            self._slow_until = time.monotonic() + _SECONDS_BEFORE_MEASURING_AGAIN
        return data

    def _start_more(self) -> None:
        self._threads = self._threads or ThreadPoolExecutor(_AT_ONCE)
        while self._waiting and len(self._started) < _AT_ONCE:
            owner, read = self._waiting.popleft()
            if read not in self._started:
                self._started[read] = owner, self._threads.submit(*read)


active: ReadAhead | None = None
"""Set in worker processes alone, which have one thread that reads."""


def fetch(function: Callable[..., bytes], *arguments: Any) -> bytes:
    with timers.reading():
        return active.fetch(function, *arguments) if active else function(*arguments)
