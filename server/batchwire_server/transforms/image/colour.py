"""The plan functions of photometric augmentations, such as ColorJitter and GaussianBlur.

They make the random choices. `colour_operations.py` has the arithmetic on pixels.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import cv2
import numpy as np

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire._shared.fields import Schema
from batchwire_server.decoders.image.rgb import to_grey
from batchwire_server.kernels import recolour as recolour_kernel
from batchwire_server.kernels.pixel_copy import contiguous
from batchwire_server.runtime.arrays import Samples, stack
from batchwire_server.transforms.base import PictureChange, Step, Values, implements
from batchwire_server.transforms.image import colour_operations
from batchwire_server.transforms.image.canvas import Array
from batchwire_server.transforms.stage import Stage, channels_last

Range = tuple[float, float]
Change = Callable[[Array, list[float]], Array]
"""A function that takes one RGB or grey frame and its sample's draws, and returns a new frame."""

_NEUTRAL = {"brightness": (1, 1), "contrast": (1, 1), "saturation": (1, 1), "hue": (0, 0)}
"""The range in which each of ColorJitter's changes does nothing."""
_CHANNEL_ORDERS = list(itertools.permutations(range(3)))


def colour_fields(before: Stage, needs_bytes: bool = True) -> Schema:
    """Return the pictures. Raises ValueError unless each has 1 or 3 channels, on its last axis.

    With `needs_bytes`, they must also be uint8.
    """
    fields = channels_last(before.pictures())
    for name, field in fields.items():
        if field.channels not in (1, 3) or (needs_bytes and field.dtype != "uint8"):
            raise ValueError(
                f"it needs 1 or 3 channels of uint8, but {name!r} is {field}. Put it before "
                "ToFloat and Normalize."
            )
    return fields


def recolour(array: Array, change: Callable[[Array], Array], bgr: bool) -> Array:
    """Apply `change` to one image or to each frame of one clip. It is always given RGB or grey."""
    if bgr:
        return recolour(array[..., ::-1], change, bgr=False)[..., ::-1]
    if array.ndim > 3:
        return stack([recolour(frame, change, bgr=False) for frame in array])
    changed = change(contiguous(array))
    return changed if changed.shape == array.shape else changed.reshape(array.shape)


def frame_step(before: Stage, fields: Schema, draws_needed: int, change: Change) -> Step:
    """Return a step that applies `change` to each frame. A sample's frames share their draws."""

    def each_picture(draws: Draws) -> PictureChange:
        rows = draws.uniform(draws_needed).tolist()

        def changed(name: str, array: Array, row: int) -> Array:
            return recolour(array, lambda frame: change(frame, rows[row]), before.facts.bgr)

        return changed

    def apply(samples: Samples, draws: Draws) -> Samples:
        changed = each_picture(draws)
        return {
            name: stack([changed(name, array, row) for row, array in enumerate(samples[name])])
            for name in fields
            if name in samples
        }

    return Step(apply, before, fields, each_picture=each_picture)


def _by_chance(p: float, before: Stage, change: Callable[[Array], Array]) -> Step:
    def maybe(pixels: Array, draws: list[float]) -> Array:
        return change(pixels) if draws[0] < p else pixels

    return frame_step(before, colour_fields(before), 1, maybe)


def _adjusted(pixels: Array, name: str, amounts: Sequence[float], draw: float) -> Array:
    """Apply the named colour operation, by an amount that `draw` picks from the range `amounts`."""
    low, high = amounts
    if (low, high) == _NEUTRAL[name]:
        return pixels
    return cast(Array, getattr(colour_operations, name)(pixels, low + (high - low) * draw))


@implements(T.ColorJitter, values=Values.KEPT)
def color_jitter(spec: T.ColorJitter, before: Stage) -> Step:
    """Plan ColorJitter. Four draws give the amounts, and four more give their order."""

    def change(pixels: Array, draws: list[float]) -> Array:
        amounts, order = draws[:4], draws[4:]
        for _, draw, name in sorted(zip(order, amounts, _NEUTRAL, strict=True)):
            pixels = _adjusted(pixels, name, getattr(spec, name), draw)
        return pixels

    return frame_step(before, colour_fields(before), 8, change)


