"""Helper processes for work that the event loop hands off, which exist only while there is some."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from batchwire_server.runtime.blocking_calls import in_thread
from batchwire_server.runtime.processes import parallel
from batchwire_server.runtime.user_code import inline_mode

_IDLE_SECONDS = 120


def _call(function: Callable[[], Any]) -> Any:
    return function()


class BackgroundPool:
    """Up to `size` processes. Use it only from the event loop, with whose thread they would end."""

    def __init__(self, size: int) -> None:
        self.size, self._running = size, 0
        self._pool: ProcessPoolExecutor | None = None
        self._stopping: asyncio.TimerHandle | None = None

    async def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call a picklable function. Raises BrokenProcessPool if a process crashes meanwhile."""
        if inline_mode.is_on() or not self.size:
            await in_thread(function, *arguments)
            return
        if self._stopping:
            self._stopping.cancel()
        pool = self._pool = self._pool or parallel.helper_pool(_call, self.size, 1)
        self._running += 1
        try:
            await asyncio.wrap_future(
                parallel.submit(pool, [functools.partial(function, *arguments)])
            )
        except BrokenProcessPool:
            if pool is self._pool:
                self.stop()
            raise
        finally:
            self._running -= 1
            if not self._running and self._pool:
                self._stopping = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.stop)

    def stop(self) -> None:
        """End the processes, even in the middle of their work. Further work starts new ones."""
        pool, self._pool = self._pool, None
        if pool:
            parallel.kill_helpers(pool)
            pool.shutdown(cancel_futures=True)
