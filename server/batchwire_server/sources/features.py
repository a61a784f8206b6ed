"""What the formats of named values share: deciding what bytes are, and decoding them."""

import contextlib
import copy
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from batchwire._core.text import unknown_name
from batchwire_server.core.arrays import Indices, Samples
from batchwire_server.decoders.images import decode_rgb, is_image, stored_orientation
from batchwire_server.decoders.jpeg_window import Window
from batchwire_server.decoders.masks import MaskSettings, decode_mask
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.sources.base import Count, Source
from batchwire_server.sources.inference import (
    Kind,
    Sample,
    conform,
    infer_schema,
    is_mask_name,
    plain_sample,
    probe_indices,
)
from batchwire_server.storage.packed import npy_header

Role = Literal["image", "mask", "npy", "text", "bytes"]


@dataclass(frozen=True)
class FeatureSettings(MaskSettings):
    fields: tuple[str, ...] = ()
    """Which to serve; by default all."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    shapes: dict[str, tuple[Count, ...]] = field(default_factory=dict)
    """For values that are stored flat."""


def _role(name: str, values: list[bytes], settings: FeatureSettings) -> Role:
    if name in settings.shapes:
        return "bytes"
    if 2 * sum(map(is_image, values)) >= len(values):
        kind = settings.kinds.get(name, "mask" if is_mask_name(name) else "image")
        return "mask" if kind == "mask" else "image"
    if values[0].startswith(b"\x93NUMPY"):
        return "npy"
    is_text = all(
        b"\0" not in each and each.decode(errors="ignore").encode() == each for each in values
    )
    return "text" if is_text else "bytes"


def _load_npy(data: bytes) -> Any:
    shape, fortran_order, dtype, offset = npy_header(data)
    try:
        return np.frombuffer(data, dtype, offset=offset).reshape(
            shape, order="F" if fortran_order else "C"
        )
    except ValueError as error:
        raise BadSample(f"not a whole .npy array: {error}") from None


class FeatureSource(Source):
    """Call `describe` once `values` works."""

    one_at_a_time = cacheable = True
    _draft_side = 0

    @abstractmethod
    def values(self, index: int, names: Collection[str] | None) -> dict[str, Any]:
        """Bytes, strings and numbers by name: at least those named, or all."""

    def describe(self, settings: FeatureSettings, origin: object) -> None:
        self._settings, self.mask_fill = settings, settings.mask_fill
        self._sound = np.zeros(len(self), bool)  # whose image any worker has decoded before
        stored, samples, cause = [], [], "it holds no samples"
        for index in probe_indices(len(self)) if len(self) else ():
            try:
                stored.append(self.values(index, settings.fields or None))
            except BadSample as error:
                cause = f"{self.key(index)}: {error}"
        names = list(dict.fromkeys(name for each in stored for name in each))
        for name in (*settings.fields, *settings.kinds, *settings.shapes) if stored else ():
            if name not in names:
                raise SetupError(f"{origin}: {unknown_name('field', name, names)}")
        names = list(settings.fields or names)
        self._roles = {
            name: _role(name, found, settings)
            for name in names
            if (found := [each[name] for each in stored if isinstance(each.get(name), bytes)])
        }
        for values in stored:
            try:
                samples.append(self._decode(values, names, None, False))
            except BadSample as error:
                cause = str(error)
        if not samples:
            raise SetupError(f"{origin}: {cause}. The key `fields` can leave a field out.")
        with contextlib.suppress(BadSample):
            self.schema = infer_schema(samples, settings.kinds)
        if not hasattr(self, "schema"):
            raise SetupError(f"{origin}: `kinds` does not fit the fields' shapes")
        if self.classes and "label" in self.schema:
            self.schema["label"] = replace(self.schema["label"], range=(0, len(self.classes) - 1))

    def drafted(self, side: int) -> Source:
        changed = copy.copy(self)
        changed._draft_side = side
        return changed

    def _decode(
        self, values: dict[str, Any], names: Collection[str], window: Window | None, sound: bool
    ) -> Sample:
        decoded = {}
        for name in names:
            value, role = values.get(name), self._roles.get(name)
            if value is None or (role is not None) != isinstance(value, bytes):
                raise BadSample(f"its {name!r} is missing, or unlike the first samples'")
            if role == "image":
                value = decode_rgb(
                    value, self._settings.exif == "apply", window, sound, self._draft_side
                )
            elif role == "mask":
                images = (
                    values[n] for n, each in self._roles.items() if each == "image" and n in values
                )
                image = next(images, None)
                value = decode_mask(value, image and stored_orientation(image), self._settings)
            elif role == "npy":
                value = _load_npy(value)
            elif role == "text":
                value = value.decode(errors="replace")
            decoded[name] = value
        sample = plain_sample(decoded)
        for name in self._settings.shapes.keys() & sample.keys():
            if np.size(sample[name]) != np.prod(shape := self._settings.shapes[name]):
                raise BadSample(f"{name!r} has {np.size(sample[name]):,} values, not {list(shape)}")
            sample[name] = sample[name].reshape(shape)
        return sample

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        return self.read_window(indices, fields, None)

    def read_window(
        self, indices: Indices, fields: Collection[str], window: Window | None
    ) -> Samples:
        index = int(indices[0])
        images = {name for name, role in self._roles.items() if role == "image"}
        has_mask = any(self._roles.get(name) == "mask" for name in fields)
        values = self.values(index, {*fields, *images} if has_mask else fields)
        sample = self._decode(values, fields, window, self._sound[index])
        self._sound[index] |= images <= set(fields)
        return conform(sample, {name: self.schema[name] for name in fields})
