"""The names that people give to splits."""

import re
from collections.abc import Sequence
from pathlib import Path

from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Splits

_USUAL_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "dev": "val",
    "valid": "valid",
    "validation": "validation",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}


def split_named(name: str) -> str | None:
    """The split that a folder's name, or a word of a file's name, stands for."""
    return _USUAL_NAMES.get(name.lower())


def splits_by_name(found: Sequence[Path], given: Path, otherwise: str | None = None) -> Splits:
    """Sort what was found at `given` into splits, by the words in each name.

    Different datasets often share a folder, so names in one split may differ only in numbers.
    """
    if list(found) == [given]:
        return {"train": [given]}
    splits: Splits = {}
    for path in found:
        words = re.split(r"[^a-z0-9]+", path.name.lower())
        named = {split_named(word) for word in words} - {None} or {otherwise}
        if named == {None} and len(found) == 1:
            named = {"train"}
        name = named.pop()
        joined = [*splits.get(name or "", []), path]
        if (
            not name
            or named
            or len({re.sub(r"[0-9a-f]{8,}|\d+", "", each.name) for each in joined}) > 1
        ):
            listed = ", ".join(each.name for each in found[:8])
            raise SetupError(
                f"{given} holds {listed}, whose names do not sort them into splits. Serve one of "
                "them, or write a .toml file with [datasets.NAME] and "
                f'splits = {{ train = "{found[0]}", ... }}.'
            )
        splits[name] = joined
    return splits
