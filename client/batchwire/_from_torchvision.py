"""Convert a pipeline of torchvision's transforms, v1 or v2, and timm's into batchwire's.

The Loader calls `from_torchvision` on its `transforms` argument. Steps are recognised by the names
of their classes, so this module imports neither torchvision nor torch.

The pipeline's input is assumed to be a Pillow image, as torchvision's datasets return. If the
pipeline needs tensors but has no step that makes them, its input is assumed to be a tensor, as
`decode_image` returns. The data's dtype is not known in the client. So each step's `Origin` records
the dtype conversions that came before the step, and the server adapts them to the data.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchwire import transforms as T
from batchwire.transforms._base import Transform
from batchwire.transforms._containers import origin_only_step, walk
from batchwire.transforms._from_timm import TO_TENSOR, from_timm, is_timm_step
from batchwire.transforms._origin import Origin
from batchwire.transforms._torchvision_arguments import (
    IMAGE,
    MASK,
    PILLOW,
    POLICIES,
    TENSOR,
    VIDEO,
    by_type,
    check_nothing_else,
    plain,
    read_arguments,
    refusal,
)

# batchwire has transforms with these names, and they take torchvision's arguments. Those in the
# first set keep the dtype, and those in the second need tensors.
_ON_PIXELS = {
    *("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "Pad", "RandomRotation"),
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomAffine", "RandomPerspective"),
    *("ColorJitter", "Grayscale", "RandomGrayscale", "GaussianBlur", "RandomPhotometricDistort"),
    *("RandomInvert", "RandomEqualize", "RandomAutocontrast", "RandomSolarize", "RandomPosterize"),
    *("RandomAdjustSharpness", "RandAugment", "TrivialAugmentWide", "AutoAugment", "AugMix"),
    *("ScaleJitter", "RandomShortestSize", "RandomZoomOut", "RandomIoUCrop"),
    *("SanitizeBoundingBoxes", "ClampBoundingBoxes", "ConvertBoundingBoxFormat", "RGB"),
    *("RandomResize", "ElasticTransform", "JPEG", "FiveCrop", "TenCrop"),
}
_ON_TENSORS = {"Normalize", "RandomErasing", "MixUp", "CutMix", "GaussianNoise"}
_TO_BYTES = ("PILToTensor", "ToImage")
_NO_CHANGE = ("Identity", "ToPureTensor")
_TO_DTYPE = ("ToDtype", "ConvertImageDtype")
_CHOICES = ("RandomApply", "RandomChoice")


def _is_torchvision_step(step: Any) -> bool:
    """Return True for torchvision's own classes, but not for subclasses, which may do anything."""
    kind = type(step)
    is_sequence = kind.__module__ == "torch.nn.modules.container" and kind.__name__ == "Sequential"
    return kind.__module__.startswith("torchvision.transforms.") or is_sequence


def _is_from_torch(step: Any) -> bool:
    """Return True if the step's class is, or inherits from, a class of torch or torchvision."""
    return any(
        kind.__module__.startswith(("torchvision.", "torch.")) for kind in type(step).__mro__
    )


def _flattened(steps: Any) -> Iterator[Any]:
    if isinstance(steps, list | tuple) or type(steps).__name__ == "ModuleList":
        for step in steps:
            yield from _flattened(step)
    elif _is_torchvision_step(steps) and type(steps).__name__ in ("Compose", "Sequential"):
        check_nothing_else(steps, ["transforms"])
        yield from _flattened(steps.transforms if hasattr(steps, "transforms") else list(steps))
    else:
        yield steps


