"""Antialiased resizing of one (H, W, C) array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from batchwire_server.kernels import pictures
from batchwire_server.kernels.library import FILTERS


def resample(pixels: NDArray[Any], height: int, width: int, interpolation: str) -> NDArray[Any]:
    old_height, old_width, channels = pixels.shape
    if (old_height, old_width) == (height, width):
        return pixels
    if interpolation == "nearest":
        return pixels.take(_nearest(old_height, height), 0).take(_nearest(old_width, width), 1)
    if interpolation in FILTERS and pixels.dtype == np.uint8:
        return pictures.resize(pixels, height, width, interpolation)
    method = Image.Resampling[interpolation.upper()]
    if pixels.dtype == np.uint8 and channels == 3:
        return np.asarray(Image.fromarray(pixels).resize((width, height), method))
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    resized = [Image.fromarray(plane).resize((width, height), method) for plane in planes]
    result = np.stack([np.asarray(plane) for plane in resized], axis=2)
    if pixels.dtype.kind in "iu" and result.dtype != pixels.dtype:
        bounds = np.iinfo(pixels.dtype)
        result = result.round().clip(bounds.min, bounds.max)
    return result.astype(pixels.dtype, copy=False)


def _nearest(old_length: int, length: int) -> NDArray[np.int32]:
    """Which source pixels Pillow picks along an axis, its rounding included."""
    places = Image.fromarray(np.arange(old_length, dtype=np.int32)[None])
    return np.asarray(places.resize((length, 1), Image.Resampling.NEAREST)).ravel()
