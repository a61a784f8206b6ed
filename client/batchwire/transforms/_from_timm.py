"""Converting the objects that timm's `create_transform` puts in a pipeline.

`batchwire/_from_torchvision.py` calls this for them. As there, a setting is either honoured or
refused by name, and timm itself is never imported.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchwire import transforms as T
from batchwire.transforms._base import Transform
from batchwire.transforms._geometry import interpolation_name
from batchwire.transforms._timm_config import WEIGHTS, is_weighted
from batchwire.transforms._torchvision_arguments import plain, refusal

TO_TENSOR = {"MaybeToTensor": "ToTensor", "MaybePILToTensor": "PILToTensor"}
"""timm's steps that leave a tensor as it is, and torchvision's steps for a Pillow image."""
_SECTIONS = {
    "plain": "inc0",
    "increasing": "inc1",
    "3a": "t3a",
    "3aw": "t3aw",
    "weights": "tweights",
}
_TRANSLATION = 0.45


def is_timm_step(step: Any) -> bool:
    """Return True for timm's own classes, but not for subclasses, which may do anything."""
    return type(step).__module__.startswith("timm.data.")


def from_timm(step: Any) -> Transform:
    """Return batchwire's equivalent of one of timm's steps. Raises TypeError if it has none."""
    convert = {
        "RandomResizedCropAndInterpolation": _resized_crop,
        "RandAugment": _rand_augment,
        "RandomErasing": _erasing,
    }.get(type(step).__name__)
    if not convert:
        raise refusal(step)
    try:
        return convert(step)
    except AttributeError as error:
        raise refusal(step, f"does not expose its {error.name} in this version of timm") from None


def _interpolation(step: Any, given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return interpolation_name(plain(given))
    if [interpolation_name(each) for each in plain(given)] != ["bilinear", "bicubic"]:
        raise refusal(step, "is served with one interpolation, or a choice of bilinear and bicubic")
    return "random"


def _resized_crop(step: Any) -> Transform:
    interpolation = _interpolation(step, step.interpolation)
    return T.RandomResizedCrop(step.size, step.scale, step.ratio, interpolation)


def _erasing(step: Any) -> Transform:
    if step.rand_color or (step.min_count, step.max_count) != (1, 1):
        raise refusal(step, 'is served with the mode "pixel" or "const", and one rectangle')
    ratio = [round(math.exp(each), 12) for each in step.log_aspect_ratio]
    scale = step.min_area, step.max_area
    return T.RandomErasing(step.probability, scale, ratio, "random" if step.per_pixel else 0)


def _list_of(step: Any) -> str:
    """Return the name of the list that has the step's operations, with the same probabilities."""
    names, given = [op.name for op in step.ops], step.choice_weights
    for list_name, weights in WEIGHTS.items():
        if sorted(names) != sorted(weights):
            continue
        shares = np.array([weights[name] for name in names]) / sum(weights.values())
        is_alike = given is not None and np.allclose(given, shares)
        if is_alike if is_weighted(list_name) else given is None:
            return list_name
    raise refusal(step, "is served only with timm's own lists of operations")


def _rand_augment(step: Any) -> Transform:
    def settings(op: Any) -> tuple[Any, ...]:
        shift = op.hparams.get("translate_pct", _TRANSLATION)
        return op.magnitude, op.magnitude_std, op.magnitude_max, op.prob, op.kwargs, shift

    def decimal(number: float) -> str:
        return np.format_float_positional(float(number), trim="-")

    section = _SECTIONS[_list_of(step)]
    magnitude, deviation, most, chance, warping, shift = shared = settings(step.ops[0])
    if any(settings(op) != shared for op in step.ops):
        raise refusal(step, "is served only if all of its operations have the same settings")
    if shift != _TRANSLATION or magnitude % 1 or (most or 0) % 1 or 100 < deviation < math.inf:
        raise refusal(step, "is served only with the settings that a string can give")
    config = (
        f"rand-m{magnitude:.0f}-mstd{decimal(min(deviation, 101))}-mmax{most or 10:.0f}"
        f"-n{step.num_layers}-p{decimal(chance)}-{section}"
    )
    return T.TimmRandAugment(
        config, _interpolation(step, warping["resample"]), warping["fillcolor"]
    )
