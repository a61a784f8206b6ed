"""Parquet files. They allow no random access, so each is unpacked once into Arrow's format."""

import functools
import importlib
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from batchwire_server.core import timers
from batchwire_server.core.arrays import fingerprint
from batchwire_server.core.parallel import parallel_map
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.sources.base import Source
from batchwire_server.sources.features import FeatureSettings, FeatureSource
from batchwire_server.sources.shards import ShardedFormat
from batchwire_server.state import State
from batchwire_server.storage.packed import PackedFile, Parts, probes

_ROWS_PER_PART = 256


@functools.cache
def _arrow() -> Any:
    try:
        importlib.import_module("pyarrow.parquet")
    except ImportError:
        raise SetupError(
            'Parquet needs pyarrow. In a clone of batchwire, run: pip install ".[server,parquet]"'
        ) from None
    return importlib.import_module("pyarrow")


def _flat(table: Any) -> Any:
    """Structs become `outer.inner`, and a Hugging Face image just its bytes."""
    arrow = _arrow()
    while any(arrow.types.is_struct(column.type) for column in table.schema):
        table = table.flatten()
    names = table.column_names
    kept = [
        name for name in names if not (name.endswith(".path") and f"{name[:-5]}.bytes" in names)
    ]
    columns = [table[name] for name in kept]
    columns = [
        c.cast(c.type.value_type) if arrow.types.is_dictionary(c.type) else c for c in columns
    ]
    return arrow.table(
        columns, [name.removesuffix(".bytes") for name in kept], metadata=table.schema.metadata
    )


def _unpack(state: State, path: Path) -> PackedFile:
    arrow = _arrow()

    def write(target: IO[bytes]) -> None:
        number = 0
        try:
            source = arrow.parquet.ParquetFile(path, page_checksum_verification=True)
            schema = _flat(source.schema_arrow.empty_table()).schema
            with arrow.ipc.new_file(target, schema) as writer:
                for rows in source.iter_batches(_ROWS_PER_PART, use_threads=False):
                    writer.write_table(_flat(arrow.table(rows)).combine_chunks())
                    number += len(rows)
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):
                raise
            raise SetupError(
                f"{path}, from row {number:,}: not a whole Parquet file: {error}"
            ) from None

    return PackedFile.at(state.unpacked(path, "arrow", write), origin=PackedFile.at(path))


@functools.lru_cache(256)
def _reader(file: PackedFile) -> Any:
    return _arrow().ipc.open_file(_arrow().py_buffer(file.mapped()))


def _value(name: str, column: Any, row: int) -> Any:
    types, scalar = _arrow().types, column[row]
    if not scalar.is_valid:
        raise BadSample(f"its {name!r} is null")
    kind = column.type
    while types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        kind = kind.value_type
    if not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        value = scalar.as_py()
        return value if isinstance(value, bytes | str) else json.dumps(value, default=str)
    dtype = np.int64 if name == "label" and types.is_integer(kind) else kind.to_pandas_dtype()
    is_flat_list = kind is not column.type and column.type.value_type == kind
    if is_flat_list and not scalar.values.null_count and not types.is_boolean(kind):
        return np.from_dlpack(scalar.values)
    value = np.array(scalar.as_py(), object)
    try:
        if (value == None).any():  # noqa: E711
            raise ValueError("it holds nulls")
        return value.astype(dtype)
    except (ValueError, TypeError) as error:
        raise BadSample(f"its {name!r} is not a regular array: {error}") from None


class Rows(FeatureSource):
    def __init__(self, stored: Sequence[PackedFile]) -> None:
        self._files = stored
        readers = list(map(_reader, stored))
        counts = [[len(r.get_batch(n)) for n in range(r.num_record_batches)] for r in readers]
        self._parts_of_files = Parts([len(each) for each in counts])
        self._rows_of_parts = Parts([count for each in counts for count in each])
        try:
            described = json.loads(readers[0].schema.metadata[b"huggingface"])
            self.classes = list(map(str, described["info"]["features"]["label"]["names"]))
        except (TypeError, KeyError, ValueError):
            self.classes = ()

    def __len__(self) -> int:
        return len(self._rows_of_parts)

    def verify(self, index: int) -> None:
        self._files[self._parts_of_files.find(self._rows_of_parts.find(index)[0])[0]].check()

    def key(self, index: int) -> str:
        file = self._parts_of_files.find(self._rows_of_parts.find(index)[0])[0]
        first_row = self._rows_of_parts.starts[self._parts_of_files.starts[file]]
        return f"{self._files[file].name}:{index - first_row}"

    def values(self, index: int, names: Collection[str] | None) -> dict[str, Any]:
        part, row = self._rows_of_parts.find(index)
        file, number = self._parts_of_files.find(part)
        with timers.reading():
            self._files[file].check()
            rows = _reader(self._files[file]).get_batch(number)
            wanted = (name for name in rows.schema.names if names is None or name in names)
            return {name: _value(name, rows.column(name), row) for name in wanted}


class ParquetFormat(ShardedFormat[FeatureSettings]):
    name = "parquet"
    settings = FeatureSettings
    endings = (".parquet", ".pq")

    def open_shards(self, paths: list[Path], settings: FeatureSettings, state: State) -> Source:
        unpack = functools.partial(_unpack, state)
        stored = list(parallel_map(unpack, paths, f"unpacking {paths[0].parent}", "files"))
        source = Rows(stored)
        source.describe(settings, paths[0])
        originals = [file.origin or file for file in stored]
        source.fingerprint = fingerprint(probes(originals, state), settings.fingerprinted())
        source.files = originals
        return source