class _Reader:
    """Converts a pipeline step by step, and tracks which type torchvision would hold at each step.

    The conversion of uint8 pixels to floats is deferred for as long as possible, so that the server
    works on uint8 pixels with their channels last, and sends them in that form. Other dtypes are
    converted at the place that the pipeline specifies.
    """

    def __init__(self, is_tensor: bool) -> None:
        self.steps: list[Transform] = []
        self._held_as = (TENSOR, IMAGE, VIDEO) if is_tensor else (PILLOW,)
        self._is_float = False
        # This is the scale of a deferred conversion from uint8 to floats, if there is one.
        self._deferred_scale: float | None = None
        # These two record conversions for the origin of the next step.
        self._casts: tuple[str, ...] = ()
        self._int64_masks = False

    @property
    def is_tensor(self) -> bool:
        return PILLOW not in self._held_as

    def read(self, step: Any) -> None:
        """Convert the pipeline's next step."""
        name = type(step).__name__
        if is_timm_step(step) and name in TO_TENSOR:
            if not self.is_tensor:
                self._change_type(step, TO_TENSOR[name])
        elif not _is_torchvision_step(step):
            self._add_deferred_conversion()
            self._add(_as_batchwire_step(step))
        elif name in (*_TO_BYTES, *_NO_CHANGE, "ToTensor"):
            check_nothing_else(step)
            self._change_type(step, name)
        elif name in _TO_DTYPE:
            check_nothing_else(step, ["dtype", "scale"])
            self._to_dtype(step)
        elif name == "Normalize" and self._deferred_scale == 1 / 255 and _fits_unit_range(step):
            self._add(self._converted(step))
            self._deferred_scale = None  # batchwire's Normalize scales uint8 pixels itself.
        else:
            if _needs_tensor(step) or _depends_on_dtype(step):
                self._add_deferred_conversion()
            self._add(self._converted(step))

    def finish(self) -> list[Transform]:
        """Add any conversions that are still pending, and return all the steps."""
        self._add_deferred_conversion()
        if self.is_tensor and not any(isinstance(step, T.ChannelsFirst) for step in self.steps):
            self._add(T.ChannelsFirst())
        if self._casts or self._int64_masks:
            self._add(origin_only_step(Origin()))
        return self.steps

    def _add(self, step: Transform) -> None:
        """Append a step, and record the pending conversions in its origin."""
        if isinstance(step, Transform):  # The Loader rejects anything else later.
            origin = replace(
                step.origin,
                casts=(*self._casts, *step.origin.casts),
                postponed=self._deferred_scale is not None or step.origin.postponed,
                int64_masks=self._int64_masks or step.origin.int64_masks,
            )
            step = step.with_origin(origin)
        self.steps.append(step)
        self._casts, self._int64_masks = (), False

    def _add_deferred_conversion(self) -> None:
        """Append the deferred conversion from uint8 to floats, if there is one."""
        if self._deferred_scale is not None:
            self._add(T.ToFloat(self._deferred_scale))
            self._deferred_scale = None

    def _to_float(self, cast: str) -> None:
        self._casts += (cast,)
        if not self._is_float:
            self._deferred_scale = 1 if cast == "float32" else 1 / 255
        self._is_float = True

    def _change_type(self, step: Any, name: str) -> None:
        """Follow a step that does what torchvision's step of this name does."""
        if name == "ToImage":
            self._held_as = (IMAGE,)
        elif self.is_tensor:
            if name == "ToTensor" and not self._is_float:
                raise refusal(step, "does not scale a tensor; use ToDtype(..., scale=True)")
            if name == "ToPureTensor":
                self._held_as = (TENSOR,)
        elif name not in _NO_CHANGE:
            self._held_as = (TENSOR,)
            if name == "ToTensor":
                self._to_float("ToTensor")

    def _to_dtype(self, step: Any) -> None:
        if not self.is_tensor:
            raise refusal(step, "does nothing to a Pillow image; put ToImage() before it")
        dtype = step.dtype
        if isinstance(dtype, dict):
            dtype, others = by_type(step, "dtype", self._held_as)
            if str(others.get(MASK)) == "torch.int64":
                self._int64_masks, others[MASK] = True, None
            if any(each is not None for each in others.values()):
                raise refusal(step, 'converts only images, and masks to int64; give "others": None')
        scaled = " scaled" if getattr(step, "scale", True) else ""
        if str(dtype) == "torch.float32":
            self._to_float(f"float32{scaled}")
        elif str(dtype) == "torch.uint8" and not self._is_float:
            self._casts += (f"uint8{scaled}",)
        elif dtype is not None:
            raise refusal(step, "is served only to torch.float32, or to torch.uint8 before that")

    def _converted(self, step: Any) -> Transform:
        """Return batchwire's equivalent of one step, or raise if it has none."""
        name = type(step).__name__
        if not _is_torchvision_step(step):
            return _as_batchwire_step(step)
        if name in ("Compose", "Sequential"):
            return T.RandomApply(list(map(self._converted, _flattened(step))), p=1)
        if name == "Identity":
            check_nothing_else(step)
            return T.RandomApply((), p=1)
        if name in _CHOICES:
            check_nothing_else(step, ["transforms", "p"])
        if name == "RandomApply":
            return T.RandomApply(list(map(self._converted, _flattened(step.transforms))), step.p)
        if name == "RandomChoice":
            return T.RandomChoice(list(map(self._converted, step.transforms)), step.p)
        if name not in _ON_PIXELS | _ON_TENSORS:
            raise refusal(step)
        if name == "Normalize" and not self._is_float:
            raise refusal(step, "needs floats; put ToTensor() or ToDtype(...) before it")
        kind = Transform.by_name[name]
        arguments, origin = read_arguments(step, kind, self._held_as)
        if self._deferred_scale:  # The step will get uint8 pixels, so its levels are rescaled.
            if np.any(arguments.get("fill", 0)):
                origin = replace(origin, fill=tuple(np.ravel(arguments["fill"]).tolist()))
            for level, rounded in (("fill", np.round), ("threshold", np.ceil)):
                if level in arguments:
                    levels = np.divide(arguments[level], self._deferred_scale).round(3)
                    arguments[level] = rounded(levels).tolist()
        return kind(**arguments).with_origin(origin)


