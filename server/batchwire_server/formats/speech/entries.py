"""What a manifest says, whatever its syntax."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from batchwire_server.formats.speech.settings import Unit
from batchwire_server.storage.locations import Location

Item = TypeVar("Item")


class Mark(NamedTuple):
    """A place in a recording."""

    value: float
    unit: Unit | None
    """None if its key does not say."""


class Segment(NamedTuple):
    """With no start and no stop, a `duration` counts only if the recording is plainly longer."""

    start: Mark | None
    stop: Mark | None
    duration: float | None
    """In seconds."""


@dataclass
class Manifest:
    """Each list has an item for every entry, or is empty."""

    path: Location
    root: Location
    recordings: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    text_files: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    segments: list[Segment | None] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """Such as "line 3"."""

    def place(self, row: int) -> str:
        return f"{self.path}, {self.places[row]}" if self.places else str(self.path)

    def only(self, rows: Sequence[int]) -> "Manifest":
        def picked(values: list[Item]) -> list[Item]:
            return [values[row] for row in rows] if values else []

        return replace(
            self,
            recordings=picked(self.recordings),
            texts=picked(self.texts),
            text_files=picked(self.text_files),
            labels=picked(self.labels),
            splits=picked(self.splits),
            segments=picked(self.segments),
            places=picked(self.places),
        )
