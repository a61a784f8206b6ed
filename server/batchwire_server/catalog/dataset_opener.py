"""Opens one dataset: works out its format, indexes its splits and computes their identities.

`open_dataset` does all of this for the catalog. The commands `inspect` and `check` need only the
index, and call `resolved` or `open_sources`. All three block, possibly for a long time.
"""

import contextlib
import copy
import functools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from batchwire._shared.message_text import unknown_name
from batchwire_server.catalog.config import DatasetConfig, keys_of, with_keys
from batchwire_server.catalog.identity.split_identity import Identity, data_files, identify
from batchwire_server.catalog.opening import Opening, open_splits
from batchwire_server.catalog.path_expansion import expanded, ignored_by, warn_of_unmatched_patterns
from batchwire_server.catalog.startup_probe import common_fault, refuse_if_faulty
from batchwire_server.discovery.refusals import Refusal
from batchwire_server.discovery.resolver import InvalidKeys, Resolution, merged, resolve
from batchwire_server.discovery.survey import Survey
from batchwire_server.errors import BadSample, SetupError, cannot_read
from batchwire_server.formats import common
from batchwire_server.runtime import work_parts
from batchwire_server.runtime.garbage_collection import collecting_rarely
from batchwire_server.runtime.processes.parallel import waiting_on_network
from batchwire_server.runtime.processes.process_settings import return_freed_memory
from batchwire_server.runtime.user_code import code_digests
from batchwire_server.runtime.user_code.code_versions import Code
from batchwire_server.sources import Source
from batchwire_server.sources.base import Stored
from batchwire_server.sources.config_proposals import NeedsKeys, place_keys
from batchwire_server.sources.layout.held_out_check import check_train
from batchwire_server.state import State
from batchwire_server.storage import files, listing_cache
from batchwire_server.storage.listing_cache import Answers, Checkable

_MAX_SEEK_INDEXED = 8
"""In multiples of the state folder's budget. A seek index takes about 3% of its JPEG."""

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """The result of indexing a dataset under one configuration that names its format.

    Discovery may index several candidate configurations before it accepts one.
    """

    config: DatasetConfig
    sources: dict[str, Source]
    seen: listing_cache.ListingCache
    """The listing cache, with only those storage answers that this configuration asked for."""
    opening: Opening

    @property
    def keys(self) -> dict[str, Any]:
        return keys_of(self.config)

    @property
    def indexed(self) -> Sequence[Checkable]:
        return self.seen.indexed

    @property
    def lists(self) -> Collection[str]:
        return self.seen.answers.lists


class OpenedDataset(NamedTuple):
    """A dataset whose splits have been indexed and identified, and are ready to be served."""

    config: DatasetConfig
    """The configuration, completed with the format and all other keys that discovery added."""
    sources: dict[str, Source]
    identities: dict[str, Identity]
    indexed: Sequence[Checkable]
    """The list and table files that were read into the index."""
    steps: Code
    """The user code for Custom steps: the configuration's `modules`, as they were read."""
    state: State
    """A handle on the state folder. The dataset's entries there are kept while the handle lives."""
    answers: Answers
    """The storage's answers during indexing, which a snapshot saves."""
    unnamed_files: dict[str, Sequence[Stored]]
    """For each split whose source does not name its files, all the files at the split's paths."""
    opening: Opening


class Replay(NamedTuple):
    """The contents of a snapshot, with which a dataset is opened as it was at that time."""

    name: str
    answers: Answers
    identities: Mapping[str, Identity]
    has_config: bool = False
    """True if the configuration is complete. Otherwise discovery runs again on the old listings."""
    opening: Opening | None = None
    """How to open the dataset. None lets its size decide."""


@contextlib.contextmanager
def blamed_on(config: DatasetConfig) -> Iterator[None]:
    """Turn a BadSample or OSError in the block into a SetupError that names the dataset's path.

    For a remote dataset, the block's parallel work also runs in threads.
    """
    first = next(iter(config.all_paths), config.name)
    try:
        with waiting_on_network(config.is_remote):
            yield
    except BadSample as error:
        raise SetupError(f"{first}: {error}") from None
    except OSError as error:
        raise cannot_read(first, error) from None


def _check_declared_names(config: DatasetConfig, sources: Iterable[Source]) -> None:
    """Raise SetupError if `kinds` names a field that no split has.

    The splits are checked together, because one may lack a field. A test set may have no masks.
    """
    described = [source for source in sources if source.evidence]
    names = dict.fromkeys(name for each in described for name in each.stored_names or each.schema)
    for name in getattr(config.settings, "kinds", ()) if described else ():
        if name not in names:
            raise SetupError(f"{config.name}: kinds: {unknown_name('field', name, names)}")


def _copy_of(answers: Answers) -> Answers:
    return Answers(**{name: copy.copy(each) for name, each in vars(answers).items()})


