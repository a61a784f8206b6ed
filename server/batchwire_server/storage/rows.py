"""Reading a CSV or JSON Lines table of files into columns."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from batchwire_server.errors import SetupError
from batchwire_server.storage import lists
from batchwire_server.storage.locations import Location

JSON_LINES = (".jsonl", ".ndjson")
MAX_COLUMNS = 4096
_MOST_HEADING_LINES = 50
_BLANKS = " "
_LONGEST_NAME = 1024
_NONE: tuple[int, str, list[str]] = (0, ",", [])

Row = tuple[int, dict[str, str]]
"""A line's number, and its cells by column."""


@dataclass(frozen=True)
class Table:
    path: Location
    lines: list[int]
    """Each row's line number."""
    columns: dict[str, list[str]]
    """By name, in lower case. A missing cell is empty."""

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


def read_table(path: Location, is_file: Callable[[str], bool], file_column: str = "") -> Table:
    """`is_file` tells a cell that names a file, and so where the heading ends.

    Without a header, two columns are `file` and `label`; more are `file`, `2`, `3` and so on.
    """
    text = lists.read_text(path)
    if path.suffix.lower() in JSON_LINES:
        return _in_columns(path, _json_rows(path, text))
    try:
        return _in_columns(path, _csv_rows(path, text, is_file, file_column.lower()))
    except csv.Error as error:
        raise SetupError(f"{path}: {error}") from None


def _in_columns(path: Location, rows: Iterable[Row]) -> Table:
    lines: list[int] = []
    columns: dict[str, list[str]] = {}
    for number, cells in rows:
        for name, cell in cells.items():
            column = columns.setdefault(name, [])
            column += [""] * (len(lines) - len(column))
            column.append(cell)
        lines.append(number)
        if len(columns) > MAX_COLUMNS:
            raise SetupError(f"{path}, line {number}: a table may have {MAX_COLUMNS:,} columns")
    if not lines:
        raise SetupError(f"{path} lists nothing")
    for column in columns.values():
        column += [""] * (len(lines) - len(column))
    return Table(path, lines, columns)


def _json_rows(path: Location, text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                cells = json.loads(line).items()
            except (ValueError, AttributeError, RecursionError):
                raise SetupError(f"{path}, line {number}: expected a JSON object") from None
            yield number, {k.strip().lower(): "" if v is None else str(v).strip() for k, v in cells}


def cut_row(line: str, is_file: Callable[[str], bool]) -> tuple[str, list[str]] | None:
    """The separator and cells of a line that names a file."""
    for separator in lists.separators(line):
        if any(map(is_file, cells := lists.cut(line, separator))):
            return separator, cells
    cells = _cut_at_blanks(line, is_file)
    return (_BLANKS, cells) if is_file(cells[0]) else None


def _cut_at_blanks(line: str, is_file: Callable[[str], bool]) -> list[str]:
    """A name, which may hold blanks, and the rest of the line."""
    line = line.strip()
    for gap in re.finditer(r"\s+", line[:_LONGEST_NAME]):
        if is_file(name := line[: gap.start()].strip('"')):
            return [name, line[gap.end() :].strip().strip('"')]
    return [line.strip('"')]


def _find_header(
    lines: list[str], is_file: Callable[[str], bool], file_column: str
) -> tuple[int, str, list[str]]:
    """How many lines come before the rows, the separator, and the columns' names.

    The header is the last line before the first row, unless that is only a title.
    """
    heading: list[tuple[int, str, list[str]]] = []
    for number, line in enumerate(lines, 1):
        if lists.is_blank(line):
            continue
        separator = next(iter(lists.separators(line)), "\t")
        names = [name.lower() for name in lists.cut(line, separator)]
        if file_column and file_column in names:
            return number, separator, names
        if line.startswith("#") and not any(names[1:]):
            continue
        if not (row := cut_row(line, is_file)):
            heading.append((number, separator, names))
            continue
        separator, cells = row
        width = max(place for place, cell in enumerate(cells, 1) if cell)
        if heading and (any(heading[-1][2][1:]) or width == 1 or not is_file(cells[0])):
            return heading[-1]
        others = ["label"] if width <= 2 else [str(place) for place in range(2, width + 1)]
        return number - 1, separator, ["file", *others]
    return next((each for each in heading if any(each[2][1:])), heading[0] if heading else _NONE)


def _csv_rows(
    path: Location, text: str, is_file: Callable[[str], bool], file_column: str
) -> Iterator[Row]:
    start = text.split("\n", _MOST_HEADING_LINES)[:_MOST_HEADING_LINES]
    skipped, separator, names = _find_header(start, is_file, file_column)
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        raise SetupError(f"{path}, line {skipped}: two columns have the same name, in {names}")
    for number, cells in _cells(text.split("\n", skipped)[skipped:], separator, is_file):
        is_comment = cells[0].startswith("#") and not any(cells[1:])
        if is_comment or not any(cells):
            continue
        if any(cells[len(names) :]):
            raise SetupError(
                f"{path}, line {skipped + number}: it has more cells than the header, {names}"
            )
        yield skipped + number, {n: cell for n, cell in zip(names, cells, strict=False) if n}


def _cells(
    rest: list[str], separator: str, is_file: Callable[[str], bool]
) -> Iterator[tuple[int, list[str]]]:
    file = io.StringIO("".join(rest))
    if separator == _BLANKS:
        for number, line in enumerate(file, 1):
            yield number, [line] if line.startswith("# ") else _cut_at_blanks(line, is_file)
        return
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
    for row in reader:
        if row:
            yield reader.line_num, [cell.strip() for cell in row]
