"""Antialiased resizing of one (H, W, C) array."""

from typing import Any

import numpy as np
from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer
from numpy.typing import NDArray
from PIL import Image

# Only bilinear: this library's bicubic clips between its two passes in another order than
# Pillow's, and ends up to 17 levels away.
_BILINEAR = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear), use_alpha=False)
_PIXEL_TYPES = {1: PixelType.U8, 2: PixelType.U8x2, 3: PixelType.U8x3, 4: PixelType.U8x4}
_resizer = Resizer()


def resample(pixels: NDArray[Any], height: int, width: int, interpolation: str) -> NDArray[Any]:
    old_height, old_width, channels = pixels.shape
    if (old_height, old_width) == (height, width):
        return pixels
    if interpolation == "nearest":
        return pixels.take(_nearest(old_height, height), 0).take(_nearest(old_width, width), 1)
    if interpolation == "bilinear" and pixels.dtype == np.uint8 and channels in _PIXEL_TYPES:
        kind = _PIXEL_TYPES[channels]
        target = ImageData(width, height, kind)
        _resizer.resize(ImageData(old_width, old_height, kind, pixels.tobytes()), target, _BILINEAR)
        return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, channels)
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
