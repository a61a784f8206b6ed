"""Reads whole columns of a split, for `dataset.column` and for jobs that select by them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchwire._shared.fields import Field
from batchwire._shared.message_text import unknown_name
from batchwire_server.catalog.identity.split_identity import Identity
from batchwire_server.catalog.jobs.shared_arrays import SharedArray, SharedArrays
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.errors import Refused
from batchwire_server.pipeline.sampling import Subset
from batchwire_server.runtime.arrays import Indices, fingerprint
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_filter import filter_blocks
from batchwire_server.sources.blocks.block_source import BlockSource
from batchwire_server.sources.columns.column_scan import ReadColumn, read_column
from batchwire_server.sources.selection.bit_table import bit_table
from batchwire_server.sources.selection.measures import is_sequence, length_of, own_values
from batchwire_server.sources.selection.pick import Pick
from batchwire_server.sources.selection.sample_columns import SampleColumns
from batchwire_server.state import Arrays, State


def _is_number(field: Field) -> bool:
    return not field.shape and "int" in field.dtype


def _default_length_field(source: Source) -> str:
    """Return the field for `bucket_by` if the job names none: `length`, or the first sequence."""
    if "length" in source.schema and _is_number(source.schema["length"]):
        return "length"
    sequences = [name for name, field in source.schema.items() if is_sequence(field)]
    if not sequences:
        raise Refused(
            "bucket_by needs a format that knows its lengths, or a field that gives them: a whole "
            "number, text, or an array that varies along one axis. The fields are "
            f"{', '.join(source.schema)}."
        )
    return sequences[0]


def _subset_ranks(count: int, seed: int) -> Indices:
    ranks = np.empty(count, np.int64)
    ranks[Subset(count, count, seed=seed).indices(np.arange(count))] = np.arange(count)
    return ranks


class WholeColumns:
    """Reads whole columns of one split, and shares the sample lengths with the workers.

    In each method, `source` is the split's source with a job's options applied.
    """

    def __init__(self, identity: Identity, objects: SharedObjects, state: State) -> None:
        self._version, self._state = (identity.place, identity.local), state
        self._lengths = SharedArrays(objects)

    def of(self, source: Source) -> SampleColumns:
        """Return the columns by which a job can pick, weigh and batch its samples.

        A missing value counts as missing there, even if batches get a filler in its place.
        """
        return SampleColumns(source.without_fillers(), self._state, self._version, _subset_ranks)

    def read(self, source: Source, name: str, count: int = 0) -> ReadColumn:
        """Return a field's values for all samples, from the index or from a cached scan.

        `count` is passed on to `read_column`.
        """
        return read_column(source, name, self._state, count=count, version=self._version)

    def filtered(self, source: BlockSource, pick: Pick) -> Indices:
        """Return the bit table of the samples that `pick.where` keeps, which is computed once."""
        place, stamp = self._version
        subject = [place, pick.where, pick.skips_bad, repr(source.schema)]

        def compute() -> Arrays:
            return {"table": bit_table(filter_blocks(source.without_fillers(), pick))}

        stamps = [stamp, fingerprint(repr(source.table.details))]
        return self._state.remember("filter", subject, stamps, compute)["table"]

    def remember(self, kind: str, about: Sequence[object], compute: Callable[[], Any]) -> Any:
        """Return a JSON value about the split's samples, which is computed once for its data."""
        place, stamp = self._version
        return self._state.remember_value(kind, [place, *about], stamp, compute)

    def lengths(self, source: Source, name: str) -> SharedArray | None:
        """Return each sample's length according to the field `name`. A bad sample has length 0.

        If `name` is empty and the source knows its own lengths, return None. Raise Refused if the
        field cannot give a length.
        """
        if not name and source.lengths is not None:
            return None
        name = name or _default_length_field(source)
        if (field := source.schema.get(name)) is None:
            known = ["length", *source.schema, *source.on_request]
            raise Refused(f"bucket_by: {unknown_name('field', name, dict.fromkeys(known))}")
        measure = own_values(name) if _is_number(field) else length_of(name, field)
        if not measure:
            raise Refused(
                f"bucket_by: {name!r} is {field}. It must be a whole number, text, or an array "
                "that varies along one axis."
            )

        def compute() -> Indices:
            version = f"{self._version[0]} with fillers", self._version[1]
            column = SampleColumns(source, self._state, version, _subset_ranks).measured(measure)
            return np.where(column.is_null, 0, column.values).astype(np.int64)

        return self._lengths.get(fingerprint(source.fingerprint, name, repr(field)), compute)
