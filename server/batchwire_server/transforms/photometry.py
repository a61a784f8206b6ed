"""torchvision's colour operations on one uint8 (H, W, C) RGB or grey image."""

from typing import Any

import cv2
import numpy as np

from batchwire_server.decoders.images import Pixels
from batchwire_server.kernels import recolouring

_LEVELS = np.arange(256, dtype=np.float32)
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _shaped(result: Any, pixels: Pixels) -> Pixels:
    return np.asarray(result, np.uint8).reshape(pixels.shape)


def _through(table: Any, pixels: Pixels) -> Pixels:
    """`table` has 256 entries, or 256 for each channel."""
    return _shaped(cv2.LUT(pixels, table.clip(0, 255).astype(np.uint8).reshape(1, 256, -1)), pixels)


def _grey(pixels: Pixels) -> Any:
    return pixels if pixels.shape[2] == 1 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def _blend(pixels: Pixels, other: Any, factor: float) -> Pixels:
    rounding_down = -0.499
    return _shaped(cv2.addWeighted(pixels, factor, other, 1 - factor, rounding_down), pixels)


def brightness(pixels: Pixels, factor: float) -> Pixels:
    return recolouring.scale_levels(pixels, factor)


def contrast(pixels: Pixels, factor: float) -> Pixels:
    return recolouring.scale_levels(pixels, factor, cv2.mean(_grey(pixels))[0] * (1 - factor))


def saturation(pixels: Pixels, factor: float) -> Pixels:
    if pixels.shape[2] == 1:
        return pixels
    return _blend(pixels, cv2.cvtColor(_grey(pixels), cv2.COLOR_GRAY2RGB), factor)


def hue(pixels: Pixels, shift: float) -> Pixels:
    if pixels.shape[2] == 1:
        return pixels
    return recolouring.turn_hue(pixels, shift)


def sharpness(pixels: Pixels, factor: float) -> Pixels:
    smooth = pixels.copy()
    smooth[1:-1, 1:-1] = _shaped(cv2.filter2D(pixels, -1, _SMOOTHING), pixels)[1:-1, 1:-1]
    return _blend(pixels, smooth, factor)


def posterize(pixels: Pixels, bits: float) -> Pixels:
    return pixels & np.uint8(256 - 2 ** (8 - int(bits)))


def solarize(pixels: Pixels, threshold: float) -> Pixels:
    return _through(np.where(threshold <= _LEVELS, 255 - _LEVELS, _LEVELS), pixels)


def _histograms(pixels: Pixels) -> list[Any]:
    return [
        cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
        for channel in range(pixels.shape[2])
    ]


def autocontrast(pixels: Pixels, unused: float) -> Pixels:
    ends = (np.flatnonzero(counts)[[0, -1]] for counts in _histograms(pixels))
    tables = [(_LEVELS - low) * 255 / (high - low) if high > low else _LEVELS for low, high in ends]
    return _through(np.stack(tables, axis=1), pixels)


def equalize(pixels: Pixels, unused: float) -> Pixels:
    tables = []
    for counts in _histograms(pixels):
        step = (counts.sum() - counts[counts > 0][-1]) // 255
        tables.append((counts.cumsum() - counts + step // 2) // step if step else _LEVELS)
    return _through(np.stack(tables, axis=1), pixels)
