"""Chooses one of a Hugging Face repository's configurations, before the detectors run.

This applies to a folder on the Hub, and to any folder whose dataset has the key `config_name`. The
detectors then see only the chosen files, so the rest of a vast repository is never listed or
opened. A clone without that key is left to `hub.candidates`, as it may lack most of its files.
"""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from batchwire._shared.message_text import unknown_name
from batchwire_server.discovery.completeness import MEDIA_TYPES, is_harmless
from batchwire_server.discovery.detectors import hub
from batchwire_server.discovery.detectors.row_tables import TABLE
from batchwire_server.discovery.detectors.shard_files import CONTAINERS, wants_tokens
from batchwire_server.discovery.refusals import Proposal, Refusal
from batchwire_server.discovery.survey import Survey
from batchwire_server.errors import SetupError
from batchwire_server.formats import find_format
from batchwire_server.formats.shards.mds import MdsFormat
from batchwire_server.sources.base import Splits
from batchwire_server.sources.layout.sharded_format import ShardKind
from batchwire_server.storage import files
from batchwire_server.storage.hub.hub_repository import HubRepository
from batchwire_server.storage.locations import Location, address_of

_KEY = "config_name"
_MAX_PROPOSED = 3
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".rar", ".7z")

log = logging.getLogger(__name__)


def narrowed(name: str, survey: Survey) -> tuple[Survey, list[str]]:
    """Return a survey of the chosen configuration's files, and the reason for the choice.

    Raises SetupError if the dataset `name` has several configurations and none is chosen.
    """
    _log_commits(name, survey.paths)
    root, wanted = survey.root, survey.keys.get(_KEY)
    if wanted is None and not (_is_on_hub(root) and survey.is_one_folder):
        return survey, []
    if not survey.is_one_folder:
        raise SetupError(f"{name}: {_KEY} needs a `path` that is the folder of a repository")
    keys = {key: value for key, value in survey.keys.items() if key != _KEY}
    declared = {each.config_name: each for each in hub.declared_in(root)}
    folders = {} if declared else _folders(survey)
    names = [*declared, *folders]
    if wanted is None:
        if not names:
            return survey, []
        defaults = names if len(names) == 1 else [n for n in declared if declared[n].is_default]
        if len(defaults) != 1:
            raise _several(name, root, names, keys)
        wanted = defaults[0]
    if wanted not in names:
        raise SetupError(f"{root}: {unknown_name(_KEY, wanted, names)}")
    place = _place_of(declared[wanted], root, keys) if declared else folders[wanted]
    reason = f"its {'README has' if declared else 'folders have'} the configuration {wanted!r}"
    return Survey(place, keys, survey.state), [reason]


def _is_on_hub(path: Location) -> bool:
    return isinstance(address_of(path)[0], HubRepository)


def _log_commits(name: str, paths: Sequence[Location]) -> None:
    for each in dict.fromkeys(address_of(path)[0] for path in paths):
        if isinstance(each, HubRepository):
            log.info("%s: reading %s at commit %s", name, each.as_written(""), each.commit)


def _folders(survey: Survey) -> dict[str, Splits]:
    """Return the configurations that have a folder each, as in the Hub's Parquet conversions."""
    is_asked = _KEY in survey.keys
    if is_asked or not ("format" in survey.keys or wants_tokens(survey)):
        for kind in CONTAINERS if is_asked or not survey.count(MEDIA_TYPES) else ():
            with contextlib.suppress(SetupError):  # Opening the dataset raises the same error.
                if not kind.top_folder(survey.root) and (splits := kind.find(survey.root)):
                    return {each.name: each.splits for each in hub.by_folder(survey.root, splits)}
    return {}


def _several(name: str, root: Location, names: Sequence[str], keys: Mapping[str, Any]) -> Refusal:
    storage, address = address_of(root)
    path = storage.as_written(address) if isinstance(storage, HubRepository) else root
    proposals = [
        Proposal(f"For {each}", {"path": path, _KEY: each, **keys}, "not opened")
        for each in names[:_MAX_PROPOSED]
    ]
    option = f"""--config '{{"{_KEY}": "{names[0]}"}}'"""
    cause = f"{path}: {hub.several(names)}. Choose one with the key {_KEY}, as in {option}."
    return Refusal(name, cause, proposals)


def _place_of(
    declared: hub.Declared, root: Location, keys: Mapping[str, Any]
) -> Splits | list[Location]:
    """Return the paths of a declared configuration, as the key `splits` or `path` would."""
    what = f"{root}: the configuration {declared.config_name!r}"
    splits = hub.splits_of(declared, root, lambda name: True)
    matched = [path for paths in splits.values() for path in paths]
    data = [path for path in matched if _is_data(path.name)]
    media = sum(files.extension(path.name) in MEDIA_TYPES for path in data)
    is_media = 2 * media >= len(data) > 0
    if not is_media and (kind := _kind_of(matched, keys, what)):
        if others := [path for path in data if not kind.is_shard(path.name)]:
            message = "%s also matches files that are not %s and are left out: %s, such as %s"
            log.warning(message, what, kind.name, f"{len(others):,}", others[0].name)
        splits = hub.splits_of(declared, root, kind.is_shard)
    else:
        splits = hub.splits_of(declared, root, _is_data)
    empty = [name for name, served in declared.split_names.items() if served not in splits]
    if not splits or (empty and _is_on_hub(root)):
        where = f" for the split {empty[0]!r}" if empty else ""
        raise SetupError(f"{what} matches no files that can be read{where}")
    if not is_media and not any(MdsFormat().is_shard(path.name) for path in data):
        return splits
    # These formats take folders, in which they find the classes, the metadata or the index.
    if not declared.split_names and (folder := _folder_of(data)):
        return [folder]
    return {name: [top] if (top := _folder_of(paths)) else paths for name, paths in splits.items()}


def _is_data(name: str) -> bool:
    """Return whether a file that a configuration matches is more than documentation or code."""
    return not is_harmless(name) or files.extension(name) in _ARCHIVES


def _kind_of(paths: Sequence[Location], keys: Mapping[str, Any], what: str) -> ShardKind | None:
    """Return the one kind of shard or table among the files, or None if there is none."""

    def is_present(kind: ShardKind) -> bool:
        return any(kind.is_shard(path.name) for path in paths)

    named = find_format(keys["format"]) if "format" in keys else None
    if isinstance(named, ShardKind) and is_present(named):
        return named
    if len(kinds := list(filter(is_present, CONTAINERS))) > 1:
        both = " and ".join(kind.name for kind in kinds)
        raise SetupError(f"{what} has both {both} files. Choose with the key `format`.")
    if kinds:
        return kinds[0]
    is_tables = all(TABLE.is_shard(path.name) or not _is_data(path.name) for path in paths)
    return TABLE if is_tables else None


def _folder_of(paths: Sequence[Location]) -> Location | None:
    """Return the deepest folder that holds the files, unless it holds other data too."""
    shared = set.intersection(*({each, *each.parents} for each in {path.parent for path in paths}))
    top = next(each for each in paths[0].parents if each in shared)
    inside = {
        top / (folder + name)
        for folder, names in files.tree(top)
        for name in names
        if _is_data(name)
    }
    return top if inside <= set(paths) else None
