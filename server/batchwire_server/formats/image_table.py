"""A CSV or JSON Lines table of file names and labels."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batchwire._core.text import unknown_name
from batchwire_server.decoders.images import IMAGE_EXTENSIONS, ImageSettings
from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.image_files import ImageFiles
from batchwire_server.sources.pixels import check_image_files
from batchwire_server.sources.splits import split_named, splits_by_name
from batchwire_server.state import State
from batchwire_server.storage import files, lists

_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson")
_LABEL_COLUMNS = ("label", "class", "category", "target", "class_name", "class_id")
_INTEGER = re.compile(r"([+-]?\d{1,18})(\.0*)?", re.ASCII)
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+", re.ASCII)


@dataclass(frozen=True)
class TableSettings(ImageSettings):
    root_folder: Path | None = None
    file_column: str = ""
    label_column: str = ""
    extension: str = ""
    """Added to each name, for tables that list bare ids."""


Row = tuple[int, dict[str, str]]
"""A line's number, and its cells by column in lower case."""


def _json_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(lists.read_text(path).split("\n"), 1):
        if line.strip():
            try:
                cells = json.loads(line).items()
            except (ValueError, AttributeError, RecursionError):
                raise SetupError(f"{path}, line {number}: expected a JSON object") from None
            yield number, {k.strip().lower(): "" if v is None else str(v).strip() for k, v in cells}


def _csv_rows(path: Path, settings: TableSettings) -> Iterator[Row]:
    """The header is the last line before the first that names an image."""
    text = lists.read_text(path)
    lines = [line for line in text.split("\n", 50)[:50] if line.strip(' \t,;|"')]
    wanted = [settings.file_column.lower()] if settings.file_column else IMAGE_EXTENSIONS
    first = next((n for n, line in enumerate(lines) if any(w in line.lower() for w in wanted)), 1)
    first += bool(settings.file_column)
    heading = lines[first - 1] if 0 < first <= len(lines) else ""
    separator = max("\t,;|", key=(heading or "".join(lines[:1])).count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in reader if any(map(str.strip, row)))
    try:
        header = [next(rows, []) for _ in range(first)][-1] if first else ["file", "label"]
        names = [name.lower() for name in header]
        for cells in rows:
            if cells[0].startswith("#") and not any(cells[1:]):
                continue
            if any(cells[len(names) :]):
                raise csv.Error(f"it has more cells than the header, {header}")
            yield (
                reader.line_num,
                {name: cell for name, cell in zip(names, cells, strict=False) if name},
            )
    except csv.Error as error:
        raise SetupError(f"{path}, line {reader.line_num}: {error}") from None


def _column(path: Path, key: str, given: str, candidates: list[str], first: dict[str, str]) -> str:
    if given and given.lower() not in first:
        raise SetupError(f"{path}: {key}: {unknown_name('column', given, first)}")
    if not given and len(candidates) != 1:
        raise SetupError(f"{path}: set {key} to one of its columns: {', '.join(first)}")
    return given.lower() or candidates[0]


def _read(path: Path, settings: TableSettings) -> tuple[list[files.Listing], list[str] | None]:
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    rows = list(_json_rows(path) if is_json else _csv_rows(path, settings))
    if not rows:
        raise SetupError(f"{path} lists nothing")
    first = rows[0][1]
    named = [name for name, cell in first.items() if files.extension(cell) in IMAGE_EXTENSIONS]
    columns = [_column(path, "file_column", settings.file_column, named, first)]
    others = [name for name in first if name not in columns]
    if others or settings.label_column:
        usual = [name for name in others if name in _LABEL_COLUMNS]
        columns.append(_column(path, "label_column", settings.label_column, usual or others, first))
    for number, cells in rows:
        for column in columns:
            if (
                not cells.get(column)
                or "\0" in cells[column]
                or (column != columns[0] and _is_fraction(cells[column]))
            ):
                expected = "a file's name" if column == columns[0] else "a class's name or number"
                raise SetupError(f"{path}, line {number}: expected {expected} in {column!r}")
    names = [lists.listed_path(cells[columns[0]]) + settings.extension for _, cells in rows]
    beside = (path.parent, path.parent / path.stem, path.parent / "images")
    root = settings.root_folder or next((f for f in beside if (f / names[0]).exists()), path.parent)
    labels = [cells[columns[1]] for _, cells in rows] if len(columns) > 1 else None
    return files.look_up_listed(path, root, names), labels


def _is_fraction(cell: str) -> bool:
    return bool(_FRACTION.fullmatch(cell)) and not _INTEGER.fullmatch(cell)


def _is_table(path: Path) -> bool:
    start = lists.first_text(path).lower() if path.is_file() else ""
    return any(extension in start for extension in IMAGE_EXTENSIONS)


def _tables(path: Path) -> list[Path]:
    return list(filter(_is_table, files.contents(path, *_ENDINGS)))


class ImageTableFormat(Format[TableSettings]):
    name = "image-table"
    settings = TableSettings

    def recognises(self, path: Path) -> bool:
        """In a folder of classes, a table is as likely to be notes."""
        found = _tables(path)
        stems = [each.stem.lower() for each in found]
        return (
            found == [path]
            or any(s in ("metadata", "labels") or split_named(s) for s in stems)
            or bool(self._in_splits(path))
        )

    def _in_splits(self, path: Path) -> Splits:
        named = ((split_named(f.name), f) for f in files.subfolders(path)) if path.is_dir() else ()
        found = (
            (name, [t for t in _tables(f) if t.stem == "metadata"]) for name, f in named if name
        )
        return {name: tables for name, tables in found if tables}

    def find_splits(self, path: Path, settings: TableSettings) -> Splits:
        found = _tables(path) or files.contents(path, *_ENDINGS)
        return self._in_splits(path) or splits_by_name(found or [path], path)

    def open(self, splits: Splits, settings: TableSettings, state: State) -> dict[str, Source]:
        read = {name: [_read(path, settings) for path in paths] for name, paths in splits.items()}
        words = {
            name: {w for _, labels in each for w in labels or ()} for name, each in read.items()
        }
        everything = set().union(*words.values())
        classes: list[str] = []
        if not all(map(_INTEGER.fullmatch, everything)):
            classes = sorted(words.get("train") or everything)
            _check_spelling(classes, next(iter(splits.values()))[0])
        label_of: dict[str, Any] = {name: label for label, name in enumerate(classes)}
        sources: dict[str, Source] = {}
        for name, tables in read.items():
            table = files.FileTable([listing for listings, _ in tables for listing in listings])
            check_image_files(table, settings, state)
            cells = [cell for _, labels in tables for cell in labels or ()]
            if cells and len(cells) < len(table):
                raise SetupError(f"{splits[name][0]} is joined with a table that has no labels")
            if classes and (unknown := sorted(words[name] - label_of.keys())):
                raise SetupError(f"{splits[name][0]}: {unknown_name('class', unknown[0], classes)}")
            labels = [label_of[cell] if classes else int(cell.partition(".")[0]) for cell in cells]
            sources[name] = ImageFiles(
                table, np.array(labels, np.int64) if cells else None, classes, settings
            )
        return sources


def _check_spelling(classes: list[str], path: Path) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        if (other := seen.setdefault(name.casefold(), name)) != name and len(name) > 1:
            raise SetupError(f"{path}: are {other!r} and {name!r} one class? Spell them alike.")
