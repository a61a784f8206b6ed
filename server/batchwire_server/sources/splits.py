"""The names that people give to splits."""

import re
from collections.abc import Sequence

from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Splits
from batchwire_server.sources.proposals import NeedsKeys, location
from batchwire_server.storage.locations import Location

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
_FILLERS = {"set", "sets", "data", "dataset", "split", "images", "image", "img", "imgs"}
# With the UUID that Spark gives each job's files.
_NUMBERS = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,}|\d+")
_MOST_PROPOSED_FILES = 200


def split_named(name: str) -> str | None:
    """The split that a folder's name, or a word of a file's name, stands for."""
    return _USUAL_NAMES.get(name.lower())


def name_words(name: str) -> list[str]:
    """The words of a name such as `trainSet_2017`, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def split_within(name: str) -> tuple[str, list[str]] | None:
    """For a name such as `seg_train_set2`: the split, and the words that say something else."""
    words = name_words(re.sub(r"(?i)(?<=[a-z])(set|data)$", r"_\1", name))
    named = [word for word in words if split_named(word)]
    if len(named) != 1:
        return None
    rest = [word for word in words if word not in named and word not in _FILLERS]
    return _USUAL_NAMES[named[0]], rest


def splits_by_name(
    found: Sequence[Location], given: Location, otherwise: str | None = None
) -> Splits:
    """Sort what was found at `given` into splits, by the words in each name.

    Different datasets often share a folder, so names in one split may differ only in numbers.
    """
    if list(found) == [given]:
        return {"train": [given]}
    series: dict[tuple[str, str], list[Location]] = {}
    for path in found:
        words = re.split(r"[^a-z0-9]+", path.name.lower())
        named = {name for word in words if (name := split_named(word))}
        pattern = _NUMBERS.sub("", path.name)
        series.setdefault(("+".join(sorted(named)), pattern), []).append(path)
    unnamed = "train" if len(found) == 1 and not otherwise else otherwise or ""
    splits = {name or unnamed: paths for (name, _), paths in series.items()}
    if len(splits) < len(series) or any(not name or "+" in name for name in splits):
        raise _unsorted(found, given, series)
    return splits


def _unsorted(
    found: Sequence[Location], given: Location, series: dict[tuple[str, str], list[Location]]
) -> SetupError:
    """Proposes one series of files, with those whose names differ from it only in the split."""

    def others_words(pattern: str) -> list[str]:
        return [word for word in name_words(pattern) if not split_named(word)]

    listed = ", ".join(each.name for each in found[:8]) + (", ..." if len(found) > 8 else "")
    cause = f"{given} holds {listed}, whose names do not sort them into splits"
    first = min(series, key=lambda key: (key[0] != "train", not key[0] or "+" in key[0]))
    proposed = {first[0] or "train": series[first]}
    for (name, pattern), paths in series.items():
        if first[0] and name and others_words(pattern) == others_words(first[1]):
            proposed.setdefault(name, paths)
    count = sum(map(len, proposed.values()))
    if count > _MOST_PROPOSED_FILES:
        return SetupError(f"{cause}. Give each dataset a folder, and each file its split's name.")
    return NeedsKeys(f"{cause}. To serve {count:,} of the {len(found):,}", location(proposed))


def split_or_trainval(name: str) -> str | None:
    """Lists and masks' folders may also name the two together."""
    return "trainval" if name.lower() == "trainval" else split_named(name)
