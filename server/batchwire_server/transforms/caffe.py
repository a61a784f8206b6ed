"""Caffe's data transformer."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from batchwire import transforms as T
from batchwire._core.draws import Draws
from batchwire._core.fields import Field
from batchwire_server.core.arrays import Samples
from batchwire_server.transforms.base import Misfit, Step, implements
from batchwire_server.transforms.canvas import crop, mirror_columns
from batchwire_server.transforms.refusals import Cause
from batchwire_server.transforms.stage import Stage, channels_last, lies_on_image


def _mean(spec: T.CaffeTransform, before: Stage, field: Field) -> NDArray[np.float32]:
    if spec.mean != "file":
        values = np.array(spec.mean or [0], np.float32)
        if len(values) not in (1, field.channels):
            raise ValueError(f"mean has {len(values)} values, but the images are {field}")
        return values
    mean = before.facts.mean_image
    if mean is None or not before.is_as_read:
        raise ValueError('mean="file" is taken at the source position, so it must come first')
    known = zip(field.shape, mean.shape, strict=True)
    if any(length not in (None, expected) for length, expected in known):
        raise ValueError(f"the mean image is {mean.shape} as (H, W, C), but the images are {field}")
    return mean


@implements(T.CaffeTransform, needs_mean_image=lambda spec: spec.mean == "file")
def caffe_transform(spec: T.CaffeTransform, before: Stage) -> Step:
    fields = channels_last(before.of_kind("image"))
    if len(before.schema.keys() - {"label", "coarse_label"}) > 1:
        raise ValueError(f"it needs one image and its label, not {', '.join(before.schema)}")
    ((name, field),) = fields.items()
    mean, side, scale = _mean(spec, before, field), spec.crop_size, np.float32(spec.scale)

    def check_size(height: int | None, width: int | None) -> None:
        if min(height or side, width or side) < side:
            raise Misfit(f"crop_size {side} is larger than the images, {height} x {width}")

    check_size(*field.shape[:2])

    def apply(samples: Samples, draws: Draws) -> Samples:
        pixels, means = samples[name], mean
        count, height, width, _ = pixels.shape
        check_size(height, width)
        if mean.ndim == 3 and pixels.shape[1:] != mean.shape:
            raise Misfit(f"the mean image is {mean.shape}, but this one is {pixels.shape[1:]}")
        numbers = draws.uniform(3)
        if side:
            spare = np.array([[height - side, width - side]])
            offsets = numbers[:, :2] * (spare + 1) if spec.phase == "train" else spare // 2
            top, left = offsets.astype(np.int64).T
            pixels = crop(pixels, top, left, side, side)
            if mean.ndim == 3:
                means = crop(np.broadcast_to(mean, (count, *mean.shape)), top, left, side, side)
        if means.ndim == 1:
            means = np.broadcast_to(means, pixels.shape[2:]).copy()  # rows loop faster than pixels
        result = pixels.astype(np.float32)
        result -= means
        result *= scale
        if spec.mirror and (where := numbers[:, 2] < 0.5).any():
            result[where] = mirror_columns(result[where])
        return {name: result}

    shape = (side, side, field.channels) if side else field.shape
    after = replace(field, dtype="float32", shape=shape, range=None)
    stage = replace(before.with_fields({name: after}), short_side=None)
    if side or spec.mirror:
        stage = stage.refusing(Cause.MOVED, lies_on_image)
    return Step(apply, stage, fields)
