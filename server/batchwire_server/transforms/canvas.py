"""Crop, pad, mirror and resize, done alike to every field that lies on a sample's pixel grid.

Arrays here are (samples, ..., H, W, C).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from batchwire._draws import Draws
from batchwire._fields import PICTURE_KINDS
from batchwire_server.limits import MAX_PIXELS
from batchwire_server.sources.base import Indices, Samples, stack
from batchwire_server.sources.images import check_size
from batchwire_server.transforms.base import Stage, Step
from batchwire_server.transforms.resample import resample

Array = NDArray[Any]
Extent = tuple[int | None, int | None]

GRID_KINDS = PICTURE_KINDS
_OPENCV_MOST_CHANNELS = 128


class Canvas:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.fields = stage.channels_last(GRID_KINDS)
        shape = next(iter(self.fields.values())).shape
        self.known_extent: Extent = (shape[-3], shape[-2])

    def step(
        self,
        apply: Callable[[Samples, Draws], Samples],
        extent: Extent | None = None,
        short_side: int | None = None,
    ) -> Step:
        """A step that gives `apply` the grid's fields, and leaves them with this extent."""
        after = self._stage
        if extent is not None:
            if (extent[0] or 1) * (extent[1] or 1) > MAX_PIXELS:
                raise ValueError(f"{extent} is over the limit of {MAX_PIXELS:,} pixels")
            resized = {
                name: replace(field, shape=(*field.shape[:-3], *extent, field.shape[-1]))
                for name, field in self.fields.items()
            }
            after = replace(after.with_fields(resized), short_side=short_side)

        def on_grid(samples: Samples, draws: Draws) -> Samples:
            return apply({name: samples[name] for name in self.fields if name in samples}, draws)

        return Step(on_grid, after, self.fields)

    def crop(self, samples: Samples, top: Indices, left: Indices, size: Sequence[int]) -> Samples:
        return {name: crop(array, top, left, *size) for name, array in samples.items()}

    def pad(
        self,
        samples: Samples,
        sides: Sequence[int],
        fill: Sequence[float] = (0,),
        mode: Any = "constant",
    ) -> Samples:
        """Add (left, top, right, bottom) pixels."""
        left, top, right, bottom = sides
        if not any(sides):
            return samples
        height, width = extent_of(samples)
        check_size(width + left + right, height + top + bottom)
        padded = {}
        for name, array in samples.items():
            *outer, _, _, channels = array.shape
            if mode == "constant":
                row = np.full((left + width + right, channels), fill, array.dtype)
                padded[name] = np.empty((*outer, top + height + bottom, *row.shape), array.dtype)
                padded[name][...] = row
                padded[name][..., top : top + height, left : left + width, :] = array
            else:
                widths = [*[(0, 0)] * len(outer), (top, bottom), (left, right), (0, 0)]
                padded[name] = np.pad(array, widths, mode)
        return padded

    def mirror(self, samples: Samples, where: NDArray[np.bool_], horizontal: bool) -> Samples:
        chosen = np.count_nonzero(where)
        if not chosen:
            return samples
        mirrored = {}
        for name, array in samples.items():
            part = array if chosen == len(where) else array[where]
            part = _mirror_columns(part) if horizontal else part[..., ::-1, :, :]
            if chosen == len(where):
                mirrored[name] = part
            else:
                mirrored[name] = array.copy()
                mirrored[name][where] = part
        return mirrored

    def resize(self, samples: Samples, size: Sequence[int], interpolation: str) -> Samples:
        height, width = size
        check_size(width, height)
        resized = {}
        for name, array in samples.items():
            frames = array.reshape(-1, *array.shape[-3:])
            result = stack([resample(frame, height, width, interpolation) for frame in frames])
            resized[name] = result.reshape(*array.shape[:-3], *result.shape[1:])
        return resized


def extent_of(samples: Samples) -> tuple[int, int]:
    shape = next(iter(samples.values())).shape
    return shape[-3], shape[-2]


def crop(array: Array, top: Indices, left: Indices, height: int, width: int) -> Array:
    """Each sample's window, or the same window of all if there is one offset."""
    if len(top) == 1:
        return array[..., top[0] : top[0] + height, left[0] : left[0] + width, :]
    windows = np.lib.stride_tricks.sliding_window_view(array, (height, width), axis=(-3, -2))
    # (samples, ..., tops, lefts, C, h, w) becomes (samples, tops, lefts, ..., h, w, C).
    windows = np.moveaxis(windows, (-5, -4, -3), (1, 2, -1))
    cropped: Array = windows[np.arange(len(array)), top, left]
    return cropped


def _mirror_columns(array: Array) -> Array:
    pixel_bytes = array.shape[-1] * array.itemsize
    if pixel_bytes > _OPENCV_MOST_CHANNELS:
        return array[..., ::-1, :]
    # NumPy would copy three bytes at a time, which takes thirteen times as long.
    rows = np.ascontiguousarray(array).view(np.uint8).reshape(-1, array.shape[-2], pixel_bytes)
    return cv2.flip(rows, 1).reshape(-1).view(array.dtype).reshape(array.shape)