def _as_batchwire_step(step: Any) -> Transform:
    """Convert a step of timm's, and return batchwire's unchanged. Reject any other callable."""
    if is_timm_step(step):
        return from_timm(step)
    if isinstance(step, Transform | type) or not callable(step):
        return step  # type: ignore[no-any-return]  # The Loader checks the step's type.
    raise refusal(step)


def _fits_unit_range(normalize: Any) -> bool:
    return bool(max(np.abs(plain(each)).max() for each in (normalize.mean, normalize.std)) <= 1)


def _leaves(steps: Any) -> Iterator[Any]:
    """Yield the individual steps, including those inside RandomApply and RandomChoice."""
    for step in _flattened(steps):
        if _is_torchvision_step(step) and type(step).__name__ in _CHOICES:
            yield from _leaves(list(step.transforms))
        else:
            yield step


def _needs_tensor(step: Any) -> bool:
    return any(
        _is_torchvision_step(each) and type(each).__name__ in _ON_TENSORS for each in _leaves(step)
    )


def _depends_on_dtype(step: Any) -> bool:
    """Return True if the step is or holds a batchwire step whose result depends on the dtype."""

    def depends_on_units(own: Transform) -> bool:
        if isinstance(own, (*POLICIES, T.TimmRandAugment)):  # These steps accept only uint8.
            return False
        written = getattr(own, "fill", None) or getattr(own, "value", ())
        return isinstance(own, T.Custom) or any(written)

    ours = [each for each in _leaves(step) if isinstance(each, Transform)]
    return any(depends_on_units(each) for _, each in walk(ours))


def from_torchvision(transforms: Any) -> tuple[Sequence[Transform], bool]:
    """Return the converted steps, and whether torchvision's pipeline would produce tensors.

    A pipeline that contains nothing from torch, torchvision or timm is returned unchanged.
    """
    steps = list(_flattened(transforms))
    given = transforms if isinstance(transforms, list | tuple) else [transforms]
    if not any(_is_from_torch(each) or is_timm_step(each) for each in (*given, *steps)):
        return transforms, False
    names = {type(s).__name__ for s in steps if _is_torchvision_step(s) or is_timm_step(s)}
    converts = not names.isdisjoint(("ToTensor", *_TO_BYTES, *TO_TENSOR))
    wants_tensors = _needs_tensor(steps) or not names.isdisjoint(_TO_DTYPE)
    reader = _Reader(is_tensor=wants_tensors and not converts)
    for step in steps:
        reader.read(step)
    return reader.finish(), reader.is_tensor
