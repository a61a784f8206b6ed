"""Finding which mask belongs to which image."""

import os
import re
from dataclasses import dataclass

from batchwire_server.decoders.images import IMAGE_EXTENSIONS
from batchwire_server.errors import SetupError
from batchwire_server.sources.image_trees import is_image_name
from batchwire_server.sources.splits import split_named
from batchwire_server.storage import files, lists
from batchwire_server.storage.locations import Location

IMAGE_FOLDERS = ("images", "image", "imgs", "jpegimages")
MASK_FOLDERS = ("masks", "mask", "annotations", "labels", "segmentationclass")
# These could also be classes, so they count only where no third folder holds images.
DOUBTFUL_MASK_FOLDERS = ("label", "annotation", "gt", "ground_truth")
_MASK_SUFFIX = re.compile(r"[_-](mask|seg|label|gt)$", re.IGNORECASE)
_BESIDE_A_SPLIT = ("annot", "_labels", "_masks", "_mask")
_MOST_FOLDERS_ABOVE_A_LIST = 3


@dataclass(frozen=True)
class Folders:
    images: Location
    masks: Location | None
    """None for a split that has none, as test sets often do."""


@dataclass(frozen=True)
class Pairs:
    """Files' names below their folders, by the image's name without its extension."""

    folders: Folders
    images: dict[str, str]
    masks: dict[str, str]


def _holds_images(folder: Location) -> bool:
    return files.is_folder(folder) and files.holds(folder, IMAGE_EXTENSIONS)


def _first_of(folders: list[Location], names: tuple[str, ...]) -> Location | None:
    by_name = {each.name.lower(): each for each in folders}
    return next((by_name[n] for n in names if n in by_name and _holds_images(by_name[n])), None)


def pair_in(path: Location) -> tuple[Location, Location] | None:
    """The folders of images and of masks."""
    folders = files.subfolders(path) if files.is_folder(path) else []
    if not (images := _first_of(folders, IMAGE_FOLDERS)):
        return None
    if masks := _first_of(folders, MASK_FOLDERS):
        return images, masks
    masks = _first_of(folders, DOUBTFUL_MASK_FOLDERS)
    if masks and not any(_holds_images(each) for each in folders if each not in (images, masks)):
        return images, masks
    return None


def masks_beside(split: Location) -> Location | None:
    """As `trainannot` is beside `train`."""
    if not split_named(split.name):
        return None
    beside = (split.parent / (split.name + ending) for ending in _BESIDE_A_SPLIT)
    return next(filter(_holds_images, beside), None)


def folders_of(path: Location) -> Folders:
    """For one split's path."""
    if pair := pair_in(path):
        return Folders(*pair)
    if path.parent.name.lower() in IMAGE_FOLDERS and (outer := pair_in(path.parent.parent)):
        masks = outer[1] / path.name
        return Folders(path, masks if _holds_images(masks) else None)
    images = _first_of(files.subfolders(path), IMAGE_FOLDERS)
    return Folders(images or path, masks_beside(path))


def _by_stem(folder: Location) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in sorted(below + name for below, names in files.tree(folder) for name in names):
        if is_image_name(name):
            stem = name.rpartition(".")[0]
            if stem in found:
                raise SetupError(f"{folder} holds both {found[stem]} and {name}")
            found[stem] = name
    return found


def pairs_in(folders: Folders) -> Pairs:
    images = _by_stem(folders.images)
    if folders.masks:
        folder, found = folders.masks, _without_own_folder(_by_stem(folders.masks), images)
    else:  # they may lie among the images
        folder, found = folders.images, {s: n for s, n in images.items() if _is_mask(s, images)}
        images = {stem: name for stem, name in images.items() if stem not in found}
    masks: dict[str, str] = {}
    for stem, name in found.items():
        image = stem if stem in images else _MASK_SUFFIX.sub("", stem)
        if image not in images:
            raise SetupError(f"{folder / name} has no image in {folders.images}")
        if masks.setdefault(image, name) != name:
            raise SetupError(f"{folder} holds two masks for one image: {masks[image]} and {name}")
    return Pairs(Folders(folders.images, folder if masks else None), images, masks)


def _is_mask(stem: str, images: dict[str, str]) -> bool:
    image = _MASK_SUFFIX.sub("", stem)
    return image != stem and image in images


def _without_own_folder(masks: dict[str, str], images: dict[str, str]) -> dict[str, str]:
    """Masks may all lie in one folder that the images do not have, such as `trimaps`."""
    tops = {stem.partition("/")[0] + "/" for stem in masks}
    top = tops.pop()
    if tops or any(stem.startswith(top) for stem in images):
        return masks
    return {stem.removeprefix(top): name for stem, name in masks.items()}


def _stem_in(line: str, pairs: Pairs) -> str | None:
    """A line is a stem, or a name or path, and may go on with a mask's name or a label."""
    for cell in (line, re.split(r"[\s,;]", line)[0]):
        name = lists.listed_path(cell.strip('"'))
        stem = name.rpartition(".")[0] if is_image_name(name) else name
        for known in (stem, stem.partition(f"{pairs.folders.images.name}/")[2]):
            if known in pairs.images:
                return known
    return None


def split_lists(path: Location, pairs: Pairs) -> dict[str, Location]:
    """Lists that divide these pairs into splits, as Pascal VOC and Oxford Pets have."""
    for folder in (path / "ImageSets/Segmentation", path, pairs.folders.masks):
        found = {}
        for each in files.contents(folder, ".txt") if folder and files.is_folder(folder) else ():
            name = "trainval" if each.stem.lower() == "trainval" else split_named(each.stem)
            lines = lists.peek_lines(each) if name and files.is_file(each) else []
            if name and any(_stem_in(os.fsdecode(line), pairs) for line in lines):
                found[name] = each
        if found:
            return found
    return {}


def folders_above(listed: Location) -> Folders:
    for folder in listed.parents[:_MOST_FOLDERS_ABOVE_A_LIST]:
        if pair := pair_in(folder):
            return Folders(*pair)
    raise SetupError(f"{listed}: expected the folders images and masks beside or above it")


def listed_pairs(listed: Location, pairs: Pairs) -> Pairs:
    stems = set()
    for number, line in enumerate(lists.read_text(listed).split("\n"), 1):
        if stem := _stem_in(line.strip(), pairs):
            stems.add(stem)
        elif not lists.is_blank(line) and not line.startswith("#"):
            raise SetupError(
                f"{listed}, line {number}: {line.strip()[:200]!r} is no image in "
                f"{pairs.folders.images}"
            )
    masks = {stem: pairs.masks[stem] for stem in stems if stem in pairs.masks}
    folders = pairs.folders if masks else Folders(pairs.folders.images, None)
    return Pairs(folders, {stem: pairs.images[stem] for stem in stems}, masks)
