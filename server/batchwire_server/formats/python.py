"""Any map-style Python dataset, made in each worker by a factory that the configuration names."""

import functools
import json
import secrets
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchwire._core.text import shorten
from batchwire_server.core import user_code
from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.core.parallel import run_isolated
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats.python_samples import as_sample, class_names, describe
from batchwire_server.sources.base import Format, Source
from batchwire_server.sources.inference import (
    Kind,
    Sample,
    conform,
    probe_indices,
)
from batchwire_server.state import State

# Nothing is known of the files behind such a dataset, so nothing about it outlasts this server.
_THIS_RUN = secrets.token_hex(8)


@dataclass(frozen=True)
class PythonSettings:
    factory: str
    folder: Path
    """Where its module is looked for first; by default, beside the configuration."""
    splits: dict[str, dict[str, Any]] = field(default_factory=lambda: {"train": {}})
    """Each split's keyword arguments for the factory."""
    fields: tuple[str, ...] = ()
    kinds: dict[str, Kind] = field(default_factory=dict)
    deterministic: bool = False
    revision: str = ""
    """Goes into the fingerprint, which cannot see the data itself."""

    def __post_init__(self) -> None:
        if self.factory.count(":") != 1 or not self.splits:
            raise ValueError('factory must be "module:function", and splits cannot be empty')


@functools.cache
def _dataset(folder: Path, factory: str, arguments_json: str) -> Any:
    module, _, name = factory.partition(":")
    make = functools.reduce(getattr, name.split("."), user_code.import_from(str(folder), module))
    user_code.seed_everything(0)  # a random split must be the same in every worker
    return make(**json.loads(arguments_json))


class PythonDataset(Source):
    one_at_a_time = runs_user_code = True

    def __init__(self, settings: PythonSettings, split: str) -> None:
        """Runs the user's code, so it is called in a process of its own."""
        self._settings, self._arguments = settings, json.dumps(settings.splits[split], default=str)
        self.is_random, self.cacheable = not settings.deterministic, settings.deterministic
        dataset = self._open()
        self._length = len(dataset)
        probes = []
        for index in probe_indices(self._length) if self._length else ():
            try:
                probes.append(self._sample(index))
            except BadSample:
                continue
        if not probes:
            raise SetupError(f"{settings.factory} gives no usable sample for the split {split!r}")
        self.classes = class_names(dataset)
        self.schema, descriptions = describe(probes, settings.kinds, self.classes)
        *self.undeclared_fingerprints, self.fingerprint = (
            fingerprint(
                settings.factory, split, self._length, each, self.classes, settings.revision
            )
            for each in descriptions
        )

    def _open(self) -> Any:
        return _dataset(self._settings.folder, self._settings.factory, self._arguments)

    def set_up(self) -> None:
        if (length := len(user_code.call(self._open))) != self._length:
            raise user_code.UserError(
                f"{self._settings.factory} gave {self._length:,} samples at the start, and now "
                f"gives {length:,}; restart the server"
            )

    def __len__(self) -> int:
        return self._length

    def _sample(self, index: int) -> Sample:
        item = user_code.call(self._open().__getitem__, index)
        return as_sample(item, self._settings.fields)

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        return conform(self._sample(int(indices[0])), {name: self.schema[name] for name in fields})


def _probe(settings: PythonSettings) -> dict[str, Source]:
    try:
        return {split: PythonDataset(settings, split) for split in settings.splits}
    except SetupError:
        raise
    except Exception as error:
        origin = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
        where = f"{type(error).__name__} at {origin.filename}, line {origin.lineno}"
        raise SetupError(f"{settings.factory}: {shorten(str(error), 1000)} ({where})") from None


class PythonFormat(Format[PythonSettings]):
    name = "python"
    settings = PythonSettings
    has_paths = False

    def recognises(self, path: Path) -> bool:
        return False

    def open_paths(
        self, paths: list[Path], settings: PythonSettings, state: State
    ) -> dict[str, Source]:
        sources = run_isolated(_probe, settings, f"opening {settings.factory}")
        for source in sources.values():
            source.stamp = fingerprint(_THIS_RUN, repr(settings))
        return sources
