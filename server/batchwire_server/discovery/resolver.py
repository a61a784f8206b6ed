"""The search that opens candidate configurations until one explains the whole tree.

The catalog calls `resolve`, and passes in a function that opens a configuration. Candidates are
tried in the order of the detectors. Once a candidate is in doubt, fails to open or needs further
keys, no later one is served without asking. The later ones are then only proposed in a refusal.
"""

import contextlib
import errno
import itertools
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

from batchwire_server.discovery import layout_matcher
from batchwire_server.discovery.completeness import (
    ARRAY_TYPES,
    MEDIA_TYPES,
    SHARD_TYPES,
    find_omission,
    not_harmless,
    only_subfolder,
)
from batchwire_server.discovery.detectors import DETECTORS, general, hub_choice
from batchwire_server.discovery.refusals import (
    Proposal,
    Refusal,
    Unrecognised,
    describe_files,
    describe_sources,
)
from batchwire_server.discovery.survey import Candidate, Files, Survey
from batchwire_server.discovery.unread_files import (
    FileSet,
    LeftOut,
    describe_left_out,
    exclude_globs,
    filter_files,
    summarise,
)
from batchwire_server.errors import SetupError, chain_of, user_id_note
from batchwire_server.formats import find_format
from batchwire_server.sources import Source
from batchwire_server.sources.config_proposals import NeedsKeys, place_keys
from batchwire_server.sources.layout.split_names import split_within
from batchwire_server.storage import files
from batchwire_server.storage.locations import BucketPath

_MAX_OPENED, _MAX_PROPOSED, _MAX_FOLLOWED, _MAX_WRAPPERS = 8, 3, 4, 256
_MAX_DESCENTS = 4
# A named format may read a small part of a vast tree. So at most this many further folders are
# listed to report the unread files.
_MORE_LOCAL_FOLDERS, _MORE_REMOTE_FOLDERS = 1000, 8
_NAME_A_FORMAT = "To read it, name its `format` in a .toml file. docs/formats.md has the formats."

Keys = Mapping[str, Any]


class InvalidKeys(SetupError):
    """The error for a configuration key or value that a format does not accept."""


class OpenedConfiguration(Protocol):
    """A configuration that has been opened, as the catalog returns it to discovery."""

    @property
    def keys(self) -> Keys: ...

    @property
    def sources(self) -> dict[str, Source]: ...

    @property
    def indexed(self) -> Sequence[object]:
        """The files other than samples that were read while the dataset was opened."""

    @property
    def lists(self) -> Collection[str]:
        """The paths of the lists and tables that were read, from the storage or a snapshot."""


Opened = TypeVar("Opened", bound=OpenedConfiguration)


