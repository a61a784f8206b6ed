"""Measuring a trainer's waits, a stretch of time after another."""

from __future__ import annotations

from batchwire._core.verdicts import Spent
from batchwire._transport.call import Delivery

_SLOW_START_SECONDS = 3  # the wait for the first batch counts only from then on


class Waits:
    def __init__(self, stretch: float, now: float) -> None:
        self._stretch, self._began = stretch, now + _SLOW_START_SECONDS
        self._waited = self._tail = self._starved = 0.0

    def note_wait(self, since: float, now: float) -> None:
        self._waited += max(0, now - max(since, self._began))

    def note_delivery(self, delivery: Delivery, now: float) -> None:
        if now < self._began:
            self._began = now
        else:
            self._tail += delivery.tail_seconds
            self._starved += delivery.header.starved_seconds / delivery.lanes

    def finished(self, now: float, least: float = 0) -> Spent | None:
        """The stretch, if it is long enough. The next then begins."""
        if now - self._began < max(self._stretch, least):
            return None
        spent = Spent(now - self._began, self._waited, self._tail, self._starved)
        self._began, self._waited, self._tail, self._starved = now, 0, 0, 0
        return spent
