"""ElasticTransform, which moves each pixel by a smooth random field."""

from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire._shared.fields import Field, Geometry
from batchwire_server.fields.coordinates import Size, holds_coordinates
from batchwire_server.runtime.arrays import Samples, stack
from batchwire_server.transforms.base import ShapeError, Step, Values, implements
from batchwire_server.transforms.image.canvas import Array, Canvas, size_of
from batchwire_server.transforms.image.warp_array import remap
from batchwire_server.transforms.noise import uniform_noise
from batchwire_server.transforms.stage import Stage
from batchwire_server.transforms.undeliverable_fields import Cause

_MAX_SIDE = 32_766  # OpenCV's remap takes no more.


def shifts_of(spec: T.ElasticTransform, size: Size, draw: float) -> list[Array]:
    """Return how far across and down from each pixel its value is taken, in pixels."""
    sigmas, shifts = cast(Sequence[float], spec.sigma), []
    for name, alpha, sigma in zip("xy", cast(Sequence[float], spec.alpha), sigmas, strict=True):
        noise: Array = uniform_noise(draw, name, size)
        if sigma:
            side = int(8 * sigma + 1) | 1
            noise = cv2.GaussianBlur(noise, (side, side), sigmas[0], sigmaY=sigmas[1])
        shifts.append(noise * np.float32(alpha / 2))
    return shifts


def _needs_a_matrix(field: Field) -> bool:
    return holds_coordinates(field) or field.traits.geometry is Geometry.VECTORS


@implements(T.ElasticTransform, values=Values.KEPT)
def elastic_transform(spec: T.ElasticTransform, before: Stage) -> Step:
    """Plan ElasticTransform. Boxes, key points and flow become undeliverable."""
    canvas = Canvas(before.refusing(Cause.MOVED, _needs_a_matrix))
    canvas.check_fill(fill := cast(Sequence[float], spec.fill))

    def displaced(name: str, array: Array, places: Sequence[Array]) -> Array:
        if not array.size:
            return array
        method = spec.interpolation if canvas.may_blend(name) else "nearest"
        frames = array.reshape(-1, *array.shape[-3:])
        made = [remap(frame, places, method, canvas.fill_of(name, fill)) for frame in frames]
        return stack(made).reshape(array.shape)

    def apply(samples: Samples, draws: Draws) -> Samples:
        height, width = size = size_of(samples)
        if max(size) > _MAX_SIDE:
            raise ShapeError(f"it has a side of {max(size):,} pixels; the limit is {_MAX_SIDE:,}")
        rows = []
        for row, draw in enumerate(draws.uniform(1)[:, 0].tolist()):
            across, down = places = shifts_of(spec, size, draw)
            across += np.arange(width, dtype=np.float32)
            down += np.arange(height, dtype=np.float32)[:, None]
            rows.append({name: displaced(name, a[row], places) for name, a in samples.items()})
        return {name: stack([each[name] for each in rows]) for name in samples}

    return canvas.step(apply)
