"""TimmRandAugment, which reproduces timm's RandAugment.

Unlike torchvision's policies, it follows Pillow's arithmetic. An operation's magnitude is called
its level, and runs from 0 to 10, or further if the configuration string allows it.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
from PIL import Image, ImageFilter

from batchwire import transforms as T
from batchwire._shared.draws import one_normal
from batchwire.transforms._timm_config import (
    INCREASING,
    MOTIONS,
    WEIGHTS,
    TimmConfig,
    is_weighted,
    parse_config,
)
from batchwire_server.decoders.image.rgb import Pixels, to_grey
from batchwire_server.kernels import recolour
from batchwire_server.transforms.base import Step, Values, implements
from batchwire_server.transforms.image import colour_operations, warps
from batchwire_server.transforms.image.colour_operations import LEVELS
from batchwire_server.transforms.policies.policy_operations import Motion, Operation, Operator
from batchwire_server.transforms.stage import Stage

_DRAWS_PER_LAYER = 6


def _color(pixels: Pixels, factor: float) -> Pixels:
    if pixels.shape[2] == 1:
        return pixels
    return recolour.blend(recolour.grey(pixels, keep_channels=True), pixels, factor)


def _contrast(pixels: Pixels, factor: float) -> Pixels:
    mean = int(cv2.mean(to_grey(pixels))[0] + 0.5)
    return colour_operations.apply_table(mean + factor * (LEVELS - mean), pixels)


def _solarize_add(pixels: Pixels, amount: float) -> Pixels:
    return colour_operations.apply_table(np.where(LEVELS < 128, LEVELS + amount, LEVELS), pixels)


def _blur(pixels: Pixels, radius: float) -> Pixels:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.asarray(image.filter(ImageFilter.GaussianBlur(radius))).reshape(pixels.shape)


_RECOLOURINGS: dict[str, Callable[[Pixels, float], Pixels]] = {
    "AutoContrast": lambda pixels, _: colour_operations.autocontrast(pixels),
    "Equalize": lambda pixels, _: colour_operations.equalize(pixels),
    "Invert": lambda pixels, _: colour_operations.invert(pixels),
    "Posterize": colour_operations.posterize,
    "Solarize": colour_operations.solarize,
    "SolarizeAdd": _solarize_add,
    "Color": _color,
    "Desaturate": _color,
    "Contrast": _contrast,
    "Brightness": colour_operations.brightness,
    "Sharpness": colour_operations.sharpness,
    "GaussianBlur": _blur,
}


def _amount_of(name: str, strength: float, sign: int) -> float:
    """Return the argument of a colour operation. `strength` is the level divided by 10."""
    bits, threshold = int(strength * 4), min(256, int(strength * 256))
    particular = {
        "Posterize": min(8, bits),
        "PosterizeIncreasing": max(0, 4 - bits),
        "Solarize": threshold,
        "SolarizeIncreasing": 256 - threshold,
        "SolarizeAdd": min(128, int(strength * 110)),
        "Desaturate": max(0, 0.5 - strength / 2),
        "GaussianBlur": min(2, 0.1 + strength * 1.9),
    }
    factor = max(0.1, 1 + sign * strength * 0.9) if name in INCREASING else 0.1 + strength * 1.8
    return particular.get(name, factor)


def _matrix_of(name: str, strength: float, height: int, width: int) -> warps.Matrix:
    if name == "Rotate":
        return warps.about_centre(warps.rotation(30 * strength), height, width)
    # timm passes these to Pillow, whose matrices map destination to source, so the signs flip.
    if name == "TranslateXRel":
        return warps.translation(-0.45 * strength * width, 0)
    if name == "TranslateYRel":
        return warps.translation(0, -0.45 * strength * height)
    shear = np.eye(3)
    shear[(0, 1) if name == "ShearX" else (1, 0)] = -0.3 * strength
    return warps.about_centre(shear, 0, 0)


def operation_of(
    name: str, level: float, sign: int, interpolation: str, height: int, width: int
) -> Operation:
    """Return timm's operation of this name and level, for a picture of this size.

    `sign` is 1 or -1, and gives the direction of those operations that have one.
    """
    if name in MOTIONS:
        return Motion(_matrix_of(name, sign * level / 10, height, width), interpolation)
    change = _RECOLOURINGS[name.removesuffix("Increasing")]
    amount = _amount_of(name, level / 10, sign)
    return lambda pixels: change(pixels, amount)


def _level(config: TimmConfig, radius: float, angle: float) -> float:
    """Return a random level around the configured magnitude, given two uniform draws."""
    if config.deviation > 100:
        level = config.magnitude * radius
    else:
        level = config.magnitude + config.deviation * one_normal(radius, angle)
    return max(0, min(level, config.max_magnitude))


def _pick(weights: dict[str, float], draw: float) -> str:
    *ends, total = itertools.accumulate(weights.values())
    return list(weights)[bisect.bisect_right(ends, draw * total)]


@implements(T.TimmRandAugment, values=Values.KEPT)
def timm_rand_augment(spec: T.TimmRandAugment, before: Stage) -> Step:
    """Plan TimmRandAugment, which picks one operation for each layer and may then skip it."""
    config = parse_config(spec.config)
    methods = ("bilinear", "bicubic") if spec.interpolation == "random" else (spec.interpolation,)
    draws_once = is_weighted(config.operations)

    def choose(draws: Sequence[float], height: int, width: int) -> Iterator[Operation]:
        weights = dict(WEIGHTS[config.operations])
        for start in range(0, len(draws), _DRAWS_PER_LAYER):
            choice, chance, radius, angle, direction, method, *_ = draws[start:]
            name = _pick(weights, choice)
            if draws_once:  # timm draws from weighted lists without replacement.
                del weights[name]
            if chance < config.probability:
                level, sign = _level(config, radius, angle), -1 if direction < 0.5 else 1
                interpolation = methods[int(method * len(methods))]
                yield operation_of(name, level, sign, interpolation, height, width)

    return Operator(before, methods, spec.fill).step(choose, _DRAWS_PER_LAYER * config.layers)
