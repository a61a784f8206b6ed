"""Reading the arguments of a torchvision transform, to create its batchwire counterpart.

`batchwire/_from_torchvision.py` calls this for each object in a torchvision pipeline. Every
argument is either honoured or rejected with an error that names it; none is silently ignored.
torchvision itself is never imported, so its types are compared by name.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from batchwire import transforms as T
from batchwire.transforms._base import Transform
from batchwire.transforms._geometry import interpolation_name
from batchwire.transforms._origin import Origin

PILLOW, IMAGE, TENSOR = "PIL.Image.Image", "tv_tensors.Image", "torch.Tensor"
"""The types in which torchvision may hold a picture."""
VIDEO, MASK = "tv_tensors.Video", "tv_tensors.Mask"

# torchvision's classes lack these arguments of batchwire's.
_BATCHWIRE_ONLY = ("relative", "label_smoothing")
# torchvision stores these arguments in attributes of another name.
_STORED_AS = {"sampler_options": "options", "labels_getter": "_labels_getter"}
# batchwire's classes lack these arguments of torchvision's, so they are checked separately.
_TORCHVISION_ONLY = {
    "ClampBoundingBoxes": ("clamping_mode",),
    **dict.fromkeys(("SanitizeBoundingBoxes", "MixUp", "CutMix"), ("labels_getter",)),
}
_WARPS = (T.RandomRotation, T.RandomAffine, T.RandomPerspective, T.ElasticTransform)
POLICIES = (T.RandAugment, T.TrivialAugmentWide, T.AutoAugment, T.AugMix)
_METHODS = ("forward", "transform", "make_params", "get_params")


def refusal(step: Any, cause: str = "has no counterpart in batchwire") -> TypeError:
    """Return the error for an unsupported torchvision object. `cause` follows its class's name."""
    return TypeError(
        f"transforms: {type(step).__name__} {cause}. To run it as your own code, call it in a "
        "function of a sample that is marked with @batchwire_server.transform, serve with "
        'batchwire_server.start(...) or the key `modules`, and put T.Custom("its name") here.'
    )


def plain(value: Any) -> Any:
    """Convert the enums, tuples, arrays and tensors in a value to plain Python values."""
    if isinstance(value, enum.Enum):
        return value.value.lower() if isinstance(value.value, str) else value.value
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def check_nothing_else(step: Any, known: Collection[str] = ()) -> None:
    """Raise TypeError if the object's behaviour depends on more than its class and `known`.

    `known` lists the arguments that the caller handles. All others must have their defaults.
    """
    own = vars(step)
    has_hooks = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    if has_hooks or not own.keys().isdisjoint(_METHODS):
        raise refusal(step, "has a hook or a replaced method")
    for name, parameter in inspect.signature(type(step)).parameters.items():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        # A later torchvision may add an argument. With its default, the class behaves as before.
        if (
            is_named
            and name not in known
            and plain(_stored(step, name)) != plain(parameter.default)
        ):
            raise refusal(step, f"is served only with the default {name}")


def _stored(step: Any, name: str) -> Any:
    if not hasattr(step, stored := _STORED_AS.get(name, name)):
        raise refusal(step, f"does not expose its {name} in this version of torchvision")
    return getattr(step, stored)


def _type_name(key: Any) -> str:
    module = getattr(key, "__module__", "")
    if not isinstance(key, type):
        return str(key)
    return f"{'tv_tensors' if '.tv_tensors' in module else module}.{key.__name__}"


def by_type(step: Any, name: str, held_as: Collection[str]) -> tuple[Any, dict[str, Any]]:
    """Split an argument that is a dict keyed by type into the images' value and the rest.

    `held_as` lists the types that the images may have at this step. Raises TypeError unless the
    dict has one value for all images.
    """
    entries = {_type_name(key): plain(value) for key, value in getattr(step, name).items()}
    given = {key: entries.pop(key) for key in (PILLOW, IMAGE, TENSOR, VIDEO) if key in entries}
    values = list(given.values()) or ([entries["others"]] if "others" in entries else [])
    is_reached = not given or not given.keys().isdisjoint(held_as)
    if not values or not is_reached or any(value != values[0] for value in values):
        raise refusal(
            step, f"needs one {name} for all images, which are {' or '.join(held_as)} at this step"
        )
    return values[0], entries


