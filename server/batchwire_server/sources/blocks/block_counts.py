"""Finds the blocks of a split's files, from stated counts wherever there are any."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec

from batchwire_server.runtime import work_parts
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.runtime.processes.parallel import parallel_map
from batchwire_server.sources.blocks.block_reader import BlockReader
from batchwire_server.sources.blocks.block_table import BlockTable, Counted
from batchwire_server.state import State
from batchwire_server.storage import listing_cache
from batchwire_server.storage.local_copies import COPY_KIND
from batchwire_server.storage.stored_file import StoredFile

_VERSION = 1
_INDEX_SHARE = 4
"""The indexes that counting makes are kept if all of them would fit in this part of the budget."""


def _count(reader: BlockReader[Any], state: State, files: int, file: StoredFile) -> Any:
    """Count one of so many files. The result is saved at once, so interrupted work can go on."""

    def compute() -> Any:
        held, index_bytes = state.transient(is_held=True), 0
        try:
            counted = reader.count(file, held)
            index_bytes = reader.index_bytes * sum(each.samples for each in counted.extents)
            return counted
        finally:
            is_kept = not index_bytes or index_bytes * files * _INDEX_SHARE <= state.size
            held.release(lambda kind: kind == COPY_KIND or not is_kept)

    subject = [file.subject, reader.counted_as]
    return state.remember_value("count", subject, [_VERSION, file.stamp], compute)


def count_blocks(reader: BlockReader[Any], files: Sequence[StoredFile], state: State) -> BlockTable:
    """Return the blocks of these files.

    During one part of `prepare`, the files of the other parts have no blocks.
    """
    details = reader.details(files)
    statements = reader.statements(files, details)
    listing_cache.current().indexed += statements.files

    def compute() -> list[Any]:
        # The first and the last file are probed, so that every part finds the same fields.
        numbers = sorted({0, *work_parts.own(range(len(files))), len(files) - 1})
        found = statements.counts(numbers)
        # No job would ever read a file that is said to be empty, so that claim is checked now.
        unstated = [n for n in numbers if n not in found or not found[n].extents[0].samples]
        count = functools.partial(_count, reader, state.transient(is_held=False), len(files))
        what = f"counting the samples in {files[0].path.parent}"
        counts = parallel_map(count, [files[number] for number in unstated], what, "files")
        found |= dict(zip(unstated, counts, strict=True))
        return [found.get(number, Counted(())) for number in range(len(files))]

    if work_parts.is_divided():
        counted = msgspec.to_builtins(compute())
    else:
        subject = [files[0].subject, files[-1].subject, reader.counted_as]
        read = [(each.address, *each.version) for each in (*files, *statements.files)]
        stamp = [_VERSION, fingerprint(read), statements.stamp]
        counted = state.remember_value("counts", subject, stamp, compute)
    return BlockTable(files, msgspec.convert(counted, list[Counted]), details)