@dataclass
class Resolution(Generic[Opened]):
    """An opened configuration, with an account of which surveyed files it reads."""

    opened: Opened
    reasons: list[str]
    """Why this configuration was chosen, as clauses that `inspect` prints."""
    survey: Survey | None = None
    """The survey of the dataset's files. None for a format that has no paths."""
    groups: Sequence[Files] = ()
    companions: Sequence[str] = ()
    advice: str = ""
    """The format's explanation, if it asked for further keys. The result is then only proposed."""

    @cached_property
    def read_and_unread(self) -> tuple[list[Files], list[Files]]:
        """The surveyed files that the configuration reads, and those that it does not."""
        sources = self.opened.sources.values()
        if not all(source.files for source in sources):
            # A source that lists no files is assumed to read all of them.
            return list(self.groups), []
        stored = [each for source in sources for each in (*source.files, *source.label_files)]
        names = {posixpath.basename(path) for path in self.opened.lists}
        tables = [each for each in self.groups if not names.isdisjoint(each.names)]
        lists = filter_files(
            tables, lambda g, n: n in names and str(g.path(n)) in self.opened.lists
        )
        if lists == self.groups:
            # The path is just a manifest. Skip hashing the millions of files that it may name.
            return lists, []
        return FileSet([*stored, *self.opened.indexed, *lists]).divide(self.groups)

    @cached_property
    def unread(self) -> list[Files]:
        """The unread files that are not harmless."""
        return not_harmless(self.read_and_unread[1], self.read_and_unread[0])

    @cached_property
    def unexplained(self) -> list[Files]:
        """The unread files that are neither harmless nor companions of the layout."""
        return exclude_globs(self.unread, self.survey.root, self.companions) if self.survey else []

    def _summary(self, groups: Sequence[Files]) -> list[LeftOut]:
        return summarise(groups, self.survey.unlisted if self.survey else ())

    @property
    def left_out(self) -> list[LeftOut]:
        """A summary of all unread files, including the harmless ones."""
        return self._summary(self.read_and_unread[1])

    @property
    def warning(self) -> str:
        """A description of the unread files that deserve a warning, or "" if there are none.

        It omits harmless files, and companions other than media and shards.
        """
        data = MEDIA_TYPES | SHARD_TYPES
        groups = [each for each in self.unexplained if each.extension not in data]
        groups += [each for each in self.unread if each.extension in data]
        return describe_left_out(self._summary(groups), max_count=8)

    def missed(self, claimed: Sequence[Files] = ()) -> str:
        """Describe the unread files that could be part of the dataset, or return "".

        `claimed` has the files that earlier, more specific candidates have read. If this
        configuration ignores a table that one of them read, that table counts as missed.
        """
        if not self.survey or not self.unexplained:
            return ""
        unread = {each[:3]: each.names for each in self.unexplained}
        tables = (
            each.path(each.names[0])
            for each in claimed
            if each.extension not in MEDIA_TYPES and each.names[0] in unread.get(each[:3], ())
        )
        found = find_omission(
            self.read_and_unread[0], self.unexplained, self.opened.sources, self.survey.root
        )
        return found or str(next(tables, ""))

    def proposal(self, caveat: str = "") -> Proposal:
        """Return this configuration as a proposal. `caveat` says what speaks against it."""
        keys, left_out = (
            self.opened.keys,
            describe_left_out(self._summary(self.unread)) or "nothing",
        )
        outcome = f"{describe_sources(self.opened.sources)}; left out: {left_out}"
        advice = self.advice or f"To read it as {keys['format']}"
        return Proposal(f"{advice}, although {caveat}" if caveat else advice, keys, outcome)


def merged(keys: Keys, more: Keys) -> dict[str, Any]:
    """Return `keys` updated with `more`.

    `path` and `splits` exclude each other, so either one in `more` replaces both.
    """
    replaced = {"path", "splits"} if more.keys() & {"path", "splits"} else set()
    return {key: value for key, value in keys.items() if key not in replaced} | dict(more)


def _levels(survey: Survey) -> list[Survey]:
    """Return the survey, followed by a survey of each nested folder that the root merely wraps.

    If there are many wrappers, only the first four and the last two levels are kept.
    """
    levels = [survey]
    while len(levels) <= _MAX_WRAPPERS and (inner := only_subfolder(levels[-1])):
        levels.append(survey.at(inner))
    del levels[4:-2]
    return levels


def _candidates(survey: Survey) -> Iterator[Candidate]:
    return itertools.chain.from_iterable(detect(survey) for detect in DETECTORS)


def first_candidate(survey: Survey) -> Candidate | None:
    """Return the first candidate without opening it, or None if there is no candidate.

    A detector may raise SetupError or OSError.
    """
    return next(itertools.chain.from_iterable(map(_candidates, _levels(survey))), None)


