"""Reading torchvision's own transforms, v1 or v2, as batchwire's. It imports neither it nor torch.

The input is taken for a Pillow image, as torchvision's datasets give. A pipeline that needs tensors
and makes none is taken to get uint8 ones, as from `decode_image`.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchwire import transforms as T
from batchwire.transforms._base import Transform

# These have torchvision's arguments under its own names. The first group takes uint8 pixels.
_ON_PIXELS = {
    *("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "Pad", "RandomRotation"),
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomAffine", "RandomPerspective"),
    *("ColorJitter", "Grayscale", "RandomGrayscale", "GaussianBlur", "RandomPhotometricDistort"),
    *("RandomInvert", "RandomEqualize", "RandomAutocontrast", "RandomSolarize", "RandomPosterize"),
    *("RandomAdjustSharpness", "RandAugment", "TrivialAugmentWide", "AutoAugment", "AugMix"),
    *("ScaleJitter", "RandomShortestSize", "RandomZoomOut", "RandomIoUCrop"),
    *("SanitizeBoundingBoxes", "ClampBoundingBoxes", "ConvertBoundingBoxFormat", "RGB"),
}
_ON_TENSORS = {"Normalize", "RandomErasing", "MixUp", "CutMix"}
_TO_BYTES = ("PILToTensor", "ToImage")
_NO_CHANGE = ("Identity", "ToPureTensor")
_OURS_ALONE = ("relative", "inplace")
_STORED_AS = {"sampler_options": "options"}


def _is_theirs(step: Any) -> bool:
    """Not a subclass, which may do anything."""
    kind = type(step)
    is_sequence = kind.__module__ == "torch.nn.modules.container" and kind.__name__ == "Sequential"
    return kind.__module__.startswith("torchvision.transforms.") or is_sequence


def _is_related(step: Any) -> bool:
    return any(
        kind.__module__.startswith(("torchvision.", "torch.")) for kind in type(step).__mro__
    )


def _refusal(step: Any, cause: str = "has no counterpart in batchwire") -> TypeError:
    return TypeError(
        f"transforms: {type(step).__name__} {cause}. To run it as your own code, call it in a "
        "function of a sample that is marked with @batchwire_server.transform, serve with "
        'batchwire_server.start(...) or the key `modules`, and put T.Custom("its name") here.'
    )


def _flattened(steps: Any) -> Iterator[Any]:
    if isinstance(steps, list | tuple) or type(steps).__name__ == "ModuleList":
        for step in steps:
            yield from _flattened(step)
    elif _is_theirs(steps) and type(steps).__name__ in ("Compose", "Sequential"):
        yield from _flattened(getattr(steps, "transforms", None) or list(steps))
    else:
        yield steps


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return str(value.value).lower()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _arguments(step: Any, kind: type[Transform]) -> dict[str, Any]:
    arguments = {}
    for field in dataclasses.fields(kind):
        if field.name not in _OURS_ALONE:
            if not hasattr(step, stored := _STORED_AS.get(field.name, field.name)):
                raise _refusal(step, f"of this torchvision does not say its {field.name}")
            arguments[field.name] = _plain(getattr(step, stored))
    is_v2 = ".v2." in type(step).__module__
    if is_v2 and kind is T.RandomCrop and arguments["padding"]:
        left, right, top, bottom = arguments["padding"]
        arguments["padding"] = [left, top, right, bottom]
    if is_v2 and kind is T.RandomErasing and arguments["value"] is None:
        arguments["value"] = "random"
    if isinstance(arguments.get("fill"), dict):
        raise _refusal(step, "has a fill for each type; give one, and masks get `mask_fill`")
    if "fill" in arguments and arguments["fill"] is None:
        arguments["fill"] = 0
    return arguments


class _Reader:
    """Goes through a pipeline, and knows what torchvision would have at each step.

    Conversions are put off for as long as can be, so that the server works on uint8 pixels with
    their channels last, and sends those.
    """

    def __init__(self, is_tensor: bool) -> None:
        self.steps: list[Transform] = []
        self.is_tensor, self._is_float = is_tensor, False
        self._owed_scale: float | None = None  # of a conversion to floats that is put off

    def read(self, step: Any) -> None:
        name = type(step).__name__
        if not _is_theirs(step):
            self._pay()
            self.steps.append(_ours(step))
        elif name in _TO_BYTES:
            self.is_tensor = True
        elif name == "ToTensor":
            self._to_float(1 / 255)
        elif name in ("ToDtype", "ConvertImageDtype"):
            self._to_dtype(step)
        elif name not in _NO_CHANGE:
            if name == "Normalize" and self._owed_scale == 1 / 255 and _fits_unit_range(step):
                self._owed_scale = None  # batchwire's scales uint8 itself
            elif _needs_tensor(step):
                self._pay()
            self.steps.append(self._converted(step))

    def finish(self) -> list[Transform]:
        self._pay()
        has_layout = T.ChannelsFirst() in self.steps
        return self.steps + ([T.ChannelsFirst()] if self.is_tensor and not has_layout else [])

    def _pay(self) -> None:
        if self._owed_scale is not None:
            self.steps.append(T.ToFloat(self._owed_scale))
            self._owed_scale = None

    def _to_float(self, scale: float) -> None:
        if not self._is_float:
            self._owed_scale = scale
        self.is_tensor = self._is_float = True

    def _to_dtype(self, step: Any) -> None:
        dtype = str(step.dtype)
        if not self.is_tensor:
            raise _refusal(step, "does nothing to a Pillow image; put ToImage() before it")
        if dtype == "torch.float32":
            self._to_float(1 / 255 if getattr(step, "scale", True) else 1)
        elif dtype != "torch.uint8" or self._is_float:
            raise _refusal(step, "is served only from uint8 to torch.float32")

    def _converted(self, step: Any) -> Transform:
        name = type(step).__name__
        if not _is_theirs(step):
            return _ours(step)
        if name in ("Compose", "Sequential"):
            return T.RandomApply(list(map(self._converted, _flattened(step))), p=1)
        if name == "RandomApply":
            return T.RandomApply(list(map(self._converted, _flattened(step.transforms))), step.p)
        if name == "RandomChoice":
            return T.RandomChoice(list(map(self._converted, step.transforms)), step.p)
        if name not in _ON_PIXELS | _ON_TENSORS:
            raise _refusal(step)
        if name == "Normalize" and not self._is_float:
            raise _refusal(step, "needs floats; put ToTensor() or ToDtype(...) before it")
        arguments = _arguments(step, kind := Transform.by_name[name])
        self._fit_to_input(step, arguments)
        return kind(**arguments)

    def _fit_to_input(self, step: Any, arguments: dict[str, Any]) -> None:
        if "antialias" in arguments:
            if not self.is_tensor:  # Pillow always does
                arguments["antialias"] = True
            elif not arguments["antialias"]:
                raise _refusal(step, "is served only with antialias=True")
            elif arguments["interpolation"] == "nearest":
                raise _refusal(step, "on tensors is served with NEAREST_EXACT, not NEAREST")
        for level, rounded in (("fill", np.round), ("threshold", np.ceil)):
            if level in arguments and self._owed_scale:  # it will be given pixels, not floats
                levels = np.divide(arguments[level], self._owed_scale).round(3)
                arguments[level] = rounded(levels).tolist()


def _ours(step: Any) -> Transform:
    if isinstance(step, Transform | type) or not callable(step):
        return step  # type: ignore[no-any-return]  # the Loader checks it
    raise _refusal(step)


def _fits_unit_range(normalize: Any) -> bool:
    return bool(max(np.abs(_plain(each)).max() for each in (normalize.mean, normalize.std)) <= 1)


def _needs_tensor(step: Any) -> bool:
    if not _is_theirs(step):
        return False
    inner = getattr(step, "transforms", ())
    return type(step).__name__ in _ON_TENSORS or any(map(_needs_tensor, inner))


def from_torchvision(transforms: Any) -> tuple[Sequence[Transform], bool]:
    """The steps, and whether torchvision would give tensors. Other pipelines stay as they are."""
    steps = list(_flattened(transforms))
    names = [type(step).__name__ for step in steps if _is_theirs(step)]
    if not any(map(_is_related, [transforms, *steps])):
        return transforms, False
    converts = not {"ToTensor", *_TO_BYTES}.isdisjoint(names)
    wants_tensors = any(map(_needs_tensor, steps)) or not {
        "ToDtype",
        "ConvertImageDtype",
    }.isdisjoint(names)
    reader = _Reader(is_tensor=wants_tensors and not converts)
    for step in steps:
        reader.read(step)
    return reader.finish(), reader.is_tensor
