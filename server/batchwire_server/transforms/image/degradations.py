"""GaussianNoise and JPEG, which imitate the flaws of cameras and of stored files."""

import io
from dataclasses import replace
from typing import cast

import numpy as np
from PIL import Image

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire_server.runtime.arrays import Samples, stack
from batchwire_server.transforms.base import ShapeError, Step, Values, implements
from batchwire_server.transforms.image.canvas import Array
from batchwire_server.transforms.image.colour import colour_fields, frame_step
from batchwire_server.transforms.noise import normal_noise
from batchwire_server.transforms.stage import Stage

_MAX_JPEG_SIDE = 65_500


def with_noise(spec: T.GaussianNoise, pixels: Array, noise: Array) -> Array:
    """Add standard normal `noise` to uint8 or float pixels, with torchvision's rounding."""
    if pixels.dtype != np.uint8:
        total = (pixels + (noise * spec.sigma + spec.mean)).astype(pixels.dtype, copy=False)
        return total.clip(0, 1, out=total) if spec.clip else total
    levels = (noise * (255 * spec.sigma) + 255 * spec.mean).astype(np.int16)
    levels += pixels
    return (levels.clip(0, 255, out=levels) if spec.clip else levels).astype(np.uint8)


@implements(T.GaussianNoise, values=Values.KEPT)
def gaussian_noise(spec: T.GaussianNoise, before: Stage) -> Step:
    """Plan GaussianNoise. Each picture of a sample, and each frame, gets noise of its own."""
    fields, floats = before.pictures(), {}
    for name, field in fields.items():
        if field.dtype == "uint8":
            continue
        if not field.dtype.startswith("float"):
            raise ValueError(f"it needs uint8 or floats, but {name!r} is {field}")
        if spec.clip and field.range and field.range[1] > 1:
            raise ValueError(
                f"it clips floats to 0..1, but {name!r} reaches {field.range[1]:g}. Put it before "
                "the step that scales the values, or pass clip=False."
            )
        floats[name] = replace(field, range=(0, 1) if spec.clip else None)

    def apply(samples: Samples, draws: Draws) -> Samples:
        numbers = draws.uniform(1)[:, 0].tolist()

        def noisy(name: str) -> list[Array]:
            rows = zip(samples[name], numbers, strict=True)
            return [with_noise(spec, each, normal_noise(n, name, each.shape)) for each, n in rows]

        return {name: stack(noisy(name)) for name in fields if name in samples}

    return Step(apply, before.with_fields(floats), fields)


@implements(T.JPEG, values=Values.KEPT)
def jpeg(spec: T.JPEG, before: Stage) -> Step:
    """Plan JPEG. Its one draw picks the quality."""
    low, high = cast(tuple[int, int], spec.quality)

    def change(pixels: Array, draws: list[float]) -> Array:
        if max(pixels.shape) > _MAX_JPEG_SIDE:
            raise ShapeError(f"a JPEG cannot have a side of over {_MAX_JPEG_SIDE:,} pixels")
        packed, quality = io.BytesIO(), low + int(draws[0] * (high - low + 1))
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.save(packed, "JPEG", quality=quality)
        return np.asarray(Image.open(packed, formats=["JPEG"]))

    return frame_step(before, colour_fields(before), 1, change)
