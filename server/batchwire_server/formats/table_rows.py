"""From one table to its images and their labels: which column is which, and where the files are."""

import functools
import logging
from dataclasses import dataclass
from typing import Literal

from batchwire._core.text import shorten, unknown_name
from batchwire_server.decoders.images import ImageSettings
from batchwire_server.errors import SetupError
from batchwire_server.formats import table_files
from batchwire_server.sources import columns
from batchwire_server.sources.image_trees import is_image_name
from batchwire_server.sources.labels import is_fraction
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.sources.splits import split_named
from batchwire_server.storage import files, lists
from batchwire_server.storage.locations import Location
from batchwire_server.storage.rows import Table, read_table

_MOST_FOLDERS_SEARCHED = 32
_MOST_SPLITS = 32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableSettings(ImageSettings):
    root_folder: Location | None = None
    file_column: str = ""
    label_column: str = ""
    split_column: str | None = None
    """Unset, it is looked for. "" ignores it."""
    extension: str = ""
    """Added to each name, for tables that list bare ids."""
    labels: Literal["classes", "none"] | None = None
    """"classes" makes a sample of each row and a class of each value, whatever they look like."""


@dataclass(frozen=True)
class ImageRows:
    table: Table
    root: Location
    names: list[str]
    label_column: str
    """Empty without labels."""
    splits: list[str]
    """Each row's, if the table has rows of several."""

    @property
    def labels(self) -> list[str]:
        return self.table.columns[self.label_column] if self.label_column else []


def read_rows(path: Location, settings: TableSettings) -> ImageRows:
    @functools.cache
    def is_id_of_a_file(cell: str) -> bool:
        return bool(cell and _folder_with(path, cell + settings.extension, settings))

    is_file = is_id_of_a_file if settings.extension else is_image_name
    table = read_table(path, is_file, settings.file_column)
    file_column = _given(table, "file_column", settings.file_column)
    if not file_column:
        first_cells = {name: next(filter(None, cells), "") for name, cells in table.columns.items()}
        found = [name for name, cell in first_cells.items() if is_file(cell)]
        file_column = _file_column(table, found, settings)
    _check_cells(table, file_column, "a file's name")
    names = [lists.listed_path(cell) + settings.extension for cell in table.columns[file_column]]
    split_column = _split_column(table, file_column, settings)
    label_column = _label_column(table, (file_column, split_column), settings)
    if label_column:
        _check_cells(table, label_column, "a class's name or number", fractions=False)
        _check_header(table, file_column, label_column)
    used = (file_column, split_column, label_column)
    if unused := [name for name in table.columns if name not in used]:
        log.info("%s: these columns are not served: %s", path, shorten(", ".join(unused), 500))
    root = _root(table, names[0], settings)
    return ImageRows(table, root, names, label_column, _splits(table, split_column))


def _folder_with(path: Location, name: str, settings: TableSettings) -> Location | None:
    if settings.root_folder:
        return settings.root_folder if lists.is_file_in(settings.root_folder, name) else None
    return table_files.folder_with(path, name)


def _given(table: Table, key: str, name: str) -> str:
    if name and name.lower() not in table.columns:
        raise SetupError(f"{table.path}: {key}: {unknown_name('column', name, table.columns)}")
    return name.lower()


def _choose(table: Table, key: str, cause: str = "") -> SetupError:
    listed = ", ".join(list(table.columns)[:60])
    return SetupError(f"{table.path}: {cause}set {key} to one of its columns: {listed}")


def _file_column(table: Table, found: list[str], settings: TableSettings) -> str:
    if settings.extension and len(found) > 1:  # a label such as 0 may be a file's id too
        found = [name for name in found if len(set(table.columns[name])) == len(table.lines)]
        found = [name for name in found if name not in columns.LABELS]
    if len(found) == 1:
        return found[0]
    if not found and not settings.extension:
        _propose_extension(table, settings)
    if found:
        cause = f"{found[1]!r} names an image too, and only one is read; "
    else:
        cause = "no image was found by its first row. Check root_folder, or "
    raise _choose(table, "file_column", cause)


def _propose_extension(table: Table, settings: TableSettings) -> None:
    if extension := table_files.missing_extension(table.path, settings.root_folder):
        raise NeedsKeys(
            f"{table.path} lists images without their `extension`. To add it",
            {"extension": extension},
        )


