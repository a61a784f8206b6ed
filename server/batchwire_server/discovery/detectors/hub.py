"""Finds the configurations of a dataset repository from the Hugging Face Hub.

In this module, a configuration is the Hub's term for a named variant of a dataset, such as one
language. The README's front matter declares them, or else each has its own folder. The detectors
for shards and documents call `candidates`, and hub_choice.py uses the rest.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import yaml

from batchwire_server.discovery.survey import Candidate, Survey
from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Splits
from batchwire_server.sources.config_proposals import location
from batchwire_server.sources.layout.sharded_format import ShardKind
from batchwire_server.sources.layout.split_names import (
    series_of,
    split_named,
    split_of_folder,
    split_of_path,
)
from batchwire_server.storage import files
from batchwire_server.storage.locations import Location, below
from batchwire_server.storage.tables import list_files

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?\n)---\s*(\n|$)", re.DOTALL)
_MAX_NAMED = 20

_NameTest = Callable[[str], bool]


class _SplitFiles(msgspec.Struct):
    split: str
    path: str | list[str]


class Declared(msgspec.Struct):
    """One entry of the README's `configs`."""

    config_name: str = "default"
    data_files: str | list[str | _SplitFiles] = "**"
    data_dir: str = ""
    default: bool = False

    @property
    def is_default(self) -> bool:
        return self.default or self.config_name == "default"

    @property
    def entries(self) -> Sequence[str | _SplitFiles]:
        return [self.data_files] if isinstance(self.data_files, str) else self.data_files

    @property
    def split_names(self) -> dict[str, str]:
        """The name under which each declared split is served.

        That is its usual name, unless two splits would then be one, as `dev` and `valid` would.
        """
        own = [each.split for each in self.entries if isinstance(each, _SplitFiles)]
        usual = {name: split_named(name) or name for name in own}
        counts = Counter(usual.values())
        return {name: each if counts[each] == 1 else name for name, each in usual.items()}


class _Card(msgspec.Struct):
    configs: list[Declared] = []


class _Configuration(NamedTuple):
    name: str
    splits: Splits
    is_default: bool = False


def declared_in(root: Location) -> list[Declared]:
    """Return the configurations that the README declares.

    A README that cannot be parsed declares none, and then the files' names decide.
    """
    if "README.md" not in files.names_in(root):
        return []
    with contextlib.suppress(SetupError, yaml.YAMLError, msgspec.ValidationError, RecursionError):
        if b"---" in list_files.first_bytes(root / "README.md")[:16] and (
            front := _FRONT_MATTER.match(list_files.read_text(root / "README.md"))
        ):
            card = yaml.load(front[1], yaml.BaseLoader)
            return msgspec.convert(card, _Card, strict=False).configs
    return []


def _matching(folder: Location, patterns: str | list[str], is_data: _NameTest) -> list[Location]:
    found: list[Location] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        with contextlib.suppress(ValueError):
            found += files.matching(folder / pattern) if _stays_inside(pattern) else ()
    return [each for each in found if is_data(each.name) and files.is_file(each)]


def _stays_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in path.split("/")


def splits_of(declared: Declared, root: Location, is_data: _NameTest) -> Splits:
    """Return the files of each split of a declared configuration.

    Files that were not downloaded are left out. If an entry names no split, each file's path
    decides.
    """
    folder, splits, names = root / declared.data_dir, Splits(), declared.split_names
    for entry in declared.entries if _stays_inside(declared.data_dir) else ():
        for path in _matching(folder, entry if isinstance(entry, str) else entry.path, is_data):
            if isinstance(entry, str):
                name = split_of_path(below(path, folder), is_shard=True) or "train"
            else:
                name = names[entry.split]
            splits.setdefault(name, []).append(path)
    return {name: list(dict.fromkeys(paths)) for name, paths in splits.items()}


def _place(splits: Splits, root: Location, kind: ShardKind, is_corpus: bool) -> dict[str, Any]:
    """Return the key `path` if the format finds exactly these splits there, or else `splits`."""

    def parts(found: Splits) -> set[tuple[bool, frozenset[Location]]]:
        return {(name == "train", frozenset(paths)) for name, paths in found.items()}

    first = next(iter(splits.values()))[0]
    for folder in reversed(
        [each for each in first.parents if each == root or root in each.parents]
    ):
        with contextlib.suppress(SetupError):
            if parts(kind.find(folder, is_corpus)) == parts(splits):
                return {"path": folder}
    return location(splits)


def by_folder(root: Location, splits: Splits) -> list[_Configuration]:
    """Return a configuration for each folder that has its own `train`, if there are several.

    Folders whose names differ only in numbers, and that have one split each, are one dataset.
    """
    found: dict[str, Splits] = {}
    for split, paths in splits.items():
        for path in paths:
            way = below(path, root).split("/")[:-1]
            end = next((n for n, name in enumerate(way) if split_of_folder(name)), len(way))
            owner = "/".join(name for name in way[:end] if "=" not in name)
            found.setdefault(owner, {}).setdefault(split, []).append(path)
    is_one = len(set(map(series_of, found))) == 1 and all(len(s) == 1 for s in found.values())
    has_own_train = [name for name, own in found.items() if "train" in own]
    if is_one or len(has_own_train) < 2:
        return []
    return [_Configuration(name, found[name]) for name in sorted(has_own_train)]


def candidates(survey: Survey, kind: ShardKind, format: str, reason: str) -> Iterator[Candidate]:
    """Yield the default configuration. If there is no single default, propose each of them.

    Nothing is yielded for a dataset that has no configurations.
    """
    root, is_corpus = survey.root, format in ("documents", "chats")
    found = [
        _Configuration(each.config_name, splits, each.is_default)
        for each in declared_in(root)
        if (splits := splits_of(each, root, kind.is_shard))
    ]
    defaults = found if len(found) == 1 else [each for each in found if each.is_default]
    if len(defaults) == 1:
        keys = {"format": format, **_place(defaults[0].splits, root, kind, is_corpus)}
        why = f"{reason}, and its README has the configuration {defaults[0].name!r}"
        yield Candidate(keys, why, ["*"])
        return
    if not found and not is_corpus and not kind.top_folder(root):
        with contextlib.suppress(SetupError):  # Opening the dataset raises the same error.
            found = by_folder(root, kind.find(root))
    for each in found:
        keys = {"format": format, **_place(each.splits, root, kind, is_corpus)}
        yield Candidate(keys, reason, ["*"], several([c.name for c in found]))


def several(found: Sequence[str]) -> str:
    """Return a clause that says that there are these configurations to choose from."""
    names = ", ".join(found[:_MAX_NAMED])
    more = f" and {len(found) - _MAX_NAMED:,} more" if len(found) > _MAX_NAMED else ""
    return f"it has the configurations {names}{more}, and no single default"
