"""The `table` format, which copies rows of text once and then serves them as Parquet's are."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import msgspec
import numpy as np

from batchwire._shared.message_text import unknown_name
from batchwire_server.errors import SetupError
from batchwire_server.formats.manifest.manifest_columns import target_columns
from batchwire_server.formats.manifest.manifest_files import is_submission
from batchwire_server.formats.manifest.manifest_splits import Manifest, Part
from batchwire_server.formats.shards.parquet import kept_rows
from batchwire_server.formats.shards.parquet_rows import Rows
from batchwire_server.formats.shards.row_blocks import COPY_VERSION
from batchwire_server.formats.table.table_reader import read_cells
from batchwire_server.formats.table.table_settings import RowTableSettings
from batchwire_server.formats.table.typed_columns import ColumnType, TypedRows, column_types
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.sources.base import Source, Splits
from batchwire_server.sources.columns.column_types import Columns, only_rows
from batchwire_server.sources.config_proposals import NeedsKeys
from batchwire_server.sources.derived_source import Derived
from batchwire_server.sources.layout.sharded_format import ShardedFormat
from batchwire_server.sources.layout.split_names import split_of_shard
from batchwire_server.state import State
from batchwire_server.storage import files, local_copies
from batchwire_server.storage.containers.arrow_values import arrow
from batchwire_server.storage.containers.parquet_copy import Unpacker
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored_file import StoredFile
from batchwire_server.storage.tables.text_table import Table

_READER_VERSION = 1  # Raise this when a file's cells or types would come out differently.
_TYPES = (".csv", ".tsv", ".jsonl", ".ndjson")

Types = Mapping[str, ColumnType]


class TableFormat(ShardedFormat[RowTableSettings]):
    """The format of CSV, TSV, JSON Lines and JSON files whose rows are the samples."""

    name = "table"
    settings = RowTableSettings
    endings = (*_TYPES, *(f"{each}.gz" for each in _TYPES))

    def is_shard(self, name: str) -> bool:
        """Count a .json file only if it is named after a split, since many hold metadata."""
        return super().is_shard(name) or (
            name.lower().endswith(".json") and bool(split_of_shard(name))
        )

    def shards(self, folder: Location) -> list[Location]:
        return [each for each in super().shards(folder) if not is_submission(each)]

    def open(self, splits: Splits, settings: RowTableSettings, state: State) -> dict[str, Source]:
        arrow()  # Without pyarrow, fail before any file is read.
        paths = {name: self.shards_at(own) for name, own in splits.items()}
        cells_of = functools.cache(lambda path: read_cells(path, settings))
        train_first = sorted(paths, key="train".__ne__)  # Its files spell the fields' names.
        stored = {path: files.stored(path) for name in train_first for path in paths[name]}

        def compute() -> Any:
            return msgspec.to_builtins(column_types(list(map(cells_of, stored)), settings))

        subject = [list(stored), settings.reading, repr(settings.missing)]
        stamp = [_READER_VERSION, *(file.stamp for file in stored.values())]
        found = state.remember_value("table types", subject, stamp, compute)
        types = msgspec.convert(found, dict[str, ColumnType])
        targets = _targets(paths, settings, cells_of) if settings.targets else {}
        return {
            name: _source(
                [_copy(stored[path], cells_of, types, settings, state) for path in own],
                targets.get(name),
                settings,
                state,
            )
            for name, own in paths.items()
        }

    def open_shards(
        self, paths: list[Location], settings: RowTableSettings, state: State
    ) -> Source:
        return self.open({"": paths}, settings, state)[""]


def _copy(
    file: StoredFile,
    cells_of: Callable[[Location], Table],
    types: Types,
    settings: RowTableSettings,
    state: State,
) -> StoredFile:
    """Return a file's copy in the state folder, and write it if necessary."""

    def write(target: IO[bytes]) -> None:
        rows = TypedRows(cells_of(file.path), types, settings.decimal_mark or ".")
        Unpacker(rows, settings.fields).write(target)

    kinds = [dataclasses.astuple(each) for each in types.values()]
    part = fingerprint(kinds, settings.reading, settings.fields, _READER_VERSION, COPY_VERSION)
    return local_copies.derived_from(file, f"rows {part}", state, write, "copying")


def _source(
    copies: Sequence[StoredFile], targets: Columns | None, settings: RowTableSettings, state: State
) -> Source:
    rows = Rows(copies, settings, state)
    rows.has_text_cells = True
    rows.fingerprint, *rows.undeclared_fingerprints = (
        fingerprint(each, settings.reading, [field.dtype for field in rows.schema.values()])
        for each in (rows.fingerprint, *rows.undeclared_fingerprints)
    )
    if not (targets or settings.keep):
        return rows
    kept = kept_rows(rows, settings.keep) if settings.keep else np.arange(len(rows))
    rows.on_request = list(rows.schema) if targets else []
    return Derived(rows, kept, only_rows(targets or {}, kept))


def _targets(
    paths: Splits, settings: RowTableSettings, cells_of: Callable[[Location], Table]
) -> Mapping[str, Columns]:
    """Return each split's fields that the key `targets` declares. A test set may lack some."""
    declared = settings.of_targets.declared_targets
    tables = {name: list(map(cells_of, own)) for name, own in paths.items()}
    known = {name: None for own in tables.values() for table in own for name in table.columns}
    for heading in (each for target in declared.values() for each in target.headings):
        if heading not in known:
            first = next(iter(paths.values()))[0]
            raise SetupError(f"{first}: targets: {unknown_name('column', heading, known)}")

    def part_of(table: Table) -> Part:
        own = {n: t for n, t in declared.items() if table.columns.keys() >= set(t.headings)}
        return Part(Manifest(table, targets=own), table)

    parts = {name: list(map(part_of, own)) for name, own in tables.items()}
    try:
        return target_columns(parts, settings.of_targets)
    except NeedsKeys as error:
        keys = {key: value for key, value in error.keys.items() if key != "label_column"}
        raise NeedsKeys(error.advice, keys) from None