@implements(T.RandomPhotometricDistort, values=Values.KEPT)
def random_photometric_distort(spec: T.RandomPhotometricDistort, before: Stage) -> Step:
    """Plan RandomPhotometricDistort. Contrast is changed either second or last, at random."""

    def change(pixels: Array, draws: list[float]) -> Array:
        contrast_first, shuffles, channel_order = draws[8:]
        order = ["brightness", "saturation", "hue"]
        order.insert(1 if contrast_first < 0.5 else 3, "contrast")
        for name, chance, draw in zip(order, draws[:4], draws[4:8], strict=True):
            if chance < spec.p:
                pixels = _adjusted(pixels, name, getattr(spec, name), draw)
        if shuffles >= spec.p or pixels.shape[2] == 1:
            return pixels
        planes = cv2.split(pixels)
        return cv2.merge([planes[each] for each in _CHANNEL_ORDERS[int(channel_order * 6)]])

    return frame_step(before, colour_fields(before), 11, change)


@implements(T.RandomHSV, values=Values.KEPT)
def random_hsv(spec: T.RandomHSV, before: Stage) -> Step:
    """Plan RandomHSV. Its three draws give the gains."""
    limits = spec.hue, spec.saturation, spec.value

    def change(pixels: Array, draws: list[float]) -> Array:
        gains = (limit * (2 * draw - 1) for limit, draw in zip(limits, draws, strict=True))
        return colour_operations.hsv_gains(pixels, *gains) if any(limits) else pixels

    return frame_step(before, colour_fields(before), 3, change)


@implements(T.RandomInvert, values=Values.KEPT)
def random_invert(spec: T.RandomInvert, before: Stage) -> Step:
    """Plan RandomInvert for every uint8 picture."""
    return _by_chance(spec.p, before, colour_operations.invert)


@implements(T.RandomEqualize, values=Values.KEPT)
def random_equalize(spec: T.RandomEqualize, before: Stage) -> Step:
    """Plan RandomEqualize. Each frame of a clip uses its own histogram."""
    return _by_chance(spec.p, before, colour_operations.equalize)


@implements(T.RandomAutocontrast, values=Values.KEPT)
def random_autocontrast(spec: T.RandomAutocontrast, before: Stage) -> Step:
    """Plan RandomAutocontrast. Each frame of a clip uses its own range of values."""
    return _by_chance(spec.p, before, colour_operations.autocontrast)


@implements(T.RandomSolarize, values=Values.KEPT)
def random_solarize(spec: T.RandomSolarize, before: Stage) -> Step:
    """Plan RandomSolarize for every uint8 picture."""
    return _by_chance(
        spec.p, before, lambda pixels: colour_operations.solarize(pixels, spec.threshold)
    )


@implements(T.RandomPosterize, values=Values.KEPT)
def random_posterize(spec: T.RandomPosterize, before: Stage) -> Step:
    """Plan RandomPosterize for every uint8 picture."""
    return _by_chance(spec.p, before, lambda pixels: colour_operations.posterize(pixels, spec.bits))


@implements(T.RandomAdjustSharpness, values=Values.KEPT)
def random_adjust_sharpness(spec: T.RandomAdjustSharpness, before: Stage) -> Step:
    """Plan RandomAdjustSharpness for every uint8 picture."""
    factor = spec.sharpness_factor
    return _by_chance(spec.p, before, lambda pixels: colour_operations.sharpness(pixels, factor))


@implements(T.RandomGrayscale, values=Values.KEPT)
def random_grayscale(spec: T.RandomGrayscale, before: Stage) -> Step:
    """Plan RandomGrayscale, which accepts any dtype and keeps the number of channels."""

    def change(pixels: Array, draws: list[float]) -> Array:
        if draws[0] >= spec.p or pixels.shape[2] == 1:
            return pixels
        if pixels.dtype == np.uint8:
            return recolour_kernel.grey(pixels, keep_channels=True)
        return to_grey(pixels).repeat(3, axis=2)

    return frame_step(before, colour_fields(before, needs_bytes=False), 1, change)


@implements(T.GaussianBlur, values=Values.KEPT)
def gaussian_blur(spec: T.GaussianBlur, before: Stage) -> Step:
    """Plan GaussianBlur. The kernel blurs uint8 pictures, and OpenCV blurs floats."""
    low, high = cast(Range, spec.sigma)
    width, height = cast(tuple[int, int], spec.kernel_size)

    def change(pixels: Array, draws: list[float]) -> Array:
        sigma = low + (high - low) * draws[0]
        if pixels.dtype == np.uint8:
            return recolour_kernel.blur(pixels, width, height, sigma)
        return cv2.GaussianBlur(pixels, (width, height), sigma, sigmaY=sigma)

    fields = channels_last(before.pictures())
    if any(field.dtype not in ("uint8", "float32", "float64") for field in fields.values()):
        raise ValueError("it needs images of uint8, float32 or float64")
    return frame_step(before, fields, 1, change)
