"""Geometric transforms: resizes, crops, flips, warps and padding.

A transform makes one random choice for each sample, and applies it to all of the sample's fields
and frames, so masks and boxes stay aligned with the image.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from batchwire._shared import checks
from batchwire._shared.limits import MAX_ASPECT_BUCKETS
from batchwire.transforms._base import Transform, _WithProbability, omitted_at_default

MAX_SIDE = 16_384
WARP_METHODS = ("nearest", "bilinear", "bicubic")
_RATIOS_AT_ONCE = 4096
_RESIZE_METHODS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming")
_PILLOW_METHODS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""The interpolation methods, indexed by their numbers in Pillow."""
Size = int | Sequence[int]


def height_and_width(name: str, size: Any) -> tuple[int, int]:
    """Validate a size of one or two integers, and return it as a pair."""
    sides = [checks.integer(name, side, 1, MAX_SIDE) for side in checks.items(name, size, [1, 2])]
    return sides[0], sides[-1]


def _padding(padding: Any, fill: Any, mode: Any) -> dict[str, Any]:
    given = checks.items("padding", padding, [1, 2, 4])
    widths = tuple(checks.integer("padding", width, 0, MAX_SIDE) for width in given)
    return {
        "padding": widths * (4 // len(widths)),
        "fill": checks.numbers("fill", fill),
        "padding_mode": checks.choice(
            "padding_mode", mode, ("constant", "edge", "reflect", "symmetric")
        ),
    }


def interpolation_name(given: Any) -> Any:
    """Convert torchvision's enum, or Pillow's enum or number, to a name. Return others as is."""
    name = getattr(given, "value", given)
    is_pillows = type(name) is int and 0 <= name < len(_PILLOW_METHODS)
    return _PILLOW_METHODS[name] if is_pillows else name


def interpolation_of(given: Any, valid: Sequence[str]) -> str:
    """Validate an `interpolation` argument, and return it as one of the `valid` names."""
    name = interpolation_name(given)
    # batchwire's "nearest" is Pillow's, which torchvision calls "nearest-exact".
    return checks.choice("interpolation", "nearest" if name == "nearest-exact" else name, valid)


def resampling(interpolation: Any, antialias: Any, *extra_modes: str) -> dict[str, Any]:
    """Validate the arguments that all resizes share, and return entries for `_checked`."""
    if antialias is not True:
        raise checks.wrong("antialias", "True: resizing is always antialiased", antialias)
    return {"interpolation": interpolation_of(interpolation, (*_RESIZE_METHODS, *extra_modes))}


def interval_from_0(name: str, value: Any) -> tuple[float, float]:
    """Validate a (low, high) pair in which low may be 0, but high must be positive."""
    low, high = (checks.number(name, item, 0) for item in checks.items(name, value, [2]))
    if low > high or not high:
        raise checks.wrong(name, "(least, greatest), the greatest above 0", value)
    return low, high


@dataclass(frozen=True)
class Resize(Transform):
    """Resize to `size`, which is (height, width), or one number for the shorter side.

    With one number, the aspect ratio is kept, and `max_size` limits the longer side. With
    `size=None`, the longer side is resized to `max_size`.

    `interpolation` is "bilinear", "bicubic", "nearest", "lanczos", "box" or "hamming", or the
    matching enum of torchvision or Pillow. Resizing is always antialiased, so `antialias` must be
    True.
    """

    size: Size | None
    interpolation: str = "bilinear"
    max_size: int | None = None
    antialias: bool = True

    def _checked(self) -> dict[str, Any]:
        if self.size is None:
            return {
                "max_size": checks.integer("max_size", self.max_size, 1, MAX_SIDE),
                **resampling(self.interpolation, self.antialias),
            }
        sides = height_and_width("size", self.size)
        keeps_aspect = len(checks.items("size", self.size)) == 1
        max_size = self.max_size
        if max_size is not None:
            if not keeps_aspect:
                raise ValueError("max_size needs a single size, not (height, width)")
            max_size = checks.integer("max_size", max_size, sides[0] + 1, MAX_SIDE)
        return {
            "size": sides[0] if keeps_aspect else sides,
            "max_size": max_size,
            **resampling(self.interpolation, self.antialias),
        }


@dataclass(frozen=True)
class ResizeToBucket(Transform):
    """Resize and crop to the bucket whose aspect ratio is nearest. `AspectBuckets` adds this step.

    A bucket is a height and a width. Both are multiples of `step` from `min_side` to `max_side`,
    with an area as near as possible to that of `size` without exceeding it. `size` is (height,
    width) or the side of a square. The sides range from half to twice that square's by default.

    The image is scaled to cover its bucket. `crop` then keeps the "center", or a "random" part.
    """

    size: Size
    step: int = 64
    min_side: int | None = None
    max_side: int | None = None
    crop: str = "center"
    interpolation: str = "bilinear"

    def _checked(self) -> dict[str, Any]:
        size = height_and_width("size", self.size)
        side = math.isqrt(size[0] * size[1])
        step = checks.integer("step", self.step, 1, side)
        square = side // step * step
        least = max(step, side // 2 // step * step) if self.min_side is None else self.min_side
        most = min(2 * side, MAX_SIDE) if self.max_side is None else self.max_side
        least = checks.integer("min_side", least, 1, square)
        most = checks.integer("max_side", most, square, MAX_SIDE)
        if 2 * ((most - least) // step + 2) > MAX_ASPECT_BUCKETS:
            raise ValueError(f"step={step} makes over {MAX_ASPECT_BUCKETS:,} buckets")
        return {
            "size": size,
            "step": step,
            "min_side": least,
            "max_side": most,
            "crop": checks.choice("crop", self.crop, ("center", "random")),
            **resampling(self.interpolation, antialias=True),
        }

    def buckets(self) -> list[tuple[int, int]]:
        """Return the (height, width) of each bucket."""
        area, step = math.prod(cast(Sequence[int], self.size)), self.step
        least, most = cast(int, self.min_side), cast(int, self.max_side)
        found = {(math.isqrt(area) // step * step,) * 2}
        for width in range(-(-least // step) * step, most + 1, step):
            if (height := min(most, area // width) // step * step) >= least:
                found |= {(height, width), (width, height)}
        # Of two buckets with one aspect ratio, the first is chosen, and that should be the larger.
        return sorted(found, key=lambda each: (-each[0] * each[1], each))


def nearest_buckets(buckets: Sequence[tuple[int, int]], ratios: Any) -> NDArray[np.int64]:
    """Return the number of the bucket that is nearest to each ratio of width to height."""
    own = np.array([width / height for height, width in buckets])
    parts = np.split(ratios, range(_RATIOS_AT_ONCE, len(ratios), _RATIOS_AT_ONCE))
    return np.concatenate([np.abs(part[:, None] - own).argmin(axis=1) for part in parts])


@dataclass(frozen=True)
class CenterCrop(Transform):
    """Crop the centre of the image to `size`, which is (height, width) or the side of a square.

    A smaller image is first padded with zeros.
    """

    size: Size

    def _checked(self) -> dict[str, Any]:
        return {"size": height_and_width("size", self.size)}


@dataclass(frozen=True)
class RandomCrop(Transform):
    """Crop to `size` at a random position. `size` is (height, width) or the side of a square.

    The image is first padded as `padding`, `fill` and `padding_mode` say; see `Pad`. An image that
    is still too small is an error, unless `pad_if_needed` is true.
    """

    size: Size
    padding: Size | None = None
    pad_if_needed: bool = False
    fill: float | Sequence[float] = 0
    padding_mode: str = "constant"

    def _checked(self) -> dict[str, Any]:
        return {
            "size": height_and_width("size", self.size),
            "pad_if_needed": checks.flag("pad_if_needed", self.pad_if_needed),
            **_padding(0 if self.padding is None else self.padding, self.fill, self.padding_mode),
        }


@dataclass(frozen=True)
class RandomResizedCrop(Transform):
    """Crop a rectangle of random size and aspect ratio, and resize it to `size`.

    `size` is (height, width) or the side of a square. `scale` is the range of the crop's area, as a
    fraction of the image's, and `ratio` is the range of its width / height.

    `interpolation` and `antialias` are as for `Resize`. As in timm, `interpolation="random"`
    chooses bilinear or bicubic for each sample.
    """

    size: Size
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"
    antialias: bool = True

    def _checked(self) -> dict[str, Any]:
        return {
            "size": height_and_width("size", self.size),
            "scale": interval_from_0("scale", self.scale),
            "ratio": checks.interval("ratio", self.ratio),
            **resampling(self.interpolation, self.antialias, "random"),
        }


@dataclass(frozen=True)
class RandomHorizontalFlip(_WithProbability):
    """Mirror each sample left to right with probability `p`."""


@dataclass(frozen=True)
class RandomVerticalFlip(_WithProbability):
    """Mirror each sample top to bottom with probability `p`."""


def degree_range(name: str, degrees: Any) -> tuple[float, float]:
    """Validate a (min, max) range of angles, or one number d that stands for (-d, d)."""
    given = checks.numbers(name, checks.items(name, degrees, [1, 2]))
    low, high = given if len(given) == 2 else (-given[0], given[0])
    if low > high:
        raise checks.wrong(name, "at least 0, or (least, greatest)", degrees)
    return low, high


def _centre(center: Any) -> tuple[float, ...] | None:
    if center is None:
        return None
    return tuple(checks.number("center", x, -1e6, 1e6) for x in checks.items("center", center, [2]))


@dataclass(frozen=True)
class RandomRotation(Transform):
    """Rotate anticlockwise by a random angle.

    `degrees` is a (min, max) range, or one number d for (-d, d). The image rotates about `center`,
    which is (x, y) in pixels and defaults to the middle. `expand` enlarges the image so that no
    corner is cut off. Uncovered pixels get the value `fill`. `interpolation` is "nearest",
    "bilinear" or "bicubic".

    For a pair of frames with optical flow, `relative` rotates `image2` by up to that many further
    degrees in either direction.
    """

    degrees: float | Sequence[float]
    interpolation: str = "nearest"
    expand: bool = omitted_at_default(False)
    center: Sequence[float] | None = omitted_at_default(None)
    fill: float | Sequence[float] = 0
    _: KW_ONLY
    relative: float = 0.0

    def _checked(self) -> dict[str, Any]:
        return {
            "degrees": degree_range("degrees", self.degrees),
            "interpolation": interpolation_of(self.interpolation, WARP_METHODS),
            "expand": checks.flag("expand", self.expand),
            "center": _centre(self.center),
            "fill": checks.numbers("fill", self.fill),
            "relative": checks.number("relative", self.relative, 0, 180),
        }


@dataclass(frozen=True)
class RandomTranslation(Transform):
    """Shift the image along each axis by a random whole number from -`pixels` to `pixels`.

    Uncovered pixels get the value `fill`. For a pair of frames with optical flow, `relative` shifts
    `image2` by up to that many further pixels.
    """

    pixels: int = 0
    fill: float | Sequence[float] = 0
    relative: int = 0

    def _checked(self) -> dict[str, Any]:
        return {
            "pixels": checks.integer("pixels", self.pixels, 0, MAX_SIDE),
            "fill": checks.numbers("fill", self.fill),
            "relative": checks.integer("relative", self.relative, 0, MAX_SIDE),
        }


@dataclass(frozen=True)
class RandomAffine(Transform):
    """Apply a random rotation, translation, scaling and shear.

    `degrees` is the (min, max) range of a clockwise rotation, or one number d for (-d, d).
    `translate` is the largest (horizontal, vertical) shift, as fractions of the width and height.
    `scale` is a (min, max) range of factors. `shear` is in degrees: one number or a range for the x
    axis, or four numbers for the ranges of x and y. `interpolation`, `fill` and `center` are as for
    `RandomRotation`.
    """

    degrees: float | Sequence[float]
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: str = "nearest"
    fill: float | Sequence[float] = 0
    center: Sequence[float] | None = omitted_at_default(None)

    def _checked(self) -> dict[str, Any]:
        shares = checks.items("translate", self.translate or (0, 0), [2])
        shear = checks.items("shear", self.shear or 0, [1, 2, 4])
        shears = (*degree_range("shear", shear[:2]), *degree_range("shear", shear[2:] or 0))
        return {
            "degrees": degree_range("degrees", self.degrees),
            "translate": tuple(checks.number("translate", share, 0, 1) for share in shares),
            "scale": tuple(
                checks.number("scale", each, 1e-3, 1e3)
                for each in checks.interval("scale", self.scale or (1, 1))
            ),
            "shear": tuple(checks.number("shear", angle, -89, 89) for angle in shears),
            "interpolation": interpolation_of(self.interpolation, WARP_METHODS),
            "fill": checks.numbers("fill", self.fill),
            "center": _centre(self.center),
        }


@dataclass(frozen=True)
class RandomPerspective(Transform):
    """With probability `p`, apply a random perspective distortion.

    Each corner moves inwards by up to `distortion_scale` times half the width and half the height.
    `interpolation` and `fill` are as for `RandomRotation`. It cannot be applied to optical flow.
    """

    distortion_scale: float = 0.5
    p: float = 0.5
    interpolation: str = "bilinear"
    fill: float | Sequence[float] = 0

    def _checked(self) -> dict[str, Any]:
        return {
            "distortion_scale": checks.number("distortion_scale", self.distortion_scale, 0, 1),
            "p": checks.number("p", self.p, 0, 1),
            "interpolation": interpolation_of(self.interpolation, WARP_METHODS),
            "fill": checks.numbers("fill", self.fill),
        }


@dataclass(frozen=True)
class Pad(Transform):
    """Add a border around the image.

    `padding` is in pixels: one width for all sides, (left and right, top and bottom), or (left,
    top, right, bottom). `padding_mode` is "constant", "edge", "reflect" or "symmetric". A constant
    border has the value `fill`, which is one number or one per channel. Segmentation masks get the
    dataset's `mask_fill` instead.
    """

    padding: Size
    fill: float | Sequence[float] = 0
    padding_mode: str = "constant"

    def _checked(self) -> dict[str, Any]:
        return _padding(self.padding, self.fill, self.padding_mode)


@dataclass(frozen=True)
class ElasticTransform(Transform):
    """Move each pixel by a smooth random field, as if the image were seen through water.

    `alpha` is the field's strength, and `sigma` its smoothness. Each is one number or (x, y).
    `interpolation` is "bilinear" or "nearest". Masks follow, but boxes, key points and flow cannot.
    """

    alpha: float | Sequence[float] = 50.0
    sigma: float | Sequence[float] = 5.0
    interpolation: str = "bilinear"
    fill: float | Sequence[float] = 0

    def _checked(self) -> dict[str, Any]:
        def pair(name: str, most: float) -> tuple[float, float]:
            given = checks.items(name, getattr(self, name), [1, 2])
            return checks.number(name, given[0], 0, most), checks.number(name, given[-1], 0, most)

        sigma = pair("sigma", 250)
        if any(sigma) and not all(sigma):
            raise checks.wrong("sigma", "positive on both axes, or 0 on both", self.sigma)
        return {
            "alpha": pair("alpha", 1e6),
            "sigma": sigma,
            "interpolation": interpolation_of(self.interpolation, ("nearest", "bilinear")),
            "fill": checks.numbers("fill", self.fill),
        }
