"""Parses the paths and TOML files on the command line into a `DatasetConfig` for each dataset.

Nothing is indexed here. If a configuration names no format, discovery works one out when the
dataset is opened. `keys_of` and `with_keys` convert between a `DatasetConfig` and its configuration
keys, for discovery and for snapshots.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast

import msgspec

from batchwire._shared.message_text import byte_size, unknown_name
from batchwire_server.errors import SetupError, cannot_read
from batchwire_server.formats import can_read, find_format
from batchwire_server.formats.common import MAX_JOINS, CommonKeys, Join, keys_of_joins
from batchwire_server.formats.common.named_tokenizers import TokenizerKey, by_name
from batchwire_server.runtime import validation
from batchwire_server.runtime.dataset_names import name_from
from batchwire_server.runtime.server_limits import MAX_CONFIG_BYTES
from batchwire_server.runtime.user_code.code_versions import Code
from batchwire_server.sources import Format, Splits
from batchwire_server.sources.base import NoKeys
from batchwire_server.sources.config_proposals import place_keys
from batchwire_server.storage import globs, listing_cache, locations
from batchwire_server.storage.buckets.bucket_settings import Access
from batchwire_server.storage.hub.pinned_revisions import PinnedRevisions
from batchwire_server.storage.locations import BucketPath, Location

FORMAT_VERSION = 1
_COMMON_KEYS = ("format", "path", "splits", "storage", "ignore", "config_name")
_APPLIED_LATER = tuple(key.name for key in fields(CommonKeys))
_MAX_TOKENIZERS = 8
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

_Locate = Callable[[str], Location]
"""A function that parses one of a dataset's paths or URLs."""


class _Unknown(Format[NoKeys]):
    name = ""
    settings = NoKeys


UNKNOWN: Format[Any] = _Unknown()
"""A placeholder for the format, if the configuration names none. Opening the dataset finds it."""


@dataclass(frozen=True)
class DatasetConfig:
    """The parsed and validated configuration of one dataset."""

    name: str
    format: Format[Any]
    settings: Any
    """The format's own configuration keys, as an instance of `format.settings`."""
    paths: list[Location]
    """The paths in which the format finds the splits itself, unless `splits` names them.

    Both `paths` and `splits` may hold globs.
    """
    splits: Splits
    code: Code = field(default_factory=Code)
    access: Access = field(default_factory=Access)
    """The `storage` table, which says how to reach buckets."""
    common: CommonKeys = field(default_factory=CommonKeys)
    """The configuration keys that work with any format, such as `join`."""
    given: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The configuration keys as they were written, other than `path` and `splits`."""
    base: Path = field(default=Path("/"), compare=False)
    """The folder at which relative paths in the configuration start."""
    ignore: tuple[str, ...] = ()
    file: str = field(default="", compare=False)
    """The .toml file that the configuration came from, if any."""
    written: "DatasetConfig | None" = field(default=None, compare=False, repr=False)
    """The original configuration, if discovery or a snapshot derived this one from it."""
    revisions: PinnedRevisions = field(default_factory=PinnedRevisions, compare=False, repr=False)
    """The commit that each of the configuration's revisions on the Hub stands for."""

    @property
    def as_written(self) -> "DatasetConfig":
        """The configuration as the user wrote it, before discovery or a snapshot added to it."""
        return self.written or self

    @property
    def all_paths(self) -> list[Location]:
        return [*self.paths, *(path for paths in self.splits.values() for path in paths)]

    @property
    def schemes(self) -> set[str]:
        """The schemes, such as "s3", of the URLs among the dataset's paths and settings."""
        named = [*self.all_paths, *vars(self.settings).values()]
        named += [join.table for join in self.common.join]
        named += by_name(self.common.tokenizer).values()
        return {each.bucket.scheme for each in named if isinstance(each, BucketPath)}

    @property
    def is_remote(self) -> bool:
        return bool(self.schemes)


@dataclass(frozen=True)
class _File:
    """The top-level keys of a .toml configuration."""

    version: int = FORMAT_VERSION
    modules: tuple[str, ...] = ()
    code_revision: str = ""
    relative_to: str = "."
    datasets: dict[str, Any] = field(default_factory=dict)


