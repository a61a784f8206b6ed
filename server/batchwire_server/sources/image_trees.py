"""Scanning a folder of images, flat or with a folder per class."""

import logging
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from batchwire_server.core.parallel import in_ranges, parallel_map
from batchwire_server.decoders.images import IMAGE_EXTENSIONS
from batchwire_server.errors import SetupError
from batchwire_server.storage import files

_MOST_EXAMPLES = 16

log = logging.getLogger(__name__)


@dataclass
class OtherFiles:
    """Files of one folder and one extension that are not images."""

    root: Path
    folder: str
    extension: str
    count: int
    examples: list[str]

    def path(self, name: str) -> Path:
        return self.root / self.folder / name


@dataclass
class Tree:
    """The images below one path."""

    root: Path
    listings: list[files.Listing]
    class_folders: list[str]
    """Empty in a flat folder."""
    others: list[OtherFiles]


def is_image_name(name: str) -> bool:
    return files.extension(name) in IMAGE_EXTENSIONS


def class_of(listing: files.Listing | OtherFiles) -> str:
    return listing.folder.partition("/")[0]


def other_files(root: Path, folder: str, names: Iterable[str]) -> list[OtherFiles]:
    by_extension: dict[str, list[str]] = {}
    for name in names:
        if (extension := files.extension(name)) not in IMAGE_EXTENSIONS:
            by_extension.setdefault(extension, []).append(name)
    return [
        OtherFiles(root, folder, extension, len(found), spread(sorted(found), _MOST_EXAMPLES))
        for extension, found in sorted(by_extension.items())
    ]


def spread(names: list[str], most: int) -> list[str]:
    """Some from all over the list."""
    return names[:: -(-len(names) // most)] if names else []


def _scan_part(
    root: Path, part: str | list[str]
) -> tuple[list[files.Listing], list[OtherFiles], Counter[str]]:
    """A class's folder, or some of the names in the root."""
    listings, others, irregular = [], [], Counter[str]()
    for folder, names in files.walk(root, part) if isinstance(part, str) else [("", part)]:
        images = [name for name in names if files.extension(name) in IMAGE_EXTENSIONS]
        if len(images) < len(names):
            others += other_files(root, folder, names)
        listings.append(files.list_files(root, folder, sorted(images), irregular))
    return listings, others, irregular


def scan(root: Path) -> Tree:
    names = sorted(next(files.walk(root))[1])
    parts: list[str | list[str]] = [names[r.start : r.stop] for r in in_ranges(len(names), 4096)]
    parts += [f"{folder.name}/" for folder in files.subfolders(root)]
    listings: list[files.Listing] = []
    others: list[OtherFiles] = []
    passed_over: Counter[str] = Counter()
    for found, not_images, irregular in parallel_map(
        partial(_scan_part, root), parts, f"indexing {root}", "parts"
    ):
        listings += found
        others += not_images
        passed_over += irregular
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
    report_passed_over(root, others, passed_over)
    if not labelled and not loose:
        raise SetupError(f"{root} holds no images, as user id {os.getuid()} sees it")
    if not labelled:
        return Tree(root, flat, [], others)
    folders = [listing.folder[:-1] for listing in nested if listing.folder.count("/") == 1]
    return Tree(root, [listing for listing in nested if listing.names], folders, others)


def report_passed_over(path: Path, others: list[OtherFiles], more: Counter[str]) -> None:
    counts = more.copy()
    for each in others:
        counts[each.extension or "no extension"] += each.count
    if counts:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common(20))
        log.warning("%s: passed over %s files: %s", path, f"{counts.total():,}", kinds)
