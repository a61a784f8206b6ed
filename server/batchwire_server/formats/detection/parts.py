"""What a format hands over to be served: images, and the objects that were read for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from batchwire_server.core.arrays import Indices
from batchwire_server.formats.detection.annotations import Annotations
from batchwire_server.storage.file_table import FileTable, Names

FlipPairs = Sequence[tuple[int, int]]


class Origin(Protocol):
    def __call__(self, image: int, place: int) -> str:
        """The file that has an object, and where in it."""


@dataclass(frozen=True)
class Part:
    """A split has one for each of COCO's files, and otherwise just one."""

    images: FileTable
    image_ids: Indices | Names
    annotations: Annotations
    labels: Indices
    """Of each object."""
    origin: Origin
    is_annotated: bool = True
    """Or else it is a test set, whose images are not known to be empty."""
    is_relative: bool = False
    """Coordinates are shares of the image's width and height."""
    point_count: int = 0
    flip_pairs: FlipPairs | None = None
    mixed_points: str = ""
    """Why its key points make no one field, if so."""

    def where(self, number: int) -> str:
        """Of an object, for a message."""
        return self.origin(self.annotations.image_of(number), int(self.annotations.places[number]))
