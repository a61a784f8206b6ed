"""Reads the Parquet table that img2dataset and similar tools write beside each tar shard.

The table has a row for each URL that was tried, with the sample's name in `key`. The rows whose
`status` is "success" are the shard's samples, and their columns are those of each sample's JSON.
"""

from collections.abc import Collection, Sequence
from typing import Any

from batchwire_server.formats.shards.row_blocks import reading_rows
from batchwire_server.sources.columns.scalars import Scalars, ScalarsBuilder
from batchwire_server.storage.containers.arrow_values import arrow
from batchwire_server.storage.containers.parquet_parts import part_reader
from batchwire_server.storage.stored_file import StoredFile

_PREFIX = "json."
_ROWS_AT_ONCE = 1 << 16


def _rows(file: StoredFile, names: Sequence[str]) -> Any:
    """Return the samples' rows, with those of the named columns that the table has."""
    wanted = [*names, "status"]
    with reading_rows(file, "Parquet"):
        reader = part_reader(file, range(0), wanted)
        present = [name for name in dict.fromkeys(wanted) if name in reader.schema.names]
        schema = arrow().schema(list(map(reader.schema.field, present)))
        rows = arrow().Table.from_batches(reader.batches(present, _ROWS_AT_ONCE), schema)
        if "status" not in present:
            return rows
        is_sample = [status == "success" for status in rows["status"].to_pylist()]
        return rows.filter(arrow().array(is_sample, arrow().bool_()))


def side_columns(file: StoredFile, names: Collection[str]) -> dict[str, Scalars]:
    """Return those columns, named like `json.similarity`, that the table has as single values."""
    stored = [name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX)]
    if not stored or "key" not in (rows := _rows(file, [*stored, "key"])).column_names:
        return {}
    types, columns = arrow().types, {}
    for name in set(stored).intersection(rows.column_names):
        values = rows[name]
        tests = (
            types.is_integer,
            types.is_floating,
            types.is_boolean,
            types.is_string,
            types.is_null,
        )
        if len(values) and any(test(values.type) for test in (*tests, types.is_large_string)):
            builder = ScalarsBuilder(_PREFIX + name)
            builder.add(values.to_pylist())
            columns[_PREFIX + name] = builder.finish()
    return columns


def side_keys(file: StoredFile) -> list[Any]:
    """Return the names of the samples that the table lists, in order."""
    rows = _rows(file, ["key"])
    return list(rows["key"].to_pylist()) if "key" in rows.column_names else []
