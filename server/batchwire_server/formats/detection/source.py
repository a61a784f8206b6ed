"""Images with the boxes, masks and key points of their objects."""

import contextlib
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire_server.core.arrays import Indices, Parts, Samples, fingerprint
from batchwire_server.core.parallel import in_threads
from batchwire_server.decoders import outlines
from batchwire_server.decoders.baseline import Encoded
from batchwire_server.decoders.sizes import check_decoded_bytes
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats.detection import boxes as box_rules
from batchwire_server.formats.detection import fields as their_fields
from batchwire_server.formats.detection.annotations import NO_SIZE, Size
from batchwire_server.formats.detection.frames import Frame, frame_of, served_size
from batchwire_server.formats.detection.parts import Part
from batchwire_server.formats.detection.settings import DetectionSettings
from batchwire_server.sources.located import Hints, LocatedSource
from batchwire_server.sources.native_pixels import decode_as
from batchwire_server.sources.pixels import check_image_files
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.state import State
from batchwire_server.storage.bucket_errors import Outage
from batchwire_server.storage.file_table import Names
from batchwire_server.storage.stored import ByteRange

_PLACED = frozenset({"boxes", "masks", "keypoints"})
_FLAGS = frozenset({"iscrowd", "difficult"})
_OF_OBJECTS = _PLACED | _FLAGS | {"labels"}
_FINGERPRINTED_KEYS = ("exif", "masks_drawn_on", "wrong_sizes", "missing_masks")
_PROBES = 32