def _root(table: Table, first: str, settings: TableSettings) -> Location:
    if found := _folder_with(table.path, first, settings):
        return found
    if not is_image_name(first):
        _propose_extension(table, settings)
    if settings.root_folder:
        return settings.root_folder
    nearby = files.subfolders(table.path.parent)[:_MOST_FOLDERS_SEARCHED]
    holding = [folder for folder in nearby if lists.is_file_in(folder, first)]
    cause = f"{table.place(0)}: {first} is not beside the table, nor in the usual folders"
    if len(holding) == 1:
        raise NeedsKeys(f"{cause}. If it is the one in {holding[0]}", {"root_folder": holding[0]})
    raise SetupError(f"{cause}. Set root_folder to the folder that holds it.")


def _split_column(table: Table, file_column: str, settings: TableSettings) -> str:
    if settings.split_column is not None:
        return _given(table, "split_column", settings.split_column)
    found = [
        name
        for name, cells in table.columns.items()
        if name not in (file_column, settings.label_column.lower())
        and columns.holds_splits(name, cells)
    ]
    if len(found) > 1:
        raise _choose(table, "split_column", f"{found[0]!r} and {found[1]!r} both name splits; ")
    if found and not any(
        split_named(columns.split_of(found[0], c)) for c in table.columns[found[0]]
    ):
        raise NeedsKeys(
            f"{table.path}: its column {found[0]!r} names no usual split. For a split for each of "
            "its values, name it as split_column. To serve all rows together",
            {"split_column": ""},
        )
    return found[0] if found else ""


def _splits(table: Table, name: str) -> list[str]:
    if not name:
        return []
    _check_cells(table, name, "a split's name")
    split_of = {cell: columns.split_of(name, cell) for cell in set(table.columns[name])}
    if len(split_of) > _MOST_SPLITS:
        raise NeedsKeys(
            f"{table.path}: its column {name!r} has {len(split_of):,} values, and there may be "
            f"{_MOST_SPLITS} splits. To ignore it",
            {"split_column": ""},
        )
    if len(set(split_of.values())) == 1:
        return []
    return [split_of[cell] for cell in table.columns[name]]


def _label_column(table: Table, taken: tuple[str, str], settings: TableSettings) -> str:
    others = [
        name
        for name, cells in table.columns.items()
        if name not in taken
        and (any(cells) or name in columns.LABELS)
        and not columns.holds_ids(name, cells)
        and not columns.holds_splits(name, cells)
    ]
    if settings.labels == "none":
        return ""
    if settings.label_column:
        return _given(table, "label_column", settings.label_column)
    found = [name for name in others if name in columns.LABELS] or others
    if len(found) == 1 and found[0] in columns.CAPTIONS and settings.labels is None:
        raise NeedsKeys(
            f"{table.path}: its column {found[0]!r} holds captions, which are not read. If they "
            "are classes, name it as label_column. To serve the images alone",
            {"labels": "none"},
        )
    if len(found) <= 1:
        return found[0] if found else ""
    if columns.is_one_hot([table.columns[name] for name in found]):
        cause = "one-hot columns are not read. Write one column of classes, or, for one label, "
        raise _choose(table, "label_column", cause)
    words = [name for name in found if not columns.INTEGER.fullmatch(table.columns[name][0])]
    if words == ["2"]:
        raise NeedsKeys(
            f"{table.path} has several columns and no header. If the second holds the labels",
            {"label_column": "2"},
        )
    raise _choose(table, "label_column")


def _check_header(table: Table, file_column: str, label_column: str) -> None:
    """A first row whose image is missing or of an unknown kind passes for the header."""
    could_be_a_file = "." in file_column or any(map(str.isdigit, file_column))
    labels = table.columns[label_column]
    if could_be_a_file and (label_column.isdigit() or label_column in map(str.lower, labels)):
        raise SetupError(
            f"{table.path}: the line above line {table.lines[0]} looks like a row, but "
            f"{file_column!r} is no image that can be read"
        )


def _check_cells(table: Table, name: str, expected: str, fractions: bool = True) -> None:
    for row, cell in enumerate(table.columns[name]):
        if not cell or "\0" in cell or (not fractions and is_fraction(cell)):
            raise SetupError(f"{table.place(row)}: expected {expected} in {name!r}")
