"""Image files in a folder per class, or in one flat folder without labels."""

import logging
from collections import Counter

import numpy as np

from batchwire._core.text import unknown_name
from batchwire_server.decoders.images import IMAGE_EXTENSIONS, ImageSettings
from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.image_files import ImageFiles
from batchwire_server.sources.image_trees import (
    Tree,
    class_of,
    other_files,
    report_passed_over,
    scan,
)
from batchwire_server.sources.pixels import check_image_files
from batchwire_server.sources.proposals import NeedsKeys, location
from batchwire_server.sources.splits import split_named
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.locations import Location

log = logging.getLogger(__name__)

Trees = dict[str, list[Tree]]
"""By split."""


class ImageFolderFormat(Format[ImageSettings]):
    """Serves the images that it finds. `layouts` guards it where no configuration names it."""

    name = "image-folder"
    settings = ImageSettings

    def recognises(self, path: Location) -> bool:
        return files.is_folder(path) and files.holds(path, IMAGE_EXTENSIONS)

    def find_splits(self, path: Location, settings: ImageSettings) -> Splits:
        folders = files.subfolders(path)
        named = [folder for folder in folders if split_named(folder.name)]
        if not named:
            return {"train": [path]}
        splits: Splits = {}
        for folder in named:
            splits.setdefault(split_named(folder.name) or folder.name, []).append(folder)
        others = [f for f in folders if f not in named and files.holds(f, IMAGE_EXTENSIONS)]
        if others and not any(map(_has_classes, named)):
            if len(named) == 1:  # a class such as "train", beside "car" and "plane"
                return {"train": [path]}
            raise NeedsKeys(
                f"{path}: {named[0].name!r} and {named[1].name!r} look like splits, but "
                f"{others[0].name!r} like a class. If all are classes, name the folder itself "
                "under `splits`. To serve only the splits, without labels",
                location(splits),
            )
        for folder in others:
            log.warning("%s is not served: name it under `splits` in a configuration", folder)
        report_passed_over(path, other_files(path, "", files.names_in(path)), Counter())
        return splits

    def open(self, splits: Splits, settings: ImageSettings, state: State) -> dict[str, Source]:
        return sources_of(scan_splits(splits), settings, state)


def _has_classes(path: Location) -> bool:
    return any(files.holds(folder, IMAGE_EXTENSIONS) for folder in files.subfolders(path))


def scan_splits(splits: Splits) -> Trees:
    return {name: [scan(path) for path in paths] for name, paths in splits.items()}


def classes_of(trees: Trees) -> list[str]:
    deciding = trees.get("train", [])
    if not any(tree.class_folders for tree in deciding):
        deciding = [tree for split in trees.values() for tree in split]
    # Sorted as text, as torchvision does, so that its pretrained models' labels hold.
    return sorted({name for tree in deciding for name in tree.class_folders})


def sources_of(trees: Trees, settings: ImageSettings, state: State) -> dict[str, Source]:
    classes = classes_of(trees)
    return {name: _source(split, classes, settings, state) for name, split in trees.items()}


def _source(
    trees: list[Tree], classes: list[str], settings: ImageSettings, state: State
) -> ImageFiles:
    listings = [listing for tree in trees for listing in tree.listings]
    table = FileTable(listings)
    check_image_files(table, settings, state)
    flat = [tree.root for tree in trees if not tree.class_folders]
    if len(flat) == len(trees):
        return ImageFiles(table, None, (), settings)
    if flat:
        raise SetupError(f"{flat[0]} has no class folders, but is joined with paths that do")
    label_of = {name: label for label, name in enumerate(classes)}
    labels = []
    for listing in listings:
        name = class_of(listing)
        if name not in label_of:
            raise SetupError(
                f"{listing.root / name} is not in the train split: "
                + unknown_name("class", name, classes)
            )
        labels.append(label_of[name])
    counts = [len(listing.names) for listing in listings]
    return ImageFiles(table, np.repeat(np.array(labels, np.int64), counts), classes, settings)
