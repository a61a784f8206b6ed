"""Warping one (H, W, C) array by a 3 x 3 matrix or a map of places, with OpenCV or Pillow.

The matrices here map source to destination, in coordinates in which pixel centres are integers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from batchwire_server.fields.coordinates import Array, Matrix, Size, translation
from batchwire_server.kernels.pixel_copy import contiguous

_OPENCV_METHODS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}
_OPENCV_DTYPES = (np.uint8, np.float32, np.float64)


def continuous(matrix: Matrix) -> Matrix:
    """Convert a matrix to coordinates in which pixel x covers x..x+1, as boxes and Pillow use."""
    return translation(0.5, 0.5) @ matrix @ translation(-0.5, -0.5)


def by_centres(matrix: Matrix) -> Matrix:
    """Convert a matrix back from the coordinates of `continuous` to integer pixel centres."""
    return translation(-0.5, -0.5) @ matrix @ translation(0.5, 0.5)


def warp(
    pixels: Array,
    matrix: Matrix,
    interpolation: str,
    fill: Sequence[float] = (0,),
    size: Size | None = None,
) -> Array:
    """Warp an array by an affine or perspective matrix, filling uncovered pixels with `fill`.

    `size` is the result's height and width, and defaults to the input's.
    """
    height, width = size or pixels.shape[:2]
    if interpolation == "bicubic":
        return _bicubic(pixels, matrix, _for_each_channel(fill, pixels), (height, width))
    is_affine = not any(matrix[2, :2].tolist())

    def sample(part: Array, method: int, border: list[float]) -> Array:
        return (cv2.warpAffine if is_affine else cv2.warpPerspective)(
            part,
            matrix[:2] / matrix[2, 2] if is_affine else matrix,
            (width, height),
            flags=method,
            borderValue=border,
        )

    return _through_opencv(pixels, interpolation, fill, sample)


def remap(
    pixels: Array, places: Sequence[Array], interpolation: str, fill: Sequence[float]
) -> Array:
    """Take each pixel from a place, given as float32 maps of x and y. The edge is torchvision's."""

    def sample(part: Array, method: int, border: list[float]) -> Array:
        return cv2.remap(part, places[0], places[1], method, borderValue=border)

    result = _through_opencv(pixels, interpolation, fill, sample)
    if interpolation == "bilinear":
        _fade(result, sample(_white(result, pixels.shape[:2]), cv2.INTER_LINEAR, [0]), fill)
    return result


def _for_each_channel(fill: Sequence[float], pixels: Array) -> list[float]:
    return list(fill) * pixels.shape[2] if len(fill) == 1 else list(fill)


def _through_opencv(
    pixels: Array,
    interpolation: str,
    fill: Sequence[float],
    sample: Callable[[Array, int, list[float]], Array],
) -> Array:
    """Call `sample` with arrays that OpenCV accepts, an interpolation flag and a border value."""
    values = _for_each_channel(fill, pixels)
    # Other dtypes are converted for OpenCV. A bool mask becomes int8, because OpenCV picks the same
    # nearest pixels for int8 as for float64, but different ones for uint8.
    is_mask = pixels.dtype == bool and interpolation == "nearest" and not any(values)
    working_dtype: Any = np.int8 if is_mask else np.float64
    if interpolation == "bilinear" and pixels.itemsize <= 2:
        working_dtype = np.float32  # For float64, OpenCV rounds positions to 1/32 of a pixel.
    usable = contiguous(pixels) if pixels.dtype in _OPENCV_DTYPES else pixels.astype(working_dtype)
    # The channels go four at a time, because OpenCV's border value has at most four.
    method = _OPENCV_METHODS[interpolation]
    parts = [
        np.atleast_3d(sample(usable[..., first : first + 4], method, values[first : first + 4]))
        for first in range(0, len(values), 4)
    ]
    result = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)
    if usable is pixels:
        return result
    return (result if is_mask or pixels.dtype.kind == "f" else result.round()).astype(pixels.dtype)


def _bicubic(pixels: Array, matrix: Matrix, fill: Sequence[float], size: Size) -> Array:
    """Warp with Pillow, whose bicubic warp is the only one that torchvision and timm have."""
    back = np.linalg.inv(continuous(matrix))
    terms = (back / back[2, 2]).ravel().tolist()[:8]
    kind = Image.Transform.PERSPECTIVE if matrix[2, :2].any() else Image.Transform.AFFINE

    def through_pillow(values: Array, colour: Any) -> Array:
        image = Image.fromarray(values).transform(
            size[::-1], kind, terms, Image.Resampling.BICUBIC, fillcolor=colour
        )
        return np.array(image)

    if pixels.dtype == np.uint8:
        if pixels.shape[2] == 3:
            return through_pillow(pixels, tuple(map(int, fill)))
        planes = [through_pillow(pixels[..., c], int(value)) for c, value in enumerate(fill)]
        return np.stack(planes, axis=2)
    floats = pixels.astype(np.float32)
    result = np.stack([through_pillow(floats[..., c], value) for c, value in enumerate(fill)], 2)
    return _as_dtype(result, pixels.dtype)


def fade_edge(warped: Array, matrix: Matrix, before: Size, fill: Sequence[float]) -> None:
    """Change the edge of a bilinear warp, in place, so that it matches torchvision's.

    torchvision blends the pixels on the picture's edge with zeros, and then blends the result with
    `fill`. `before` is the picture's size before the warp.
    """
    _fade(warped, warp(_white(warped, before), matrix, "bilinear", size=warped.shape[:2]), fill)


def _white(like: Array, size: Sequence[int]) -> Array:
    return np.full((*size, 1), 255, np.uint8 if like.dtype == np.uint8 else np.float32)


def _fade(warped: Array, warped_white: Array, fill: Sequence[float]) -> None:
    covered = warped_white.ravel()
    edge = np.flatnonzero((covered > 0) & (covered < 255))
    rows, columns = np.divmod(edge, warped.shape[1])
    share, outside = covered[edge, None] / 255, np.asarray(fill)
    with_zeros = warped[rows, columns] - (1 - share) * outside
    warped[rows, columns] = _as_dtype((with_zeros - outside) * share + outside, warped.dtype)


def _as_dtype(values: Array, dtype: Any) -> Array:
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype)
        values = values.round().clip(bounds.min, bounds.max)
    return values.astype(dtype)