def keys_of(dataset: DatasetConfig, more: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Return the dataset's configuration keys, updated with `more`, and without the defaults."""
    chosen = find_format(more["format"]) if "format" in more else dataset.format
    keys: dict[str, Any] = {"format": chosen.name}
    if chosen.has_paths and not more.keys() & {"path", "splits"}:
        keys |= place_keys(dataset.splits or dataset.paths)
    keys |= {key: more[key] for key in ("path", "splits") if key in more}
    for key in fields(chosen.settings):
        default = key.default if key.default_factory is MISSING else key.default_factory()
        if (value := more.get(key.name, getattr(dataset.settings, key.name, default))) != default:
            keys[key.name] = value
    keys |= validation.changed_keys(dataset.common)
    if dataset.common.join:
        keys["join"] = keys_of_joins(dataset.common.join)
    if dataset.ignore:
        keys["ignore"] = list(dataset.ignore)
    if storage := dataset.access.given:
        keys["storage"] = storage
    return keys


def with_keys(dataset: DatasetConfig, keys: Mapping[str, Any]) -> DatasetConfig:
    """Return the same dataset, configured by `keys` in place of its own configuration keys.

    The values may be `Location`s. Raise ValueError if the keys are invalid.
    """
    entry = {k: v if k in ("path", "splits") else plain(v) for k, v in keys.items()}
    other = _dataset(dataset.name, entry, dataset.base, earlier=dataset.revisions)
    return replace(other, code=dataset.code, file=dataset.file, written=dataset.as_written)


def plain(value: Any) -> Any:
    """Convert a value to the types that TOML and JSON have."""
    if isinstance(value, Location):
        return str(value)
    if isinstance(value, msgspec.Struct):
        return plain(msgspec.to_builtins(value, enc_hook=str))
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items() if each is not None}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def load(
    paths: Sequence[str | Path], keys: Mapping[str, Any] = {}, base: Path = Path()
) -> dict[str, DatasetConfig]:
    """Return the configurations of the datasets at `paths`, by name, or raise SetupError.

    Each path is a .toml file, or the path or URL of data. `keys` are configuration keys, and are
    allowed only with a single data path. Relative paths in them start at `base`.
    """
    if keys and (len(paths) != 1 or str(paths[0]).lower().endswith(".toml")):
        raise SetupError("`config` goes with the path of one dataset, and not with a .toml file")
    found: dict[str, DatasetConfig] = {}
    origins: dict[str, str] = {}
    for path in map(str, paths):
        is_config = path.lower().endswith(".toml")
        if is_config and locations.is_url(path):
            raise SetupError("a configuration must be a local file. Its paths may be URLs.")
        for dataset in (
            _from_file(Path(path)) if is_config else [from_data(path, keys=keys, base=base)]
        ):
            if dataset.name in found:
                raise SetupError(
                    f"{origins[dataset.name]} and {path} both give a dataset named "
                    f"{dataset.name!r}. Name them in a .toml configuration."
                )
            found[dataset.name], origins[dataset.name] = dataset, path
    return found


def from_data(
    path: str | Path, name: str = "", keys: Mapping[str, Any] = {}, base: Path = Path()
) -> DatasetConfig:
    """Return the configuration of the data at a path or URL, with optional configuration keys.

    If `keys` has `path` or `splits`, that replaces the argument `path`, which then only names the
    dataset.
    """
    is_url = locations.is_url(text := str(path))
    if not is_url:
        # Symbolic links are not resolved, so that the dataset keeps the name that was typed.
        text = os.path.abspath(text)
    entry, base = dict(keys), Path(os.path.abspath(base) if keys else "/")
    try:
        revision = _take_code_revision(entry)
        if "format" in entry and not find_format(str(entry["format"])).has_paths:
            dataset = _dataset(name or name_from(text), entry, base, Path(text))
            return replace(dataset, code=Code(text, (), revision))
        place = {} if entry.keys() & {"path", "splits"} else {"path": [text]}
        return _dataset(name or name_from(text), place | entry, base)
    except ValueError as error:
        raise SetupError(str(error) if is_url else f"{text}: {error}") from None


