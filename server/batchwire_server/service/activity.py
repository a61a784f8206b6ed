"""How each job has fared in the last seconds. A job is the ranks of one program."""

import itertools
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from batchwire._core.span import Span
from batchwire._core.text import printable
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.core.timers import StageTimes, add_times
from batchwire_server.engine.computation import Result
from batchwire_server.engine.messages import Job
from batchwire_server.engine.streams import Stream

_FADE = 0.75  # each second, so that figures follow a change within about ten
_IDLE_SECONDS, _ENDED_SECONDS, _MOST_ENDED = 10, 60, 20
_MOST_REPORTED_SECONDS = 1e6


@dataclass
class Waits:
    """One trainer's own reports, fading."""

    elapsed: float = 0
    waited: float = 0
    tail: float = 0
    streams: int = 0

    def add(self, report: pb.Waiting) -> None:
        if 0 < report.elapsed_seconds < _MOST_REPORTED_SECONDS:
            fade = _FADE**report.elapsed_seconds
            waited, tail = (
                min(seconds, report.elapsed_seconds) if seconds > 0 else 0
                for seconds in (report.waited_seconds, report.tail_seconds)
            )
            self.elapsed = fade * self.elapsed + report.elapsed_seconds
            self.waited, self.tail = fade * self.waited + waited, fade * self.tail + tail

    @property
    def share(self) -> float:
        return self.waited / self.elapsed if self.elapsed else 0


@dataclass(eq=False)
class Activity:
    number: int
    program: str
    token: str
    job: Job
    pipeline: list[str]
    trainers: dict[Hashable, Waits] = field(default_factory=dict)
    first_trainer: str = ""
    last_span: Span | None = None
    last_failure: str = ""
    heard_at: float = field(default_factory=time.monotonic)
    """When a trainer last asked for something, or left."""
    # These fade.
    seconds: float = 0
    rate: float = 0
    """Samples a second, as of the last whole second."""
    samples: float = 0
    starved: float = 0
    blocked: float = 0
    stages: StageTimes = field(default_factory=dict)

    @property
    def is_heard(self) -> bool:
        """If not, its trainers' reports are out of date."""
        return time.monotonic() - self.heard_at < _IDLE_SECONDS

    def note_batch(self, span: Span, result: Result, wall: float, cpu: float) -> None:
        self.last_span, self.last_failure = span, ""
        self.samples += span.size
        self.blocked += result.blocked_seconds
        add_times(self.stages, {**result.times, "send": (wall, cpu)})

    def fade(self, seconds: float) -> None:
        fade = _FADE**seconds
        self.seconds = fade * (self.seconds + seconds)
        self.samples *= fade
        self.rate = self.samples / self.seconds if self.seconds else 0
        self.starved, self.blocked = fade * self.starved, fade * self.blocked
        for times in self.stages.values():
            times[:] = fade * times[0], fade * times[1]


class Activities:
    def __init__(self) -> None:
        self.jobs: dict[Hashable, Activity] = {}
        self._numbers = itertools.count(1)

    def join(self, stream: Stream, asked: pb.Job, name: str) -> tuple[Activity, Waits]:
        job = stream.job
        alone = asked.trainer if asked.world_size < 2 else ""
        key = (stream.team, job, asked.program, asked.world_size, alone)
        if key not in self.jobs:
            self.jobs[key] = Activity(
                number=next(self._numbers),
                program=printable(asked.program[:100]),
                token=stream.team.name,
                job=job,
                pipeline=[step.name for step in asked.transforms],
            )
        activity = self.jobs[key]
        if not activity.trainers or not asked.rank:
            activity.first_trainer = name
        waits = activity.trainers.setdefault(stream.trainer, Waits())
        waits.streams += 1
        activity.heard_at = time.monotonic()
        return activity, waits

    def leave(self, activity: Activity, stream: Stream) -> None:
        waits = activity.trainers[stream.trainer]
        waits.streams -= 1
        if not waits.streams:
            del activity.trainers[stream.trainer]
        activity.heard_at = time.monotonic()

    def tick(self, seconds: float) -> None:
        now = time.monotonic()
        for activity in self.jobs.values():
            if activity.trainers:
                activity.fade(seconds)
        ended = sorted(
            (key for key, activity in self.jobs.items() if not activity.trainers),
            key=lambda key: -self.jobs[key].heard_at,
        )
        for age, key in enumerate(ended):
            if age >= _MOST_ENDED or now - self.jobs[key].heard_at > _ENDED_SECONDS:
                del self.jobs[key]
