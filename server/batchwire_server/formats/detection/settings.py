"""The keys that all formats of objects have."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from batchwire_server.decoders.images import ImageSettings

PointNumber = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class DetectionSettings(ImageSettings):
    masks_drawn_on: Literal["unknown", "upright", "stored"] = "unknown"
    """The picture that boxes and points refer to too, where an image has an EXIF orientation."""
    wrong_sizes: Literal["refuse", "ignore", "scale"] = "refuse"
    """For an image of another size than its annotations give."""
    check_boxes: bool = True
    """Refuse a box outside its image, and boxes that seem to follow another convention."""
    missing_masks: Literal["refuse", "empty", "box"] = "refuse"
    """The mask of an object that has only a box, among others that have outlines."""
    flip_pairs: tuple[tuple[PointNumber, PointNumber], ...] | None = None
    """In place of those that the annotations give."""

    def __post_init__(self) -> None:
        numbers = [number for pair in self.flip_pairs or () for number in pair]
        if len(set(numbers)) < len(numbers):
            raise ValueError("flip_pairs: each point may be in only one pair")


@dataclass(frozen=True)
class NamingSettings(DetectionSettings):
    classes: tuple[str, ...] = ()
    """In place of those that the dataset names, or of the sorted names that occur in it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("classes: a name is given twice")
