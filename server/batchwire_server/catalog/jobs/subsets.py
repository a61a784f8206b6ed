"""Works out which of a split's samples a job uses: all, a range, a list or a pick by columns."""

from typing import NamedTuple

import numpy as np

from batchwire._shared.limits import MAX_SUBSET_RANGES
from batchwire._shared.where import parse_where
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.jobs.shared_arrays import SharedArray, SharedArrays
from batchwire_server.catalog.jobs.uploads import Chunks, joined
from batchwire_server.catalog.whole_columns import WholeColumns
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.errors import OverLimit, Refused
from batchwire_server.pipeline.sampling import Subset
from batchwire_server.runtime.arrays import Indices, fingerprint
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_source import BlockSource, blocks_of
from batchwire_server.sources.selection.bit_table import bit_table, select, size_of
from batchwire_server.sources.selection.pick import Pick
from batchwire_server.sources.selection.picked_rows import naming, picked_rows


def pick_in(asked: pb.Job | pb.DescribeDatasetRequest) -> Pick:
    """Return a request's filter, limit and subset, or raise Refused if they are malformed."""
    keyed = "key_subset" if isinstance(asked, pb.Job) else "subset"
    given = [name for name in ("pick", keyed, "position_subset") if name in _fields_in(asked)]
    if not given:
        return Pick(asked.limit)
    wanted = getattr(asked, given[0])
    if given[0] != "pick":
        wanted = pb.Pick(bounds=[wanted.low, wanted.high], seed=wanted.seed, by_key=keyed in given)
    if len(wanted.bounds) > 2 * MAX_SUBSET_RANGES:
        raise OverLimit(f"a subset has at most {MAX_SUBSET_RANGES:,} ranges")
    bounds = [0, *wanted.bounds, 1]
    if len(bounds) % 2 or not np.all(np.diff(bounds) >= 0):
        raise Refused("a subset must be a range from 0 to 1, or several in ascending order")
    if wanted.by_key and (wanted.by_column or wanted.stratify):
        raise Refused("a subset by key cannot go with by_column or stratify")
    try:
        _ = wanted.where and parse_where(wanted.where)
    except ValueError as error:
        raise Refused(str(error)) from None
    ranges = tuple(zip(wanted.bounds[::2], wanted.bounds[1::2], strict=True))
    named = ("seed", "by_key", "by_column", "stratify", "where", "skips_bad")
    return Pick(asked.limit, ranges, **{name: getattr(wanted, name) for name in named})


def _fields_in(message: pb.Job | pb.DescribeDatasetRequest) -> list[str]:
    return [field.name for field, _ in message.ListFields()]


class Chosen(NamedTuple):
    """The samples that a job uses."""

    subset: Subset
    """Its `picked` is None, so that it can be sent to a worker."""
    table: SharedArray | None = None
    """The samples' indices, if arithmetic cannot find them."""
    digest: str = ""
    """Identifies the table's contents among those of the split."""

    @property
    def filled_in(self) -> Subset:
        """The subset with its table, for use in this process."""
        return self.subset._replace(picked=self.table.values if self.table else None)

    @property
    def key(self) -> str:
        """Identifies the samples, for the cache keys of tables that are built on them."""
        return fingerprint(self.subset, self.digest)

    def indices(self) -> Indices:
        """Return the indices of all the samples."""
        return self.filled_in.indices(np.arange(self.subset.size))


class Subsets:
    """Builds and caches the tables of sample indices for one split's jobs.

    In each method, `source` is the split's source with a job's options applied.
    """

    def __init__(self, columns: WholeColumns, objects: SharedObjects) -> None:
        self._columns, self._arrays = columns, SharedArrays(objects)

    def picked(self, source: Source, pick: Pick) -> Chosen:
        """Return the samples that a pick selects, which may be none."""
        if source.picks_itself:  # It has already applied the pick to its documents or rows.
            return Chosen(Subset(len(source), len(source)))
        among = min(len(source), pick.limit or len(source))
        key = fingerprint(source.fingerprint, pick, repr(source.schema) * pick.uses_columns)
        if blocks_of(source) and (pick.where or pick.ranges):
            table = self._arrays.get(key, lambda: self._bit_table(source, pick))
            size = size_of(table.values)
            return Chosen(Subset(size, len(source), is_bit_table=True), table, key)
        if pick.uses_columns or pick.by_key or len(pick.ranges) > 1:
            table = self._arrays.get(key, lambda: picked_rows(self._columns.of(source), pick))
            return Chosen(
                Subset(len(table.values), len(source) if pick.where else among), table, key
            )
        if not pick.ranges:
            return Chosen(Subset(among, among))
        (ranks,) = pick.rank_ranges(among)
        return Chosen(Subset(len(ranks), among, ranks.start, pick.seed))

    def _bit_table(self, source: Source, pick: Pick) -> Indices:
        """Return the samples that a pick selects from blocks, in stored order."""
        rows = None
        if pick.where and isinstance(source, BlockSource):
            with naming("where"):
                table = self._columns.filtered(source, pick)
            if not pick.ranges and not pick.limit:
                return table
            rows = select(table, np.arange(min(size_of(table), pick.limit or len(source))))
        is_picked = np.zeros(len(source), bool)
        is_picked[picked_rows(self._columns.of(source), pick, rows)] = True
        return bit_table([is_picked])

    def listed(self, source: Source, upload: Chunks) -> Chosen:
        """Check the sample indices that a trainer uploaded, and return those samples."""
        if source.is_packed:
            raise Refused("packed rows change with each pass, so indices cannot name them")

        def checked() -> Indices:
            if not (data := joined(upload)) or len(data) % 8:
                raise Refused("indices must be at least one int64")
            indices = np.frombuffer(data, "<i8")
            if len(outside := indices[(indices < 0) | (indices >= len(source))]):
                raise Refused(f"indices has {outside[0]:,}, but there are {len(source):,} samples")
            return indices.astype(np.int64)

        key = fingerprint(len(source), [chunk.digest for chunk in upload])
        table = self._arrays.get(key, checked)
        return Chosen(Subset(len(table.values), len(source)), table, key)

    def of_job(self, source: Source, wanted: pb.Job, indices: Chunks) -> Chosen:
        """Return the samples of a job. Raises Refused if there are none."""
        pick = pick_in(wanted)
        if wanted.HasField("indices"):
            if pick != Pick() or wanted.HasField("subset"):
                raise Refused("indices cannot be combined with where, a limit or a subset")
            return self.listed(source, indices)
        if not wanted.HasField("subset"):
            if not (chosen := self.picked(source, pick)).subset.size:
                raise Refused("the subset must pick some sample")
            return chosen
        if pick.by_key or wanted.HasField("pick") or blocks_of(source):
            raise Refused("pick, key_subset and blocks cannot go with subset")
        given, among = wanted.subset, min(len(source), pick.limit or len(source))
        if not 0 < given.count <= among - given.start:
            raise Refused(f"the subset must be a range of 1 to {among:,} samples")
        return Chosen(Subset(given.count, among, given.start, given.seed))
