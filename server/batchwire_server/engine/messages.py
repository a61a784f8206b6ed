"""What crosses the pipes between the server and its workers. Samples never do."""

from typing import NamedTuple

from batchwire_server.engine.shelf import Ticket
from batchwire_server.order import Buckets
from batchwire_server.planner import Recipe


class Job(NamedTuple):
    label: str
    """dataset/split, for messages."""
    ticket: Ticket
    recipe: Recipe
    seed: int
    shuffle: bool
    buckets: Buckets | None = None
    mean: Ticket | None = None
    """A computed mean image."""


class Task(NamedTuple):
    """Compute a run of consecutive positions into a region of the store."""

    job: Job
    start: int
    length: int
    real: int
    """How many of the samples, at the front, are not filler."""
    offset: int
    room: int


class Extent(NamedTuple):
    offset: int
    size: int


class Column(NamedTuple):
    """Where a run left one field."""

    shape: tuple[int, ...]
    """Samples first; later axes are -1 if it is ragged."""
    table: Extent
    """Shapes of ragged samples, or lengths of strings."""
    values: Extent


class Done(NamedTuple):
    columns: dict[str, Column]
    first_key: str
    needed: int
    """Bytes. If that is more than the task's room, nothing usable was written."""


class Failed(NamedTuple):
    message: str
    traceback: str = ""


class Report(NamedTuple):
    outcome: Done | Failed
    seconds: float
