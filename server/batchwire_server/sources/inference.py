"""Working out fields from the first few samples, for data that declares none."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from PIL import Image

from batchwire._core.fields import DTYPE_NAMES, Field, Schema
from batchwire_server.core.arrays import Samples
from batchwire_server.errors import BadSample

Kind = Literal["image", "clip", "mask", "tensor", "coordinates", "plain"]
Sample = dict[str, Any]
"""One sample's values: arrays and strings."""

PROBES = 8
_COORDINATES = re.compile(
    r"(^|[._/])(b?box(es)?|(key)?points|polygons?|landmarks|masks|segmentation|[xy]m(in|ax))$"
)
_MASK = re.compile(r"(^|[._/])(mask|seg|segmentation|annotation)($|[._/])")
_CHANNELS = (1, 3, 4)


def is_mask_name(name: str) -> bool:
    return bool(_MASK.search(name))


def is_coordinates_name(name: str) -> bool:
    return bool(_COORDINATES.search(name))


def probe_indices(samples: int) -> list[int]:
    return sorted({number * samples // PROBES for number in range(PROBES)})


def plain_sample(values: Mapping[Any, Any], prefix: str = "") -> Sample:
    """Tensors, Pillow images and numbers become arrays; a dict inside gives `outer.inner`."""
    sample: Sample = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            sample |= plain_sample(value, f"{name}.")
        elif isinstance(value, str):
            sample[name] = value
        else:
            sample[name] = _array(name, value)
    return sample


def _array(name: str, value: Any) -> Any:
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, Image.Image) and not _MASK.search(name):
        pixels = np.asarray(value.convert("RGB") if value.mode in ("P", "CMYK", "YCbCr") else value)
        return pixels.reshape(*pixels.shape[:2], -1)
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as error:
        raise BadSample(f"{name!r} is not a regular array: {error}") from None
    if array.dtype.name not in DTYPE_NAMES.values() or array.dtype.kind == "U":
        raise BadSample(f"{name!r} must be numbers, an image or one string, not {value!r:.80}")
    return array


def _guess(name: str, array: Any, picture_sizes: set[tuple[int, ...]]) -> Field:
    dtype, shape = array.dtype.name, array.shape
    varying = (None,) * array.ndim
    if array.ndim == 2 and array.dtype.kind in "biu" and shape in picture_sizes:
        return Field(dtype, varying, "mask")
    if _COORDINATES.search(name) or (_MASK.search(name) and array.ndim > 1):
        is_boxes = "box" in name and array.ndim == 2  # so that no boxes are (0, 4)
        return Field(dtype, (None, shape[1]) if is_boxes else varying, "coordinates")
    if array.ndim == 3 and (dtype == "uint8" or array.dtype.kind == "f"):
        bounds = (0, 255) if dtype == "uint8" else None
        if shape[2] in _CHANNELS and (dtype == "uint8" or shape[0] not in _CHANNELS):
            return Field(dtype, (None, None, shape[2]), "image", bounds)
        if shape[0] in _CHANNELS:
            return Field(dtype, (shape[0], None, None), "image", bounds, channels_first=True)
    return Field(
        dtype,
        varying,
        "tensor" if array.ndim and "label" not in name and array.dtype.kind == "f" else "plain",
    )


def infer_schema(samples: Sequence[Sample], kinds: Mapping[str, Kind] = {}) -> Schema:
    """Lengths are never assumed to be fixed, except for an image's channels."""
    examples: Sample = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples if name in sample]
        examples[name] = next((value for value in values if np.size(value)), values[0])
        if not isinstance(values[0], str):
            dtypes = (
                value.dtype for value in values if np.size(value) and not isinstance(value, str)
            )
            examples[name] = examples[name].astype(np.result_type(examples[name], *dtypes))
    first = {n: v for n, v in samples[0].items() if not isinstance(v, str) and v.ndim == 3}
    sizes = {size for value in first.values() for size in (value.shape[:2], value.shape[1:])}
    schema = {}
    for name, value in examples.items():
        field = Field("str") if isinstance(value, str) else _guess(name, value, sizes)
        kind = kinds.get(name, field.kind)
        if kind != field.kind:
            if np.ndim(value) != {"image": 3, "clip": 4, "mask": 2}.get(kind, np.ndim(value)):
                raise BadSample(f"{name!r} has the shape {np.shape(value)}, which no {kind} has")
            last = (
                np.shape(value)[-1:] if kind in ("image", "clip") else (None,) * bool(field.shape)
            )
            field = Field(field.dtype, (None,) * (len(field.shape) - 1) + last, kind)
        schema[name] = replace(field, widens=kind == "mask" and field.dtype != "bool")
    return schema


def conform(sample: Sample, schema: Schema) -> Samples:
    """The sample as a group of one. Raises BadSample where it is unlike the first few."""
    group: Samples = {}
    for name, field in schema.items():
        if name not in sample:
            raise BadSample(f"it has no {name!r}, unlike the first samples")
        value = sample[name]
        if isinstance(value, str) != (field.dtype == "str"):
            raise BadSample(f"{name!r} should be {field}, but is {value!r:.80}")
        if isinstance(value, str):
            group[name] = [value]
            continue
        if not value.size and value.ndim != len(field.shape):  # such as [] for no boxes
            value = value.reshape([length or 0 for length in field.shape])
        converted = value.astype(field.dtype, copy=False)
        fits = len(field.shape) == value.ndim and all(
            expected in (None, length)
            for expected, length in zip(field.shape, value.shape, strict=True)
        )
        if not fits or (
            converted is not value and converted.dtype.kind != "f" and (converted != value).any()
        ):
            raise BadSample(f"{name!r} should be {field}, but is {value.dtype} {value.shape}")
        group[name] = converted[None]
    return group