@dataclass
class _Search(Generic[Opened]):
    """The state of one search: what has been tried, and what a refusal would say."""

    name: str
    open: Callable[[Keys], Opened]
    causes: list[str] = field(default_factory=list)
    proposals: list[Proposal] = field(default_factory=list)
    has_complete_proposal: bool = False
    """True if one of the proposals explains the whole tree."""
    is_recognised: bool = False
    tried: list[Keys] = field(default_factory=list)
    invalid_keys: InvalidKeys | None = None
    """The error of the first candidate whose format did not accept the user's keys."""
    faulty_format: str = ""
    """The format that fits the files, but has found a fault in them or needs further keys.

    No other format is tried then. It would only hide the fault, for example by taking a folder of
    masks for a class.
    """

    def open_with_needed_keys(self, keys: Keys) -> tuple[Opened, str]:
        """Open a configuration, adding any keys that the format asks for with NeedsKeys.

        Returns the opened configuration and the format's advice, which is "" if no keys were added.
        """
        asked: list[NeedsKeys] = []
        while True:
            try:
                return self.open(keys), ". ".join(each.advice for each in asked)
            except SetupError as error:
                more = merged(keys, error.keys) if isinstance(error, NeedsKeys) else keys
                if isinstance(error, NeedsKeys) and more != keys and len(asked) < _MAX_FOLLOWED:
                    keys = more
                    asked.append(error)
                elif asked:
                    raise SetupError(f"{asked[0]}. But then: {error}") from error
                else:
                    raise

    def attempt(self, candidate: Candidate, survey: Survey) -> Resolution[Opened] | None:
        """Open a candidate. Raises SetupError if that fails.

        Returns None if the candidate has no keys, has been tried already or does not accept the
        user's keys, or if too many candidates have been opened.
        """
        keys = _full_keys(candidate, survey)
        if not candidate.keys or keys in self.tried or len(self.tried) >= _MAX_OPENED:
            return None
        try:
            self.tried.append(keys)
            opened, advice = self.open_with_needed_keys(keys)
        except InvalidKeys as error:
            self.tried.pop()
            self.invalid_keys = self.invalid_keys or error
            return None
        return Resolution(
            opened, [candidate.reason], survey, survey.groups, candidate.companions, advice
        )

    def try_candidates(self, survey: Survey) -> Resolution[Opened] | None:
        """Return the first candidate that explains the tree and may be served, or None.

        Once a candidate is in doubt, fails or needs further keys, the later ones are only proposed.
        """
        is_blocked, claimed, self.faulty_format = False, list[Files](), ""
        for candidate in _candidates(survey):
            if self.faulty_format not in ("", candidate.keys.get("format")):
                continue
            if candidate.doubt or not candidate.keys:
                self.causes += [] if self.proposals else [candidate.doubt or candidate.reason]
                is_blocked = True
            try:
                found = self.attempt(candidate, survey)
            except SetupError as error:
                if _is_the_storages_fault(error):
                    raise
                self.causes += [] if self.proposals else [str(error)]
                self.faulty_format = self.faulty_format if is_blocked else candidate.keys["format"]
                found, is_blocked = None, True
            if not found:
                continue
            missed = found.missed(claimed)
            if not (missed or is_blocked or found.advice):
                return found
            if found.advice and not (missed or is_blocked):
                self.faulty_format = candidate.keys["format"]
            self.consider(found, candidate.doubt, missed)
            is_blocked, claimed = (
                is_blocked or bool(found.advice),
                claimed + found.read_and_unread[0],
            )
            if len(self.proposals) >= _MAX_PROPOSED:
                break
        return None

    def consider(self, found: Resolution[Opened], doubt: str, missed: str) -> None:
        """Propose a configuration that cannot be served unasked, and say what speaks against it."""
        if self.proposals and missed and doubt not in ("", *self.causes):
            return  # The candidate is both unlikely and incomplete.
        caveat = doubt if self.proposals else ""
        if not (self.causes or found.advice or self.proposals):
            self.causes.append(f"as {found.opened.keys['format']} it would leave out {missed}")
        elif missed:
            caveat = f"it misses {missed}"
        self.propose(found, caveat, is_complete=not missed)

    def propose(self, found: Resolution[Opened], caveat: str, is_complete: bool) -> None:
        """Add a proposal, unless an earlier one has the same outcome."""
        proposal = found.proposal(caveat)
        if all(proposal.outcome != each.outcome for each in self.proposals):
            is_best = is_complete and not self.has_complete_proposal and not self.is_recognised
            self.proposals.insert(0 if is_best else len(self.proposals), proposal)
        self.has_complete_proposal |= is_complete

    def fall_back(self, survey: Survey) -> None:
        """Propose a last resort, if there is no other proposal or only it explains the tree."""
        if self.has_complete_proposal or self.faulty_format:
            return
        for candidate in _last_resorts(survey, self.is_recognised):
            with contextlib.suppress(SetupError):
                if found := self.attempt(candidate, survey):
                    if not (missed := found.missed()) or not self.proposals:
                        self.propose(found, missed and f"it misses {missed}", not missed)
                    return

    def refusal(self, survey: Survey) -> Refusal:
        """Build the refusal from the causes and proposals that the search has collected."""
        root, causes = survey.root, list(dict.fromkeys(each.rstrip(".") for each in self.causes))
        found = (
            f" {describe_files(survey)}" if files.is_folder(root) or not self.is_recognised else ""
        )
        if not causes and self.is_recognised:
            # A format has asked for further keys, and its proposal already says why.
            return Refusal(self.name, f"{root} needs a configuration.{found}", self.proposals)
        if not causes:
            cause = f"{root} holds no data in a layout that can be recognised{user_id_note(root)}."
            advice = "" if self.proposals else f" {_NAME_A_FORMAT}"
            return Unrecognised(self.name, cause + found + advice, self.proposals)
        cause = "; ".join(causes[:_MAX_PROPOSED])
        cause = cause if cause.startswith(str(root)) else f"{root}: {cause}"
        if self.faulty_format and not self.proposals:
            found += f" It was read as {self.faulty_format}. If that is wrong, name its `format`."
        return Refusal(self.name, f"{cause}.{found}", self.proposals)


