"""The base class of the sources that read containers, such as Parquet, TFRecord or tar files.

A subclass only knows how to find and unpack a sample's named values. This class infers the schema
from a few samples, decodes each value according to its kind, and keeps masks and coordinates
aligned with an image that has an EXIF orientation.
"""

import contextlib
import copy
import functools
import logging
import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from batchwire._shared.fields import Field, Geometry
from batchwire._shared.message_text import unknown_name
from batchwire_server.decoders.image.kernel_jpeg import Encoded
from batchwire_server.decoders.image.native import (
    decode_native,
    native_orientation,
    without_page_axis,
)
from batchwire_server.decoders.image.rgb import decode_rgb, stored_orientation
from batchwire_server.decoders.image.stored_values import decode_stored
from batchwire_server.decoders.masks.mask_image import align_with_image, decode_mask
from batchwire_server.errors import BadSample, MissingValue, SetupError
from batchwire_server.fields import encodings
from batchwire_server.fields.coordinates import holds_coordinates
from batchwire_server.fields.evidence import Evidence, Seen
from batchwire_server.fields.exif_coordinates import placed_on_image
from batchwire_server.fields.kind_inference import decide
from batchwire_server.fields.named_values import conformed, probe_indices
from batchwire_server.runtime.arrays import Samples, fingerprint
from batchwire_server.sources.compat import covered_container_keys, kinds_variants
from batchwire_server.sources.config_proposals import NeedsKeys
from batchwire_server.sources.containers.container_probe import Probed, Survey, probe
from batchwire_server.sources.containers.container_settings import ContainerSettings
from batchwire_server.sources.images.native_pixels import native_field
from batchwire_server.sources.images.pixel_checks import check_pixels
from batchwire_server.sources.located_source import Hints, LocatedSource
from batchwire_server.state import State
from batchwire_server.storage.containers.arrow_values import HOLDS_NULLS
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.range_reads import fetch
from batchwire_server.storage.stored_file import ByteRange, StoredFile

MAX_FIELDS = 1000
_PROBES_VERSION = 2
_DTYPES_BY_SIZE: dict[float, tuple[str, str]] = {
    2: ("uint16", "float16"),
    4: ("float32", "int32"),
    8: ("float64", "int64"),
}
"""For each size of a value in bytes, the likeliest dtype and an alternative."""

log = logging.getLogger(__name__)

Orientation = tuple[int, tuple[int, int]]
"""An image's EXIF orientation, where 1 means upright, and its stored size."""


