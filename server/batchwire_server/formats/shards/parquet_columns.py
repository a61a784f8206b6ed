"""Combines the columns of many Parquet or Arrow files into one set of fields.

The files must agree on each column's type and class names. Folders named like Hive partitions, such
as `label=0/`, add further columns.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np

from batchwire._shared.corrections import Correction
from batchwire._shared.message_text import shorten
from batchwire_server.errors import SetupError
from batchwire_server.sources.config_proposals import NeedsKeys
from batchwire_server.sources.containers.container_probe import Survey
from batchwire_server.storage.containers.arrow_values import correction_of, family
from batchwire_server.storage.containers.parquet_copy import Blocks, Summary
from batchwire_server.storage.containers.row_readers import FAR_DATES
from batchwire_server.storage.locations import Location

ClassNames = Mapping[str, list[str] | None]
"""The class names by column, with None for a column that has none."""

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")

log = logging.getLogger(__name__)


@dataclass
class Column:
    """A summary of one column in one file."""

    type: str
    family: str | None
    """A name that is equal for types that can be one field. It is None for the null type."""
    classes: list[str] | None
    count: int = 0
    """The number of rows in which the column is not null."""
    first: int | None = None
    """The first row in which the column is not null."""
    correction: Correction | None = None


@dataclass
class Contents:
    """A summary of one file."""

    blocks: Blocks
    columns: dict[str, Column]

    def class_names(self, wanted: Collection[str]) -> ClassNames:
        """Return the class names of the `wanted` columns, or of all if `wanted` is empty."""
        return {
            name: column.classes
            for name, column in self.columns.items()
            if name in (wanted or self.columns)
        }


def check_names(path: Location, names: Sequence[str]) -> None:
    """Raise SetupError if two columns of a file would become fields of the same name."""
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SetupError(f"{path}: two of its columns would both be {twice[0]!r}")


def classes_in(schema: Any) -> dict[str, list[str]]:
    """Return the class names by column that Hugging Face has put into an Arrow schema."""
    try:
        return dict(_classes(json.loads(schema.metadata[b"huggingface"])["info"]["features"]))
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}


def contents_of(schema: Any, summary: Summary) -> Contents:
    """Summarise a file from its Arrow schema. A column that was not unpacked counts as empty."""
    classes = classes_in(schema)
    columns = {
        each.name: Column(
            str(each.type),
            family(each.type),
            classes.get(each.name),
            summary.counts.get(each.name, 0),
            summary.firsts.get(each.name),
            FAR_DATES if each.name in summary.with_far_dates else correction_of(each.type),
        )
        for each in schema
    }
    return Contents(summary.blocks, columns)


def corrections_of(contents: Iterable[Contents]) -> list[Correction]:
    """Return the corrections that apply to the unpacked columns."""
    columns = (column for each in contents for column in each.columns.values())
    return sorted({each.correction for each in columns if each.correction and each.count})


def _classes(feature: Any, name: str = "") -> Iterator[tuple[str, list[str]]]:
    """Yield the column and the class names of each ClassLabel in Hugging Face's `features`."""
    if isinstance(feature, list):
        for inner in feature:
            yield from _classes(inner, name)
    elif isinstance(feature, dict) and name and isinstance(feature.get("names"), list):
        yield name, list(map(str, feature["names"]))
    elif isinstance(feature, dict):
        for key, inner in feature.items():
            is_item = key == "feature" and "_type" in feature
            yield from _classes(inner, name if is_item else f"{name}.{key}" if name else key)


