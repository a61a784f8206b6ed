"""Manifests with separators: pairs of paths, tables with a header, and LJSpeech's bars."""

import csv
import itertools
from collections.abc import Iterator, Sequence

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


def _rows(
    path: Location, skipped: int, separator: str, names: list[str], least: int, is_quoted: bool
) -> Iterator[Row]:
    reader = csv.reader(
        itertools.islice(lists.read_lines(path), skipped, None),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = skipped + 1
    try:
        for uncut in reader:
            cells, place = [cell.strip() for cell in uncut], f"line {number}"
            number = skipped + reader.line_num + 1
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
            cells = line.split("|") if separator == "|" else lists.cut(line, separator)
            name = cells[0].strip()
            is_id = separator == "|" and lists.is_file_in(root, f"wavs/{name}.wav")
            if not is_id and not RECORDINGS.is_name(name):
                continue
            names = ["path", *map(str, range(2, len(cells) + 1))]
            if separator == "|" and len(cells) == 2:
                names = ["path", "text"]
            elif separator == "|" and _has_two_texts(lines):
                names = ["path", "text", "normalized_text"]
            # An id is no heading, even if its file is missing.
            skipped = next(n for n, each in lines if n == number or separator in each) - 1
            rows = _rows(path, skipped, separator, names, len(names), separator != "|")
            manifest = from_rows(path, root, rows, settings)
            if is_id:
                manifest.recordings = [f"wavs/{each}.wav" for each in manifest.recordings]
            return manifest
    return _read_pairs(path, root)  # which names the line at fault


def _has_two_texts(lines: Sequence[Line]) -> bool:
    """LJSpeech's are often the same. Other lists have a speaker in one of these places."""
    rows = [line.split("|") for _, line in lines]
    return any(len(cells) == 3 and cells[1].strip() == cells[2].strip() for cells in rows)
