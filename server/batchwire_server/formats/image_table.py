"""A CSV or JSON Lines table of file names and labels."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from batchwire._core.text import shorten, unknown_name
from batchwire_server.decoders.images import IMAGE_EXTENSIONS
from batchwire_server.errors import SetupError
from batchwire_server.formats import table_files
from batchwire_server.formats.table_rows import ImageRows, TableSettings, read_rows
from batchwire_server.sources import columns, image_trees, labels
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.image_files import ImageFiles
from batchwire_server.sources.pixels import check_image_files
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.sources.splits import split_named, splits_by_name
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.file_table import FileTable, Listing
from batchwire_server.storage.locations import Location

_MOST_LISTS = 64
_OVERRULE = 'If each row is a sample and each different cell a class, set labels = "classes".'


@dataclass(frozen=True)
class _Part:
    """What one table or folder adds to a split."""

    origin: Location
    listings: list[Listing]
    labels: list[str]


def _tables(path: Location) -> list[Location]:
    return list(filter(table_files.names_images, files.contents(path, *table_files.TABLES)))


def _lists(path: Location) -> list[Location]:
    found = files.contents(path, *table_files.LISTS)
    return list(filter(table_files.names_images, found[:_MOST_LISTS]))


def _is_usual(table: Location) -> bool:
    return table.stem.lower() in ("metadata", "labels") or bool(split_named(table.stem))


def _in_splits(path: Location) -> Splits:
    named = (
        ((split_named(f.name), f) for f in files.subfolders(path)) if files.is_folder(path) else ()
    )
    found = ((name, [t for t in _tables(f) if t.stem == "metadata"]) for name, f in named if name)
    return {name: tables for name, tables in found if tables}


class ImageTableFormat(Format[TableSettings]):
    name = "image-table"
    settings = TableSettings

    def recognises(self, path: Location) -> bool:
        """In a folder of classes, a table is as likely to be notes."""
        if not files.is_folder(path):
            is_csv = files.extension(path.name) in (".csv", ".tsv")
            return table_files.names_images(path) or (
                is_csv and bool(table_files.missing_extension(path))
            )
        if any(map(_is_usual, _tables(path))) or _in_splits(path):
            return True
        return bool(_lists(path)) and not files.holds(path, IMAGE_EXTENSIONS)

    def find_splits(self, path: Location, settings: TableSettings) -> Splits:
        found = _tables(path) or _lists(path) or files.contents(path, *table_files.TABLES)
        return _in_splits(path) or splits_by_name(found or [path], path)

    def open_paths(
        self, paths: list[Location], settings: TableSettings, state: State
    ) -> dict[str, Source]:
        """A table's own column of splits comes before its name."""
        parts: dict[str, list[_Part]] = {}
        tables = []
        for path in paths:
            for name, found in self.find_splits(path, settings).items():
                for table in found:
                    tables.append(rows := read_rows(table, settings))
                    for split in dict.fromkeys(rows.splits or [name]):
                        parts.setdefault(split, []).append(_part(rows, split))
        return _sources(parts, tables, settings, state)

    def open(self, splits: Splits, settings: TableSettings, state: State) -> dict[str, Source]:
        """A split may also be a folder, which holds its table or is laid out as `image-folder`."""
        parts: dict[str, list[_Part]] = {name: [] for name in splits}
        tables = []
        for name, paths in splits.items():
            for path in paths:
                found = list(filter(_is_usual, _tables(path))) if files.is_folder(path) else [path]
                if len(found) > 1:
                    raise SetupError(f"{path} holds several tables. Name one under `splits`.")
                if found:
                    tables.append(rows := read_rows(found[0], settings))
                    parts[name].append(_part(rows, name))
                else:
                    parts[name].append(_folder_part(path, settings))
        return _sources(parts, tables, settings, state)