def merge_class_names(shards: Iterable[tuple[Location, ClassNames]]) -> ClassNames:
    """Merge the class names of several files. One file's list may extend another's.

    Raises SetupError if a label stands for different classes, or if only some files name the
    classes.
    """
    agreed: dict[str, list[str] | None] = {}
    origins: dict[str, Location] = {}
    for path, by_column in shards:
        for column, names in by_column.items():
            known, origin = agreed.setdefault(column, names), origins.setdefault(column, path)
            if (known is None) != (names is None):
                named, bare = (path, origin) if names else (origin, path)
                raise SetupError(
                    f"{named} names the classes of {column!r} and {bare} does not, so their "
                    "numbers may differ in meaning. Write the files with one list of class names."
                )
            if known is None or names is None:
                continue
            for number, (one, other) in enumerate(zip(known, names, strict=False)):
                if one != other:
                    raise SetupError(
                        f"{column!r} {number} is the class {shorten(one, 100)!r} in {origin}, but "
                        f"{shorten(other, 100)!r} in {path}. Write the files with one list of "
                        "class names."
                    )
            if len(names) > len(known):
                agreed[column], origins[column] = names, path
    return agreed


def surveys_of(
    paths: Sequence[Location], contents: Sequence[Contents], wanted: Collection[str]
) -> dict[str, Survey]:
    """Return each column's survey over all files. Raises SetupError if their types conflict."""
    surveys: dict[str, Survey] = {}
    families: dict[str, tuple[str, Location]] = {}
    conflicts: dict[str, str] = {}
    start = 0
    for path, each in zip(paths, contents, strict=True):
        for name, column in each.columns.items():
            survey = surveys.setdefault(name, Survey())
            survey.count += column.count
            if column.first is not None:
                survey.examples.setdefault(column.type, start + column.first)
            if column.count and column.family and (name in wanted or not wanted):
                known, origin = families.setdefault(name, (column.family, path))
                if known != column.family:
                    cause = f"{name!r} holds {known} in {origin}, but {column.family} in {path}"
                    conflicts.setdefault(name, cause)
        start += sum(each.blocks.rows)
    if conflicts:
        cause = next(iter(conflicts.values()))
        if others := [name for name in wanted or surveys if name not in conflicts]:
            raise NeedsKeys(f"{cause}. To serve the other fields", {"fields": others})
        raise SetupError(cause)
    return surveys


def partition_of(folder: Location) -> tuple[str, str] | None:
    """Return the column and value in a folder's name such as `label=0`, or None."""
    name, equals, value = folder.name.partition("=")
    return (unquote(name), unquote(value)) if name and equals else None


def _partitions_above(path: Location) -> dict[str, str]:
    found = []
    for folder in path.parents:
        if not (partition := partition_of(folder)):
            break
        found.append(partition)
    return dict(reversed(found))


def partition_columns(
    paths: Sequence[Location], stored: Collection[str], wanted: Collection[str]
) -> dict[str, list[Any]]:
    """Return, by partition column, the value for each file.

    A partition becomes a column if it differs between files or `wanted` names it, unless the files
    already store a column of that name.
    """
    partitions = list(map(_partitions_above, paths))
    columns = {}
    for name in dict.fromkeys(name for each in partitions for name in each if name not in stored):
        texts = [each.get(name, _NULL_PARTITION) for each in partitions]
        if len(set(texts)) > 1 or name in wanted:
            columns[name] = _typed(texts)
        else:
            log.info(
                "all rows in %s have %s=%s, so it is not a field", paths[0].parent, name, texts[0]
            )
    return columns


def partition_survey(values: Sequence[Any], counts: Sequence[int]) -> Survey:
    """Return a partition column's survey, given each file's value and its number of rows."""
    filled = [n for n, value in enumerate(values) if value is not None and counts[n]]
    examples = {"": sum(counts[: filled[0]])} if filled else {}
    return Survey(sum(counts[number] for number in filled), examples)


def _typed(texts: Sequence[str]) -> list[Any]:
    """Convert partition values to numbers if all are in canonical form, so that 007 stays text."""
    given = set(texts) - {_NULL_PARTITION}
    kind: Any = str
    if all(map(_INTEGER.fullmatch, given)):
        kind = np.int64
    elif all(_FLOAT.fullmatch(text) and repr(float(text)) == text for text in given):
        kind = np.float64
    return [kind(text) if text in given else None for text in texts]
