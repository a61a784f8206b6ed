"""Tracks the datasets that were opened from saved listings, until their files have been checked.

Such a dataset's index, digests and caches describe its files as they were at the last start. A job
that is already running on that very data may go on, because each read checks its file. Any other
request waits, so that no job begins or resumes on data that has been edited since.
"""

import asyncio
import contextlib

from batchwire_server.errors import Unavailable

_WAIT_SECONDS = 2


class UncheckedDatasets:
    """The names of the datasets whose files are being checked in the background."""

    def __init__(self) -> None:
        self._ended: dict[str, asyncio.Event] = {}

    def __len__(self) -> int:
        return len(self._ended)

    def __contains__(self, name: str) -> bool:
        return name in self._ended

    def add(self, name: str) -> None:
        """Make requests for the dataset wait."""
        self._ended.setdefault(name, asyncio.Event())

    def discard(self, name: str) -> None:
        """Let requests go on, because the dataset has been checked, replaced or withdrawn."""
        if ended := self._ended.pop(name, None):
            ended.set()

    async def wait_for(self, name: str) -> None:
        """Wait briefly for a dataset's check to end, and raise Unavailable if it has not."""
        if ended := self._ended.get(name):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _WAIT_SECONDS)
        if name in self._ended:
            raise Unavailable(f"the files of {name} are being checked for changes")
