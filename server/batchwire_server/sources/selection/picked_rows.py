"""Applies a `Pick` to the samples or documents of a split. Checkpoints rely on the results."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from batchwire._shared.draws import Purpose, Words, hash_of, unit
from batchwire._shared.message_text import shorten
from batchwire._shared.where import Test, parse_where
from batchwire_server.errors import BadSample, Refused
from batchwire_server.runtime.arrays import Indices
from batchwire_server.sources.columns.scalars import Mask, Scalars
from batchwire_server.sources.selection.filtering import matching
from batchwire_server.sources.selection.pick import Pick

log = logging.getLogger(__name__)


class Candidates(Protocol):
    """The samples or the documents of a split, from which a job picks."""

    def __len__(self) -> int: ...

    def key(self, row: int) -> str:
        """Name a row for a message."""

    def scalars(self, name: str) -> Scalars:
        """Return a column of all rows. Raises Refused if there is none of that name."""

    def key_hashes(self, rows: Indices) -> Words:
        """Return a hash of each row's key, which adding data does not change."""

    def ranks(self, count: int, seed: int) -> Indices:
        """Return the place of each of `count` rows in the shuffled order of a subset."""


@contextlib.contextmanager
def naming(argument: str) -> Iterator[None]:
    """Put the name of one of the Loader's arguments in front of any refusal in the block."""
    try:
        yield
    except Refused as error:
        raise type(error)(f"{argument}: {error}", error.traceback) from None
    except BadSample as error:
        raise BadSample(f"{argument}: {error}") from None


def complete_column(candidates: Candidates, name: str, rows: Indices) -> Scalars:
    """Return a column for these rows. Raises Refused or BadSample if one of them has no value."""
    column = candidates.scalars(name).take(rows)
    if column.is_null.any():
        first, count = int(column.is_null.argmax()), int(column.is_null.sum())
        key, advice = candidates.key(int(rows[first])), f'where="{_quoted(name)} is not None"'
        if cause := column.cause(first):
            raise BadSample(
                f'{key}: {cause}. To leave out such samples, pass {advice} and on_error="replace".'
            )
        raise Refused(
            f"{name!r} is missing in {count:,} of {len(rows):,} samples, such as {key}. To leave "
            f"them out, pass {advice}."
        )
    return column


def _quoted(name: str) -> str:
    return name if all(map(str.isidentifier, name.split("."))) else f"`{name}`"


def numbered_values(column: Scalars) -> tuple[Words, Indices]:
    """Return the hashes of a column's distinct values, and each row's number among them."""
    return np.unique(column.hashes(), return_inverse=True)


def picked_rows(candidates: Candidates, pick: Pick, rows: Indices | None = None) -> Indices:
    """Return the rows that a job uses, in ascending order. `rows` are those that `where` keeps."""
    if rows is None:
        with naming("where"):
            rows = _filtered(candidates, pick) if pick.where else np.arange(len(candidates))
    rows = rows[: pick.limit or None]
    return rows[_in_subset(candidates, rows, pick)] if pick.ranges else rows


def _filtered(candidates: Candidates, pick: Pick) -> Indices:
    test = parse_where(pick.where)
    columns = {name: candidates.scalars(name) for name in test.columns()}
    empty = [name for name, each in columns.items() if each.is_null.all() and not each.cause(0)]
    check_has_values(empty, len(candidates))
    if not len(rows := np.flatnonzero(kept_by(test, columns, pick.skips_bad, candidates.key))):
        raise none_kept(pick.where, columns, len(candidates))
    return rows


def check_has_values(empty: Sequence[str], samples: int) -> None:
    """Raise Refused if a filter names any column that is `empty` in all samples."""
    if empty:
        raise Refused(f"none of the {samples:,} samples has a value for {empty[0]!r}")


