"""Reads one field for all samples of a split, such as all labels or all lengths.

The values come from the source's index if it has them. Otherwise the samples are scanned once, in
parallel, and the result is saved in the state folder. The entry point is `read_column`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchwire._shared.message_text import byte_size, shorten
from batchwire_server.errors import BadSample, MissingValue, OverLimit, Refused
from batchwire_server.runtime.arrays import Indices
from batchwire_server.runtime.processes.parallel import in_ranges, in_threads, parallel_map
from batchwire_server.runtime.server_limits import MAX_COLUMN_BYTES, MAX_COLUMN_VALUE_BYTES
from batchwire_server.runtime.user_code.registry import UserError, seed_everything
from batchwire_server.runtime.user_code.sample_info import about_sample
from batchwire_server.sources.base import Source
from batchwire_server.sources.columns.column_types import Dense, Texts
from batchwire_server.state import Arrays, State
from batchwire_server.storage.file_table import Names

Convert = Callable[[Any], Any]
"""A picklable function that turns the values of some samples into what the scan should keep."""

# These are the samples in each part of a scan, depending on how the source can read them.
_TOGETHER, _ONE_BY_ONE = 1024, 256


class ScannedRange(NamedTuple):
    """The values of consecutive samples that were read together, or the failure of one sample."""

    indices: range
    values: Any
    cause: str = ""
    """Why the sample could not be read, in which case `values` is None. Empty on success."""
    is_missing: bool = False
    """True if the cause is only that the sample has no value for the field."""


class ReadColumn(NamedTuple):
    """The values of one field for many samples, and the samples that could not be read."""

    values: Dense | Texts
    """The values. A sample that could not be read has zeros or an empty string."""
    unreadable: Indices
    """The indices of the samples that could not be read."""
    causes: Names
    """The error message for each entry of `unreadable`."""

    def checked(self, source: Source, indices: Indices | None = None) -> Dense | Texts:
        """Return the values, or raise BadSample if a sample could not be read.

        If `indices` is given, only those samples are checked.
        """
        is_bad = np.isin(self.unreadable, self.unreadable if indices is None else indices)
        if is_bad.any():
            first = int(is_bad.argmax())
            raise BadSample(f"{source.key(int(self.unreadable[first]))}: {self.causes[first]}")
        return self.values


def _identity(values: Any) -> Any:
    return values


def _is_read_singly(source: Source, name: str) -> bool:
    varies = None in source.schema[name].shape and source.bulk_bytes([name]) is None
    return source.one_at_a_time or source.is_random or varies


def _read(
    source: Source, name: str, convert: Convert, encoded: bool, indices: range
) -> list[ScannedRange]:
    """Read the samples together if possible, or else singly, which finds the bad ones."""
    read = source.read_encoded if encoded else source.read
    if len(indices) == 1:
        if source.is_random:
            # Seeding makes every replica read the same value.
            seed_everything(indices[0])
        try:
            with about_sample(indices[0], source.key):
                return [ScannedRange(indices, convert(read(np.array(indices), [name])[name]))]
        except (BadSample, UserError) as error:
            cause = shorten(str(error), 500) or repr(error)
            return [ScannedRange(indices, None, cause, isinstance(error, MissingValue))]
    if not _is_read_singly(source, name):
        with contextlib.suppress(BadSample, UserError):
            return [ScannedRange(indices, convert(read(np.array(indices), [name])[name]))]
    singles = [range(index, index + 1) for index in indices]
    spread = in_threads if source.waits_for_samples else map
    each = functools.partial(_read, source, name, convert, encoded)
    return [run for (run,) in spread(each, singles)]


def scan(
    source: Source, name: str, convert: Convert, count: int = 0, encoded: bool = False
) -> Iterator[ScannedRange]:
    """Yield one field of the first `count` samples in order, with a progress bar. 0 means all.

    With `encoded`, the source's main picture may reach `convert` undecoded.
    """
    size = _ONE_BY_ONE if _is_read_singly(source, name) else _TOGETHER
    parts = in_ranges(count or len(source), size)
    read, isolated = functools.partial(_read, source, name, convert, encoded), source.runs_user_code
    for runs in parallel_map(read, parts, f"reading the field {name}", "parts", isolated=isolated):
        yield from runs


def check_is_column(source: Source, name: str, count: int) -> None:
    """Raise Refused if the field is media, or if `count` values of it are too large to hold."""
    field = source.schema[name]
    size = 0 if field.dtype == "str" else field.sample_bytes
    is_media = field.traits.is_on_grid or field.traits.intensities or field.kind == "audio"
    if is_media or size is None or size > MAX_COLUMN_VALUE_BYTES:
        raise Refused(
            f"{name!r} is not a column: it is {field}, of the kind {field.kind}. A column holds "
            f"text, or numbers of one shape and at most {byte_size(MAX_COLUMN_VALUE_BYTES)} a "
            "sample. Read other fields in batches."
        )
    _check_size(name, size * count)


def _check_size(name: str, size: int) -> None:
    if size > MAX_COLUMN_BYTES:
        raise OverLimit(
            f"the column {name!r} is larger than {byte_size(MAX_COLUMN_BYTES)}. Read it in "
            "batches, or give the Loader a `limit`."
        )


def _collected(
    name: str, runs: Iterator[ScannedRange], count: int, dtype: str, shape: Any
) -> Arrays:
    """Gather the results of a scan into arrays that can be saved in the state folder."""
    bad: list[ScannedRange] = []

    def texts() -> Iterator[str]:
        size = 0
        for run in runs:
            bad.extend([run] if run.cause else [])
            _check_size(name, size := size + sum(map(len, run.values or ())))
            yield from run.values or [""]

    if dtype == "str":
        arrays = Names(texts()).to_arrays()
    else:
        arrays = {"values": np.zeros((count, *shape), dtype)}
        for run in runs:
            if run.cause:
                bad.append(run)
            else:
                arrays["values"][run.indices.start : run.indices.stop] = run.values
    causes = Names(run.cause for run in bad).to_arrays()
    unreadable = np.array([run.indices[0] for run in bad], np.int64)
    return {**arrays, "unreadable": unreadable, "causes": causes["text"], "stops": causes["ends"]}


def read_column(
    source: Source,
    name: str,
    state: State,
    *,
    count: int = 0,
    version: tuple[str, str] | None = None,
) -> ReadColumn:
    """Return one field for at least the first `count` samples, or for all if `count` is 0.

    The result of a scan is saved in the state folder under `version`, which is a pair of the data's
    location and its stamp. By default, the version is derived from the source's files.

    Raises Refused if the field is too large to be read as a column.
    """
    field, count = source.schema[name], min(count or len(source), len(source))
    dtype, shape = field.dtype, field.shape
    check_is_column(source, name, count)
    fits = (field.sample_bytes or 0) * len(source) <= MAX_COLUMN_BYTES
    if fits and (known := source.column(name)) is not None:
        values = Texts(Names(known)) if dtype == "str" else Dense(np.asarray(known))
        return ReadColumn(values, np.zeros(0, np.int64), Names([]))

    def compute() -> Arrays:
        return _collected(name, scan(source, name, _identity, count), count, dtype, shape)

    if not version and source.files:
        stamps = [each.stamp for each in (*source.files, *source.label_files)]
        version = "", str([source.stamp, *stamps])
    subject = [source.fingerprint, name, repr(field), count]
    arrays = (
        state.remember("column", [version[0], *subject], version[1], compute)
        if version
        else compute()
    )
    values = Texts(Names.from_arrays(arrays)) if dtype == "str" else Dense(arrays["values"])
    causes = Names.from_arrays({"text": arrays["causes"], "ends": arrays["stops"]})
    return ReadColumn(values, arrays["unreadable"], causes)