def _part(rows: ImageRows, split: str) -> _Part:
    path, names, cells = rows.table.path, rows.names, rows.labels
    if rows.splits:
        if split not in rows.splits:
            raise NeedsKeys(
                f"{path}: {unknown_name('split', split, sorted(set(rows.splits)))} "
                "To serve all its rows in each split that names it",
                {"split_column": ""},
            )
        chosen = [row for row, each in enumerate(rows.splits) if each == split]
        names = [names[row] for row in chosen]
        cells = [cells[row] for row in chosen] if cells else []
    return _Part(path, files.look_up_listed(path, rows.root, names), cells)


def _folder_part(path: Location, settings: TableSettings) -> _Part:
    tree = image_trees.scan(path)
    if not tree.class_folders or settings.labels == "none":
        return _Part(path, tree.listings, [])
    cells = [image_trees.class_of(listing) for listing in tree.listings for _ in listing.names]
    return _Part(path, tree.listings, cells)


def _sources(
    parts: dict[str, list[_Part]], tables: list[ImageRows], settings: TableSettings, state: State
) -> dict[str, Source]:
    words = {name: {c for part in each for c in part.labels} for name, each in parts.items()}
    everything = set().union(*words.values())
    classes: list[str] = []
    if not all(map(columns.INTEGER.fullmatch, everything)):
        classes = sorted(words.get("train") or everything)
    if settings.labels is None:
        _check_spelling(classes, next(iter(parts.values()))[0].origin)
        _check_values(tables, settings)
        for rows in tables:
            _check_repeats(rows)
    label_of = {name: label for label, name in enumerate(classes)}
    sources: dict[str, Source] = {}
    for name, each in parts.items():
        table = FileTable([listing for part in each for listing in part.listings])
        check_image_files(table, settings, state)
        cells = [cell for part in each for cell in part.labels]
        if cells and len(cells) < len(table):
            raise SetupError(f"{each[0].origin} is joined with a table that has no labels")
        if classes and (unknown := sorted(words[name] - label_of.keys())):
            raise SetupError(f"{each[0].origin}: {unknown_name('class', unknown[0], classes)}")
        numbers = [label_of[cell] if classes else int(cell.partition(".")[0]) for cell in cells]
        sources[name] = ImageFiles(
            table, np.array(numbers, np.int64) if cells else None, classes, settings
        )
    return sources


def _check_spelling(classes: list[str], path: Location) -> None:
    if twice := labels.spelt_twice(classes, ignore_case=True):
        raise SetupError(f"{path}: are {twice[0]!a} and {twice[1]!a} one class? Spell them alike.")


def _check_values(tables: list[ImageRows], settings: TableSettings) -> None:
    counts = Counter(cell for rows in tables for cell in rows.labels)
    if doubt := labels.doubt_about(counts):
        value, cause = doubt
        rows = next(rows for rows in tables if value in rows.labels)
        place = rows.table.place(rows.labels.index(value))
        raise SetupError(f"{place}: {shorten(value, 100)!r} {cause}. {_OVERRULE}")
    if labels.look_like_ids(counts) and not settings.label_column:
        rows = next(rows for rows in tables if rows.labels)
        if rows.label_column not in columns.LABELS:
            raise NeedsKeys(
                f"{rows.table.path}: no two rows agree in {rows.label_column!r}, so it looks like "
                "ids. If they are labels, name it as label_column. To serve the images alone",
                {"labels": "none"},
            )


def _check_repeats(rows: ImageRows) -> None:
    """A row for each box or label. Rows that are plain repeats are samples, as for weighting."""
    if not rows.labels or len(set(rows.names)) == len(rows.names):
        return
    boxes = [cells for name, cells in rows.table.columns.items() if columns.is_box(name)]
    first_row: dict[str, int] = {}
    for row, name in enumerate(rows.names):
        first = first_row.setdefault(name, row)
        if rows.labels[first] != rows.labels[row]:
            different = "classes"
        elif any(cells[first] != cells[row] for cells in boxes):
            different = "boxes"
        else:
            continue
        raise SetupError(
            f"{rows.table.place(row)}: {name} is listed {rows.names.count(name):,} times with "
            f"different {different}, and a row for each box or label is not read. {_OVERRULE}"
        )
