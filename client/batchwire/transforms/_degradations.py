"""Transforms that imitate the flaws of cameras and of stored files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchwire._shared import checks
from batchwire.transforms._base import Transform


@dataclass(frozen=True)
class GaussianNoise(Transform):
    """Add normal noise to every value of a uint8 or float image.

    `mean` and `sigma` are on the scale from 0 to 1, also for uint8. With `clip`, the result stays
    within 0 to 1 for floats, and 0 to 255 for uint8. Without it, uint8 values wrap around.
    """

    mean: float = 0.0
    sigma: float = 0.1
    clip: bool = True

    def _checked(self) -> dict[str, Any]:
        return {
            "mean": checks.number("mean", self.mean, -20, 20),
            "sigma": checks.number("sigma", self.sigma, 0, 20),
            "clip": checks.flag("clip", self.clip),
        }


@dataclass(frozen=True)
class JPEG(Transform):
    """Compress a uint8 image as a JPEG, and decode it again.

    `quality` is a number from 1 to 100, or a (min, max) range from which each sample's is drawn.
    """

    quality: int | Sequence[int]

    def _checked(self) -> dict[str, Any]:
        given = checks.items("quality", self.quality, [1, 2])
        low = checks.integer("quality", given[0], 1, 100)
        return {"quality": (low, checks.integer("quality", given[-1], low, 100))}
