"""The source for one split of Parquet or Arrow files, which reads their unpacked copies.

Numbers, arrays and text are read for many rows at once, a column at a time. Any other field, and
any field with a bad value among those rows, is read row by row, as in every container.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from batchwire_server.errors import BadSample
from batchwire_server.fields.named_values import conformed
from batchwire_server.formats.shards.parquet_cells import field_values
from batchwire_server.formats.shards.parquet_columns import (
    Contents,
    contents_of,
    corrections_of,
    merge_class_names,
    partition_columns,
    partition_survey,
    surveys_of,
)
from batchwire_server.formats.shards.row_settings import RowSettings
from batchwire_server.kernels.gather import find_parts
from batchwire_server.runtime import timers
from batchwire_server.runtime.arrays import Indices, Samples, merged
from batchwire_server.runtime.processes.parallel import in_ranges
from batchwire_server.sources.columns.scalars import Mask
from batchwire_server.sources.containers.container_probe import Survey
from batchwire_server.sources.containers.container_settings import ContainerSettings
from batchwire_server.sources.containers.container_source import ContainerSource
from batchwire_server.sources.located_source import Hints
from batchwire_server.sources.source_traits import RowFiles
from batchwire_server.state import State
from batchwire_server.storage.bulk_reads import probes
from batchwire_server.storage.containers.copied_rows import CopiedRows
from batchwire_server.storage.containers.parquet_copy import read_summary
from batchwire_server.storage.stored_file import ByteRange, StoredFile

_SCANNED_BYTES = 4 << 20
_PARTITION_BYTES = 8


class RowsPlace(NamedTuple):
    """Where the rows of one copy are in their split, if the copy holds only a block."""

    first_row: int
    """The number of the first row in its file."""
    partitions: Mapping[str, Any]
    """The file's value in each of the split's partition columns."""


def copied_contents(file: StoredFile) -> Contents:
    """Summarise an unpacked copy."""
    return contents_of(*read_summary(file.read, file.size))


def _contents(stored: Sequence[StoredFile], state: State) -> list[Contents]:
    def compute() -> Any:
        return msgspec.to_builtins(list(map(copied_contents, stored)))

    # The cache key uses the derived files' addresses, which differ by the columns that were wanted.
    subject, stamp = [file.address for file in stored], [file.stamp for file in stored]
    return msgspec.convert(state.remember_value("columns", subject, stamp, compute), list[Contents])


class Rows(ContainerSource):
    """One split of Parquet or Arrow rows."""

    one_at_a_time = fetches_ranges = False
    _families: dict[str, str]

    def __init__(
        self,
        stored: Sequence[StoredFile],
        settings: RowSettings,
        state: State,
        places: Sequence[RowsPlace] = (),
    ) -> None:
        """`places` has an entry for each copy if the copies are of blocks, and not of files."""
        contents, self._families = _contents(stored, state), {}
        paths = [file.path for file in stored]
        self.class_names = merge_class_names(
            [
                (path, each.class_names(settings.fields))
                for path, each in zip(paths, contents, strict=True)
            ]
        )
        self.classes = self.class_names.get("label") or ()
        self.other_classes = {n: c for n, c in self.class_names.items() if c and n != "label"}
        surveys, filled = self._index(stored, contents, settings, places)
        originals = [file.original for file in stored]
        self.row_files = RowFiles.of(stored, self._copies.rows_of_files.starts, state)
        self.corrections = corrections_of(contents)
        types = sorted({(n, c.type) for each in contents for n, c in each.columns.items()})
        self.describe(originals, surveys, filled, state, read_as=types)
        self.set_fingerprints(*([] if places else [probes(originals, state)]))

    def over(
        self,
        stored: Sequence[StoredFile],
        contents: Sequence[Contents],
        settings: RowSettings,
        places: Sequence[RowsPlace],
    ) -> "Rows":
        """Return a source with this one's fields, which reads the copies of other blocks."""
        other = copy.copy(self)
        other._settings = other._index(stored, contents, settings, places)[1]
        return other

    def _index(
        self,
        stored: Sequence[StoredFile],
        contents: Sequence[Contents],
        settings: RowSettings,
        places: Sequence[RowsPlace],
    ) -> tuple[dict[str, Survey], ContainerSettings]:
        """Prepare to read these copies. Return their surveys, and settings that fill their gaps."""
        self._files, paths = stored, [file.path for file in stored]
        self._first_rows = [place.first_row for place in places] or [0] * len(stored)
        surveys = surveys_of(paths, contents, settings.fields)
        if places:
            names = [name for name in places[0].partitions if name not in surveys]
            self._partitions = {n: [place.partitions[n] for place in places] for n in names}
        else:
            self._partitions = partition_columns(paths, surveys, settings.fields)
        counts = [sum(each.blocks.rows) for each in contents]
        self._nullable = {name for name, each in surveys.items() if each.count < sum(counts)}
        self._copies = CopiedRows(stored, [each.blocks for each in contents], self._nullable)
        surveys |= {name: partition_survey(v, counts) for name, v in self._partitions.items()}
        self._cell_bytes = dict.fromkeys(self._partitions, _PARTITION_BYTES)
        for name, size in (item for each in contents for item in each.blocks.cell_bytes.items()):
            self._cell_bytes[name] = max(size, self._cell_bytes.get(name, 0))
        # A column that these blocks lack has its family from the probed blocks.
        self._families = self._families | {
            name: column.family
            for each in contents
            for name, column in each.columns.items()
            if column.count and column.family
        }
        with_gaps = {
            n: f for n, f in self._families.items() if n in self._nullable or n not in surveys
        }
        return surveys, settings.with_fillers(with_gaps)

    def __len__(self) -> int:
        return len(self._copies)

    def ranges(self, index: int, names: Collection[str]) -> Sequence[ByteRange]:
        # The range is empty, because `unpack` reads the mapped file and needs no fetched bytes.
        return [ByteRange(self._files[self._copies.rows_of_files.find(index)[0]], 0, 0)]

    def key(self, index: int) -> str:
        file, row = self._copies.rows_of_files.find(index)
        folders = "".join(f"{name}={values[file]}/" for name, values in self._partitions.items())
        return f"{folders}{self._files[file].name}:{self._first_rows[file] + row}"

    def column(self, name: str) -> NDArray[Any] | list[str] | None:
        """Return a whole column of scalar numbers or strings without nulls, or else None."""
        field, layouts = self.schema.get(name), self._copies.layouts
        if not field or field.shape or name in self._nullable or name in self._partitions:
            return None
        slots = [layout.slots.get(name) for layout in layouts]
        if not all(slot and slot.holds in ("number", "text") for slot in slots):
            return None
        row_bytes = self._cell_bytes[name] + max(layout.size for layout in layouts)
        chunks = in_ranges(len(self), 1 + _SCANNED_BYTES // row_bytes)
        try:
            parts = [self.read(np.arange(each.start, each.stop), [name])[name] for each in chunks]
        except BadSample:
            return None
        if field.dtype == "str":
            return [text for part in parts for text in part]
        return np.concatenate(parts)

    def read_scalars(self, indices: Indices, name: str) -> tuple[Any, Mask | None] | None:
        slots = [layout.slots.get(name) for layout in self._copies.layouts]
        is_plain = all(slot is None or slot.holds in ("number", "text") for slot in slots)
        if not is_plain or name in self._partitions or name in self._settings.missing:
            return None
        field, parts, nulls = self.schema[name], [], []
        blank = "" if field.dtype == "str" else np.zeros((), field.dtype)
        for rows, cells in self._copies.columns(indices, [name]):
            own = cells.get(name)
            values = own and field_values(name, own, field, self._settings, lambda _: blank)
            if own is None or values is None:
                return None
            parts.append((rows, values))
            nulls.append((rows, np.zeros(len(values), bool) if own.nulls is None else own.nulls))
        values, is_null = (
            each[0][1] if len(each) == 1 else merged(each) for each in (parts, nulls)
        )
        for row in np.flatnonzero(is_null).tolist() if field.dtype == "str" else ():
            values[row] = None
        return values, is_null

    def unpack(self, index: int, blobs: Sequence[bytes], names: Collection[str]) -> dict[str, Any]:
        with timers.reading():
            values = self._copies.row(index, names, self._settings.missing)
        if not self._partitions:
            return values
        file = self._copies.rows_of_files.find(index)[0]
        return values | {name: each[file] for name, each in self._partitions.items()}

    def bulk_bytes(self, fields: Collection[str]) -> int | None:
        if not self._roles.keys().isdisjoint(fields) or self._oriented_by(fields):
            return None
        return sum(self._cell_bytes.get(name, 0) for name in fields)

    def _read(self, indices: Indices, fields: Collection[str], hints: Hints) -> Samples:
        samples = self._by_column(indices, fields) if len(indices) > 1 else {}
        return samples | super()._read(indices, [n for n in fields if n not in samples], hints)

    def _by_column(self, indices: Indices, fields: Collection[str]) -> Samples:
        """Return those of the fields that can be read by the column."""
        plain = [name for name in fields if name not in self._roles]
        if self._oriented_by(plain):
            plain = [name for name in plain if not self._oriented_by([name])]
        found = {n: self._partition_values(n, indices) for n in self._partitions if n in plain}
        stored = [name for name in plain if name not in found]
        with timers.reading():
            groups = list(self._copies.columns(indices, stored)) if plain else []
        for name in stored:
            field, parts = self.schema[name], []
            for rows, cells in groups:
                own = cells.get(name)
                values = own and field_values(name, own, field, self._settings, self._filler)
                if values is None:
                    break
                parts.append((rows, values))
            else:
                found[name] = parts[0][1] if len(parts) == 1 else merged(parts)
        return {name: values for name, values in found.items() if values is not None}

    def _filler(self, name: str) -> Any:
        """Return the value that stands for a null in this field, or None if there is none."""
        return self._conformed(name, None)

    def _conformed(self, name: str, value: Any) -> Any:
        """Return one row's value as it is served, or None if it would make the sample bad."""
        try:
            return conformed(name, self._decode(name, value, None, Hints()), self.schema[name])[0]
        except BadSample:
            return None

    def _partition_values(self, name: str, indices: Indices) -> Any:
        files = find_parts(self._copies.rows_of_files.starts[:-1], indices)
        of_files = self._partitions[name]
        used = np.flatnonzero(np.bincount(files)).tolist()
        served = {value: self._conformed(name, value) for value in {of_files[n] for n in used}}
        if any(value is None for value in served.values()):
            return None
        field = self.schema[name]
        table = np.array(
            [served[of_files[n]] for n in used], field.dtype if field.is_array else object
        )
        values = table[find_parts(np.array(used), files)]
        return values.tolist() if values.dtype == object else values
