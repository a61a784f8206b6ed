"""torchvision's colour operations, with its rounding, on one RGB or grey uint8 (H, W, C) image."""

from typing import Any

import cv2
import numpy as np

from batchwire_server.decoders.image.rgb import Pixels
from batchwire_server.kernels import recolour

LEVELS = np.arange(256, dtype=np.float32)
"""All uint8 values, from which lookup tables are computed."""
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _shaped(result: Any, pixels: Pixels) -> Pixels:
    return np.asarray(result, np.uint8).reshape(pixels.shape)


def apply_table(table: Any, pixels: Pixels) -> Pixels:
    """Map the pixels through a lookup table, which has 256 entries, or 256 for each channel."""
    return _shaped(cv2.LUT(pixels, table.clip(0, 255).astype(np.uint8).reshape(1, 256, -1)), pixels)


def brightness(pixels: Pixels, factor: float) -> Pixels:
    """Multiply the pixel values by `factor`."""
    return recolour.scale_levels(pixels, factor)


def contrast(pixels: Pixels, factor: float) -> Pixels:
    """Scale each value's distance from the image's mean grey level by `factor`."""
    mean = cv2.mean(pixels)[0] if pixels.shape[2] == 1 else recolour.mean_luma(pixels)
    return recolour.scale_levels(pixels, factor, mean, 1 - factor)


def saturation(pixels: Pixels, factor: float) -> Pixels:
    """Scale each pixel's distance from its own grey by `factor`. A grey image is unchanged."""
    return pixels if pixels.shape[2] == 1 else recolour.saturate(pixels, factor)


def hue(pixels: Pixels, shift: float) -> Pixels:
    """Rotate the hue by `shift`, a fraction of a full turn. A grey image is unchanged."""
    return pixels if pixels.shape[2] == 1 else recolour.turn_hue(pixels, shift)


def hsv_gains(pixels: Pixels, turn: float, more_saturation: float, more_value: float) -> Pixels:
    """Turn the hue, and scale the saturation and the value by 1 plus their gains.

    Unlike the other operations, this has YOLO's rounding, in OpenCV's HSV of 180 hues.
    """
    levels = np.arange(256)
    values = levels * (1 + more_value)
    if pixels.shape[2] == 1:
        return apply_table(values, pixels)
    table = np.stack([(levels + 180 * turn) % 180, levels * (1 + more_saturation), values], axis=1)
    changed = apply_table(table, _shaped(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), pixels))
    return _shaped(cv2.cvtColor(changed, cv2.COLOR_HSV2RGB), pixels)


def sharpness(pixels: Pixels, factor: float) -> Pixels:
    """Scale each value's distance from a smoothed copy of the image by `factor`."""
    smooth = pixels.copy()
    smooth[1:-1, 1:-1] = _shaped(cv2.filter2D(pixels, -1, _SMOOTHING), pixels)[1:-1, 1:-1]
    return recolour.blend(pixels, smooth, 1 - factor)


def posterize(pixels: Pixels, bits: float) -> Pixels:
    """Keep only the highest `bits` bits of each value."""
    return pixels & np.uint8(256 - 2 ** (8 - int(bits)))


def solarize(pixels: Pixels, threshold: float) -> Pixels:
    """Invert the values that are at least `threshold`."""
    return apply_table(np.where(threshold <= LEVELS, 255 - LEVELS, LEVELS), pixels)


def invert(pixels: Pixels) -> Pixels:
    """Replace each value x with 255 - x."""
    return ~pixels


def _histograms(pixels: Pixels) -> list[Any]:
    return [
        cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
        for channel in range(pixels.shape[2])
    ]


def autocontrast(pixels: Pixels) -> Pixels:
    """Stretch each channel linearly to span 0 to 255. A constant channel is unchanged."""
    tables = []
    for counts in _histograms(pixels):
        low, high = LEVELS[np.flatnonzero(counts)[[0, -1]]]
        step = (high - low) * np.float32(1 / 255)
        tables.append((LEVELS - low) / step if step else LEVELS)
    return apply_table(np.stack(tables, axis=1), pixels)


def equalize(pixels: Pixels) -> Pixels:
    """Equalise each channel's histogram."""
    tables = []
    for counts in _histograms(pixels):
        step = (counts.sum() - counts[counts > 0][-1]) // 255
        tables.append((counts.cumsum() - counts + step // 2) // step if step else LEVELS)
    return apply_table(np.stack(tables, axis=1), pixels)
