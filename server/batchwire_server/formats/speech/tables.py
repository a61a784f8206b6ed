"""Manifests with separators: pairs of paths, tables with a header, and LJSpeech's bars."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from batchwire._core.text import shorten
from batchwire_server.errors import SetupError
from batchwire_server.formats.speech.entries import Manifest
from batchwire_server.formats.speech.rows import AUDIO_COLUMNS, Row, from_rows
from batchwire_server.formats.speech.settings import SpeechSettings
from batchwire_server.sources.media import RECORDINGS
from batchwire_server.storage import files, lists
from batchwire_server.storage.locations import Location

_LINES_LOOKED_AT, _MOST_HEADING_LINES = 64, 5
_TRANSCRIPT_EXTENSIONS = (".txt", ".lab", ".trn", ".wrd")

Line = tuple[int, str]


def read_table(path: Location, settings: SpeechSettings) -> Manifest:
    numbered = enumerate(lists.read_lines(path), 1)
    filled = ((number, line.strip()) for number, line in numbered if not lists.is_blank(line))
    lines, root = list(itertools.islice(filled, _LINES_LOOKED_AT)), settings.root_folder
    try:
        if settings.text_column is None and _pairs_files(lines, root or path.parent):
            return _read_pairs(path, root or path.parent)
        if header := _header(lines):
            return _read_under_header(path, *header, settings)
        return _read_without_header(path, lines, settings)
    except csv.Error as error:
        raise SetupError(f"{path}: its first lines cannot be read: {error}") from None


def _pair(cells: list[str]) -> list[str] | None:
    for ordered in (cells, cells[::-1]):
        if RECORDINGS.is_name(ordered[0]):
            return [lists.listed_path(cell) for cell in ordered]
    return None


def _pairs_files(lines: Sequence[Line], root: Location) -> bool:
    """Whether the first entry is a recording's path and a transcript's."""
    uncommented = [line for _, line in lines if not line.startswith("#")]
    for line in uncommented[: _MOST_HEADING_LINES + 1] or [line for _, line in lines]:
        cuts = [list(filter(None, lists.cut(line, each))) for each in lists.separators(line)]
        for cells in (*cuts, [cell.strip('"') for cell in line.rsplit(None, 1)]):
            if len(cells) == 2 and (pair := _pair(cells)):
                if files.extension(pair[1]) in _TRANSCRIPT_EXTENSIONS:
                    return True
                if lists.is_file_in(root, pair[1]):
                    return True
    return False


def _read_pairs(path: Location, root: Location) -> Manifest:
    rows = lists.read_rows(path, 2, "a recording's path and a transcript's path", _pair)
    return Manifest(path, root, [row[0] for row in rows], text_files=[row[1] for row in rows])


def _header(lines: Sequence[Line]) -> tuple[int, str, list[str], bool] | None:
    """Its line's number, the separator, the names, and whether it has quotes."""
    for number, line in lines[:_MOST_HEADING_LINES]:
        for separator in lists.separators(line) or ",":
            names = [cell.lower() for cell in lists.cut(line.rstrip(separator), separator)]
            if set(names).intersection(AUDIO_COLUMNS) and not any(map(RECORDINGS.is_name, names)):
                return number, separator, names, '"' in line
    return None


def _read_under_header(
    path: Location,
    number: int,
    separator: str,
    names: list[str],
    has_quotes: bool,
    settings: SpeechSettings,
) -> Manifest:
    named = list(filter(None, names))
    if len(set(named)) < len(named):
        raise SetupError(f"{path}, line {number}: two columns have one name")
    root, least = path.parent, len(names)
    is_common_voice = {"client_id", "path", "sentence"} <= set(names)
    if is_common_voice:
        least = min(least, names.index("sentence") + 2)  # editors trim the empty cells after it
        root = root / "clips" if files.is_folder(root / "clips") else root
    # There a quotation mark is a character like any other, and a sentence may have just one.
    is_literal = separator == "|" or (is_common_voice and separator == "\t")
    rows = _rows(path, number, separator, names, least, has_quotes or not is_literal)
    return from_rows(path, settings.root_folder or root, rows, settings)


