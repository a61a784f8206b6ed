"""Counts and unpacks the blocks of Parquet and Arrow files.

A Parquet file's footer states the rows of each row group, and an Arrow file's headers those of each
record batch. A block is one or a few of those. A full index is made of whole files, which are
unpacked in the same way.
"""

import contextlib
import io
import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import IO, Any, ClassVar

from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats.shards.parquet_columns import (
    check_names,
    classes_in,
    partition_columns,
)
from batchwire_server.formats.shards.parquet_rows import Rows, RowsPlace, copied_contents
from batchwire_server.formats.shards.row_settings import RowSettings
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.runtime.server_limits import MAX_FILE_BYTES
from batchwire_server.sources.blocks.block_reader import BlockReader, Loaded
from batchwire_server.sources.blocks.block_table import Block, Counted, Extent, blocks_from
from batchwire_server.state import State
from batchwire_server.storage import local_copies
from batchwire_server.storage.containers.arrow_messages import END_OF_STREAM, messages
from batchwire_server.storage.containers.arrow_values import arrow
from batchwire_server.storage.containers.parquet_copy import Unpacker
from batchwire_server.storage.containers.parquet_parts import metadata_of, part_reader
from batchwire_server.storage.containers.row_readers import ArrowReader, RowReader
from batchwire_server.storage.stored_file import StoredFile

# Raise this when the copies change, so that an earlier release's files are not reused.
COPY_VERSION = 3

_MAX_BATCH_BYTES = MAX_FILE_BYTES // 2


@contextlib.contextmanager
def reading_rows(
    file: StoredFile, title: str, row: Callable[[], int] = lambda: 0
) -> Iterator[None]:
    """Turn pyarrow's complaints about a file into SetupError. `row` says how far reading got."""
    try:
        yield
    except (arrow().ArrowException, OSError, UnicodeError, BadSample) as error:
        if getattr(error, "errno", None):
            raise
        file.check()  # A change of the file is the likeliest cause.
        raise SetupError(
            f"{file.path}, from row {row():,}: not a whole {title} file: {error}"
        ) from None


def _layout(schema: Any) -> str:
    return fingerprint([[each.name, str(each.type)] for each in schema], classes_in(schema))


class RowBlocks(BlockReader[Rows]):
    """What the blocks of Parquet and Arrow files share."""

    title: ClassVar[str]
    settings: RowSettings

    @abstractmethod
    def _reader(
        self, file: StoredFile, extent: Extent, wanted: Collection[str], state: State
    ) -> contextlib.AbstractContextManager[RowReader]:
        """Open the rows of one block."""

    def is_unpacked(self, name: str) -> bool:
        return True

    def details(self, files: Sequence[StoredFile]) -> Sequence[Any]:
        columns = partition_columns([file.path for file in files], (), self.settings.fields)
        return [{name: each[n] for name, each in columns.items()} for n in range(len(files))]

    def unpacked(
        self, file: StoredFile, state: State, wanted: Collection[str], block: Block | None = None
    ) -> StoredFile:
        """Return the copy of a file or of one of its blocks, and write it if necessary."""
        extent, first = (block.extent, block.first_sample) if block else (Extent(0, 0), 0)

        def write(target: IO[bytes]) -> None:
            unpacker = None
            with (
                reading_rows(
                    file, self.title, lambda: first + (unpacker.rows_done if unpacker else 0)
                ),
                self._reader(file, extent, wanted, state) as reader,
            ):
                unpacker = Unpacker(reader, wanted)
                check_names(file.path, unpacker.schema.names)
                unpacker.write(target)

        part = f"columns {sorted(wanted)}, version {COPY_VERSION}"
        part += f", from {extent.start} to {extent.end}" if extent.end else ""
        return local_copies.derived_from(file, part, state, write, "unpacking")

    def load(
        self, block: Block, state: State, fields: Collection[str] = (), in_place: bool = False
    ) -> Loaded:
        copy = self.unpacked(block.file, state, fields or self.settings.fields, block)
        contents = copied_contents(copy)
        block.check_count(sum(contents.blocks.rows))
        return Loaded(block, copy, contents)

    def describe(self, loaded: Sequence[Loaded], state: State) -> Rows:
        return Rows([each.file for each in loaded], self.settings, state, _places(loaded))

    def joined(self, probed: Rows, loaded: Sequence[Loaded]) -> Rows:
        stored, contents = [each.file for each in loaded], [each.index for each in loaded]
        return probed.over(stored, contents, self.settings, _places(loaded))


def _places(loaded: Sequence[Loaded]) -> list[RowsPlace]:
    return [RowsPlace(each.block.first_sample, each.block.detail) for each in loaded]


class ParquetBlocks(RowBlocks):
    """The blocks of Parquet files. An extent's range counts row groups."""

    title = "Parquet"

    def count(self, file: StoredFile, state: State) -> Counted:
        with reading_rows(file, self.title):
            metadata, groups = metadata_of(file), []
            for number in range(metadata.num_row_groups):
                group = metadata.row_group(number)
                size = sum(group.column(n).total_compressed_size for n in range(group.num_columns))
                groups.append(Extent(group.num_rows, size, number, number + 1))
            schema = arrow().parquet.ParquetFile(io.BytesIO(), metadata=metadata).schema_arrow
        return Counted(blocks_from(groups, file.size), _layout(schema))

    @contextlib.contextmanager
    def _reader(
        self, file: StoredFile, extent: Extent, wanted: Collection[str], state: State
    ) -> Iterator[RowReader]:
        yield part_reader(
            file, range(extent.start, extent.end), wanted, state if extent.end else None
        )


class ArrowBlocks(RowBlocks):
    """The blocks of Arrow files and streams. An extent's range counts bytes."""

    title = "Arrow"

    def count(self, file: StoredFile, state: State) -> Counted:
        with reading_rows(file, self.title):
            with contextlib.suppress(ValueError):
                found = list(itertools.dropwhile(lambda each: each.rows is None, messages(file)))
                # A dictionary between the batches changes the meaning of all that follow it.
                if found and all(
                    e.rows is not None and e.end - e.start < _MAX_BATCH_BYTES for e in found
                ):
                    pieces = [Extent(e.rows or 0, e.end - e.start, e.start, e.end) for e in found]
                    schema = self._part(file, 0, 0).schema
                    return Counted(blocks_from(pieces, file.size), _layout(schema))
            with file.open() as opened:
                reader = ArrowReader(opened)
                return Counted([Extent(reader.count_rows(), file.size)], _layout(reader.schema))

    def _part(self, file: StoredFile, start: int, end: int) -> ArrowReader:
        """Return a reader of the batches in a byte range, after the schema and dictionaries."""
        head = list(itertools.takewhile(lambda each: each.rows is None, messages(file)))
        first, last = (head[0].start, head[-1].end) if head else (0, 0)
        parts = [file.read(first, last - first), file.read(start, end - start), END_OF_STREAM]
        return ArrowReader(io.BytesIO(b"".join(parts)))

    @contextlib.contextmanager
    def _reader(
        self, file: StoredFile, extent: Extent, wanted: Collection[str], state: State
    ) -> Iterator[RowReader]:
        if extent.end:
            yield self._part(file, extent.start, extent.end)
        else:
            with file.open() as opened:
                yield ArrowReader(opened)