class AnnotatedImages(LocatedSource):
    """A crowd is no object to learn from, so only a job that names `iscrowd` gets crowds."""

    cacheable = True

    def __init__(
        self,
        parts: Sequence[Part],
        classes: Sequence[str],
        settings: DetectionSettings,
        state: State,
        flags: Sequence[str] = ("iscrowd",),
    ) -> None:
        self._parts, self._settings = parts, settings
        self._numbering = Parts([len(part.images) for part in parts])
        self.classes, self.files = classes, [part.images for part in parts]
        self.main_picture = "" if settings.pixels == "native" else "image"
        pictures = {check_image_files(part.images, settings, state) for part in parts}
        if len(pictures) > 1:
            raise SetupError(
                f"the images of {parts[0].images.path(0)}'s split differ in type or bands. With "
                'pixels = "native" all must be alike. "rgb8" converts them.'
            )
        self.schema = {
            "image": pictures.pop(),
            **their_fields.object_fields(parts, classes, flags),
            **their_fields.image_fields(parts),
        }
        self.on_request = [name for name in self.schema if name not in their_fields.BY_DEFAULT]
        self.unservable = their_fields.unservable(parts, self.schema, settings)
        self.flip_pairs = their_fields.flip_pairs(parts, settings)
        keys = [getattr(settings, key) for key in _FINGERPRINTED_KEYS]
        self.fingerprint = fingerprint(list(map(_digest, parts)), classes, self.flip_pairs, keys)
        for part in parts:
            subject = [part.images.path(0), len(part.images), keys]
            stamp = [part.images.stamp, part.annotations.digest]
            state.remember_value("frames", subject, stamp, functools.partial(self._probe, part))
            box_rules.check(part, settings)

    def __len__(self) -> int:
        return len(self._numbering)

    def key(self, index: int) -> str:
        part, image = self._find(index)
        return part.images.names[image]

    def lasting_key(self, index: int) -> str:
        part, image = self._find(index)
        return part.images.relative_name(image)

    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        """The image, and then its objects' outlines."""
        part, image = self._find(index)
        needs_image = not _PLACED.union(["image", "original_size"]).isdisjoint(fields) or (
            not _OF_OBJECTS.isdisjoint(fields) and not self._known_extent(part, image)
        )
        ranges = [part.images.whole(image)] if needs_image else []
        if "masks" in fields and (file := part.annotations.outlines):
            objects = part.annotations.objects_of(image)
            start, end = part.annotations.outline_starts[[objects.start, objects.stop]].tolist()
            ranges.append(ByteRange(file, start, end - start))
        return ranges

    def decode(
        self, index: int, blobs: Sequence[bytes], fields: Collection[str], hints: Hints
    ) -> Samples:
        part, image = self._find(index)
        values: dict[str, NDArray[Any]] = {}
        if not _OF_OBJECTS.isdisjoint(fields):
            try:
                values = self._objects(part, image, blobs, fields)
            except NeedsKeys as refusal:
                raise BadSample(str(refusal)) from None
        if "original_size" in fields:
            values["original_size"] = np.array(served_size(blobs[0], self._settings))
        samples: Samples = {name: value[None] for name, value in values.items()}
        if "image_id" in fields:
            found, is_text = part.image_ids[image], self.schema["image_id"].dtype == "str"
            samples["image_id"] = [str(found)] if is_text else np.array([found])
        if "image" in fields:
            samples["image"] = self._picture(blobs[0], hints)
        return samples

    def _find(self, index: int) -> tuple[Part, int]:
        number, image = self._numbering.find(index)
        return self._parts[number], image

    def _picture(self, data: bytes, hints: Hints) -> Any:
        upright = self._settings.exif == "apply"
        if self._settings.pixels == "native":
            return decode_as(self.schema["image"], data, upright)[None]
        # Never drafted, as coordinates would no longer fit.
        return hints._replace(draft_side=0).picture(Encoded(data, upright))

    def _known_extent(self, part: Part, image: int) -> Size | None:
        """The frame's, if it can be told without the image. Labels alone then need no reading."""
        if part.is_relative:
            return 1, 1
        said = _said_size(part, image)
        return None if said == NO_SIZE or self._settings.wrong_sizes == "ignore" else said

    def _frame(self, part: Part, image: int, data: bytes) -> Frame:
        return frame_of(data, _said_size(part, image), part.is_relative, self._settings)

    def _objects(
        self, part: Part, image: int, blobs: Sequence[bytes], fields: Collection[str]
    ) -> dict[str, NDArray[Any]]:
        annotations, objects = part.annotations, part.annotations.objects_of(image)
        known = self._known_extent(part, image)
        if objects.start == objects.stop and blobs:  # then no frame can be wrong
            size = served_size(blobs[0], self._settings)
            frame = Frame(size, size, 1)
        elif known and _PLACED.isdisjoint(fields):
            frame = Frame(known, known, 1)
        else:
            frame = self._frame(part, image, blobs[0])
        limits = frame.extent[::-1] * 2
        if self._settings.check_boxes and not known:
            box_rules.refuse_outside(part, objects.start, annotations.boxes[objects], limits)
        boxes, is_kept = box_rules.cut(annotations.boxes[objects], limits)
        if "iscrowd" not in self.schema:
            is_kept &= ~annotations.iscrowd[objects]
        kept, boxes = objects.start + is_kept.nonzero()[0], boxes[is_kept]
        values = {name: getattr(annotations, name)[kept] for name in _FLAGS.intersection(fields)}
        if "labels" in fields:
            values["labels"] = part.labels[kept]
        if "boxes" in fields:
            values["boxes"] = frame.boxes(boxes)
        if "masks" in fields:
            text = blobs[1] if annotations.outlines else b""
            values["masks"] = self._masks(part, objects.start, kept, boxes, text, frame)
        if "keypoints" in fields:
            points = np.zeros((len(kept), self.schema["keypoints"].shape[1] or 0, 3), np.float32)
            points[:, : annotations.keypoints.shape[1]] = annotations.keypoints[kept]
            values["keypoints"] = frame.keypoints(points, self.flip_pairs)
        return values

    def _masks(
        self, part: Part, first: int, kept: Indices, boxes: Any, text: bytes, frame: Frame
    ) -> NDArray[np.uint8]:
        """`text` has the outlines of the image's objects, of which `first` is the first."""
        check_decoded_bytes(len(kept) * math.prod(frame.size))
        masks, starts = (
            np.zeros((len(kept), *frame.size), np.uint8),
            part.annotations.outline_starts,
        )
        for number, box, mask in zip(kept.tolist(), boxes, masks, strict=True):
            start, end = (starts[number : number + 2] - starts[first]).tolist()
            if start < end:
                try:
                    outlines.paint(text[start:end], mask, frame.scale)
                except BadSample as error:
                    raise BadSample(f"{part.where(number)}: {error}") from None
            elif self._settings.missing_masks == "box":
                left, top, right, bottom = np.rint(box * (frame.scale * 2)).astype(int)
                mask[top:bottom, left:right] = 1
        return frame.masks(masks)

    def _probe(self, part: Part) -> None:
        """That some images fit their annotations. A damaged one is left to its own batch."""

        def probe(image: int) -> None:
            try:
                with contextlib.suppress(BadSample):
                    self._frame(part, image, part.images.whole(image).read())
            except NeedsKeys as refusal:
                raise NeedsKeys(
                    f"{part.images.path(image)}: {refusal.advice}", refusal.keys
                ) from None
            except Outage:
                raise
            except OSError:
                return

        filled = np.flatnonzero(np.diff(part.annotations.starts)).tolist()
        list(in_threads(probe, filled[:: max(1, len(filled) // _PROBES)], 8))


def _said_size(part: Part, image: int) -> Size:
    height, width = part.annotations.sizes[image].tolist()
    return height, width


def _digest(part: Part) -> str:
    ids = part.image_ids.text if isinstance(part.image_ids, Names) else part.image_ids
    images = part.images
    return fingerprint(images.names.text, images.sizes, ids, part.annotations.digest, part.labels)
