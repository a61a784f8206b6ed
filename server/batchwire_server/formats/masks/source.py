"""Images with a mask each."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from batchwire._core.fields import Field
from batchwire_server.core.arrays import Samples, fingerprint
from batchwire_server.decoders.baseline import Encoded
from batchwire_server.decoders.images import stored_orientation
from batchwire_server.decoders.mask_labels import AS_STORED, InAlpha, InColour, Labelling
from batchwire_server.decoders.masks import decode_mask, palette_colours
from batchwire_server.decoders.native import native_orientation
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats.masks.settings import SegmentationSettings
from batchwire_server.sources.located import Hints, LocatedSource
from batchwire_server.sources.native_pixels import decode_as
from batchwire_server.sources.pixels import check_image_files, probe_files
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.state import State
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.stored import ByteRange


class NeedsPalette(SetupError):
    """Only the masks' colours tell their classes."""


def _clash(colours: dict[int, str], known: dict[int, str]) -> str:
    for index, colour in colours.items():
        if known.get(index, colour) != colour:
            return (
                f"the masks' palettes differ: {index} is {colour} here, but {known[index]} in "
                'another. If the indices are right, set mask_palettes = "ignore"'
            )
    return ""


def _probe(
    masks: FileTable, settings: SegmentationSettings, labelling: Labelling
) -> dict[str, Any]:
    """Whether any mask has over 8 bits, and the colours of their indices."""
    wide, known, faults, sound = False, dict[int, str](), list[tuple[str, BadSample]](), 0
    compares = (
        settings.mask_palettes == "compare" and not labelling.palette and not labelling.in_alpha
    )
    for path, data in probe_files(masks):
        try:
            labels = decode_mask(data, None, settings, labelling)
        except BadSample as error:
            faults.append((path, error))
            continue
        wide = wide or labels.dtype != np.uint8
        sound += 1 if labels.any() else 0  # a black mask is alike in colour and in grey
        colours = palette_colours(data) if compares else {}
        if clash := _clash(colours, known):
            raise NeedsPalette(f"{path}: {clash}")
        known |= colours
    if faults and (faults[0][0] == masks.path(0) or len(faults) > sound):
        path, fault = faults[0]
        if isinstance(fault, InAlpha):
            raise NeedsKeys(
                f"{path}: {fault}. To serve the alpha values", {"mask_channel": "alpha"}
            )
        raise (NeedsPalette if isinstance(fault, InColour) else SetupError)(f"{path}: {fault}")
    return {"wide": wide, "colours": list(known.items())}


class MaskedImages(LocatedSource):
    cacheable = True

    def __init__(
        self,
        images: FileTable,
        masks: FileTable,
        settings: SegmentationSettings,
        labelling: Labelling,
        state: State,
    ) -> None:
        self._images, self._masks, self._settings = images, masks, settings
        self._is_native = settings.pixels == "native"
        self.main_picture = "" if self._is_native else "image"
        self._labelling, self.mask_fill = labelling, settings.mask_fill
        meaning = (
            []
            if labelling == AS_STORED
            else [[*labelling[:2], sorted(labelling.values.items()), labelling.others]]
        )
        subject = [masks.path(0), masks.path(len(masks) - 1), len(masks), settings.mask_palettes]
        found = state.remember_value(
            "masks", subject + meaning, masks.stamp, lambda: _probe(masks, settings, labelling)
        )
        self._colours: dict[int, str] = dict(found["colours"])
        self.schema = {
            "image": check_image_files(images, settings, state),
            "mask": Field("int32" if found["wide"] else "uint8", (None, None), "mask", widens=True),
        }
        self.fingerprint = fingerprint(
            images.names.text, images.sizes, masks.sizes, settings.fingerprinted(), *meaning
        )
        self.files = [images, masks]

    def __len__(self) -> int:
        return len(self._images)

    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        """The image in any case, as its orientation is the mask's too."""
        tables = (self._images, self._masks) if "mask" in fields else (self._images,)
        return [table.whole(index) for table in tables]

    def key(self, index: int) -> str:
        return self._images.names[index]

    def decode(
        self, index: int, blobs: Sequence[bytes], fields: Collection[str], hints: Hints
    ) -> Samples:
        samples: Samples = {}
        data = blobs[0]
        upright = self._settings.exif == "apply"
        if "image" in fields and self._is_native:
            samples["image"] = decode_as(self.schema["image"], data, upright)[None]
        elif "image" in fields:
            # Never drafted, as its mask would no longer fit.
            whole = hints._replace(draft_side=0)
            samples["image"] = whole.picture(Encoded(data, upright))
        if "mask" in fields:
            mask = blobs[1]
            image = native_orientation(data) if self._is_native else stored_orientation(data)
            labels = decode_mask(mask, image, self._settings, self._labelling)
            if self._colours and (clash := _clash(palette_colours(mask), self._colours)):
                raise BadSample(clash)
            if not np.can_cast(labels.dtype, dtype := self.schema["mask"].dtype):
                raise BadSample(f"its mask is {labels.dtype}, but those probed are {dtype}")
            samples["mask"] = labels.astype(dtype)[None]
        return samples
