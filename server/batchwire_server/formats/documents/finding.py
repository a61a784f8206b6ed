"""Which files hold the documents, and which split each belongs to."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from batchwire_server.errors import SetupError
from batchwire_server.formats.arrow import ArrowFormat
from batchwire_server.formats.documents.texts import BATCH_BYTES, unpacked
from batchwire_server.formats.parquet import ParquetFormat
from batchwire_server.formats.text_recognition import is_aside
from batchwire_server.sources.base import NoKeys, Source, Splits
from batchwire_server.sources.feature_settings import FeatureSettings
from batchwire_server.sources.shards import ShardedFormat
from batchwire_server.sources.splits import split_named, splits_by_name
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.locations import Location

TEXT_ENDINGS = (".txt", ".text", ".md", ".rst")
_PACKED = (".gz", ".zst", ".zstd", ".bz2", ".xz")

log = logging.getLogger(__name__)


class JsonLines(ShardedFormat[Any]):
    """It only finds files. C4 and Dolma call theirs .json.gz."""

    name = "JSON Lines"
    settings = NoKeys
    endings = (
        *(kind + packing for packing in ("", *_PACKED) for kind in (".jsonl", ".ndjson")),
        *(".json" + packing for packing in _PACKED),
    )

    def open_shards(self, paths: list[Location], settings: Any, state: State) -> Source:
        raise TypeError("JSON Lines are opened as documents")


JSON_LINES, PARQUET, ARROW = JsonLines(), ParquetFormat(), ArrowFormat()
_SHARDED: Sequence[ShardedFormat[Any]] = (JSON_LINES, PARQUET, ARROW)


def first_row(path: Location) -> dict[str, Any]:
    """Of JSON Lines. Empty if it is not an object."""
    try:
        with unpacked(files.stored(path)) as (_, plain):
            row = json.loads(plain.read(BATCH_BYTES).lstrip().partition(b"\n")[0])
    except (ValueError, RecursionError, OSError, SetupError):
        return {}
    return row if isinstance(row, dict) else {}


def _only_kind(path: Location, kinds: Sequence[ShardedFormat[Any]]) -> None:
    if len(kinds) > 1:
        raise SetupError(
            f"{path} holds both {kinds[0].name} and {kinds[1].name} files, which may have the same "
            "documents. List the files to serve in `path` or `splits`."
        )


def splits_at(path: Location) -> Splits:
    if not files.is_folder(path):
        return {"train": [path]}
    kinds = [kind for kind in _SHARDED if kind.recognises(path)]
    _only_kind(path, kinds)
    if kinds:
        return kinds[0].find_splits(path, FeatureSettings())
    splits: Splits = {}
    for folder in files.subfolders(path):
        if name := split_named(folder.name):
            splits.setdefault(name, []).append(folder)
    if splits:
        if others := [each.name for each in files.subfolders(path) if not split_named(each.name)]:
            log.warning("%s: passed over %s, which is in no split", path, ", ".join(others[:8]))
        return splits
    texts = [each for each in files.contents(path, *TEXT_ENDINGS) if not is_aside(each.name)]
    if texts and not files.subfolders(path) and all(map(_is_named_as_a_split, texts)):
        return splits_by_name(texts, path)
    return {"train": [path]}


def _is_named_as_a_split(path: Location) -> bool:
    """As train.txt and wiki.valid.txt are, and the-train-robbery.txt is not."""
    return any(map(split_named, path.name.split(".")))


def documents_at(path: Location) -> list[Location] | FileTable:
    """Files of many documents, or else a table of files that are one each."""
    if not files.is_folder(path):
        if files.extension(path.name) in TEXT_ENDINGS:
            return FileTable([files.list_files(path.parent, "", [path.name])])
        return [path]
    tree = files.tree(path)
    found = {
        kind: [shard for below, _ in tree for shard in kind.shards(path / below)]
        for kind in _SHARDED
        if any(name.lower().endswith(kind.endings) for _, names in tree for name in names)
    }
    _only_kind(path, list(found))
    if found:  # a partition is among its parent's shards too
        return list(dict.fromkeys(*found.values()))
    listings = (files.list_files(path, below, _texts_among(names, below)) for below, names in tree)
    if not len(table := FileTable(listings)):
        raise SetupError(f"{path} holds no JSON Lines, Parquet, Arrow or .txt files")
    return table


def _texts_among(names: Sequence[str], below: str) -> list[str]:
    texts = [name for name in names if files.extension(name) in TEXT_ENDINGS]
    return texts if below else [name for name in texts if not is_aside(name)]
