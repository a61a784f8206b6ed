"""Image files in a folder per class, or in one flat folder without labels."""

import errno
import logging
import os
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from batchwire._core.text import unknown_name
from batchwire_server.core.parallel import in_ranges, parallel_map
from batchwire_server.decoders.images import IMAGE_EXTENSIONS, ImageSettings
from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.image_files import ImageFiles
from batchwire_server.sources.pixels import check_image_files
from batchwire_server.sources.splits import split_named
from batchwire_server.state import State
from batchwire_server.storage import files

log = logging.getLogger(__name__)


@dataclass
class _Tree:
    """The images below one path."""

    root: Path
    listings: list[files.Listing]
    class_folders: list[str]
    """Empty in a flat folder."""


class ImageFolderFormat(Format[ImageSettings]):
    name = "image-folder"
    settings = ImageSettings

    def recognises(self, path: Path) -> bool:
        return path.is_dir() and files.holds(path, IMAGE_EXTENSIONS)

    def find_splits(self, path: Path, settings: ImageSettings) -> Splits:
        folders = files.subfolders(path)
        named = [folder for folder in folders if split_named(folder.name)]
        if not named:
            return {"train": [path]}
        others = [f for f in folders if f not in named and files.holds(f, IMAGE_EXTENSIONS)]
        if others and not any(map(_has_classes, named)):
            if len(named) == 1:  # a class such as "train", beside "car" and "plane"
                return {"train": [path]}
            raise SetupError(
                f"{path}: {named[0].name!r} and {named[1].name!r} look like splits, but "
                f"{others[0].name!r} like a class. Name the splits in a .toml configuration."
            )
        for folder in others:
            log.warning("%s is not served: name it under `splits` in a configuration", folder)
        beside = next(files.walk(path))[1]
        _report_passed_over(path, Counter(files.extension(n) or "no extension" for n in beside))
        splits: Splits = {}
        for folder in named:
            splits.setdefault(split_named(folder.name) or folder.name, []).append(folder)
        return splits

    def open(self, splits: Splits, settings: ImageSettings, state: State) -> dict[str, Source]:
        trees = {name: [_scan(path) for path in paths] for name, paths in splits.items()}
        deciding = trees.get("train", [])
        if not any(tree.class_folders for tree in deciding):
            deciding = [tree for split in trees.values() for tree in split]
        # Sorted as text, as torchvision does, so that its pretrained models' labels hold.
        classes = sorted({name for tree in deciding for name in tree.class_folders})
        return {name: _source(split, classes, settings, state) for name, split in trees.items()}


def _has_classes(path: Path) -> bool:
    return any(files.holds(folder, IMAGE_EXTENSIONS) for folder in files.subfolders(path))


def _list_images(root: Path, folder: str, names: list[str], others: Counter[str]) -> files.Listing:
    images = [name for name in names if files.extension(name) in IMAGE_EXTENSIONS]
    if len(images) < len(names):
        kinds = (files.extension(name) or "no extension" for name in names)
        others.update(kind for kind in kinds if kind not in IMAGE_EXTENSIONS)
    return files.list_files(root, folder, sorted(images), others)


def _scan_part(root: Path, part: str | list[str]) -> tuple[list[files.Listing], Counter[str]]:
    """A class's folder, or some of the names in the root."""
    others: Counter[str] = Counter()
    found = files.walk(root, part) if isinstance(part, str) else [("", part)]
    return [_list_images(root, folder, names, others) for folder, names in found], others


def _scan(root: Path) -> _Tree:
    names = sorted(next(files.walk(root))[1])
    parts: list[str | list[str]] = [names[r.start : r.stop] for r in in_ranges(len(names), 4096)]
    parts += [f"{folder.name}/" for folder in files.subfolders(root)]
    listings: list[files.Listing] = []
    passed_over: Counter[str] = Counter()
    for found, others in parallel_map(
        partial(_scan_part, root), parts, f"indexing {root}", "parts"
    ):
        listings += found
        passed_over += others
    flat = [listing for listing in listings if not listing.folder]
    nested = [listing for listing in listings if listing.folder]
    loose = sum(len(listing.names) for listing in flat)
    nested.sort(key=lambda listing: listing.folder[:-1].partition("/"))
    labelled = sum(len(listing.names) for listing in nested)
    if labelled and loose >= labelled:
        raise SetupError(
            f"{root} holds {loose:,} images itself and {labelled:,} in subfolders, so "
            "it is neither flat nor a folder per class. Move one kind away."
        )
    if labelled and loose:
        passed_over["images outside the class folders"] = loose
    _report_passed_over(root, passed_over)
    if not labelled and not loose:
        raise SetupError(f"{root} holds no images, as user id {os.getuid()} sees it")
    if not labelled:
        return _Tree(root, flat, [])
    folders = [listing.folder[:-1] for listing in nested if listing.folder.count("/") == 1]
    return _Tree(root, [listing for listing in nested if listing.names], folders)


def _report_passed_over(path: Path, counts: Counter[str]) -> None:
    if counts:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common(20))
        log.warning("%s: passed over %s files: %s", path, f"{counts.total():,}", kinds)


def _source(
    trees: list[_Tree], classes: list[str], settings: ImageSettings, state: State
) -> ImageFiles:
    listings = [listing for tree in trees for listing in tree.listings]
    table = files.FileTable(listings)
    if not os.access(table.path(0), os.R_OK):  # a folder is often listable but not readable
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), table.path(0))
    check_image_files(table, settings, state)
    flat = [tree.root for tree in trees if not tree.class_folders]
    if len(flat) == len(trees):
        return ImageFiles(table, None, (), settings)
    if flat:
        raise SetupError(f"{flat[0]} has no class folders, but is joined with paths that do")
    label_of = {name: label for label, name in enumerate(classes)}
    labels = []
    for listing in listings:
        name = listing.folder.partition("/")[0]
        if name not in label_of:
            raise SetupError(
                f"{listing.root / name} is not in the train split: "
                + unknown_name("class", name, classes)
            )
        labels.append(label_of[name])
    counts = [len(listing.names) for listing in listings]
    return ImageFiles(table, np.repeat(np.array(labels, np.int64), counts), classes, settings)
