"""Photometric augmentations, and the policies that mix them with geometric ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import cv2
import numpy as np

from batchwire import transforms as T
from batchwire._core.draws import Draws
from batchwire._core.fields import Schema
from batchwire_server.core.arrays import Samples, stack
from batchwire_server.decoders.images import to_grey
from batchwire_server.kernels import recolouring
from batchwire_server.transforms import photometry, warps
from batchwire_server.transforms.base import Step, Values, implements
from batchwire_server.transforms.canvas import Array
from batchwire_server.transforms.stage import Stage, channels_last

Range = tuple[float, float]
_NEUTRAL = {"brightness": (1, 1), "contrast": (1, 1), "saturation": (1, 1), "hue": (0, 0)}
"""The range in which each of ColorJitter's changes does nothing."""


def _colour_fields(before: Stage, needs_bytes: bool = True) -> Schema:
    fields = channels_last(before.pictures())
    for name, field in fields.items():
        if field.channels not in (1, 3) or (needs_bytes and field.dtype != "uint8"):
            raise ValueError(
                f"it needs 1 or 3 channels of uint8, but {name!r} is {field}. Put it before "
                "ToFloat and Normalize."
            )
    return fields


def _recolour(array: Array, change: Callable[[Array], Array], bgr: bool) -> Array:
    """One sample: an image, or each frame of a clip."""
    order = -1 if bgr else 1
    frames = array.reshape(-1, *array.shape[-3:])[..., ::order]
    changed = stack([change(np.ascontiguousarray(frame)) for frame in frames])
    return changed.reshape(array.shape)[..., ::order]


def _step(
    before: Stage, fields: Schema, draws_needed: int, change: Callable[[Array, list[float]], Array]
) -> Step:
    """`change` takes one frame and its sample's draws."""

    def recolour(array: Array, numbers: list[float]) -> Array:
        return _recolour(array, lambda frame: change(frame, numbers), before.facts.bgr)

    def apply(samples: Samples, draws: Draws) -> Samples:
        rows = draws.uniform(draws_needed).tolist()
        present = (name for name in fields if name in samples)
        return {name: stack(list(map(recolour, samples[name], rows))) for name in present}

    return Step(apply, before, fields)


@implements(T.ColorJitter, values=Values.KEPT)
def color_jitter(spec: T.ColorJitter, before: Stage) -> Step:
    def change(pixels: Array, draws: list[float]) -> Array:
        amounts, order = draws[:4], draws[4:]
        for _, draw, name in sorted(zip(order, amounts, _NEUTRAL, strict=True)):
            least, most = getattr(spec, name)
            if (least, most) != _NEUTRAL[name]:
                pixels = getattr(photometry, name)(pixels, least + (most - least) * draw)
        return pixels

    return _step(before, _colour_fields(before), 8, change)


@implements(T.RandomGrayscale, values=Values.KEPT)
def random_grayscale(spec: T.RandomGrayscale, before: Stage) -> Step:
    def change(pixels: Array, draws: list[float]) -> Array:
        if draws[0] >= spec.p or pixels.shape[2] == 1:
            return pixels
        if pixels.dtype == np.uint8:
            return recolouring.grey(pixels, keep_channels=True)
        return to_grey(pixels).repeat(3, axis=2)

    return _step(before, _colour_fields(before, needs_bytes=False), 1, change)


@implements(T.GaussianBlur, values=Values.KEPT)
def gaussian_blur(spec: T.GaussianBlur, before: Stage) -> Step:
    least, most = cast(Range, spec.sigma)
    width, height = cast(tuple[int, int], spec.kernel_size)

    def change(pixels: Array, draws: list[float]) -> Array:
        sigma = least + (most - least) * draws[0]
        if pixels.dtype == np.uint8:
            return recolouring.blur(pixels, width, height, sigma)
        return cv2.GaussianBlur(pixels, (width, height), sigma, sigmaY=sigma)

    fields = channels_last(before.pictures())
    if any(field.dtype not in ("uint8", "float32", "float64") for field in fields.values()):
        raise ValueError("it needs uint8 or floats")
    return _step(before, fields, 1, change)


OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color"),
    *("Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)
_FACTORS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}


def amount_of(
    operation: str, strength: float, sign: int, wide: bool, height: int, width: int
) -> float:
    """`strength` runs from 0 to 1. `wide` is for TrivialAugmentWide, not RandAugment."""
    if operation == "Posterize":
        return 8 - round(strength * (6 if wide else 4))
    if operation == "Solarize":
        return 255 * (1 - strength)
    if operation.startswith("Translate"):
        most = 32 if wide else 150 / 331 * (width if operation == "TranslateX" else height)
        return int(sign * strength * most)
    if operation == "Rotate":
        most = 135 if wide else 30
    elif operation.startswith("Shear"):
        most = 0.99 if wide else 0.3
    else:
        most = 0.99 if wide else 0.9
    return sign * strength * most


def motion_of(operation: str, amount: float, height: int, width: int) -> warps.Matrix | None:
    if operation == "Rotate":
        return warps.about_centre(warps.rotation(amount), height, width)
    if operation.startswith("Translate"):
        return warps.translation(*((amount, 0) if operation == "TranslateX" else (0, amount)))
    if operation.startswith("Shear"):  # about the top left corner
        angle = math.degrees(math.atan(amount))
        shear = warps.affine(0, 1, *((angle, 0) if operation == "ShearX" else (0, angle)))
        return warps.about_centre(shear, 0, 0)
    return None


def recoloured(operation: str, amount: float, pixels: Array) -> Array:
    if operation in _FACTORS:
        return np.asarray(getattr(photometry, _FACTORS[operation])(pixels, 1 + amount))
    if operation == "Identity":
        return pixels
    return np.asarray(getattr(photometry, operation.lower())(pixels, amount))


@implements(T.RandAugment, T.TrivialAugmentWide, values=Values.KEPT)
def policy(spec: T.RandAugment | T.TrivialAugmentWide, before: Stage) -> Step:
    pictures, bins = _colour_fields(before), spec.num_magnitude_bins
    warper = warps.Warper(before, spec.interpolation, spec.fill)
    count, level = (spec.num_ops, spec.magnitude) if isinstance(spec, T.RandAugment) else (1, None)
    is_wide = isinstance(spec, T.TrivialAugmentWide)

    def change(sample: Samples, draws: Sequence[float], height: int, width: int) -> Samples:
        for choice, size, direction in zip(draws[::3], draws[1::3], draws[2::3], strict=True):
            operation = OPERATIONS[int(choice * len(OPERATIONS))]
            strength = (int(size * bins) if level is None else level) / (bins - 1)
            sign = -1 if direction < 0.5 else 1
            amount = amount_of(operation, strength, sign, is_wide, height, width)
            if (matrix := motion_of(operation, amount, height, width)) is not None:
                sample = warper.move(sample, matrix, matrix)
                continue
            recolour = functools.partial(recoloured, operation, amount)
            for name in pictures.keys() & sample.keys():
                sample[name] = _recolour(sample[name], recolour, before.facts.bgr)
        return sample

    return warper.step(change, 3 * count)
