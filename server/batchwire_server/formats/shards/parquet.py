"""The `parquet` format, in which each row is a sample and each column is a field.

Parquet allows no random access to rows. So each file is unpacked once into a derived file, which
stays in the state folder and which workers memory-map. Folders named like Hive partitions, such as
`label=0/`, add a field to the rows below them. The source is in `parquet_rows`.

The `arrow` format reuses this module with another file reader.
"""

import functools
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from batchwire_server.errors import SetupError
from batchwire_server.formats.shards.parquet_columns import (
    merge_class_names,
    partition_of,
)
from batchwire_server.formats.shards.parquet_rows import Rows
from batchwire_server.formats.shards.row_blocks import ParquetBlocks, RowBlocks
from batchwire_server.formats.shards.row_settings import RowSettings
from batchwire_server.runtime.arrays import Indices
from batchwire_server.runtime.processes.parallel import parallel_map
from batchwire_server.sources.base import Source, Splits
from batchwire_server.sources.blocks.block_format import BlockFormat
from batchwire_server.sources.blocks.block_source import BlockSource
from batchwire_server.sources.derived_source import Derived
from batchwire_server.sources.layout.unsupported_formats import refuse_table_around
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.containers.row_readers import ArrowReader, ParquetReader
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored_file import StoredFile


def _unpack(blocks: RowBlocks, state: State, path: Location) -> StoredFile:
    return blocks.unpacked(files.stored(path), state, blocks.settings.fields)


def kept_rows(rows: Source, keep: Mapping[str, str | int]) -> Indices:
    """Return the rows that have the values in the key `keep`."""
    is_kept = np.ones(len(rows), bool)
    for name, wanted in keep.items():
        if (values := rows.column(name)) is None:
            raise SetupError(
                f"keep: {name!r} must be a served field of texts or numbers, without nulls"
            )
        is_kept &= np.array(values, object) == wanted
    rows.unservable = {}  # The rows that lack a field may be the ones that are left out.
    return np.flatnonzero(is_kept)


class ParquetFormat(BlockFormat[RowSettings]):
    """The format of Parquet files."""

    name = "parquet"
    settings = RowSettings
    endings: ClassVar[tuple[str, ...]] = (".parquet", ".pq", ".parq")
    reader: ClassVar[type[ParquetReader | ArrowReader]] = ParquetReader

    def block_reader(self, settings: RowSettings) -> RowBlocks:
        return ParquetBlocks(settings)

    def shards(self, folder: Location) -> list[Location]:
        """Return the folder's files, including those in partition folders such as `label=0/`."""
        own, partitions = super().shards(folder), filter(partition_of, files.subfolders(folder))
        return own + [shard for each in partitions for shard in self.shards(each)]

    def check_folder(self, folder: Location) -> None:
        refuse_table_around(folder)

    def open(self, splits: Splits, settings: RowSettings, state: State) -> dict[str, Source]:
        sources = super().open(splits, settings, state)
        probed = {
            n: each.probed if isinstance(each, BlockSource) else each for n, each in sources.items()
        }
        rows = {name: each for name, each in probed.items() if isinstance(each, Rows)}
        for column in {column for each in rows.values() for column in each.class_names}:
            merge_class_names(
                (splits[name][0], {column: each.class_names[column]})
                for name, each in rows.items()
                if each.class_names.get(column)
            )
        if not (keep := settings.keep):
            return sources
        return {name: Derived(each, kept_rows(each, keep), {}) for name, each in sources.items()}

    def open_shards(self, paths: list[Location], settings: RowSettings, state: State) -> Rows:
        unpack = functools.partial(_unpack, self.block_reader(settings), state)
        stored = list(parallel_map(unpack, paths, f"unpacking {paths[0].parent}", "files"))
        return Rows(stored, settings, state)