def _read(
    config: DatasetConfig, state: State, answers: Answers, opening: Opening | None
) -> Reading:
    """Index the dataset with the format that its configuration names."""
    with (
        blamed_on(config),
        listing_cache.fresh_cache(_copy_of(answers), ignored_by(config)) as seen,
    ):
        found = expanded(config)
        files.require(found.all_paths)
        sources, opening = open_splits(found, state, opening)
        by_column = config.common.split_column or getattr(config.settings, "split_column", None)
        if not found.splits and not by_column:
            find = functools.partial(config.format.splits_at, found.paths, config.settings)
            check_train(sources.get("train"), found.paths, find)
        # One part of `prepare` has only some of the blocks, which the common keys would refuse.
        if not (opening.by_blocks and work_parts.is_divided()):
            sources = common.apply(
                sources, config.common, config.settings, bool(config.splits), state
            )
    for name, source in sources.items():
        if not len(source) and not source.takes_options:
            paths = config.splits.get(name, config.paths)
            raise SetupError(f"split {name!r} has no samples in {', '.join(map(str, paths))}")
    if not opening.only:
        _check_declared_names(config, sources.values())
    return Reading(config, sources, seen, opening)


def _discovered(
    config: DatasetConfig, state: State, answers: Answers, opening: Opening | None
) -> Resolution[Reading]:
    """Let discovery try candidate configurations, and return the one that it accepts."""
    ignored = listing_cache.current().ignored
    try:
        matched = expanded(config)
    except NeedsKeys as refusal:
        sorted_out = _discovered(
            with_keys(config, merged(config.given, refusal.keys)), state, answers, opening
        )
        raise Refusal(config.name, "", [sorted_out.proposal(refusal.advice)]) from None
    place = matched.splits or matched.paths

    def read(keys: Mapping[str, Any]) -> Reading:
        # If the candidate kept the paths, put back the globs as the user wrote them.
        if place_keys(place).items() <= keys.items():
            keys = merged(keys, place_keys(config.splits or config.paths))
        try:
            chosen = with_keys(config, keys)
        except ValueError as error:
            raise InvalidKeys(error) from None
        if ignored:
            kept = ignored.starting_at(ignored_by(replace(chosen, ignore=config.ignore)).root)
            chosen = replace(chosen, ignore=tuple(dict.fromkeys([*kept, *chosen.ignore])))
        return _read(chosen, state, answers, opening)

    given = {key: value for key, value in config.given.items() if key != "ignore"}
    return resolve(config.name, Survey(place, given, state), read)


def resolved(
    config: DatasetConfig,
    state: State,
    answers: Answers | None = None,
    opening: Opening | None = None,
) -> Resolution[Reading]:
    """Index a dataset, and let discovery work out what its configuration leaves open.

    If `answers` from a snapshot are given, they replace the storage's current listings.
    """
    if not config.all_paths:
        return Resolution(
            _read(config, state, Answers(), opening), ["the configuration names the format"]
        )
    answers = answers or Answers()
    with listing_cache.fresh_cache(), blamed_on(config):
        ignored = ignored_by(config)
        try:
            with listing_cache.fresh_cache(_copy_of(answers), ignored):
                found = _discovered(config, state, answers, opening)
        except InvalidKeys as error:
            raise SetupError(f"[datasets.{config.name}]: {error}") from None
        warn_of_unmatched_patterns(config.name, ignored)
    if found.warning:
        log.warning("%s: passed over %s", config.name, found.warning)
    return found


def open_sources(config: DatasetConfig, state: State) -> dict[str, Source]:
    """Index a dataset and return its sources by split, without computing their identities."""
    return resolved(config, state).opened.sources


@collecting_rarely()  # The collector would take a quarter of the time for 40,000 shards.
def open_dataset(
    config: DatasetConfig, state: State, steps: Code | None = None, replay: Replay | None = None
) -> OpenedDataset:
    """Index a dataset, identify its splits, and check that their samples can be read.

    `steps` is the user code to keep using. By default the configuration's `modules` are read again.
    With `replay`, the dataset is opened as a snapshot recorded it. Raise SetupError if the dataset
    cannot be served.
    """
    steps = steps or code_digests.read_modules(config.code)
    snapshot, answers, known, has_config, opening = replay or Replay("", Answers(), {})
    state = state.view(snapshot)
    with listing_cache.fresh_cache():
        config, sources, seen, opening = (
            _read(config, state, answers, opening)
            if has_config
            else resolved(config, state, answers, opening).opened
        )
        return_freed_memory()
        with listing_cache.fresh_cache(seen.answers, seen.ignored), blamed_on(config):
            data = {name: data_files(config, name, source) for name, source in sources.items()}
            identities = {
                name: identify(config, name, each, data[name], seen.indexed, state, known.get(name))
                for name, each in sources.items()
            }
    for name, source in sources.items():
        source.code = code_digests.joined(source.code, steps)
        source.is_remote = any(each.is_remote for each in source.files)
        place, label = identities[name].place, f"{config.name}/{name}"
        if source.waits_for_samples:
            source.kept = state.kept(place, label)
        # The seek index of vast data would crowd the blocks out, and would rarely be read again.
        is_vast = opening.by_blocks and source.stored_bytes > _MAX_SEEK_INDEXED * state.size
        if source.main_picture and not is_vast:
            source.seek_index = state.seek_index(place, label)
        if not snapshot:
            probe = functools.partial(common_fault, label, source)
            with blamed_on(config):
                fault = state.remember_value("probe", [place], identities[name].local, probe)
            refuse_if_faulty(label, fault)
    unnamed = {name: data[name] for name, source in sources.items() if not source.files}
    return OpenedDataset(
        config, sources, identities, seen.indexed, steps, state, seen.answers, unnamed, opening
    )
