"""Limits how many datasets are being opened at once."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from batchwire_server.runtime.blocking_calls import in_thread

Result = TypeVar("Result")

# At most 32 datasets are being opened at once, of which at most 4 are in their first second.
_MAX_OPENING, _MAX_STARTING, _STARTING_SECONDS = 32, 4, 1


class OpeningSlots:
    """Runs the opening of datasets in threads, side by side."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_MAX_OPENING)
        self._starting_slots = asyncio.Semaphore(_MAX_STARTING)
        self.last_start = 0.0
        """The time at which an opening last began, by `time.monotonic`."""

    async def run(self, open_one: Callable[..., Result], *arguments: object) -> Result:
        """Call the function in a thread, once a slot is free.

        Only a few datasets open at once. But a slow one gives up its starting slot after a second,
        so that another can start beside it.
        """
        async with self._slots:
            with contextlib.ExitStack() as if_cancelled:
                async with self._starting_slots:
                    self.last_start, thread = time.monotonic(), in_thread(open_one, *arguments)
                    if_cancelled.callback(thread.cancel)
                    await asyncio.wait([thread], timeout=_STARTING_SECONDS)
                return await thread
