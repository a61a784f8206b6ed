"""Applies `where` to a split that was opened by blocks, one block at a time.

A column comes from the table beside a shard if there is one. Otherwise the block is scanned, and
the column is saved in the state folder, where `batchwire-server prepare` may have put it already.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from batchwire._shared.where import parse_where
from batchwire_server.errors import SetupError
from batchwire_server.runtime.processes.parallel import parallel_map, waiting_on_network
from batchwire_server.sources.base import Source
from batchwire_server.sources.blocks.block_source import BlockSource
from batchwire_server.sources.columns.scalars import Mask, Scalars
from batchwire_server.sources.selection.pick import Pick
from batchwire_server.sources.selection.picked_rows import check_has_values, kept_by, none_kept
from batchwire_server.sources.selection.sample_columns import SampleColumns
from batchwire_server.state import Arrays


class _Unsaved(SampleColumns):
    """The columns of a source, which are scanned each time."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def _remembered(self, kind: str, about: list[object], compute: Callable[[], Arrays]) -> Arrays:
        return compute()


def _field_of(source: BlockSource, name: str) -> str:
    """Return the field that a column is taken from, or "" for `key`. Raises Refused if unknown."""
    if (stored := name.removeprefix("stored.")) in source.schema:
        return stored
    return "" if name == "key" else _Unsaved(source).find_measure(name).field


def scanned_columns(source: BlockSource, names: Sequence[str], number: int) -> dict[str, Scalars]:
    """Return columns of one block. It is loaded only if the state folder lacks one of them."""
    block, fields = source.table.block(number), {name: _field_of(source, name) for name in names}

    @functools.cache
    def scan() -> dict[str, Arrays]:
        def columns(part: Source) -> dict[str, Arrays]:
            return {name: _Unsaved(part).scalars(name).to_arrays() for name in names}

        return source.scan_block(number, [each for each in fields.values() if each], columns)

    def saved(name: str) -> Scalars:
        field = fields[name]
        subject = [block.file.subject, block.extent, repr(block.detail), name]
        subject += [repr(source.reader.settings), repr(source.schema.get(field))]
        arrays = source.state.remember("scanned", subject, block.file.stamp, lambda: scan()[name])
        column, is_own = Scalars.from_arrays(arrays), name.removeprefix("stored.") == field
        classes = source.classes if field == "label" else source.other_classes.get(field, ())
        return replace(
            column, classes=classes if is_own and column.values.dtype.kind == "i" else ()
        )

    return {name: saved(name) for name in names}


def prepare_columns(source: BlockSource, names: Sequence[str], number: int) -> None:
    """Save columns of one block in the state folder."""
    scanned_columns(source, names, number)


def side_names(source: BlockSource, names: Sequence[str]) -> list[str]:
    """Return the columns to take from side tables: those that equal the first block's own."""

    def compute() -> list[str]:
        side = source.reader.side_columns(first, names)
        own = scanned_columns(source, list(side), 0)
        return [name for name, column in side.items() if _are_equal(column, own[name])]

    first = source.table.block(0)
    subject = [first.file.subject, repr(source.reader.settings), names]
    return source.state.remember_value("side", subject, [first.file.stamp, first.detail], compute)


def _are_equal(one: Scalars, other: Scalars) -> bool:
    if one.holds != other.holds or not np.array_equal(one.is_null, other.is_null):
        return False
    known = np.flatnonzero(~one.is_null)
    return len(known) > 0 and np.array_equal(one.take(known).hashes(), other.take(known).hashes())


def _columns(
    source: BlockSource, names: Sequence[str], beside: Sequence[str], number: int
) -> dict[str, Scalars]:
    block = source.table.block(number)
    found = dict(source.reader.side_columns(block, beside)) if beside else {}
    if any(len(each.values) != block.extent.samples for each in found.values()):
        raise SetupError(
            f"{block} has {block.extent.samples:,} samples, but the table beside it lists "
            f"{len(found[next(iter(found))].values):,}"
        )
    if "index" in names and "index" not in source.schema:
        found["index"] = Scalars.of(np.arange(*source.table.samples.starts[number : number + 2]))
    return found | scanned_columns(source, [n for n in names if n not in found], number)


def _filter_block(
    source: BlockSource, pick: Pick, beside: Sequence[str], number: int
) -> tuple[NDArray[np.uint8], list[str]]:
    """Return a bit for each sample that is kept, and the columns that have any value here."""
    test, start = parse_where(pick.where), int(source.table.samples.starts[number])
    columns = _columns(source, test.columns(), beside, number)
    is_kept = kept_by(test, columns, pick.skips_bad, lambda row: source.key(start + row))
    return np.packbits(is_kept), [name for name, each in columns.items() if not each.is_null.all()]


def columns_beside(source: BlockSource, where: str) -> list[str]:
    """Return those columns of a filter that come from side tables."""
    return side_names(source, list(parse_where(where).columns())) if where else []


def filter_blocks(source: BlockSource, pick: Pick) -> Iterator[Mask]:
    """Yield for each block which of its samples `pick.where` keeps. Raises Refused if none."""
    names, beside = parse_where(pick.where).columns(), columns_beside(source, pick.where)
    each, table = functools.partial(_filter_block, source, pick, beside), source.table
    with_values, is_any_kept = set[str](), False
    # A scan needs the CPUs. Only tables beside remote shards leave them waiting.
    with waiting_on_network(source.is_remote and len(beside) == len(names)):
        results = parallel_map(
            each, range(len(table)), f"filtering {len(table):,} blocks", "blocks"
        )
        for count, (bits, found) in zip(table.counts.tolist(), results, strict=True):
            with_values.update(found)
            is_any_kept = is_any_kept or bool(bits.any())
            yield np.unpackbits(bits, count=count).view(bool)
    check_has_values([name for name in names if name not in with_values], len(source))
    if not is_any_kept:
        first = _columns(source, names, beside, 0)
        raise none_kept(pick.where, first, len(source), f"in {table.block(0).file.name}, ")
