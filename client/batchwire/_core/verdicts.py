"""What holds a trainer back. The Loader, the load test and the status page all judge by this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

Verdict = Literal["trainer", "storage", "server CPU", "network", "unknown"]

FED_BELOW = 0.05
"""A trainer is fed while it waits for less than this share of its time."""
_ADVICE: dict[Verdict, str] = {
    "unknown": "Read a few more batches.",
    "trainer": "The loader keeps up; nothing needs to change.",
    "storage": "The workers mostly wait for data. Move it to a faster disk, raise --workers if "
    "the storage can take more reads at once, or add replicas with their own.",
    "server CPU": "Add cores or replicas, or make the pipeline cheaper.",
    "network": "Send less (smaller crops, uint8), raise prefetch on a long link, or add bandwidth. "
    "If the link is not full, one end is short of CPU: add cores there, or raise the server's "
    "--serving-processes.",
}
_TAIL_ADVICE = (
    "Its own CPU is busy converting pixels to floats; pass device= to do that on the GPU."
)


class Spent(NamedTuple):
    """Where the seconds of one batch went, or those of several."""

    elapsed: float = 0
    waited: float = 0
    tail: float = 0
    starved: float = 0
    """The server had requests, and nothing ready to send."""
    reading: float = 0
    working: float = 0
    """The server's, reading included."""


class Judgement(NamedTuple):
    waiting: float
    verdict: Verdict
    advice: str


def summed(parts: Iterable[Spent]) -> Spent:
    return Spent(*map(sum, zip(*parts, strict=True)))


def workers_time(stages: Mapping[str, float], blocked: float) -> tuple[float, float]:
    """For reading, and in all. The operator's code may wait for its data in any stage."""
    working = sum(wall for name, wall in stages.items() if name not in ("queue", "send"))
    return max(stages.get("read", 0), min(blocked, working)), working


def judge(spent: Spent) -> Judgement:
    if not spent.elapsed:
        return Judgement(0, "unknown", _ADVICE["unknown"])
    share = min(1, spent.waited / spent.elapsed)
    verdict: Verdict = "network"
    if share < FED_BELOW:
        verdict = "trainer"
    elif spent.starved > spent.waited / 2:
        verdict = "storage" if spent.reading > spent.working / 2 else "server CPU"
    elif spent.tail > spent.waited / 2:
        return Judgement(share, "trainer", _TAIL_ADVICE)
    return Judgement(share, verdict, _ADVICE[verdict])
