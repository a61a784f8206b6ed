"""Sequential readers for Parquet and Arrow files, which return a few rows at a time."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, Any, Protocol

from batchwire._shared.corrections import Correction
from batchwire_server.storage.containers.arrow_messages import END_OF_STREAM
from batchwire_server.storage.containers.arrow_values import arrow

GATHERED_BYTES = 256 << 10
# This must be at least the buffer size of a bucket's file object, or bytes are fetched twice.
_BUFFER_BYTES = 4 << 20
_MAX_DECODED_BYTES = 16 << 20
_FEW_ROWS, _MANY_ROWS = 16, 4096
_NUMBER_BYTES = 16  # One value takes this much while it is decoded, with its Parquet levels.

FAR_DATES = Correction(
    "parquet-int96-far-dates",
    "Releases up to 0.2.0 gave wrong dates for Parquet's INT96 timestamps before 1678 or after "
    "2261, such as 1816 for the year 9999.",
)


class RowReader(Protocol):
    """The interface that `ParquetReader` and `ArrowReader` share."""

    schema: Any
    with_far_dates: Collection[str]
    """The columns with a timestamp that is too far from 1970 to be counted in nanoseconds."""

    def batches(self, names: Sequence[str]) -> Iterator[Any]:
        """Yield all rows of the named columns in order, as Arrow record batches."""

    def count_rows(self) -> int:
        """Return the number of rows in the file. This may use up the reader."""


class ParquetReader:
    """A `RowReader` for a Parquet file.

    pyarrow reads INT96 timestamps as nanoseconds, which overflow without an error. A column in
    which they would overflow is read as microseconds instead.
    """

    def __init__(self, opened: IO[bytes], metadata: Any = None, groups: range = range(0)) -> None:
        """`metadata` is the file's footer, if that is known. Only `groups` are read, if any."""
        open_file = functools.partial(
            arrow().parquet.ParquetFile,
            opened,
            page_checksum_verification=True,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
        )
        self._file = open_file(metadata=metadata)
        self._groups = groups or range(self._file.metadata.num_row_groups)
        self.schema = self._file.schema_arrow
        self.with_far_dates: Collection[str] = ()
        # Parquet stores leaf columns. Each is kept with the name of its top-level column.
        paths = enumerate(self._file.reader.column_paths)
        self._leaves = [(path[0], n, self._file.schema.column(n)) for n, path in paths]
        if int96 := {name for name, _, leaf in self._leaves if leaf.physical_type == "INT96"}:
            self._coarse = open_file(metadata=self._file.metadata, coerce_int96_timestamp_unit="us")
            self.with_far_dates = sorted(filter(self._has_far_dates, int96))
            for number, each in enumerate(self._coarse.schema_arrow):
                if each.name in self.with_far_dates:
                    self.schema = self.schema.set(number, each)

    def _has_far_dates(self, name: str) -> bool:
        fine = next(each.type for each in self.schema if each.name == name)
        for rows in _batches(self._coarse, [name], self._batch_sizes([name])):
            try:
                rows.column(0).cast(fine)
            except arrow().ArrowInvalid:
                return True
        return False

    def batches(self, names: Sequence[str], rows_at_once: int = 0) -> Iterator[Any]:
        """Yield the named columns, by default in batches that are small enough to decode safely."""
        sizes = self._batch_sizes(names, rows_at_once)
        fine = _batches(self._file, names, sizes)
        if not (far := [name for name in names if name in self.with_far_dates]):
            yield from fine
            return
        for rows, coarse in zip(fine, _batches(self._coarse, far, sizes), strict=True):
            own = rows.schema.names
            columns = [(coarse if name in far else rows).column(name) for name in own]
            yield arrow().RecordBatch.from_arrays(columns, own)

    def _batch_sizes(self, names: Collection[str], rows_at_once: int = 0) -> dict[int, int]:
        """Return the number of rows to decode at once in each row group."""
        outer, metadata = set(names), self._file.metadata
        leaves = [(number, leaf) for name, number, leaf in self._leaves if name in outer]
        return {
            n: rows_at_once or _rows_at_once(metadata.row_group(n), leaves) for n in self._groups
        }

    def stored_ranges(self, names: Collection[str]) -> Iterator[tuple[int, int]]:
        """Yield the offset and size of each part of the file that `batches` reads."""
        for group in map(self._file.metadata.row_group, self._groups):
            for chunk in (group.column(n) for name, n, _ in self._leaves if name in names):
                offsets = chunk.dictionary_page_offset, chunk.data_page_offset
                yield min(filter(None, offsets), default=0), chunk.total_compressed_size

    def count_rows(self) -> int:
        """Return the number of rows, from the file's metadata."""
        return sum(self._file.metadata.row_group(number).num_rows for number in self._groups)


def _batches(file: Any, names: Sequence[str], sizes: Mapping[int, int]) -> Iterator[Any]:
    for group, size in sizes.items():
        yield from file.iter_batches(size, [group], names, use_threads=False)


def _rows_at_once(group: Any, leaves: Sequence[tuple[int, Any]]) -> int:
    """Estimate how many rows of a row group can be decoded together in bounded memory.

    A few stored bytes can expand to a huge row, so the stored sizes give only bounds.
    """
    largest_row = all_rows = 1
    for number, leaf in leaves:
        chunk = group.column(number)
        is_bytes, stored = leaf.physical_type == "BYTE_ARRAY", chunk.total_uncompressed_size
        largest_value = _NUMBER_BYTES + (stored if is_bytes else leaf.length)
        max_values = max(1, chunk.num_values - group.num_rows + 1)
        largest_row += largest_value * max_values
        all_rows += max(stored, chunk.num_values * _NUMBER_BYTES)
    safe = min(_MANY_ROWS, _MAX_DECODED_BYTES // largest_row)
    likely = min(_FEW_ROWS, GATHERED_BYTES * group.num_rows // all_rows)
    return int(max(1, safe, likely))


class ArrowReader:
    """A `RowReader` for Arrow's file format (Feather) and its stream format (Hugging Face's).

    It can go through the rows only once.
    """

    with_far_dates: Collection[str] = ()

    def __init__(self, opened: IO[bytes]) -> None:
        is_file = opened.read(6) == b"ARROW1"
        opened.seek(max(0, opened.seek(0, 2) - len(END_OF_STREAM)))
        # Arrow would read a truncated stream without an error, and return only its first rows.
        if not is_file and opened.read() != END_OF_STREAM:
            raise OSError("its stream has no end")
        opened.seek(0)
        options = arrow().ipc.IpcReadOptions(use_threads=False)
        if is_file:
            file = arrow().ipc.open_file(opened, options=options)
            self._batches = map(file.get_batch, range(file.num_record_batches))
        else:
            self._batches = file = arrow().ipc.open_stream(opened, options=options)
        self.schema = file.schema

    def batches(self, names: Sequence[str]) -> Iterator[Any]:
        """Yield the named columns, in the record batches in which they are stored."""
        for rows in self._batches:
            rows = rows.select(names)
            rows.validate(full=True)  # Arrow does not otherwise check the file's offsets.
            yield rows

    def count_rows(self) -> int:
        """Return the number of rows, by reading all the batches."""
        return sum(map(len, self._batches))
