"""Lists the media files in a folder that is either flat or has a subfolder for each class."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from batchwire_server.decoders.image.pillow_open import IMAGE_EXTENSIONS
from batchwire_server.errors import SetupError, user_id_note
from batchwire_server.sources.layout.media_types import IMAGES, Media
from batchwire_server.storage import files
from batchwire_server.storage.file_table import Listing
from batchwire_server.storage.locations import Location

Item = TypeVar("Item")


@dataclass
class Tree:
    """The media files below one folder, and its class folders."""

    root: Location
    listings: list[Listing]
    class_folders: list[str]
    """The names of the subfolders that are classes. Empty for a flat folder."""
    with_other_files: set[str]
    """The class folders that hold files of other types."""


def is_image_name(name: str) -> bool:
    """Return whether a file name has an image's extension."""
    return files.extension(name) in IMAGE_EXTENSIONS


def class_of(listing: Listing) -> str:
    """Return the class of a listing's files, which is the name of their top folder."""
    return listing.folder.partition("/")[0]


def evenly_spaced(names: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` items, evenly spaced through the list."""
    return list(names[:: -(-len(names) // max_count)]) if names else []


def scan(root: Location, ignored: Collection[str] = (), media: Media = IMAGES) -> Tree:
    """List the media files below `root`, except those with an `ignored` extension.

    If subfolders hold most of the files, the subfolders are the classes, and the files directly in
    `root` are left out. Raises SetupError if there are no files, or if it is unclear whether the
    folder is flat.
    """
    parts, others, wanted = [], set(), media.extensions.difference(ignored)
    for folder, names in files.tree(root):
        groups = files.by_extension(names)
        if not groups.keys() <= media.extensions:
            others.add(folder.partition("/")[0])
        kept = [group for each, group in groups.items() if each in wanted]
        images = kept[0] if len(kept) == 1 else sorted(itertools.chain.from_iterable(kept))
        parts.append((folder, images))  # An empty folder is kept, because it is still a class.
    listings = files.look_up_tree(root, parts)
    flat = [listing for listing in listings if not listing.folder]
    nested = [listing for listing in listings if listing.folder]
    loose = sum(len(listing.names) for listing in flat)
    nested.sort(key=lambda listing: listing.folder[:-1].partition("/"))
    labelled = sum(len(listing.names) for listing in nested)
    if labelled and loose >= labelled:
        raise SetupError(
            f"{root} holds {loose:,} {media.noun}s itself and {labelled:,} in subfolders, so "
            "it is neither flat nor a folder per class. Move one kind away."
        )
    if not labelled and not loose:
        raise SetupError(f"{root} holds no {media.noun}s{user_id_note(root)}")
    if not labelled:
        return Tree(root, flat, [], others)
    folders = dict.fromkeys(each.folder[:-1] for each in nested if each.folder.count("/") == 1)
    filled = [listing for listing in nested if listing.names]
    return Tree(root, filled, list(folders), others)


def scan_classes(root: Location, media: Media) -> Tree:
    """Like `scan`, but a folder of only other files, such as thumbnails, is not a class.

    An empty folder is still a class.
    """
    tree = scan(root, media=media)
    others = tree.with_other_files - set(map(class_of, tree.listings))
    return replace(tree, class_folders=[name for name in tree.class_folders if name not in others])
