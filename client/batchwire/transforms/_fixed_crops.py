"""FiveCrop and TenCrop, which make fixed views of an image for evaluation."""

from dataclasses import dataclass
from typing import Any

from batchwire._shared import checks
from batchwire.transforms._base import Transform
from batchwire.transforms._geometry import Size, height_and_width


@dataclass(frozen=True)
class FiveCrop(Transform):
    """Replace `image` with the fields `view1` to `view5`, which are crops of `size`.

    They are the top left, the top right, the bottom left, the bottom right and the centre.
    """

    size: Size

    def _checked(self) -> dict[str, Any]:
        return {"size": height_and_width("size", self.size)}


@dataclass(frozen=True)
class TenCrop(Transform):
    """Replace `image` with the five views of `FiveCrop`, and five more of the flipped image.

    The flip is horizontal, unless `vertical_flip` is true.
    """

    size: Size
    vertical_flip: bool = False

    def _checked(self) -> dict[str, Any]:
        return {
            "size": height_and_width("size", self.size),
            "vertical_flip": checks.flag("vertical_flip", self.vertical_flip),
        }
