"""Going through some columns of a Parquet or Arrow file, a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import IO, Any, Protocol

from batchwire_server.storage.containers.arrow_values import arrow

GATHERED_BYTES = 256 << 10
_BUFFER_BYTES = 4 << 20  # no less than a bucket's reader fetches, or bytes are fetched twice
_MOST_DECODED_BYTES = 16 << 20
_FEW_ROWS, _MANY_ROWS = 16, 4096
_NUMBER_BYTES = 16  # a value, with its levels while it is decoded
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class RowReader(Protocol):
    schema: Any

    def batches(self, names: Sequence[str]) -> Iterator[Any]: ...

    def count_rows(self) -> int: ...


class ParquetReader:
    def __init__(self, opened: IO[bytes]) -> None:
        self._file = arrow().parquet.ParquetFile(
            opened, page_checksum_verification=True, buffer_size=_BUFFER_BYTES, pre_buffer=False
        )
        self.schema = self._file.schema_arrow

    def batches(self, names: Sequence[str]) -> Iterator[Any]:
        # Parquet's own columns behind the wanted ones, with their numbers.
        paths, outer = enumerate(self._file.reader.column_paths), set(names)
        leaves = [(n, self._file.schema.column(n)) for n, path in paths if path[0] in outer]
        for number in range(self._file.num_row_groups):
            count = _rows_at_once(self._file.metadata.row_group(number), leaves)
            yield from self._file.iter_batches(count, [number], names, use_threads=False)

    def count_rows(self) -> int:
        return int(self._file.metadata.num_rows)


def _rows_at_once(group: Any, leaves: Sequence[tuple[int, Any]]) -> int:
    """A few bytes can stand for a huge row, so the stored sizes give only bounds."""
    largest_row = all_rows = 1
    for number, leaf in leaves:
        chunk = group.column(number)
        is_bytes, stored = leaf.physical_type == "BYTE_ARRAY", chunk.total_uncompressed_size
        largest_value = _NUMBER_BYTES + (stored if is_bytes else leaf.length)
        most_values = max(1, chunk.num_values - group.num_rows + 1)
        largest_row += largest_value * most_values
        all_rows += max(stored, chunk.num_values * _NUMBER_BYTES)
    safe = min(_MANY_ROWS, _MOST_DECODED_BYTES // largest_row)
    likely = min(_FEW_ROWS, GATHERED_BYTES * group.num_rows // all_rows)
    return int(max(1, safe, likely))


class ArrowReader:
    """For both of Arrow's forms: a file, as Feather is, and a stream, as Hugging Face writes."""

    def __init__(self, opened: IO[bytes]) -> None:
        is_file = opened.read(6) == b"ARROW1"
        opened.seek(max(0, opened.seek(0, 2) - len(_END_OF_STREAM)))
        if not is_file and opened.read() != _END_OF_STREAM:  # Arrow would give the rows so far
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
        for rows in self._batches:
            rows = rows.select(names)
            rows.validate(full=True)  # its offsets are taken from the file unchecked
            yield rows

    def count_rows(self) -> int:
        return sum(map(len, self._batches))