def _last_resorts(survey: Survey, is_recognised: bool) -> Iterator[Candidate]:
    """Yield path templates, and then any dataset found by descending into the fullest folders."""
    yield from general.templates(survey)
    inner = survey
    for _ in range(_MAX_DESCENTS) if survey.is_one_folder and not is_recognised else ():
        counts = Counter[str]()
        for group in not_harmless(inner.groups, []):
            is_data = group.extension in MEDIA_TYPES | SHARD_TYPES | ARRAY_TYPES
            counts[group.folder.partition("/")[0]] += len(group.names) if is_data else 0
        names = [name for name, _ in counts.most_common() if name]
        if not names or any(map(split_within, names)):
            return
        inner = survey.at(inner.root / names[0])
        with contextlib.suppress(SetupError):
            if (first := next(_candidates(inner), None)) and first.keys:
                yield Candidate(merged({"path": inner.root}, first.keys), first.reason)


def _is_the_storages_fault(error: SetupError) -> bool:
    """Return whether an error comes from failing storage, so that no candidate is worth trying.

    A missing file does not count, because it only shows that this candidate does not fit.
    """
    faults = [each for each in chain_of(error) if isinstance(each, OSError)]
    return any(
        each.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, None) for each in faults
    )


def _full_keys(candidate: Candidate, survey: Survey) -> dict[str, Any]:
    """Combine the surveyed paths, the candidate's keys and the user's keys. Later ones win."""
    return merged(merged(place_keys(survey.place), candidate.keys), survey.keys)


def resolve(name: str, survey: Survey, open: Callable[[Keys], Opened]) -> Resolution[Opened]:
    """Find a dataset's configuration, and return it already opened.

    `open` opens one configuration, and must raise InvalidKeys if the format does not accept its
    keys. Raises SetupError, which is usually a `Refusal`, or OSError.
    """
    files.require(survey.paths)
    survey, reasons = hub_choice.narrowed(name, survey)
    found = _search(name, survey, open)
    found.reasons[:0] = reasons
    return found


def _search(name: str, survey: Survey, open: Callable[[Keys], Opened]) -> Resolution[Opened]:
    search, root = _Search(name, open), survey.root
    if "format" in survey.keys:
        return _open_named_format(search, survey)
    if files.is_folder(root) and not files.names_in(root) and not files.subfolders(root):
        raise Unrecognised(name, f"{root} is empty{user_id_note(root)}. Is it mounted?")
    levels = _levels(survey)
    try:
        for level in levels:
            if found := search.try_candidates(level):
                found.reasons[:0] = [] if level is survey else [f"{root} only wraps {level.root}"]
                return found
            if search.faulty_format and search.proposals:
                break
    except NeedsKeys as error:
        # A detector raises this to propose keys that would be too costly to try.
        search.proposals.append(Proposal(error.advice, error.keys, "not tried"))
    except SetupError:
        # An error from a detector or from the storage ends the search.
        if not search.proposals and not search.causes:
            raise
    if search.invalid_keys and not search.tried:
        raise search.invalid_keys
    search.is_recognised = bool(search.tried or search.proposals)
    search.fall_back(levels[-1])
    raise search.refusal(survey)


def _open_named_format(search: _Search[Opened], survey: Survey) -> Resolution[Opened]:
    """Open the format that the configuration names, whatever other files are there.

    If the files match a known layout of that format, the layout's keys are added.
    """
    named = find_format(survey.keys["format"]).name
    fitting = (each for each in layout_matcher.detect(survey) if each.keys["format"] == named)
    layout = next((each for each in fitting if not each.doubt), Candidate({}, ""))
    opened, advice = search.open_with_needed_keys(_full_keys(layout, survey))
    reasons = ["the configuration names the format", *filter(None, [layout.reason])]
    is_remote = isinstance(survey.root, BucketPath)
    groups = survey.listed(_MORE_REMOTE_FOLDERS if is_remote else _MORE_LOCAL_FOLDERS)
    found = Resolution(opened, reasons, survey, groups, layout.companions, advice)
    if advice:
        raise Refusal(search.name, "", [found.proposal()])
    return found
