"""Finding tables and lists that name images, and the images that they name."""

import contextlib
import csv
import os
import re
from collections.abc import Iterator

from batchwire_server.decoders.opening import IMAGE_EXTENSIONS
from batchwire_server.sources.image_trees import is_image_name
from batchwire_server.sources.splits import split_within
from batchwire_server.storage import files, lists, rows
from batchwire_server.storage.locations import Location

TABLES = (".csv", ".tsv", *rows.JSON_LINES)
LISTS = (".txt", ".lst", ".list")
EXTENSION_PATTERN = "|".join(map(re.escape, sorted(IMAGE_EXTENSIONS)))

_EXTENSION = re.compile(EXTENSION_PATTERN.encode(), re.IGNORECASE)
_FIRST_LINES = 8


def peek(path: Location) -> list[str]:
    """Some lines, comments aside, decoded as files' names are, to be compared with those."""
    if not files.is_file(path):
        return []
    return [os.fsdecode(line) for line in lists.peek_lines(path) if not line.startswith(b"# ")]


def cut(line: str) -> list[str]:
    """The cells of a line that names an image; none for any other."""
    with contextlib.suppress(csv.Error):
        if found := rows.cut_row(line, is_image_name):
            return found[1]
    return []


def names_images(path: Location) -> bool:
    """Prose may mention an image, so most lines of a list must start with one."""
    extension = files.extension(path.name)
    if extension not in (*TABLES, *LISTS) or not files.is_file(path):
        return False
    if not _EXTENSION.search(lists.first_bytes(path)):
        return False
    if extension in TABLES:
        return True
    lines = peek(path)
    names = [cells[0] for cells in map(cut, lines) if cells and is_image_name(cells[0])]
    if 2 * len(names) < max(1, len(lines) - 2):
        return False
    return " " not in names[0] or bool(folder_with(path, names[0]))


def is_submission(path: Location) -> bool:
    """A competition's example of an answer, whose labels are made up."""
    return "submission" in path.name.lower()


def first_name(path: Location) -> str:
    cells = (cell for line in peek(path) for cell in cut(line))
    return next(filter(is_image_name, cells), "")


def image_folders(table: Location) -> list[Location]:
    """Where a table's images are looked for, in this order."""
    stem = table.stem
    names = ["", stem, "images", f"{stem}_images", f"images/{stem}", f"{stem}/images"]
    split, _ = split_within(stem) or ("train", [])  # as for `labels.csv` and `trainLabels.csv`
    names += [split, f"{split}_images", f"images/{split}", f"{split}/{split}", "images/images"]
    # With `Images` for `images`, and so on.
    there = files.subfolders(table.parent) if files.can_list(table) else []
    spelt = {each.name.lower(): each.name for each in there} | {
        each.name: each.name for each in there
    }
    tops = (name.partition("/") for name in names)
    names = [
        spelt.get(top, spelt.get(top.lower(), top)) + slash + rest for top, slash, rest in tops
    ]
    return [table.parent / name for name in dict.fromkeys(names)]


def folder_with(table: Location, name: str) -> Location | None:
    return next((each for each in image_folders(table) if lists.is_file_in(each, name)), None)


def _first_cells(table: Location) -> Iterator[str]:
    for line in peek(table)[:_FIRST_LINES]:
        yield from (cell.strip(' "') for cell in re.split(r"[\t,;|:{}]", line))


def missing_extension(table: Location, root: Location | None = None) -> str:
    """For a table of bare ids: the extension of the images that have those names, or ""."""
    if files.extension(table.name) not in (*TABLES, *LISTS):
        return ""
    cells = set(_first_cells(table))
    for folder in [root] if root else image_folders(table):
        for image in files.contents(folder, *IMAGE_EXTENSIONS) if files.is_folder(folder) else ():
            if image.stem in cells:
                return image.suffix
    return ""
