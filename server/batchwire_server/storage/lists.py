"""Text files that list samples, a line each, however they were saved or typed."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from batchwire._core.text import byte_size, shorten
from batchwire_server.core.limits import MAX_LIST_BYTES
from batchwire_server.errors import SetupError
from batchwire_server.storage import journal
from batchwire_server.storage.packed import PackedFile

Row = TypeVar("Row")

_SEPARATORS = "\t,;|"
_MOST_HEADING_LINES = 5


def read_text(path: Path) -> str:
    file = PackedFile.at(path)
    journal.note(file)
    if file.size > MAX_LIST_BYTES:
        raise SetupError(f"{path} is over the limit of {byte_size(MAX_LIST_BYTES)} for a list")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 (at byte {error.start}). Save it so.") from None
    if "\0" in text:
        raise SetupError(f"{path} is not UTF-8 text: it holds a NUL. Save it as UTF-8.")
    return text


def first_text(path: Path) -> str:
    """The start of a file, for recognising it."""
    with open(path, "rb") as file:
        return file.read(1 << 14).decode(errors="replace").replace("\0", "")


def _readings(line: str, columns: int) -> Iterator[list[str]]:
    """The ways in which a line could be cut into so many cells."""
    for separator in _SEPARATORS:
        if separator in line:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            yield [cell.strip() for cell in cells if cell.strip()]
    yield [cell.strip('"') for cell in line.rsplit(None, columns - 1)]


def read_rows(
    path: Path, columns: int, expected: str, parse: Callable[[list[str]], Row | None]
) -> list[Row]:
    """What `parse` makes of each line's cells; it gives None for cells that do not fit.

    Blank lines and comments are skipped, and so is a heading that could not be a mistyped row.
    """
    rows: list[Row] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        line = line.strip()
        if not line.strip(_SEPARATORS + '" '):
            continue
        try:
            fitting = (cells for cells in _readings(line, columns) if len(cells) == columns)
            row = next((row for row in map(parse, fitting) if row is not None), None)
        except csv.Error:
            row = None
        if row is not None:
            rows.append(row)
        elif not line.startswith("#") and (rows or not _is_heading(line, number)):
            raise SetupError(
                f"{path}, line {number}: expected {expected}, found {shorten(line, 200)!r}"
            )
    if not rows:
        raise SetupError(f"{path} lists nothing: expected lines of {expected}")
    return rows


def _is_heading(line: str, number: int) -> bool:
    names_a_file = any(
        word.strip("\"'").rpartition(".")[2].isalpha() and "." in word.rstrip(".")
        for word in line.translate(dict.fromkeys(map(ord, _SEPARATORS), " ")).split()
    )
    return number <= _MOST_HEADING_LINES and not names_a_file and not line[0].isdigit()


def listed_path(cell: str) -> str:
    """A list made on Windows has backslashes."""
    return cell.replace("\\", "/")
