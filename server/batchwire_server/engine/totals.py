"""What the server has done since it started."""

from collections import deque
from dataclasses import dataclass, field

from batchwire._core.span import Span
from batchwire_server.core.timers import StageTimes, add_times
from batchwire_server.engine.computation import Result


@dataclass
class Totals:
    streams: int = 0
    samples_computed: int = 0
    batches_sent: int = 0
    batches_failed: int = 0
    bytes_sent: int = 0
    samples_sent: int = 0
    samples_cached: int = 0
    samples_replaced: int = 0
    stages: StageTimes = field(default_factory=dict)
    bad_samples: deque[str] = field(default_factory=lambda: deque(maxlen=10))

    def count_batch(self, span: Span, result: Result) -> None:
        add_times(self.stages, result.times)
        self.batches_sent += 1
        self.samples_sent += span.size
        self.samples_cached += result.cached
        self.samples_replaced += len(result.replaced)

    def count_failure(self) -> None:
        self.batches_failed += 1

    def count_message(self, size: int) -> None:
        self.bytes_sent += size

    def count_sending(self, wall_seconds: float, cpu_seconds: float) -> None:
        add_times(self.stages, {"send": (wall_seconds, cpu_seconds)})

    def note_bad_sample(self, message: str) -> None:
        if message not in self.bad_samples:
            self.bad_samples.append(message)
