"""What a loader has delivered, and what holds it back."""

from __future__ import annotations

import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from batchwire._core.text import printable
from batchwire._transport.call import Delivery
from batchwire._transport.connection import log

Verdict = Literal["trainer", "storage", "server CPU", "network", "unknown"]

_MOST_LOGGED = 1000
_RECENT_BATCHES = 200
_NEGLIGIBLE_WAIT = 0.1
_ADVICE: dict[Verdict, str] = {
    "unknown": "Read a few more batches.",
    "trainer": "The loader keeps up; nothing needs to change.",
    "storage": "Move the data to a faster disk, or add replicas with their own.",
    "server CPU": "Add cores or replicas, or make the pipeline cheaper.",
    "network": "Send less (smaller crops, uint8), raise prefetch on a long link, or add bandwidth. "
    "If the link is not full, the serving process is the limit: add a replica.",
}
_TAIL_ADVICE = (
    "Its own CPU is busy converting pixels to floats; pass device= to do that on the GPU."
)


@dataclass(frozen=True)
class Stats:
    batches: int
    samples: int
    bytes: int
    """As they crossed the wire."""
    replaced: int
    """Bad samples that got a stand-in."""
    cached: int
    """Samples that came from the server's cache, or from another job's batch."""
    wait_seconds: float
    """Spent waiting for batches, the first one aside."""
    stage_seconds: dict[str, float]
    """The server's wall time for these batches, by stage."""
    waiting: float
    """The share of its time that the trainer waited, over the last 200 batches."""
    verdict: Verdict
    """What held it back over those batches."""
    advice: str

    def __str__(self) -> str:
        return f"waiting {self.waiting:.0%} of the time; bottleneck: {self.verdict}. {self.advice}"


class _Seconds(NamedTuple):
    """Where the time of one batch went, or that of several."""

    elapsed: float
    waited: float
    tail: float
    starved: float
    """The server had requests, and nothing ready to send."""
    reading: float
    working: float
    """The server's, reading included."""


class Recorder:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self._stages: dict[str, float] = {}
        self._waited = 0.0
        self._recent: deque[_Seconds] = deque(maxlen=_RECENT_BATCHES)
        self._last: float | None = None
        self._logged: set[str] = set()

    def record(self, delivery: Delivery, waited: float) -> None:
        header, now = delivery.header, time.perf_counter()
        self.totals.update(
            batches=1,
            cached=header.cached,
            samples=header.count,
            replaced=header.replaced,
            bytes=delivery.wire_bytes,
        )
        stages = {stage.name: stage.wall_seconds for stage in header.stages}
        for name, seconds in stages.items():
            self._stages[name] = self._stages.get(name, 0) + seconds
        if self._last is not None:
            self._waited += waited
            spent = _Seconds(
                elapsed=now - self._last,
                waited=waited,
                tail=delivery.tail_seconds,
                starved=header.starved_seconds,
                reading=stages.get("read", 0),
                working=sum(stages.values()) - stages.get("queue", 0),
            )
            self._recent.append(spent)
        self._last = now
        for cause in header.replaced_causes:
            if cause not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(cause)
                log.warning("replaced a bad sample: %s", printable(cause))

    def stats(self) -> Stats:
        waiting, verdict, advice = self._judge()
        return Stats(
            batches=self.totals["batches"],
            samples=self.totals["samples"],
            bytes=self.totals["bytes"],
            replaced=self.totals["replaced"],
            cached=self.totals["cached"],
            wait_seconds=self._waited,
            stage_seconds=dict(self._stages),
            waiting=waiting,
            verdict=verdict,
            advice=advice or _ADVICE[verdict],
        )

    def _judge(self) -> tuple[float, Verdict, str]:
        if not self._recent:
            return 0, "unknown", ""
        spent = _Seconds(*map(sum, zip(*self._recent.copy(), strict=True)))
        share = spent.waited / spent.elapsed
        if share < _NEGLIGIBLE_WAIT:
            return share, "trainer", ""
        if spent.starved > spent.waited / 2:
            return share, "storage" if spent.reading > spent.working / 2 else "server CPU", ""
        if spent.tail > spent.waited / 2:
            return share, "trainer", _TAIL_ADVICE
        return share, "network", ""
