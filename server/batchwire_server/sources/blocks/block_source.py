"""`BlockSource`, a split that is known only by its blocks' counts and a few probed blocks.

Its samples and their order are those of the format's full index. A read loads the blocks that it
needs into the state folder, unless they are there. For a job, the main process has done that ahead
of time (`engine/blocks/`), and a worker opens a whole window at once with `open_window`.
"""

import copy
import functools
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchwire._shared.wire.block_digests import of_blocks
from batchwire_server.errors import SetupError
from batchwire_server.runtime import timers
from batchwire_server.runtime.arrays import Indices, Samples, fingerprint, merged
from batchwire_server.runtime.processes.parallel import in_threads, parallel_map
from batchwire_server.sources.base import DraftingSource, Source
from batchwire_server.sources.blocks import open_blocks
from batchwire_server.sources.blocks.block_reader import BlockReader, Loaded
from batchwire_server.sources.blocks.block_table import Block, BlockTable
from batchwire_server.sources.blocks.open_blocks import OpenBlocks
from batchwire_server.sources.containers.container_source import ContainerSource
from batchwire_server.sources.derived_source import base_of, inherit_traits
from batchwire_server.state import Arrays, State
from batchwire_server.storage.base import FileTouched
from batchwire_server.storage.file_table import Names

Result = TypeVar("Result")

_MAX_PROBED = 64
_LOADED_AT_ONCE, _ATTEMPTS = 4, 3


def load_block(reader: BlockReader[Any], state: State, checks_side: bool, block: Block) -> Loaded:
    """Load a block for a job. `checks_side` is true if its filter has relied on side tables."""
    loaded = reader.load(block, state)
    if checks_side:
        reader.check_side_table(loaded, state)
    return loaded