def read_arguments(
    step: Any, kind: type[Transform], held_as: Collection[str]
) -> tuple[dict[str, Any], Origin]:
    """Return the arguments for the batchwire class `kind`, and an Origin for what it cannot take.

    `held_as` lists the types that the images may have at this step of the torchvision pipeline.
    """
    names = [name for name in kind.parameters() if name not in _BATCHWIRE_ONLY]
    check_nothing_else(step, (*names, *_TORCHVISION_ONLY.get(kind.__name__, ())))
    arguments = {name: plain(_stored(step, name)) for name in names}
    is_v2, mask_fill = ".v2." in type(step).__module__, None
    if is_v2 and kind is T.RandomCrop and arguments["padding"]:
        left, right, top, bottom = arguments["padding"]
        arguments["padding"] = [left, top, right, bottom]
    if is_v2 and kind is T.RandomErasing and arguments["value"] is None:
        arguments["value"] = "random"
    if "interpolation" in arguments:
        arguments["interpolation"] = interpolation_name(arguments["interpolation"])
    if isinstance(arguments.get("fill"), Mapping):
        arguments["fill"], others = by_type(step, "fill", held_as)
        mask_fill = _mask_fill(step, others)
    if PILLOW not in held_as:
        _check_on_tensors(step, kind, arguments)
    if "antialias" in arguments:  # Pillow always antialiases, and nearest-exact ignores it.
        arguments["antialias"] = True
    if "fill" in arguments and arguments["fill"] is None:
        arguments["fill"] = 0
    if arguments.get("expand") and arguments["center"] is not None:
        raise refusal(step, "is served with expand=True or with a center, but not with both")
    # "soft" and "hard" differ only for rotated boxes.
    if getattr(step, "clamping_mode", "auto") not in ("auto", "soft", "hard"):
        raise refusal(step, f"does not clamp with clamping_mode={step.clamping_mode!r}; remove it")
    return arguments, Origin(mask_fill=mask_fill, labels=_labels(step, kind))


def _mask_fill(step: Any, entries: Mapping[str, Any]) -> int | None:
    """Return the fill for masks from the entries of a `fill` dict, or None if it has none."""
    fill = entries.get(MASK, entries.get("others", ()))
    if MASK not in entries and isinstance(fill, list | tuple):
        return None  # With such a fill, torchvision accepts no masks.
    if not isinstance(fill, int | float | None) or (fill or 0) % 1:
        raise refusal(step, "needs one whole number as the fill for masks")
    return int(fill or 0)


def _check_on_tensors(step: Any, kind: type[Transform], arguments: Mapping[str, Any]) -> None:
    """Reject arguments for which torchvision's result on tensors differs from batchwire's."""
    method = arguments.get("interpolation")
    if "antialias" in arguments:
        if method == "nearest":
            raise refusal(step, "on tensors is served with NEAREST_EXACT, not NEAREST")
        if not arguments["antialias"] and method != "nearest-exact":
            raise refusal(step, "is served only with antialias=True")
    if method == "bilinear" and kind in (*_WARPS, *POLICIES):
        # On tensors, torchvision shades the picture's edge differently for these two fills.
        fill = arguments["fill"]
        is_zero = fill is not None and not any(fill if isinstance(fill, list) else [fill])
        if fill is None if kind in _WARPS else is_zero:
            default = 0 if kind in _WARPS else None
            raise refusal(step, f"with BILINEAR on tensors needs fill={default}, not fill={fill}")


class _Picked:
    """A fake sample that records which of its parts a `labels_getter` picks."""

    __iter__ = None

    def __init__(self, path: tuple[Any, ...] = ()) -> None:
        self.path = path

    def __getitem__(self, key: Any) -> _Picked:
        return _Picked((*self.path, key))

    def __bool__(self) -> bool:
        raise TypeError("the getter depends on the data")

    def __eq__(self, other: object) -> bool:
        return bool(self)


def _labels(step: Any, kind: type[Transform]) -> tuple[str, ...]:
    """Return the last key of each field that the step's `labels_getter` picks.

    The server checks these against the real fields. The getter itself cannot be sent there, so it
    is called here on a fake sample.
    """
    if "labels_getter" not in _TORCHVISION_ONLY.get(kind.__name__, ()):
        return ()
    getter = _stored(step, "labels_getter")
    if getattr(getter, "__name__", "") == "_find_labels_default_heuristic":
        return ()
    try:
        picked = getter(_Picked())
    except Exception:
        picked = None
    parts = picked if isinstance(picked, list | tuple) else [picked]
    paths = [part.path if isinstance(part, _Picked) else () for part in parts]
    if kind is not T.SanitizeBoundingBoxes:
        if paths in ([("label",)], [(1,)], [(1, "label")]):
            return ()
        raise refusal(
            step,
            "mixes only the field 'label', so its labels_getter must be the default, or pick "
            "batch['label'] or batch[1]",
        )
    if paths and all(path and isinstance(path[-1], str) for path in paths):
        return tuple(path[-1] for path in paths)
    raise refusal(
        step,
        "drops an object from all of its fields, so its labels_getter must be the default, or only "
        "pick such fields by name",
    )
