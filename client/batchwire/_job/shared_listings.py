"""Keep a program's loaders on one listing of a split when they pick samples by number.

Adding one file renumbers the samples, which changes every subset by position and the meaning of
`indices`. A validation loader on the new listing would then get samples that the training loader
has read from the old one. This module remembers which listings the process has used.
"""

from __future__ import annotations

import gc
import itertools
import logging
import weakref
from dataclasses import dataclass, field

from batchwire._datasets import Dataset
from batchwire._settings.sampling_spec import Ranges, SamplingSpec
from batchwire._shared.exceptions import DataError, RequestError
from batchwire._shared.wire.block_digests import is_of_blocks

log = logging.getLogger("batchwire")


def _differ(one: Dataset, other: Dataset) -> bool:
    """Return whether two descriptions of a split are of different listings."""
    if is_of_blocks(one.content_digest) != is_of_blocks(other.content_digest):
        return len(one) != len(other)  # One listing has other digests when it is read by blocks.
    return one.content_digest != other.content_digest


@dataclass
class _History:
    """What this program has done with one split."""

    latest: Dataset | None = None
    """The listing that a loader was last bound to."""
    for_subsets: Dataset | None = None
    """The listing that subsets by position are taken from."""
    read: dict[tuple[Ranges, int], Dataset] = field(default_factory=dict)
    """The listing that each subset by position was read from, by its ranges and seed."""
    readers: weakref.WeakKeyDictionary[object, SamplingSpec] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """The settings of the loaders that have read a subset and still exist."""


_histories: dict[tuple[str, str, str], _History] = {}


def _history(servers: str, dataset: Dataset) -> _History:
    return _histories.setdefault((servers, dataset.name, dataset.split), _History())


def listing_to_read(servers: str, current: Dataset, sampling: SamplingSpec) -> str:
    """Return the content digest of the listing that a new loader should read."""
    earlier = _history(servers, current).for_subsets
    is_kept = earlier is not None and sampling.is_by_position and _differ(earlier, current)
    return earlier.content_digest if earlier and is_kept else current.content_digest


def note_new_loader(servers: str, bound: Dataset, current: Dataset, sampling: SamplingSpec) -> None:
    """Record the listing that a new loader is bound to.

    Raises DataError if the loader has `indices` that were probably computed for another listing.
    """
    history = _history(servers, bound)
    if sampling.indices is not None and _differ(history.latest or bound, bound):
        raise DataError(
            f"{bound.name}/{bound.split} has changed since this program last made a Loader for it, "
            "so `indices` may now mean other samples. Use loader.replace(indices=...) to keep the "
            "earlier Loader's data. For the new data, work out the indices from a new Loader "
            "that has none."
        )
    is_kept = history.for_subsets and not _differ(history.for_subsets, bound)
    if sampling.is_by_position and is_kept and _differ(bound, current):
        log.warning(
            "%s/%s has changed, but this program's subsets by position keep its earlier %s samples",
            *(bound.name, bound.split, f"{len(bound):,}"),
        )
    history.latest = bound
    if sampling.is_by_position:
        history.for_subsets = bound


def note_loaded_state(servers: str, bound: Dataset, sampling: SamplingSpec, moves: bool) -> None:
    """Record the listing that a loader is bound to after it has loaded a state.

    `moves` is True if the state was saved on another listing, and was loaded with strict=False.
    """
    history = _history(servers, bound)
    history.latest = bound
    if sampling.is_by_position:
        history.for_subsets = bound
        if moves:
            history.read.clear()


def note_reading(servers: str, bound: Dataset, sampling: SamplingSpec) -> None:
    """Record that a loader starts to read a subset by position.

    Raises DataError if this program has read another such subset of the split from another listing.
    """
    if not sampling.is_by_position:
        return
    history, own = _history(servers, bound), (sampling.subset, sampling.subset_seed)
    for (shares, seed), earlier in list(history.read.items()):
        if seed == sampling.subset_seed and shares != own[0] and _differ(earlier, bound):
            raise DataError(
                f"this program has read the subset {_shown(shares)} of {bound.name}/{bound.split} "
                f"from other data than the subset {_shown(own[0])} would come from. By position, "
                "the two would share samples. In a resumed run, load the state before the other "
                "Loader is first used, or save and load both loaders' states. Otherwise start the "
                'program again, or use subset_by="key", which keeps each sample in its subset.'
            )
    history.read[own] = bound


def _shown(ranges: Ranges) -> str:
    return ", ".join(map(str, ranges))


def _may_overlap(one: SamplingSpec, other: SamplingSpec) -> bool:
    """Return True if two subsets look separate by their ranges, but are dealt in different ways."""
    pairs = itertools.product(one.subset, other.subset)
    if one.subset_seed != other.subset_seed or any(a[0] < b[1] and b[0] < a[1] for a, b in pairs):
        return False
    if (one.subset_by, one.stratify) != (other.subset_by, other.stratify):
        return True
    return one.is_by_position and (one.where, one.limit) != (other.where, other.limit)


def note_subset(reader: object, servers: str, bound: Dataset, sampling: SamplingSpec) -> None:
    """Record that a loader reads a subset, for as long as `reader` exists.

    Raises RequestError if another loader reads other ranges that would still share samples with it.
    """
    if not sampling.subset:
        return
    readers = _history(servers, bound).readers
    if any(_may_overlap(sampling, other) for other in list(readers.values())):
        gc.collect()  # A reference cycle may still hold a loader that was dropped.
    for other in [each for each in list(readers.values()) if _may_overlap(sampling, each)]:
        raise RequestError(
            f"the subsets {_shown(sampling.subset)} and {_shown(other.subset)} of "
            f"{bound.name}/{bound.split} would share samples, because their Loaders differ in "
            "subset_by, stratify, where or limit. Give both the same. Only a subset by key, or by "
            "a column without stratify, lets them differ in where and limit."
        )
    readers[reader] = sampling
