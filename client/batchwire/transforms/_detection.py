"""Transforms for object detection: random sizes, steps that use boxes, and padding a batch."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from batchwire._shared import checks
from batchwire._shared.fields import BOX_FORMATS
from batchwire.transforms._base import Transform
from batchwire.transforms._geometry import MAX_SIDE, height_and_width, interval_from_0, resampling

_MAX_TRIALS = 1000


@dataclass(frozen=True)
class ScaleJitter(Transform):
    """Resize to fit within `target_size` times a random factor, keeping the aspect ratio.

    The factor is drawn from `scale_range`. As in torchvision, `target_size` is (width, height),
    unlike other sizes. `interpolation` and `antialias` are as for `Resize`.
    """

    target_size: int | Sequence[int]
    scale_range: Sequence[float] = (0.1, 2.0)
    interpolation: str = "bilinear"
    antialias: bool = True

    def _checked(self) -> dict[str, Any]:
        return {
            "target_size": height_and_width("target_size", self.target_size),
            "scale_range": interval_from_0("scale_range", self.scale_range),
            **resampling(self.interpolation, self.antialias),
        }


@dataclass(frozen=True)
class RandomShortestSize(Transform):
    """Resize so that the shorter side has a length chosen at random from `min_size`.

    The aspect ratio is kept. If the longer side would exceed `max_size`, the image is made smaller
    to fit. `interpolation` and `antialias` are as for `Resize`.
    """

    min_size: int | Sequence[int]
    max_size: int | None = None
    interpolation: str = "bilinear"
    antialias: bool = True

    def _checked(self) -> dict[str, Any]:
        given = self.min_size
        sides = checks.items("min_size", list(given) if isinstance(given, range) else given)
        longest = self.max_size
        return {
            "min_size": tuple(checks.integer("min_size", side, 1, MAX_SIDE) for side in sides),
            "max_size": None
            if longest is None
            else checks.integer("max_size", longest, 1, MAX_SIDE),
            **resampling(self.interpolation, self.antialias),
        }


@dataclass(frozen=True)
class RandomResize(Transform):
    """Resize so that the shorter side has a random length from `min_size` to `max_size` - 1.

    The aspect ratio is kept. `interpolation` and `antialias` are as for `Resize`.
    """

    min_size: int
    max_size: int
    interpolation: str = "bilinear"
    antialias: bool = True

    def _checked(self) -> dict[str, Any]:
        least = checks.integer("min_size", self.min_size, 1, MAX_SIDE - 1)
        return {
            "min_size": least,
            "max_size": checks.integer("max_size", self.max_size, least + 1, MAX_SIDE),
            **resampling(self.interpolation, self.antialias),
        }


@dataclass(frozen=True)
class Letterbox(Transform):
    """Resize to fit within `size`, keeping the aspect ratio, and pad evenly with `fill`.

    Without `enlarge`, a smaller image is only padded. With `multiple`, each side gets only the
    remainder of its padding divided by that number, so the sizes vary between samples.
    """

    size: int | Sequence[int]
    _: KW_ONLY
    fill: float | Sequence[float] = 114
    enlarge: bool = True
    multiple: int | None = None
    interpolation: str = "bilinear"

    def _checked(self) -> dict[str, Any]:
        size, multiple = height_and_width("size", self.size), self.multiple
        if multiple is not None:
            multiple = checks.integer("multiple", multiple, 1, MAX_SIDE)
            if any(side % multiple for side in size):
                raise checks.wrong("size", f"a multiple of {multiple}", self.size)
        return {
            "size": size,
            "fill": checks.numbers("fill", self.fill),
            "enlarge": checks.flag("enlarge", self.enlarge),
            "multiple": multiple,
            **resampling(self.interpolation, antialias=True),
        }


@dataclass(frozen=True)
class RandomZoomOut(Transform):
    """With probability `p`, place the image at a random spot on a larger canvas of colour `fill`.

    The canvas's sides are the image's times a factor that is drawn from `side_range`.
    """

    fill: float | Sequence[float] = 0
    side_range: Sequence[float] = (1.0, 4.0)
    p: float = 0.5

    def _checked(self) -> dict[str, Any]:
        sides = checks.interval("side_range", self.side_range)
        return {
            "fill": checks.numbers("fill", self.fill),
            "side_range": tuple(checks.number("side_range", side, 1, MAX_SIDE) for side in sides),
            "p": checks.number("p", self.p, 0, 1),
        }


@dataclass(frozen=True)
class RandomIoUCrop(Transform):
    """Crop at random as the SSD detector does, so that the crop overlaps at least one box.

    A minimum intersection over union is drawn from `sampler_options`, and a value of 1 or more
    leaves the sample uncropped. Then up to `trials` crops are tried, with sides from `min_scale` to
    `max_scale` of the image's, and a width / height within the aspect ratio limits. If none
    overlaps a box by that minimum, a new minimum is drawn. A sample with no boxes, or with no crop
    after 32 such rounds, stays uncropped.

    Boxes whose centres fall outside the crop become all zeros. Follow this transform with
    `SanitizeBoundingBoxes` to drop those objects.
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40

    def _checked(self) -> dict[str, Any]:
        min_scale = checks.number("min_scale", self.min_scale, 0, 1)
        min_ratio = checks.number("min_aspect_ratio", self.min_aspect_ratio, 0)
        options = self.sampler_options
        return {
            "min_scale": min_scale,
            "max_scale": checks.number("max_scale", self.max_scale, min_scale, 1),
            "min_aspect_ratio": min_ratio,
            "max_aspect_ratio": checks.number("max_aspect_ratio", self.max_aspect_ratio, min_ratio),
            "sampler_options": checks.numbers(
                "sampler_options", (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1) if options is None else options
            ),
            "trials": checks.integer("trials", self.trials, 1, _MAX_TRIALS),
        }


