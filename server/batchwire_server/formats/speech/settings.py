"""The keys of `speech` and `audio-folder`."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from batchwire_server.storage.locations import Location

Unit = Literal["samples", "seconds", "milliseconds"]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


@dataclass(frozen=True)
class AudioSettings:
    sample_rate: Annotated[int, msgspec.Meta(ge=1000, le=384_000)] | None = None
    """If set, a recording at any other rate is a bad sample."""
    min_seconds: Seconds | None = None
    max_seconds: Seconds | None = None
    """Shorter and longer recordings are left out."""


@dataclass(frozen=True)
class SpeechSettings(AudioSettings):
    root_folder: Location | None = None
    """Where a manifest's paths start, if not beside it."""
    strip_prefix: str = ""
    """A folder of another machine, at the start of the manifest's paths."""
    text_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    """Each is found by its name if it is None, and there is none if it is empty."""
    segment_unit: Unit | None = None
    """Of `start` and `stop`."""