class BlockSource(DraftingSource):
    """One split of shards, which are loaded block by block."""

    def __init__(self, reader: BlockReader[Any], table: BlockTable, state: State) -> None:
        """Probe a few blocks for the fields. Raises SetupError if they cannot be served."""
        if not len(table):
            raise SetupError(f"{table.files[0].path}: it holds no samples that can be read")
        if len(table.probed) > _MAX_PROBED:
            raise SetupError(
                f"the files in {table.files[0].path.parent} have {len(table.probed) - 1:,} or more "
                f"different sets of columns; the limit is {_MAX_PROBED - 1}"
            )
        load = functools.partial(reader.load, state=state, in_place=True)
        loaded = list(in_threads(load, list(map(table.block, table.probed)), _LOADED_AT_ONCE))
        self.probed: ContainerSource = reader.describe(loaded, state)
        """The source of the probed blocks, from which all others take their fields."""
        inherit_traits(self, self.probed)
        self.schema, self.classes, self.files = self.probed.schema, self.probed.classes, table.files
        self.cacheable, self.fetches_ranges, self.row_files = False, False, None
        self.samples_at_hand = int(table.counts[0])
        self.fingerprint, *self.undeclared_fingerprints = (
            of_blocks(fingerprint(table.digest, each))
            for each in (self.probed.fingerprint, *self.probed.undeclared_fingerprints)
        )
        self.reader, self.table, self.state = reader, table, state.transient(is_held=False)
        self._at_hand = OpenBlocks(table, table.probed, self.probed, loaded[0].file)
        unpacked = [each for each in loaded if each.file.origin]
        sizes = [
            sum(each.file.size for each in unpacked),
            sum(e.block.extent.size for e in unpacked),
        ]
        self._expansion = sizes[0] / max(1, sizes[1]) if unpacked else 1.0
        self.id = uuid.uuid4().hex
        """Identifies this opening of the split, in every process and for all copies of it."""
        self._has_fillers = True

    def __len__(self) -> int:
        return len(self.table.samples)

    def copy_bytes(self, of_remote: bool) -> Indices:
        """Estimate each block's size in the state folder, from the sizes of the probed blocks.

        `of_remote` says whether a file that needs no unpacking is copied if it is remote.
        """
        shares = [
            self._expansion if self.reader.is_unpacked(each.name) else of_remote and each.is_remote
            for each in self.table.files
        ]
        return np.asarray(self.table.sizes * np.array(shares)[self.table.file_numbers], np.int64)

    @property
    def is_kept_whole(self) -> bool:
        """True if blocks stay in the state folder after use, as all of them fit in half of it."""
        copies = int(self.copy_bytes(of_remote=True).sum())
        needed = copies + len(self) * self.reader.index_bytes
        return (self.state.keeps_fetched or not copies) and 2 * needed <= self.state.size

    def open_window(self, numbers: tuple[int, ...], checks_side: bool) -> None:
        """Open these blocks together, so that one read can take samples from all of them."""
        if not open_blocks.touch(self.id, (numbers, checks_side)):
            self._open(numbers, checks_side)

    def _open(self, numbers: tuple[int, ...], checks_side: bool = False) -> OpenBlocks:
        load = functools.partial(load_block, self.reader, self.state, checks_side)
        with timers.reading():
            loaded = list(in_threads(load, list(map(self.table.block, numbers)), _LOADED_AT_ONCE))
            container = self.reader.joined(self.probed, loaded)
        group = OpenBlocks(self.table, numbers, container, loaded[0].file)
        open_blocks.add(self.id, (numbers, checks_side), group)
        return group

    def configured(self, container: ContainerSource) -> Source:
        """Return a container of some blocks, with the kinds and options that this source has."""
        own: Source = copy.copy(container)
        own.schema, own.evidence = self.schema, self.evidence
        own = own if self._has_fillers else own.without_fillers()
        return own.drafted(self._draft_side) if self._draft_side else own

    def _groups(self, indices: Indices) -> Iterator[tuple[OpenBlocks, Indices, Indices]]:
        """Yield groups that hold the samples, each with their places in `indices` and in it."""
        rows = np.arange(len(indices))
        for group in (*open_blocks.groups_of(self.id), self._at_hand):
            is_here, local = group.locate(indices)
            if is_here.all():
                yield group, rows, local
                return
            if is_here.any():
                yield group, rows[is_here], local[is_here]
                rows, indices = rows[~is_here], indices[~is_here]
        numbers = np.unique(self.table.samples.starts.searchsorted(indices, "right") - 1)
        group = self._open(tuple(numbers.tolist()))
        yield group, rows, group.locate(indices)[1]

    def _with_groups(
        self, indices: Indices, read: Callable[[Source, Indices], Result]
    ) -> list[tuple[Indices, Result]]:
        """Call `read` for each group. Blocks that were evicted meanwhile are loaded again."""
        attempts = _ATTEMPTS
        while True:
            group, parts = None, []
            try:
                for group, rows, local in self._groups(indices):
                    group.used_at = time.monotonic()
                    parts.append((rows, read(self.configured(group.container), local)))
                return parts
            except FileTouched as error:
                attempts -= 1
                if not attempts or not str(error.filename).startswith(str(self.state.folder)):
                    raise
                open_blocks.close(self.id, [group] if group else [])

    def _read(
        self, read: Callable[[Source, Indices], Samples], indices: Indices, fields: Collection[str]
    ) -> Samples:
        parts = self._with_groups(indices, read)
        return {name: merged([(rows, each[name]) for rows, each in parts]) for name in fields}

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        return self._read(lambda source, local: source.read(local, fields), indices, fields)

    def read_encoded(self, indices: Indices, fields: Collection[str]) -> Samples:
        return self._read(lambda source, local: source.read_encoded(local, fields), indices, fields)

    def key(self, index: int) -> str:
        return self._with_groups(np.array([index]), lambda s, at: s.key(at.item()))[0][1]

    def lasting_key(self, index: int) -> str:
        return self._with_groups(np.array([index]), lambda s, at: s.lasting_key(at.item()))[0][1]

    def bulk_bytes(self, fields: Collection[str]) -> int | None:
        return self.configured(self.probed).bulk_bytes(fields)

    def without_fillers(self) -> "BlockSource":
        changed = copy.copy(self)
        changed._has_fillers = False
        return changed

    def scan_block(
        self, number: int, fields: Collection[str], scan: Callable[[Source], Result]
    ) -> Result:
        """Load these fields of one block, pass its source to `scan`, and remove the block again."""
        held = self.state.transient(is_held=True)
        try:
            loaded = self.reader.load(self.table.block(number), held, fields)
            return scan(self.configured(self.reader.joined(self.probed, [loaded])))
        finally:
            held.release(lambda kind: True)

    def column(self, name: str) -> NDArray[Any] | list[str] | None:
        """Read a column of Parquet or Arrow files, without their other columns."""
        if self.configured(self.probed).column(name) is None:
            return None
        read, what = functools.partial(_block_column, self, name), f"reading the column {name}"
        parts = list(parallel_map(read, range(len(self.table)), what, "blocks"))
        if not all(parts):
            return None
        if "values" in parts[0]:
            return np.concatenate([each["values"] for each in parts])
        texts = (Names.from_arrays(each) for each in parts)
        return [each[row] for each in texts for row in range(len(each))]


def _block_column(source: BlockSource, name: str, number: int) -> Arrays:
    """Return a column of one block as arrays, of which there are none if it is no plain column."""

    def compute() -> Arrays:
        values = source.scan_block(number, [name], lambda part: part.column(name))
        if isinstance(values, list):
            return Names(values).to_arrays()
        return {} if values is None else {"values": values}

    block = source.table.block(number)
    subject = [block.file.subject, block.extent, name, repr(source.schema[name])]
    return source.state.remember("block column", subject, block.file.stamp, compute)


def blocks_of(source: Source) -> BlockSource | None:
    """Return the source of blocks that a source is or wraps, if there is one."""
    base = base_of(source)
    return base if isinstance(base, BlockSource) else None
