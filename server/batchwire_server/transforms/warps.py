"""Rotations and translations, with the exact rule for optical flow.

If frame 1's points move by the affine map A1 and frame 2's by A2, the flow at q becomes
A2(p + F(p)) - q, where A1(p) = q.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from batchwire import transforms as T
from batchwire._core.draws import Draws
from batchwire_server.core.arrays import Samples, stack
from batchwire_server.transforms.base import Step, Values, implements
from batchwire_server.transforms.canvas import VALID, Array, Canvas, blend_known, size_of
from batchwire_server.transforms.stage import Stage

Matrix = NDArray[np.float64]
"""3 x 3, taking a pixel's (x, y, 1) to where it goes."""
Motion = Callable[[Sequence[float], int, int], tuple[Matrix, Matrix]]
"""From a sample's draws, height and width to its two frames' maps, about the centre."""

_SECOND_FRAME = "image2"
_OPENCV_METHODS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}
_OPENCV_DTYPES = (np.uint8, np.float32, np.float64)


def translation(x: float, y: float) -> Matrix:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def rotation(degrees: float) -> Matrix:
    """Anticlockwise on screen."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def affine(degrees: float, scale: float, shear_x: float, shear_y: float) -> Matrix:
    """torchvision's: shear, turn clockwise, scale."""
    x, y = (-math.tan(math.radians(angle)) for angle in (shear_x, shear_y))
    shear = np.array([[1, x, 0], [y, 1 + x * y, 0], [0, 0, 1]])
    return np.asarray(np.diag([scale, scale, 1]) @ rotation(-degrees) @ shear)


def about_centre(matrix: Matrix, height: int, width: int) -> Matrix:
    x, y = (width - 1) / 2, (height - 1) / 2
    return translation(x, y) @ matrix @ translation(-x, -y)


def warp(pixels: Array, matrix: Matrix, interpolation: str, fill: Sequence[float] = (0,)) -> Array:
    """One (H, W, C) array."""
    height, width, channels = pixels.shape
    values = np.broadcast_to(fill, channels).tolist()
    # OpenCV picks the same pixels for int8 as for float64, but others for uint8.
    is_mask = pixels.dtype == bool and interpolation == "nearest" and not any(values)
    stand_in: Any = np.int8 if is_mask else np.float64
    usable = pixels if pixels.dtype in _OPENCV_DTYPES else pixels.astype(stand_in)
    parts = [
        cv2.warpAffine(
            usable[..., first : first + 4],
            matrix[:2],
            (width, height),
            flags=_OPENCV_METHODS[interpolation],
            borderValue=values[first : first + 4],
        ).reshape(height, width, -1)
        for first in range(0, channels, 4)
    ]
    result = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)
    if usable is pixels:
        return result
    return (result if is_mask or pixels.dtype.kind == "f" else result.round()).astype(pixels.dtype)


def _warp_flow(flow: Array, valid: Array, first: Matrix, second: Matrix) -> Array:
    moved = blend_known(flow, valid, lambda array: warp(array, first, "bilinear"))
    height, width, _ = flow.shape
    # A2(p + F) - q = (A2 A1^-1 - I) q + (the linear part of A2) F
    drift = second @ np.linalg.inv(first) - np.eye(3)
    result: Array = cv2.transform(moved, second[:2, :2]).reshape(flow.shape)
    result += (np.arange(width)[:, None] * drift[:2, 0] + drift[:2, 2]).astype(np.float32)
    # As complex numbers, NumPy loops over whole rows and not over one vector at a time.
    by_row = (np.arange(height)[:, None] * drift[:2, 1]).astype(np.float32).view(np.complex64)
    result.view(np.result_type(result, np.complex64))[..., 0] += by_row
    return result