class ContainerSource(LocatedSource):
    """A source whose samples are records of named values, with a schema that is inferred.

    A subclass implements `__len__`, `ranges` and `unpack`. Once those work, it must call
    `describe`, and then set the fingerprint, usually with `set_fingerprints`.
    """

    one_at_a_time = cacheable = True
    evidence: Evidence

    @abstractmethod
    def ranges(self, index: int, names: Collection[str]) -> Sequence[ByteRange]:
        """Return the byte ranges in which the named values of a sample are stored."""

    @abstractmethod
    def unpack(self, index: int, blobs: Sequence[bytes], names: Collection[str]) -> dict[str, Any]:
        """Extract the named values from `blobs`, which are the bytes that `ranges` asked for.

        A value is an array, a string, bytes or a list of bytes. Values that the sample lacks are
        omitted.
        """

    def values(self, index: int, names: Collection[str]) -> dict[str, Any]:
        """Fetch and unpack the named values of one sample, without decoding them."""
        return self.unpack(index, fetch(self.ranges(index, names), self.kept), names)

    def describe(
        self,
        stored: Sequence[StoredFile | FileTable],
        surveys: Mapping[str, Survey],
        settings: ContainerSettings,
        state: State,
        besides: str = "",
        read_as: Sequence[Any] = (),
    ) -> None:
        """Choose the fields, probe a few samples, and set `schema` and the related attributes.

        `stored` lists the container's files. `surveys` must cover every field that any sample has.
        The exception is the field named by `besides`, such as a video, which the caller reads
        separately. `read_as` has the stored types, if the files alone do not decide them.

        The probes are saved in the state folder. Raises SetupError if the fields cannot be served.
        """
        self.files, self._settings, self.mask_fill = stored, settings, settings.mask_fill
        self.stored_names = list(surveys)
        paths = [(each.file(0) if isinstance(each, FileTable) else each).path for each in stored]
        origin = self._origin = paths[0]
        if not (surveys or besides) or not len(self):
            raise SetupError(f"{origin}: it holds no samples that can be read")
        for name in (*settings.fields, *settings.shapes, *settings.dtypes, *settings.missing):
            if name not in surveys and not (besides and name == besides):
                raise SetupError(f"{origin}: {unknown_name('field', name, surveys)}")
        chosen = {name: surveys[name] for name in settings.fields or surveys if name in surveys}
        if not settings.fields and any(survey.count for survey in chosen.values()):
            for name in [name for name, survey in chosen.items() if not survey.count]:
                log.info("%s: no sample has a value for %r, so it is left out", origin.parent, name)
                del chosen[name]
        if len(chosen) > MAX_FIELDS:
            raise SetupError(
                f"{origin}: its samples have {len(chosen):,} different fields, such as "
                f"{', '.join(map(repr, list(chosen)[-3:]))}; the limit is {MAX_FIELDS:,}. "
                "Choose some with the key `fields`."
            )
        self.unservable = {
            name: f"only {survey.count:,} of the {len(self):,} samples have {name!r}"
            for name, survey in chosen.items()
            if 2 * survey.count < len(self) and name not in settings.missing
        }

        def compute() -> Any:
            probed = probe(self, chosen, settings)
            self._propose_dtypes(probed)
            for name in (each for each in probed.problems if probed.roles.get(each) == "picture"):
                check_pixels(self._files_of(name), settings)
            self._refuse_unreadable(probed.problems, list(chosen))
            self._adopt(probed)
            self._check_pixels(probed)
            self._check_samples([name for name in chosen if chosen[name].count >= len(self)])
            return msgspec.to_builtins(probed)

        subject = [
            paths,
            len(self),
            repr(settings),
            besides,
            *(each.name for each in self.corrections),
        ]
        stamp = [_PROBES_VERSION, *(file.stamp for file in stored), *read_as]
        found = state.remember_value("fields", subject, stamp, compute)
        self._adopt(msgspec.convert(found, Probed))
        self._check_missing_values()

    def set_fingerprints(self, *parts: Any) -> None:
        """Set the current and the accepted fingerprints from the settings and from `parts`.

        `parts` must identify the samples.
        """
        keys = covered_container_keys(self._settings)
        *fewer, own = ({**keys, "kinds": each} for each in kinds_variants(self._settings.kinds))
        if self._settings.fields:
            # The user may have added `fields` on the advice of an error, so the fingerprints
            # without that key are accepted too.
            fewer = [*({**each, "fields": ()} for each in (*fewer, own)), *fewer]
        self.fingerprint = fingerprint(*parts, own)
        self.undeclared_fingerprints = [fingerprint(*parts, each) for each in fewer]

    def _propose_dtypes(self, probed: Probed) -> None:
        """Raise NeedsKeys with a dtype for raw bytes that have 2, 4 or 8 bytes for each value."""
        settings = self._settings
        for name in probed.problems.keys() & settings.shapes.keys() - settings.dtypes.keys():
            with contextlib.suppress(BadSample):
                value = self.values(0, [name]).get(name)
                size = (
                    len(value) / math.prod(settings.shapes[name]) if isinstance(value, bytes) else 0
                )
                if size in _DTYPES_BY_SIZE:
                    likely, other = _DTYPES_BY_SIZE[size]
                    raise NeedsKeys(
                        f"{self._origin}: {name!r} has {size:.0f} bytes for each value of its "
                        f"shape. If those are {likely}, and not another type such as {other}",
                        {"dtypes": {**settings.dtypes, name: likely}},
                    )

    def _check_missing_values(self) -> None:
        """Raise SetupError if a value in the configuration key `missing` does not fit its field."""
        for name in self._settings.missing.keys() & self.schema.keys():
            try:
                if self._roles.get(name) == "picture":
                    raise BadSample("nothing can stand for a picture")
                conformed(name, self._missing_value(name), self.schema[name])
            except BadSample as error:
                raise SetupError(f"{self._origin}: missing.{name}: {error}") from None

    def without_fillers(self) -> "ContainerSource":
        plain = copy.copy(self)
        plain._settings = replace(self._settings, missing={})
        return plain

    def _missing_value(self, name: str) -> Any:
        return self._settings.missing_value(name, self.schema[name].shape, self.schema[name].dtype)

    def _refuse_unreadable(self, problems: Mapping[str, str], names: Sequence[str]) -> None:
        """Raise an error if any field has a problem. Propose keys that avoid it, if possible."""
        if problems:
            cause = f"{self._origin.parent}: {next(iter(problems.values())).rstrip('.')}"
            if readable := [name for name in names if name not in problems]:
                raise NeedsKeys(f"{cause}. To serve the other fields", {"fields": readable})
            if all(HOLDS_NULLS in each for each in problems.values()):
                missing = dict.fromkeys(problems, 0) | self._settings.missing
                raise NeedsKeys(f"{cause}. If 0 may stand for them", {"missing": missing})
            raise SetupError(cause)

    def _adopt(self, probed: Probed) -> None:
        """Infer the schema from the probes, and find the picture fields."""
        self._roles, self.encoded_recordings = probed.roles, probed.recordings
        self.evidence = Evidence(probed.seen, self._settings.kinds).with_classes(self.classes)
        try:
            self.schema = decide(self.evidence)
        except ValueError as error:
            raise SetupError(f"{self._origin}: {error}") from None
        encoded = [name for name, role in self._roles.items() if role == "picture"]
        self._pictures = [name for name in encoded if self.schema[name].traits.is_picture]
        """The fields of image files that are decoded and transformed as pictures, unlike masks."""
        main = encoded[0] if len(encoded) == 1 else "image"
        is_plain = main in self._pictures and self.schema[main].shape == (None, None, 3)
        self.main_picture = main if is_plain and self._settings.pixels != "native" else ""
        for name in self._pictures if self._settings.pixels == "native" else ():
            bounds = native_field((self.schema[name].dtype, 1, False)).range
            self.schema[name] = replace(self.schema[name], range=bounds)

    def _check_pixels(self, probed: Probed) -> None:
        """Refuse a picture field that would lose data when it is converted to 8-bit RGB.

        For another field of image files, such as a depth map, only record the error. The field then
        cannot be declared an image or a clip later.
        """
        for name in (name for name, role in probed.roles.items() if role == "picture"):
            try:
                check_pixels(self._files_of(name), self._settings)
            except SetupError as error:
                if name in self._pictures:
                    raise
                probed.seen[name].readings.update(image=str(error), clip=str(error))

    def _check_samples(self, names: Sequence[str]) -> None:
        """Check that at least one probed sample can be read in full, with the inferred kinds."""
        probes = probe_indices(len(self))
        if all(self._fault(index, names) for index in probes):
            alone = ((name, self._fault(index, [name])) for name in names for index in probes)
            problems = {name: fault for name, fault in alone if fault}
            self._refuse_unreadable(problems or dict.fromkeys(names, self._fault(0, names)), names)

    def _fault(self, index: int, names: Collection[str]) -> str:
        try:
            self.read(np.array([index]), names)
        except BadSample as error:
            return f"{self.key(index)}: {error}"
        return ""

    def _files_of(self, name: str) -> Iterator[tuple[str, bytes]]:
        """Yield a description and the bytes of this field's first file in each probed sample."""
        for index in probe_indices(len(self)):
            with contextlib.suppress(BadSample):
                value = self.values(index, [name]).get(name, [])
                for data in encodings.parts_of(value)[:1] if encodings.is_encoded(value) else ():
                    yield f"{name!r} of {self.key(index)}", data

    def _oriented_by(self, fields: Collection[str]) -> list[str]:
        """List the picture field whose EXIF orientation these fields follow, if there is one."""
        follows = self._pictures and any(_follows_image(self.schema[name]) for name in fields)
        return self._pictures[:1] if follows else []

    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        return self.ranges(index, {*fields, *self._oriented_by(fields)})

    def decode(
        self, index: int, blobs: Sequence[bytes], fields: Collection[str], hints: Hints
    ) -> Samples:
        leading = self._oriented_by(fields)
        values = self.unpack(index, blobs, {*fields, *leading})
        image = None
        if leading and isinstance(data := values.get(leading[0]), bytes):
            is_native = self._settings.pixels == "native"
            image = native_orientation(data) if is_native else stored_orientation(data)
        sample = {}
        for name in fields:
            value = values.get(name)
            if name == self.main_picture and isinstance(value, bytes):
                sample[name] = hints.picture(Encoded(value, self._settings.exif == "apply"))
            else:
                sample[name] = conformed(
                    name, self._decode(name, value, image, hints), self.schema[name]
                )
        return sample

    def _decode(self, name: str, value: Any, image: Orientation | None, hints: Hints) -> Any:
        field, role, settings = self.schema[name], self._roles.get(name), self._settings
        if value is None and name in settings.missing:
            return self._missing_value(name)
        if value is None or (role is not None) != encodings.is_encoded(value):
            error = MissingValue if value is None else BadSample
            raise error(f"its {name!r} is missing, or has another type than in other samples")
        if role != "picture":
            value = settings.shaped(name, encodings.decoded(name, value, role) if role else value)
            is_turned = image and image[0] != 1 and _follows_image(field)
            return self._turned(name, value, image) if is_turned else value
        if field.traits.is_picture and settings.pixels == "native":
            decode = functools.partial(self._native_picture, field, isinstance(value, list))
        elif field.traits.is_picture:
            decode = functools.partial(
                decode_rgb, upright=settings.exif == "apply", draft_side=hints.draft_side
            )
        elif field.traits.geometry is Geometry.LABELS:
            decode = functools.partial(decode_mask, image=image, settings=settings)
        else:
            decode = functools.partial(self._decode_stored_picture, name, image)
        return encodings.each_part(name, value, decode)

    def _native_picture(self, field: Field, is_frame: bool, data: bytes) -> Any:
        pages = decode_native(data, self._settings.exif == "apply")
        return pages if len(field.shape) == 4 and not is_frame else without_page_axis(pages)

    def _decode_stored_picture(self, name: str, image: Orientation | None, data: bytes) -> Any:
        """Decode an image file that is neither a picture nor a label mask, such as a depth map."""
        field, seen, values = self.schema[name], self.evidence.seen[name], decode_stored(data)
        reading = seen.readings.get(field.kind, seen)
        in_colour = isinstance(reading, Seen) and reading.shape == seen.as_image.shape
        if in_colour and values.dtype in (np.uint8, bool) and values.shape[2:] != (3,):
            values = decode_rgb(data, upright=False)
        is_turned = image and image[0] != 1 and _follows_image(field)
        own = stored_orientation(data)[0]
        return align_with_image(values, own, image if is_turned else None, self._settings)

    def _turned(self, name: str, values: Any, image: Orientation | None) -> Any:
        """Align an array, such as a mask or boxes, with an image that has an EXIF orientation."""
        field = self.schema[name]
        if field.traits.geometry is Geometry.VECTORS:
            if self._settings.exif == "ignore":
                return values
            raise BadSample(f'EXIF turns its image, but not its {name!r}. Set exif = "ignore".')
        if np.ndim(values) != len(field.shape):
            return values  # The caller rejects it for its shape.
        if field.is_per_instance and not len(values):
            return values
        if holds_coordinates(field):
            assert image
            return placed_on_image(
                name, conformed(name, values, field)[0], field, image, self._settings
            )
        if not field.channels_first and not field.is_per_instance:
            return align_with_image(values, 1, image, self._settings)
        turned = align_with_image(np.moveaxis(values, 0, 2), 1, image, self._settings)
        return np.moveaxis(turned, 2, 0)


def _follows_image(field: Field) -> bool:
    """Return whether a field must be rotated or mirrored together with the sample's image."""
    return field.traits.geometry not in (Geometry.STAYS, Geometry.BLENDED, Geometry.REFUSED)
