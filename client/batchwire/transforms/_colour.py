"""Photometric augmentations. They leave masks and flow alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchwire._core import checks as check
from batchwire.transforms._base import Transform
from batchwire.transforms._geometry import WARP_METHODS, Size, height_and_width

Amount = float | Sequence[float] | None


def _jitter(name: str, value: Amount, centre: float, least: float, most: float) -> Sequence[float]:
    given = check.items(name, value or 0, [1, 2])
    if len(given) == 1:
        spread = check.number(name, given[0], 0, most)
        return max(least, centre - spread), centre + spread
    low = check.number(name, given[0], least, most)
    return low, check.number(name, given[1], low, most)


@dataclass(frozen=True)
class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order."""

    brightness: Amount = None
    contrast: Amount = None
    saturation: Amount = None
    hue: Amount = None

    def _checked(self) -> dict[str, Any]:
        factors = ("brightness", "contrast", "saturation")
        checked = {name: _jitter(name, getattr(self, name), 1, 0, 1000) for name in factors}
        return {**checked, "hue": _jitter("hue", self.hue, 0, -0.5, 0.5)}


@dataclass(frozen=True)
class RandomGrayscale(Transform):
    """With probability `p`, make all three channels grey."""

    p: float = 0.1

    def _checked(self) -> dict[str, Any]:
        return {"p": check.number("p", self.p, 0, 1)}


@dataclass(frozen=True)
class GaussianBlur(Transform):
    """Blur with an odd `kernel_size`, or (width, height), and a sigma drawn from a range."""

    kernel_size: Size
    sigma: float | Sequence[float] = (0.1, 2.0)

    def _checked(self) -> dict[str, Any]:
        size = height_and_width("kernel_size", self.kernel_size)
        sigma = check.items("sigma", self.sigma)
        if len(sigma) == 1:
            sigma = (*sigma, *sigma)
        if not all(side % 2 and side < 1000 for side in size):
            raise check.wrong("kernel_size", "odd, and under 1000", self.kernel_size)
        return {"kernel_size": size, "sigma": check.interval("sigma", sigma)}


def _policy(step: "RandAugment | TrivialAugmentWide") -> dict[str, Any]:
    return {
        "num_magnitude_bins": check.integer("num_magnitude_bins", step.num_magnitude_bins, 2, 1000),
        "interpolation": check.choice("interpolation", step.interpolation, WARP_METHODS),
        "fill": check.numbers("fill", 0 if step.fill is None else step.fill),
    }


@dataclass(frozen=True)
class RandAugment(Transform):
    """Apply `num_ops` of 14 operations, chosen at random, at one magnitude."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Amount = None

    def _checked(self) -> dict[str, Any]:
        policy = _policy(self)
        return {
            "num_ops": check.integer("num_ops", self.num_ops, 0, 64),
            "magnitude": check.integer("magnitude", self.magnitude, 0, self.num_magnitude_bins - 1),
            **policy,
        }


@dataclass(frozen=True)
class TrivialAugmentWide(Transform):
    """Apply one of 14 operations, chosen at random, at a random magnitude."""

    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Amount = None

    def _checked(self) -> dict[str, Any]:
        return _policy(self)
