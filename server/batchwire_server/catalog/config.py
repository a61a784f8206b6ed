"""From the command line's paths and TOML files to a list of datasets to open."""

import os
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import msgspec

from batchwire._core.text import byte_size, unknown_name
from batchwire_server.core import tables
from batchwire_server.core.code_versions import Code
from batchwire_server.core.limits import MAX_CONFIG_BYTES
from batchwire_server.errors import SetupError, cannot_read
from batchwire_server.formats import find_format, recognise
from batchwire_server.sources import Format, Splits
from batchwire_server.sources.proposals import NeedsKeys, location, one_or_all

FORMAT_VERSION = 1
_COMMON_KEYS = ("format", "path", "splits")


@dataclass(frozen=True)
class DatasetConfig:
    name: str
    format: Format[Any]
    settings: Any
    paths: list[Path]
    """Where the format finds its own splits, unless `splits` names them."""
    splits: Splits
    code: Code = field(default_factory=Code)


@dataclass(frozen=True)
class _File:
    version: int = FORMAT_VERSION
    modules: tuple[str, ...] = ()
    code_revision: str = ""
    datasets: dict[str, Any] = field(default_factory=dict)


def with_configuration(dataset: DatasetConfig, refusal: NeedsKeys) -> SetupError:
    """The refusal, ending in the dataset's whole configuration with the keys that it lacks."""
    chosen = find_format(refusal.keys.get("format", dataset.format.name))
    # Naming a format that was only recognised would turn off its look for other layouts.
    is_named = "format" in refusal.keys or chosen is dataset.format
    keys: dict[str, Any] = {"format": chosen.name} if is_named else {}
    if chosen.has_paths and not refusal.keys.keys() & {"path", "splits"}:
        keys |= location(dataset.splits) if dataset.splits else {"path": one_or_all(dataset.paths)}
    for key in fields(chosen.settings):
        default = key.default if key.default_factory is MISSING else key.default_factory()
        if (value := getattr(dataset.settings, key.name, default)) != default:
            keys[key.name] = value
    return refusal.for_dataset(dataset.name, {**keys, **refusal.keys})


def load(paths: Sequence[Path]) -> dict[str, DatasetConfig]:
    found: dict[str, DatasetConfig] = {}
    origins: dict[str, Path] = {}
    for path in paths:
        is_config = path.suffix.lower() == ".toml"
        for dataset in _from_file(path) if is_config else [from_data(path)]:
            if dataset.name in found:
                raise SetupError(
                    f"{origins[dataset.name]} and {path} both give a dataset named "
                    f"{dataset.name!r}. Name them in a .toml configuration."
                )
            found[dataset.name], origins[dataset.name] = dataset, path
    return found


def from_data(path: Path, name: str = "") -> DatasetConfig:
    path = Path(os.path.abspath(path))  # not resolved: a link keeps the name that was typed
    try:
        return _dataset(
            name or Path(path.name.removesuffix(".gz")).stem or "data",
            {"path": [str(path)]},
            path.parent,
        )
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None


def _from_file(path: Path) -> list[DatasetConfig]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"a configuration may be at most {byte_size(MAX_CONFIG_BYTES)}")
        table = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        if table.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(
                f"version is {table['version']!r}, but this server reads version {FORMAT_VERSION}"
            )
        file = tables.convert(table, _File)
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
            base = Path(os.path.abspath(path)).parent
            code = Code(str(base), file.modules, _take_code_revision(entry) or file.code_revision)
            datasets.append(replace(_dataset(name, entry, base), code=code))
        except ValueError as error:
            raise SetupError(f"{path}: [datasets.{name}]: {error}") from None
    return datasets


def _take_code_revision(entry: Any) -> str:
    revision = entry.pop("code_revision", "") if isinstance(entry, dict) else ""
    if not isinstance(revision, str):
        raise ValueError(f"code_revision must be text in quotes, got {revision!r}")
    return revision


def _dataset(name: str, entry: Any, base: Path) -> DatasetConfig:
    if not isinstance(entry, dict):
        raise ValueError("expected a table with `format`, and `path` or `splits`")
    if not name or not name.isprintable():
        raise ValueError("a dataset's name must be printable text")
    if "format" in entry and not (chosen := find_format(str(entry["format"]))).has_paths:
        keys = {"folder": ".", **{key: value for key, value in entry.items() if key != "format"}}
        return DatasetConfig(name, chosen, tables.convert(keys, chosen.settings, base=base), [], {})
    named_splits = entry.get("splits", {})
    if not isinstance(named_splits, dict):
        raise ValueError('splits must be a table, such as { train = "train", val = "val" }')
    paths = _paths("path", entry["path"], base) if "path" in entry else []
    splits = {key: _paths(f"splits.{key}", value, base) for key, value in named_splits.items()}
    rest = {key: value for key, value in entry.items() if key not in _COMMON_KEYS}
    if "format" in entry:
        data_format = find_format(str(entry["format"]))
    elif paths or splits:
        data_format = recognise((paths or next(iter(splits.values())))[0], rest)
    elif rest:
        raise ValueError(unknown_name("key", next(iter(rest)), _COMMON_KEYS))
    else:
        raise ValueError("give either `path` or `splits`")
    settings = tables.convert(rest, data_format.settings, base=base, also_valid=_COMMON_KEYS)
    if bool(paths) == bool(splits):
        raise ValueError("give either `path` or `splits`")
    return DatasetConfig(name, data_format, settings, paths, splits)


def _paths(key: str, value: Any, base: Path) -> list[Path]:
    texts = value if isinstance(value, list) else [value]
    if isinstance(value, str) and "," in value and not os.path.lexists(tables.resolve(value, base)):
        texts = [text.strip() for text in value.split(",") if text.strip()]
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise ValueError(f"{key} must be a path or a list of paths, got {value!r}")
    paths = [tables.resolve(text, base) for text in texts]
    if len(set(paths)) < len(paths):
        raise ValueError(f"{key} names a path twice, which would serve its samples twice")
    return paths