def _from_file(path: Path) -> list[DatasetConfig]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"a configuration may be at most {byte_size(MAX_CONFIG_BYTES)}")
        table = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        if table.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(
                f"version is {table['version']!r}, but this server reads version {FORMAT_VERSION}"
            )
        file = validation.convert(table, _File)
        if not file.datasets:
            raise ValueError("it names no dataset. Add a table such as [datasets.photos].")
    except OSError as error:
        raise cannot_read(path, error) from None
    except UnicodeDecodeError:
        raise SetupError(f"{path}: it is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise SetupError(f"{path}: {error}") from None
    datasets = []
    for name, entry in file.datasets.items():
        try:
            folder = Path(os.path.abspath(path)).parent
            base = Path(os.path.abspath(folder / os.path.expanduser(file.relative_to)))
            code = Code(str(folder), file.modules, _take_code_revision(entry) or file.code_revision)
            # Each dataset gets its own listing cache. The cache records its answers by URL, and
            # the same URL may lead to another endpoint for the next dataset.
            with listing_cache.fresh_cache():
                dataset = _dataset(name, entry, base, folder)
            datasets.append(replace(dataset, code=code, file=str(path)))
        except ValueError as error:
            raise SetupError(f"{path}: [datasets.{name}]: {error}") from None
    return datasets


def _take_code_revision(entry: Any) -> str:
    """Remove `code_revision` from a dataset's table, and return it."""
    revision = entry.pop("code_revision", "") if isinstance(entry, dict) else ""
    if not isinstance(revision, str):
        raise ValueError(f"code_revision must be text in quotes, got {revision!r}")
    return revision


def _dataset(
    name: str,
    entry: Any,
    base: Path,
    code_folder: Path | None = None,
    earlier: PinnedRevisions | None = None,
) -> DatasetConfig:
    """Build a dataset's configuration from its table of keys, or raise ValueError.

    `earlier` has the revisions of the configuration from which this one is derived.
    """
    if not isinstance(entry, dict):
        raise ValueError("expected a table with `format`, and `path` or `splits`")
    if not name or not name.isprintable():
        raise ValueError("a dataset's name must be printable text")
    chosen = entry.get("format", UNKNOWN)
    chosen = chosen if isinstance(chosen, Format) else find_format(str(chosen))
    revisions = PinnedRevisions(earlier)
    if not chosen.has_paths:
        locate = _locator(base, Access(), revisions)
        given = {key: value for key, value in entry.items() if key != "format"}
        tokenizer = _tokenizers(given.pop("tokenizer", ""), base, locate)
        keys = {"folder": str(code_folder or base), **given}
        settings = _settings(keys, chosen.settings, base, locate, also_valid=())
        return DatasetConfig(name, chosen, settings, [], {}, common=CommonKeys(tokenizer=tokenizer))
    named_splits = entry.get("splits", {})
    if not isinstance(named_splits, dict):
        raise ValueError('splits must be a table, such as { train = "train", val = "val" }')
    access = _access(entry.get("storage", {}))
    locate = _locator(base, access, revisions)
    paths = _paths("path", entry["path"], base, locate) if "path" in entry else []
    splits = {
        key: _paths(f"splits.{key}", value, base, locate) for key, value in named_splits.items()
    }
    if not isinstance(entry.get("config_name", ""), str):
        raise ValueError(f"config_name must be text in quotes, got {entry['config_name']!r}")
    rest = {key: value for key, value in entry.items() if key not in _COMMON_KEYS}
    if chosen is UNKNOWN and rest and not paths and not splits:
        raise ValueError(unknown_name("key", next(iter(rest)), _COMMON_KEYS))
    common = _take_common_keys(rest, chosen, base, locate)
    settings = NoKeys() if chosen is UNKNOWN else _settings(rest, chosen.settings, base, locate)
    if bool(paths) == bool(splits):
        raise ValueError("give either `path` or `splits`")
    given = {key: value for key, value in entry.items() if key not in ("path", "splits")}
    dataset = DatasetConfig(
        name,
        chosen,
        settings,
        paths,
        splits,
        access=access,
        common=common,
        ignore=_patterns(entry.get("ignore", [])),
        given=given,
        base=base,
        revisions=revisions,
    )
    if not all(can_read(chosen, path) for path in dataset.all_paths):
        raise ValueError(f"the format {chosen.name} reads only local files")
    if "storage" in entry and (chosen is not UNKNOWN or not rest):
        access.check_applies_to(dataset.schemes)
    return dataset


def _locator(base: Path, access: Access, revisions: PinnedRevisions) -> _Locate:
    route_of = functools.cache(access.route)
    return lambda text: locations.parse(text, base, route_of, revisions)


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise ValueError('ignore must be a list of patterns, such as ["previews/**", "*.bak"]')
    try:
        for pattern in patterns:
            globs.check_pattern(pattern)
    except ValueError as error:
        raise ValueError(f"ignore: {error}") from None
    return tuple(patterns)


def _access(table: Any) -> Access:
    if not isinstance(table, dict):
        raise ValueError('storage must be a table, such as { region = "eu-west-1" }')
    try:
        return validation.convert(table, Access)
    except ValueError as error:
        raise ValueError(f"storage: {error}") from None


def _take_common_keys(
    keys: dict[str, Any], chosen: Format[Any], base: Path, locate: _Locate
) -> CommonKeys:
    """Remove from `keys` the common keys that the format does not apply itself, and parse them."""
    own = {key.name for key in fields(chosen.settings)}
    taken = {name: keys.pop(name) for name in _APPLIED_LATER if name in keys and name not in own}
    given = taken.pop("join", [])
    given = given if isinstance(given, list) else [given]
    if len(given) > MAX_JOINS or not all(isinstance(each, dict) for each in given):
        raise ValueError(
            'join must be a table such as { table = "patients.csv", on = "id" }, or a list of at '
            f"most {MAX_JOINS} of them"
        )
    try:
        joins = tuple(_settings(each, Join, base, locate, also_valid=()) for each in given)
    except ValueError as error:
        raise ValueError(f"join: {error}") from None
    tokenizer = _tokenizers(taken.pop("tokenizer", ""), base, locate)
    return replace(validation.convert(taken, CommonKeys), join=joins, tokenizer=tokenizer)


@dataclass(frozen=True)
class _OneTokenizer:
    tokenizer: Location | str


def _tokenizers(given: Any, base: Path, locate: _Locate) -> TokenizerKey:
    """Parse the key `tokenizer`, which is one path or name, or a table of them."""

    def parsed(value: Any) -> Any:
        return _settings({"tokenizer": value}, _OneTokenizer, base, locate).tokenizer

    if not isinstance(given, dict):
        return cast(TokenizerKey, parsed(given))
    if len(given) > _MAX_TOKENIZERS or not all(given) or not all(given.values()):
        raise ValueError(f"tokenizer must name at most {_MAX_TOKENIZERS} paths or names")
    return {name: parsed(value) for name, value in given.items()}


def _settings(
    keys: dict[str, Any],
    shape: type[Any],
    base: Path,
    locate: _Locate,
    also_valid: tuple[str, ...] = (*_COMMON_KEYS, *_APPLIED_LATER),
) -> Any:
    """Build the dataclass `shape` from configuration keys, and resolve the paths among them."""

    def local(text: str) -> Path:
        return base / Path(text).expanduser()

    def path_or_name(text: str) -> Location | str:
        is_name = _HUB_NAME.fullmatch(text) and not text.lower().endswith(".json")
        return text if not text or (is_name and not local(text).exists()) else locate(text)

    readers = {
        Path: local,
        Location: locate,
        Location | None: locate,
        Location | str: path_or_name,
    }
    return validation.convert(keys, shape, from_text=readers, also_valid=also_valid)


def _paths(key: str, value: Any, base: Path, locate: _Locate) -> list[Location]:
    """Parse a path, a list of paths, or comma-separated paths, and expand ranges like {0..9}."""

    def is_a_local_name(text: str) -> bool:
        """Return whether a local path has exactly this name, commas and braces included."""
        return not locations.is_url(text) and os.path.lexists(base / Path(text).expanduser())

    texts = value if isinstance(value, list) else [value]
    if texts and all(isinstance(each, Location) for each in texts):
        return texts  # Discovery passes paths that are already parsed.
    if isinstance(value, str) and "," in value and not is_a_local_name(value):
        parts = [text.strip() for text in value.split(",") if text.strip()]
        is_one_url = locations.is_url(value) and not all(map(locations.is_url, parts))
        texts = [value] if is_one_url else parts
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise ValueError(f"{key} must be a path or a list of paths, got {type(value).__name__}")
    paths: list[Location] = []
    for text in texts:
        expanded = [text] if is_a_local_name(text) else locations.expand_ranges(text)
        paths += [locate(each) for each in expanded]
        if len(paths) > locations.MAX_PATHS_IN_RANGE:
            raise ValueError(f"{key} may name at most {locations.MAX_PATHS_IN_RANGE:,} files")
    if len(set(paths)) < len(paths):
        raise ValueError(f"{key} names a path twice, which would serve its samples twice")
    return paths
