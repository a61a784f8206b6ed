"""Samples that come as named Python values: making arrays of them, and holding them to a schema."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
from PIL import Image

from batchwire._core.fields import DTYPE_NAMES, Field, Schema
from batchwire_server.core.arrays import Samples
from batchwire_server.errors import BadSample
from batchwire_server.sources.evidence import Seen, picture_seen, seen_in

Sample = dict[str, Any]
"""One sample's values: arrays and strings."""

PROBES = 8


class RawBytes(np.ndarray[Any, Any]):
    """A bytes object as uint8. Nothing says that these are intensities."""


class Picture(np.ndarray[Any, Any]):
    """A Pillow image's values as it stores them: a palette's indices, not its colours."""

    image: Image.Image

    def as_image(self) -> Any:
        """(H, W, C)."""
        is_coded = self.image.mode in ("P", "CMYK", "YCbCr")
        pixels = np.asarray(self.image.convert("RGB") if is_coded else self)
        return pixels.reshape(*pixels.shape[:2], -1)


def probe_indices(samples: int) -> list[int]:
    return sorted({number * samples // PROBES for number in range(PROBES)})


def plain_sample(values: Mapping[Any, Any], prefix: str = "") -> Sample:
    """Tensors, Pillow images and numbers become arrays; a dict inside gives `outer.inner`."""
    sample: Sample = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            made = plain_sample(value, f"{name}.")
        else:
            made = {name: value if isinstance(value, str) else _array(name, value)}
        if twice := made.keys() & sample.keys():
            raise BadSample(f"two of its values would both be {min(twice)!r}")
        sample |= made
    return sample


def _array(name: str, value: Any) -> Any:
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8).view(RawBytes)
    if isinstance(value, Image.Image):
        picture = np.asarray(value).view(Picture)
        picture.image = value
        return picture
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as error:
        raise BadSample(f"{name!r} is not a regular array: {error}") from None
    if array.dtype.name not in DTYPE_NAMES.values() or array.dtype.kind == "U":
        raise BadSample(f"{name!r} must be numbers, an image or one string, not {value!r:.80}")
    return array


def observe(samples: Sequence[Sample]) -> dict[str, Seen]:
    """Every field that any of the samples has."""
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: _observe([sample.get(name) for sample in samples]) for name in names}


def _observe(values: Sequence[Any]) -> Seen:
    if not any(isinstance(value, Picture) for value in values):
        is_raw = any(isinstance(value, RawBytes) for value in values)
        return seen_in(values, "bytes" if is_raw else "array")
    images = [value.as_image() if isinstance(value, Picture) else value for value in values]
    stored = seen_in(values, "picture")
    return cast(Seen, picture_seen(stored, seen_in(images, "picture"), stored))


def conform(sample: Sample, schema: Schema, wanted: Collection[str] | None = None) -> Samples:
    """The wanted fields as a group of one. Raises BadSample where it is unlike the first few."""
    wanted = schema if wanted is None else wanted
    if len(wanted) == len(schema) and (unseen := sample.keys() - schema.keys()):
        raise BadSample(
            f"it has {min(unseen)!r}, unlike the first samples. Give every sample the same fields."
        )
    group: Samples = {}
    for name in wanted:
        if name not in sample:
            raise BadSample(f"it has no {name!r}, unlike the first samples")
        group[name] = conformed(name, sample[name], schema[name], may_round=True)
    return group


def conformed(name: str, value: Any, field: Field, may_round: bool = False) -> Any:
    """`may_round` lets floats lose digits, as code often widens them by accident."""
    if isinstance(value, str) != (field.dtype == "str"):
        raise BadSample(f"{name!r} should be {field}, but is {value!r:.80}")
    if isinstance(value, str):
        return [value]
    if isinstance(value, Picture) and len(field.shape) == 3:
        value = value.as_image()
    value = np.asarray(value)
    if not value.size and not _fits(value, field) and None in field.shape:  # [] for no boxes
        value = value.reshape([length or 0 for length in field.shape])
    converted = value if value.dtype == field.dtype else _converted(value, field.dtype, may_round)
    if converted is None or not _fits(value, field):
        raise BadSample(f"{name!r} should be {field}, but is {value.dtype} {value.shape}")
    return converted[None]


def _fits(value: Any, field: Field) -> bool:
    return len(field.shape) == value.ndim and all(
        expected in (None, length)
        for expected, length in zip(field.shape, value.shape, strict=True)
    )


def _converted(value: Any, dtype: str, may_round: bool) -> Any:
    """None if that would change it."""
    with warnings.catch_warnings(action="ignore"):  # about the losses that are looked for here
        converted = value.astype(dtype)
        if may_round and value.dtype.kind == converted.dtype.kind == "f":
            kept = np.isfinite(converted) == np.isfinite(value)
        else:
            is_same = (converted == value) & (converted.astype(value.dtype) == value)
            kept = is_same | (np.isnan(value) & np.isnan(converted))
    return converted if kept.all() else None