def kept_by(
    test: Test, columns: Mapping[str, Scalars], skips_bad: bool, key: Callable[[int], str]
) -> Mask:
    """Return the rows that a filter keeps. `key` names a row whose column cannot be read."""
    is_readable = np.ones(len(next(iter(columns.values())).values), bool)
    for name, column in columns.items():
        if column.faults is not None and len(bad := np.flatnonzero(column.faults)):
            first = f"{key(int(bad[0]))}: {column.cause(int(bad[0]))}"
            found = f"{name!r} cannot be read for {len(bad):,} samples, such as {first}"
            if not skips_bad or 2 * len(bad) > len(is_readable):
                advice = "" if skips_bad else ' To leave them out, pass on_error="replace".'
                raise BadSample(f"{found}.{advice}")
            log.warning("where: %s. They are left out.", found)
            is_readable[bad] = False
    return matching(test, columns) & is_readable


def none_kept(where: str, columns: Mapping[str, Scalars], samples: int, scope: str = "") -> Refused:
    """Return the refusal of a filter that keeps nothing. `scope` says what `columns` cover."""
    found = "; ".join(f"{name!r} {_summary(each)}" for name, each in columns.items())
    return Refused(
        f"{shorten(where, 200)!r} is true for none of the {samples:,} samples: {scope}"
        f"{shorten(found, 1000)}"
    )


def _summary(column: Scalars) -> str:
    if not len(rows := np.flatnonzero(~column.is_null)):
        return "has no value"
    if column.texts is None:
        return f"is from {column.values[rows].min()!s} to {column.values[rows].max()!s}"
    examples = list(dict.fromkeys(map(column.shown, rows[:: 1 + len(rows) // 1000].tolist())))
    return f"has values such as {', '.join(examples[:5])}"


def _in_subset(candidates: Candidates, rows: Indices, pick: Pick) -> Mask:
    if pick.by_key:
        return pick.has_hashes(candidates.key_hashes(rows))
    groups = None
    if pick.by_column:
        with naming("subset_by"):
            groups = complete_column(candidates, pick.by_column, rows)
    if pick.stratify:
        with naming("stratify"):
            strata = complete_column(candidates, pick.stratify, rows)
            if strata.texts is None and (strata.values != np.floor(strata.values)).any():
                raise Refused(f"{pick.stratify!r} holds fractions. It must hold classes.")
        return pick.has_places(_stratified_places(strata, groups, pick.seed))
    if groups:
        return pick.has_hashes(groups.hashes())
    return pick.has_ranks(candidates.ranks(len(rows), pick.seed), len(rows))


def _stratified_places(strata: Scalars, groups: Scalars | None, seed: int) -> NDArray[np.float64]:
    """Give each row a place from 0 to 1, so that each stratum is spread evenly over that range.

    A stratum's groups are shuffled and laid end to end. Without groups, each row is one.
    """
    names, stratum = numbered_values(strata)
    hashes, group = numbered_values(groups) if groups else (np.arange(len(stratum)),) * 2
    sizes = np.bincount(group)
    stratum = _commonest(group, stratum, len(names)) if groups else stratum
    order = np.argsort(hash_of(seed, Purpose.STRATA, hashes))
    narrow = stratum[order].astype(np.min_scalar_type(len(names)))  # This sorts much faster.
    order = order[np.argsort(narrow, kind="stable")]
    sizes, stratum = sizes[order], stratum[order]
    totals = np.bincount(stratum, sizes, len(names))
    before = sizes.cumsum() - sizes - (totals.cumsum() - totals)[stratum]
    # Each stratum rounds in its own way, or the same range would get the odd sample of all of them.
    offsets = unit(hash_of(seed, Purpose.STRATA, names, 0))
    places = np.empty(len(order))
    places[order] = (before + offsets[stratum] * sizes) / totals[stratum]
    return np.asarray(np.minimum(places, np.nextafter(1, 0))[group])


def _commonest(group: Indices, stratum: Indices, strata: int) -> Indices:
    """Return the stratum that most of each group's rows have."""
    pairs, counts = np.unique(group * strata + stratum, return_counts=True)
    order = np.lexsort((-counts, pairs // strata))
    owners, found = np.divmod(pairs[order], strata)
    return np.asarray(found[np.diff(owners, prepend=-1) > 0])
