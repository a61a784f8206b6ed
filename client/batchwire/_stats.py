"""What a loader has delivered so far."""

from dataclasses import dataclass

from batchwire._connection import log
from batchwire._text import printable
from batchwire.v1 import batchwire_pb2 as pb

_MOST_LOGGED = 1000


@dataclass(frozen=True)
class Stats:
    batches: int
    samples: int
    replaced: int
    """Bad samples that got a stand-in."""


class Recorder:
    def __init__(self) -> None:
        self._batches = self._samples = self._replaced = 0
        self._logged: set[str] = set()

    def record(self, header: pb.BatchHeader) -> None:
        self._batches += 1
        self._samples += header.count
        self._replaced += header.replaced
        for cause in header.replaced_causes:
            if cause not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(cause)
                log.warning("replaced a bad sample: %s", printable(cause))

    def stats(self) -> Stats:
        return Stats(self._batches, self._samples, self._replaced)
