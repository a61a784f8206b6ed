"""Photometric augmentations. They change images and clips, and leave masks and flow unchanged.

All frames of a clip get the same random choices. Except for RandomGrayscale and GaussianBlur, these
transforms need uint8 pixels, so they go before ToFloat and Normalize.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchwire._shared import checks
from batchwire.transforms._base import Transform, _WithProbability
from batchwire.transforms._geometry import Size, height_and_width

Amount = float | Sequence[float] | None
_FACTORS = ("brightness", "contrast", "saturation")


def _jitter(
    name: str, value: Amount, centre: float, minimum: float, maximum: float
) -> Sequence[float]:
    """Return the (min, max) range for an amount that is a spread around `centre`, or a range."""
    given = checks.items(name, value or 0, [1, 2])
    if len(given) == 1:
        spread = checks.number(name, given[0], 0, maximum)
        return max(minimum, centre - spread), centre + spread
    low = checks.number(name, given[0], minimum, maximum)
    return low, checks.number(name, given[1], low, maximum)


def _ranges(step: "ColorJitter | RandomPhotometricDistort") -> dict[str, Any]:
    factors = {name: _jitter(name, getattr(step, name), 1, 0, 1000) for name in _FACTORS}
    return {**factors, "hue": _jitter("hue", step.hue, 0, -0.5, 0.5)}


@dataclass(frozen=True)
class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    For brightness, contrast and saturation, a number x means a factor from max(0, 1 - x) to 1 + x.
    For hue, it means a shift from -x to x of a full turn, where x is at most 0.5. Each argument may
    also be a (min, max) range, or None for no change. The pixels must be uint8.
    """

    brightness: Amount = None
    contrast: Amount = None
    saturation: Amount = None
    hue: Amount = None

    def _checked(self) -> dict[str, Any]:
        return _ranges(self)


@dataclass(frozen=True)
class RandomHSV(Transform):
    """Change the hue, saturation and value of a uint8 image by random gains, as YOLO does.

    The hue turns by up to `hue` of a full turn in either direction. The saturation and the value
    are multiplied by factors from 1 - x to 1 + x, where x is their argument.
    """

    hue: float = 0.015
    saturation: float = 0.7
    value: float = 0.4

    def _checked(self) -> dict[str, Any]:
        return {name: checks.number(name, getattr(self, name), 0, 1) for name in self.parameters()}


@dataclass(frozen=True)
class RandomGrayscale(_WithProbability):
    """With probability `p`, convert the image to grey, keeping its number of channels."""

    p: float = 0.1


@dataclass(frozen=True)
class GaussianBlur(Transform):
    """Blur the image with a Gaussian kernel of random strength.

    `kernel_size` is an odd number or (width, height). `sigma` is the standard deviation in pixels,
    or a (min, max) range from which it is drawn for each sample.
    """

    kernel_size: Size
    sigma: float | Sequence[float] = (0.1, 2.0)

    def _checked(self) -> dict[str, Any]:
        size = height_and_width("kernel_size", self.kernel_size)
        sigma = checks.items("sigma", self.sigma)
        if len(sigma) == 1:
            sigma = (*sigma, *sigma)
        if not all(side % 2 and side < 1000 for side in size):
            raise checks.wrong("kernel_size", "odd, and under 1000", self.kernel_size)
        return {"kernel_size": size, "sigma": checks.interval("sigma", sigma)}


@dataclass(frozen=True)
class RandomPhotometricDistort(Transform):
    """Distort the colours as the SSD detector's augmentation does.

    Brightness, contrast, saturation and hue are each changed with probability `p`, by an amount
    from their (min, max) range, as in `ColorJitter`. The channels are then shuffled, also with
    probability `p`. The pixels must be uint8.
    """

    brightness: Sequence[float] = (0.875, 1.125)
    contrast: Sequence[float] = (0.5, 1.5)
    saturation: Sequence[float] = (0.5, 1.5)
    hue: Sequence[float] = (-0.05, 0.05)
    p: float = 0.5

    def _checked(self) -> dict[str, Any]:
        for name in (*_FACTORS, "hue"):
            checks.items(name, getattr(self, name), [2])
        return {**_ranges(self), "p": checks.number("p", self.p, 0, 1)}


@dataclass(frozen=True)
class RandomInvert(_WithProbability):
    """With probability `p`, replace each uint8 pixel value x with 255 - x."""


@dataclass(frozen=True)
class RandomEqualize(_WithProbability):
    """With probability `p`, equalise the histogram of each channel of a uint8 image."""


@dataclass(frozen=True)
class RandomAutocontrast(_WithProbability):
    """With probability `p`, stretch each channel of a uint8 image to span 0 to 255."""


@dataclass(frozen=True)
class RandomSolarize(Transform):
    """With probability `p`, invert the uint8 pixel values that are at least `threshold`.

    `threshold` is on the scale of 0 to 255, such as 128. A value between 0 and 1 is rejected.
    """

    threshold: float
    p: float = 0.5

    def _checked(self) -> dict[str, Any]:
        threshold = checks.number("threshold", self.threshold, 0, 256)
        if 0 < threshold < 1:
            raise ValueError(
                f"threshold is a level from 0 to 255, and {threshold} seems to be for floats from "
                f"0 to 1. Write threshold={math.ceil(255 * threshold)}."
            )
        return {"threshold": threshold, "p": checks.number("p", self.p, 0, 1)}


@dataclass(frozen=True)
class RandomPosterize(Transform):
    """With probability `p`, keep only the highest `bits` bits of each uint8 pixel value."""

    bits: int
    p: float = 0.5

    def _checked(self) -> dict[str, Any]:
        return {
            "bits": checks.integer("bits", self.bits, 0, 8),
            "p": checks.number("p", self.p, 0, 1),
        }


@dataclass(frozen=True)
class RandomAdjustSharpness(Transform):
    """With probability `p`, change the sharpness of a uint8 image.

    A `sharpness_factor` of 0 blurs the image, 1 leaves it unchanged, and 2 doubles its sharpness.
    """

    sharpness_factor: float
    p: float = 0.5

    def _checked(self) -> dict[str, Any]:
        return {
            "sharpness_factor": checks.number("sharpness_factor", self.sharpness_factor, 0, 1000),
            "p": checks.number("p", self.p, 0, 1),
        }
