"""A folder of images beside a folder of masks with the same names."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwire._core.fields import Field
from batchwire_server.core.arrays import Samples, fingerprint
from batchwire_server.decoders.baseline import Encoded
from batchwire_server.decoders.images import IMAGE_EXTENSIONS, stored_orientation
from batchwire_server.decoders.masks import MaskSettings, decode_mask, palette_colours
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats import mask_pairs
from batchwire_server.formats.mask_pairs import Pairs, masks_beside, pair_in
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.image_files import ImageFiles
from batchwire_server.sources.located import Hints, LocatedSource
from batchwire_server.sources.pixels import check_image_files, probe_files
from batchwire_server.sources.splits import split_named
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored import ByteRange

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SegmentationSettings(MaskSettings):
    mask_palettes: Literal["compare", "ignore"] = "compare"
    """Masks that were quantised one by one give one class different indices."""


def _clash(colours: dict[int, str], known: dict[int, str]) -> str:
    for index, colour in colours.items():
        if known.get(index, colour) != colour:
            return (
                f"the masks' palettes differ: {index} is {colour} here, but {known[index]} in "
                'another. If the indices are right, set mask_palettes = "ignore".'
            )
    return ""


def _probe(masks: FileTable, settings: SegmentationSettings) -> dict[str, Any]:
    """Whether any mask has over 8 bits, and the colours of their indices."""
    wide, known = False, dict[int, str]()
    for path, data in probe_files(masks):
        try:
            wide = decode_mask(data, None, settings).dtype != np.uint8 or wide
        except BadSample as error:
            if path == masks.path(0):
                raise SetupError(f"{path}: {error}") from None
            continue
        colours = palette_colours(data) if settings.mask_palettes == "compare" else {}
        if clash := _clash(colours, known):
            raise SetupError(f"{path}: {clash}")
        known |= colours
    return {"wide": wide, "colours": list(known.items())}


class MaskedImages(LocatedSource):
    cacheable = True
    main_picture = "image"

    def __init__(
        self,
        images: FileTable,
        masks: FileTable,
        settings: SegmentationSettings,
        state: State,
    ) -> None:
        self._images, self._masks, self._settings = images, masks, settings
        self.mask_fill = settings.mask_fill
        subject = [masks.path(0), masks.path(len(masks) - 1), len(masks), settings.mask_palettes]
        found = state.remember_value("masks", subject, masks.stamp, lambda: _probe(masks, settings))
        self._colours: dict[int, str] = dict(found["colours"])
        self.schema = {
            "image": Field("uint8", (None, None, 3), "image", (0, 255)),
            "mask": Field("int32" if found["wide"] else "uint8", (None, None), "mask", widens=True),
        }
        self.fingerprint = fingerprint(
            images.names.text, images.sizes, masks.sizes, settings.fingerprinted()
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
        if "image" in fields:
            # Never drafted, as its mask would no longer fit.
            whole = hints._replace(draft_side=0)
            samples["image"] = whole.picture(Encoded(data, self._settings.exif == "apply"))
        if "mask" in fields:
            mask = blobs[1]
            labels = decode_mask(mask, stored_orientation(data), self._settings)
            if self._colours and (clash := _clash(palette_colours(mask), self._colours)):
                raise BadSample(clash)
            if not np.can_cast(labels.dtype, dtype := self.schema["mask"].dtype):
                raise BadSample(f"its mask is {labels.dtype}, but those probed are {dtype}")
            samples["mask"] = labels.astype(dtype)[None]
        return samples


def _split_folders(path: Location) -> list[Location]:
    return [each for each in files.subfolders(path) if split_named(each.name)]


def _has_masks(path: Location) -> bool:
    return bool(pair_in(path) or masks_beside(path))


class SegmentationFormat(Format[SegmentationSettings]):
    name = "segmentation"
    settings = SegmentationSettings

    def recognises(self, path: Location) -> bool:
        return files.is_folder(path) and any(map(_has_masks, [path, *_split_folders(path)]))

    def find_splits(self, path: Location, settings: SegmentationSettings) -> Splits:
        """SPLIT/images, images/SPLIT, or SPLIT itself."""
        pair = pair_in(path)
        splits: Splits = {}
        for folder in _split_folders(pair[0] if pair else path) if files.is_folder(path) else ():
            if files.holds(folder, IMAGE_EXTENSIONS):
                splits.setdefault(split_named(folder.name) or folder.name, []).append(folder)
        return splits or {"train": [path]}

    def open_paths(
        self, paths: list[Location], settings: SegmentationSettings, state: State
    ) -> dict[str, Source]:
        splits: dict[str, list[Pairs]] = {}
        for path in paths:
            for name, found in self.find_splits(path, settings).items():
                pairs = _pairs(found)
                lists = mask_pairs.split_lists(path, pairs[0]) if found == [path] else {}
                for split, listed in lists.items():
                    splits.setdefault(split, []).append(mask_pairs.listed_pairs(listed, pairs[0]))
                if not lists:
                    splits.setdefault(name, []).extend(pairs)
        return _sources(splits, paths[0], settings, state)

    def open(
        self, splits: Splits, settings: SegmentationSettings, state: State
    ) -> dict[str, Source]:
        pairs = {name: _pairs(paths) for name, paths in splits.items()}
        return _sources(pairs, next(iter(splits.values()))[0], settings, state)


def _pairs(paths: list[Location]) -> list[Pairs]:
    """Each path is a split's folder or list. A folder of masks may be named too."""
    masks = [masks_beside(path) for path in paths]
    found = []
    for path in paths:
        if not files.is_folder(path):
            everything = mask_pairs.pairs_in(mask_pairs.folders_above(path))
            found.append(mask_pairs.listed_pairs(path, everything))
        elif path not in masks:
            found.append(mask_pairs.pairs_in(mask_pairs.folders_of(path)))
    return found


def _sources(
    splits: dict[str, list[Pairs]], path: Location, settings: SegmentationSettings, state: State
) -> dict[str, Source]:
    if not any(pairs.masks for split in splits.values() for pairs in split):
        raise SetupError(
            f"{path}: expected the folders images and masks, or NAME_mask beside each image NAME"
        )
    return {name: _source(split, settings, state) for name, split in splits.items()}


def _source(split: list[Pairs], settings: SegmentationSettings, state: State) -> Source:
    has_masks = any(pairs.masks for pairs in split)
    image_listings, mask_listings = [], []
    for pairs in split:
        images, masks = pairs.folders.images, pairs.folders.masks
        if has_masks and not masks:
            raise SetupError(f"{images} has no masks, but is joined with paths that do")
        if unmasked := len(pairs.images) - len(pairs.masks):
            outcome = "passed over" if has_masks else "serving"
            log.warning("%s: %s %d images with no mask", images, outcome, unmasked)
        stems = sorted(pairs.masks or pairs.images)
        image_listings += files.look_up_listed(images, images, [pairs.images[s] for s in stems])
        if masks:
            mask_listings += files.look_up_listed(masks, masks, [pairs.masks[s] for s in stems])
    table = FileTable(image_listings)
    if not len(table):
        raise SetupError(f"{split[0].folders.images} holds no images")
    check_image_files(table, settings, state)
    if not has_masks:
        return ImageFiles(table, None, (), settings)
    return MaskedImages(table, FileTable(mask_listings), settings, state)
