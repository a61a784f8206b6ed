"""What the columns of a table of images hold, as far as their names and cells tell."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from batchwire_server.sources.splits import split_named

LABELS = ("label", "class", "category", "target", "class_name", "class_id")
CAPTIONS = ("text", "caption", "captions", "prompt", "description", "sentence", "comment")
INTEGER = re.compile(r"([+-]?\d{1,18})(\.0*)?", re.ASCII)

_ID = re.compile(r"((image|img|file|photo|sample|row)[ _-]?)?(id|idx|index|uuid)|unnamed: 0|#")
_BOX = re.compile(r"[xy]_?(min|max|1|2)|b?box(es)?|bbox_\w+")
_ZERO_OR_ONE = re.compile(r"[01](\.0*)?")
_TRUE, _FALSE = ("1", "true"), ("0", "false")
# For each column of booleans: the split of the rows where it is true, and of the others.
_SPLIT_FLAGS = {
    "is_train": ("train", "test"),
    "is_training": ("train", "test"),
    "is_val": ("val", "train"),
    "is_valid": ("valid", "train"),
    "is_test": ("test", "train"),
}


def holds_ids(name: str, cells: Sequence[str]) -> bool:
    """An `id` that several images share is a label: who or what they show."""
    return bool(_ID.fullmatch(name)) and len(set(cells)) == len(cells)


def is_box(name: str) -> bool:
    return bool(_BOX.fullmatch(name))


def is_one_hot(columns: Collection[Sequence[str]]) -> bool:
    return len(columns) > 1 and all(
        _ZERO_OR_ONE.fullmatch(cell) for column in columns for cell in set(column)
    )


def holds_splits(name: str, cells: Sequence[str]) -> bool:
    values = {cell.lower() for cell in set(cells)} - {""}
    if not values:
        return False
    if name in _SPLIT_FLAGS:
        return values <= {*_TRUE, *_FALSE}
    named = {split_named(value) for value in values}
    return name == "split" or (name not in LABELS and None not in named)


def split_of(name: str, cell: str) -> str:
    """The split that a cell of the column `name` stands for."""
    if name in _SPLIT_FLAGS and cell.lower() in (*_TRUE, *_FALSE):
        when_true, when_false = _SPLIT_FLAGS[name]
        return when_true if cell.lower() in _TRUE else when_false
    return split_named(cell) or unicodedata.normalize("NFC", cell)
