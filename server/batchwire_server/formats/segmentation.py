"""A folder of images beside a folder of masks with the same names."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from batchwire._core.fields import Field
from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.decoders.images import IMAGE_EXTENSIONS, decode_rgb, stored_orientation
from batchwire_server.decoders.masks import MaskSettings, decode_mask
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.pixels import check_image_files
from batchwire_server.sources.splits import split_named
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.readahead import Read

_IMAGE_FOLDERS = ("images", "image", "imgs", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "annotations", "labels", "segmentationclass")
_MASK_SUFFIX = re.compile(r"[_-](mask|seg|label|gt)$", re.IGNORECASE)

log = logging.getLogger(__name__)


class MaskedImages(Source):
    cacheable = True

    def __init__(
        self, images: files.FileTable, masks: files.FileTable, settings: MaskSettings
    ) -> None:
        self._images, self._masks, self._settings = images, masks, settings
        self.mask_fill = settings.mask_fill
        try:
            wide = decode_mask(masks.read(0), None, settings).dtype != np.uint8
        except BadSample as error:
            raise SetupError(f"{masks.path(0)}: {error}") from None
        self.schema = {
            "image": Field("uint8", (None, None, 3), "image", (0, 255)),
            "mask": Field("int32" if wide else "uint8", (None, None), "mask", widens=True),
        }
        self.fingerprint = fingerprint(
            images.names.text, images.sizes, masks.sizes, settings.fingerprinted()
        )
        self.files = [images, masks]

    def __len__(self) -> int:
        return len(self._images)

    def verify(self, index: int) -> None:
        self._images.verify(index)
        self._masks.verify(index)

    def reads(self, index: int, fields: Collection[str]) -> list[Read]:
        return self._images.reads(index) + self._masks.reads(index) * ("mask" in fields)

    def key(self, index: int) -> str:
        return self._images.names[index]

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        samples: Samples = {}
        data = self._images.read(indices[0])
        if "image" in fields:
            samples["image"] = decode_rgb(data, self._settings.exif == "apply")[None]
        if "mask" in fields:
            labels = decode_mask(
                self._masks.read(indices[0]), stored_orientation(data), self._settings
            )
            if not np.can_cast(labels.dtype, dtype := self.schema["mask"].dtype):
                raise BadSample(f"its mask is {labels.dtype}, but the first one is {dtype}")
            samples["mask"] = labels.astype(dtype)[None]
        return samples


def _pair_in(path: Path) -> tuple[Path, Path] | None:
    folders = {each.name.lower(): each for each in files.subfolders(path)} if path.is_dir() else {}
    images, masks = (
        next(
            (
                folders[n]
                for n in names
                if n in folders and files.holds(folders[n], IMAGE_EXTENSIONS)
            ),
            None,
        )
        for names in (_IMAGE_FOLDERS, _MASK_FOLDERS)
    )
    return (images, masks) if images and masks else None


def _by_stem(folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in sorted(below + name for below, names in files.walk(folder) for name in names):
        if files.extension(name) in IMAGE_EXTENSIONS:
            stem = name.rpartition(".")[0]
            if stem in found:
                raise SetupError(f"{folder} holds both {found[stem]} and {name}")
            found[stem] = name
    return found


class SegmentationFormat(Format[MaskSettings]):
    name = "segmentation"
    settings = MaskSettings

    def recognises(self, path: Path) -> bool:
        return path.is_dir() and bool(
            _pair_in(path) or self.find_splits(path, MaskSettings()) != {"train": [path]}
        )

    def find_splits(self, path: Path, settings: MaskSettings) -> Splits:
        """SPLIT/images, or images/SPLIT."""
        pair = _pair_in(path)
        named = (
            (split_named(each.name), each) for each in files.subfolders(pair[0] if pair else path)
        )
        return {name: [each] for name, each in named if name and (pair or _pair_in(each))} or {
            "train": [path]
        }

    def open_split(self, paths: list[Path], settings: MaskSettings, state: State) -> Source:
        image_listings, mask_listings = [], []
        for path in paths:
            pair, outer = _pair_in(path), None
            if not pair and path.parent.name.lower() in _IMAGE_FOLDERS:
                outer = _pair_in(path.parent.parent)
            if not (pair := (path, outer[1] / path.name) if outer else pair):
                raise SetupError(f"{path}: expected the folders images and masks")
            images = _by_stem(pair[0])
            masks = {
                stem if stem in images else _MASK_SUFFIX.sub("", stem): name
                for stem, name in _by_stem(pair[1]).items()
            }
            if orphans := sorted(masks.keys() - images.keys()):
                raise SetupError(f"{pair[1] / masks[orphans[0]]} has no image in {pair[0]}")
            if not masks:
                raise SetupError(f"{pair[1]} holds no masks")
            if len(images) > len(masks):
                log.warning(
                    "%s: passed over %d images with no mask", pair[0], len(images) - len(masks)
                )
            stems = sorted(masks)
            image_listings += files.look_up_listed(path, pair[0], [images[stem] for stem in stems])
            mask_listings += files.look_up_listed(path, pair[1], [masks[stem] for stem in stems])
        table = files.FileTable(image_listings)
        check_image_files(table, settings, state)
        return MaskedImages(table, files.FileTable(mask_listings), settings)