class Warper:
    def __init__(self, before: Stage, interpolation: str, fill: Any) -> None:
        self._canvas, self._interpolation, self._fill = Canvas(before), interpolation, fill
        self._canvas.check_fill(fill)
        if before.flow_is_scaled:
            raise ValueError("it needs the flow in pixels. Put it before ScaleFlow.")

    def move(self, sample: Samples, first: Matrix, second: Matrix) -> Samples:
        moved = {}
        for name, array in sample.items():
            if name in self._canvas.flows:
                moved[name] = _warp_flow(array, sample[VALID], first, second)
                continue
            matrix = second if name == _SECOND_FRAME else first
            method = self._interpolation if self._canvas.may_blend(name) else "nearest"
            fill = self._canvas.fill_of(name, self._fill)
            frames = array.reshape(-1, *array.shape[-3:])
            warped = stack([warp(frame, matrix, method, fill) for frame in frames])
            moved[name] = warped.reshape(array.shape)
        return self._canvas.without_unknown_flow(moved)

    def step(
        self, change: Callable[[Samples, list[float], int, int], Samples], draws_needed: int
    ) -> Step:
        """`change` takes one sample, its draws, its height and its width."""

        def apply(samples: Samples, draws: Draws) -> Samples:
            changed = []
            for row, numbers in enumerate(draws.uniform(draws_needed).tolist()):
                sample = {name: array[row] for name, array in samples.items()}
                changed.append(change(sample, numbers, *size_of(samples)))
            return {name: stack([each[name] for each in changed]) for name in samples}

        return self._canvas.step(apply)


def warp_step(
    before: Stage, motion: Motion, draws_needed: int, interpolation: str, fill: Any
) -> Step:
    warper = Warper(before, interpolation, fill)

    def change(sample: Samples, draws: list[float], height: int, width: int) -> Samples:
        first, second = (about_centre(each, height, width) for each in motion(draws, height, width))
        return warper.move(sample, first, second)

    return warper.step(change, draws_needed)


def _check_relative(relative: float, before: Stage) -> None:
    if relative and _SECOND_FRAME not in before.schema:
        raise ValueError("relative moves 'image2' against 'image1', so it must precede StackPair")


@implements(T.RandomRotation, values=Values.KEPT)
def random_rotation(spec: T.RandomRotation, before: Stage) -> Step:
    _check_relative(spec.relative, before)
    least, most = cast(Sequence[float], spec.degrees)

    def motion(draws: Sequence[float], height: int, width: int) -> tuple[Matrix, Matrix]:
        shared = least + (most - least) * draws[0]
        return rotation(shared), rotation(shared + spec.relative * (2 * draws[1] - 1))

    return warp_step(before, motion, 2, spec.interpolation, spec.fill)


@implements(T.RandomTranslation, values=Values.KEPT)
def random_translation(spec: T.RandomTranslation, before: Stage) -> Step:
    _check_relative(spec.relative, before)

    def shift(most: int, draws: Sequence[float]) -> Matrix:
        return translation(*(int(draw * (2 * most + 1)) - most for draw in draws))

    def motion(draws: Sequence[float], height: int, width: int) -> tuple[Matrix, Matrix]:
        shared = shift(spec.pixels, draws[:2])
        return shared, shift(spec.relative, draws[2:]) @ shared

    return warp_step(before, motion, 4, "nearest", spec.fill)


@implements(T.RandomAffine, values=Values.KEPT)
def random_affine(spec: T.RandomAffine, before: Stage) -> Step:
    degrees, (across, down), scale, shear = cast(
        Any, (spec.degrees, spec.translate, spec.scale, spec.shear)
    )
    ranges = (degrees, scale, shear[:2], shear[2:], (-across, across), (-down, down))

    def motion(draws: Sequence[float], height: int, width: int) -> tuple[Matrix, Matrix]:
        *linear, x, y = (
            low + (high - low) * u for (low, high), u in zip(ranges, draws, strict=True)
        )
        matrix = translation(round(x * width), round(y * height)) @ affine(*linear)
        return matrix, matrix

    return warp_step(before, motion, len(ranges), spec.interpolation, spec.fill)