def _as_csv_writes(cells: list[str], separator: str, quoting: Any) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=separator, quoting=quoting, lineterminator="").writerow(cells)
    return line.getvalue()


def _literal_cells(line: str, separator: str) -> list[str]:
    """Quotation marks are characters like any other, unless a spreadsheet has saved the line."""
    line = line.rstrip("\r\n")
    if '"' in line:
        cells = next(csv.reader([line], delimiter=separator))
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
            if _as_csv_writes(cells, separator, quoting) == line:
                return cells
    return line.split(separator)


def _numbered_cells(
    lines: Iterable[str], separator: str, is_quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row, after the number of lines that have been read."""
    if not is_quoted:
        return enumerate((_literal_cells(line, separator) for line in lines), 1)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    return ((reader.line_num, cells) for cells in reader)


def _rows(
    path: Location, skipped: int, separator: str, names: list[str], least: int, is_quoted: bool
) -> Iterator[Row]:
    lines, number = itertools.islice(lists.read_lines(path), skipped, None), skipped + 1
    try:
        for read, uncut in _numbered_cells(lines, separator, is_quoted):
            cells, place = [cell.strip() for cell in uncut], f"line {number}"
            number = skipped + read + 1
            if not any(cells) or (cells[0].startswith("#") and not any(cells[1:])):
                continue
            if len(cells) < least or any(cells[len(names) :]):
                raise SetupError(
                    f"{path}, {place}: expected {len(names)} cells, found {len(cells)}: "
                    f"{shorten(separator.join(cells), 200)!r}"
                )
            yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise SetupError(f"{path}, line {number}: its quotes cannot be read: {error}") from None


def _read_without_header(
    path: Location, lines: Sequence[Line], settings: SpeechSettings
) -> Manifest:
    """The first cell is the recording, and the others are named by their numbers."""
    root = settings.root_folder or path.parent
    for number, line in lines[:_MOST_HEADING_LINES]:
        for separator in sorted(lists.separators(line), key=lambda each: each != "|"):
            cells = _cells(line, separator)
            is_id = bool(cells) and lists.is_file_in(root, f"wavs/{cells[0]}.wav")
            if not is_id and not (cells and RECORDINGS.is_name(cells[0])):
                continue
            names = ["path", *map(str, range(2, len(cells) + 1))]
            if (is_id or separator == "|") and len(cells) == 2:
                names = ["path", "text"]
            elif (is_id or separator == "|") and _has_two_texts(lines, separator):
                names = ["path", "text", "normalized_text"]
            # A line with an id and words is no heading, even if its file is missing.
            entries = (n for n, each in lines if n == number or _is_entry(each, separator))
            skipped = next(entries) - 1
            rows = _rows(path, skipped, separator, names, len(names), separator != "|")
            manifest = from_rows(path, root, rows, settings)
            if is_id:
                manifest.recordings = [f"wavs/{each}.wav" for each in manifest.recordings]
            return manifest
    return _read_pairs(path, root)  # which names the line at fault


def _cells(line: str, separator: str) -> list[str]:
    line = line.rstrip(separator)
    cells = _literal_cells(line, separator) if separator == "|" else lists.cut(line, separator)
    return [cell.strip() for cell in cells]


def _is_entry(line: str, separator: str) -> bool:
    return any(_cells(line, separator)[1:])


def _has_two_texts(lines: Sequence[Line], separator: str) -> bool:
    """LJSpeech's are often the same. Other lists have a speaker in one of these places."""
    rows = [_cells(line, separator) for _, line in lines]
    return any(len(cells) == 3 and cells[1] == cells[2] for cells in rows)