@dataclass(frozen=True)
class SanitizeBoundingBoxes(Transform):
    """Drop each object whose box is too small, or extends outside the image.

    A box is too small if a side is below `min_size` or its area is below `min_area`, in pixels. The
    object is removed from every field that has a row for each object, such as labels and masks.
    """

    min_size: float = 1.0
    min_area: float = 1.0

    def _checked(self) -> dict[str, Any]:
        return {
            "min_size": checks.number("min_size", self.min_size, 1),
            "min_area": checks.number("min_area", self.min_area, 1),
        }


@dataclass(frozen=True)
class ClampBoundingBoxes(Transform):
    """Clip each box to the image's bounds."""


@dataclass(frozen=True)
class ConvertBoundingBoxFormat(Transform):
    """Convert boxes to the format "xyxy", "xywh" or "cxcywh".

    With `relative=True`, coordinates become fractions of the image's width and height. With False
    they become pixels, and by default they keep their unit.
    """

    format: str
    _: KW_ONLY
    relative: bool | None = None

    def _checked(self) -> dict[str, Any]:
        # torchvision passes an enum, whose values are in capitals.
        given = getattr(self.format, "value", self.format)
        return {
            "format": checks.choice(
                "format", given.lower() if isinstance(given, str) else given, BOX_FORMATS
            ),
            "relative": None if self.relative is None else checks.flag("relative", self.relative),
        }


@dataclass(frozen=True)
class PadBatch(Transform):
    """Pad the images of a batch at the bottom and the right, so that they can be stacked.

    They are padded to the batch's largest height and width, each rounded up to a multiple of
    `multiple`. The batch gains the field `pixel_mask`, which is false on the padding. Segmentation
    masks are padded with `mask_fill`, which defaults to the dataset's.

    It must be among the last steps. It runs in the client after all other steps, so the padding is
    0 even after `Normalize`.
    """

    multiple: int = 1
    _: KW_ONLY
    mask_fill: int | None = None

    def _checked(self) -> dict[str, Any]:
        fill = self.mask_fill
        return {
            "multiple": checks.integer("multiple", self.multiple, 1, MAX_SIDE),
            "mask_fill": None
            if fill is None
            else checks.integer("mask_fill", fill, -(2**15), 2**15),
        }
