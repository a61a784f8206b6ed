"""Which data a split is: for this server's own reuse, and for replicas and checkpoints."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.catalog.content import content_digest
from batchwire_server.core.arrays import fingerprint
from batchwire_server.sources.base import Source, Stored
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.packed import FilePart


@dataclass(frozen=True)
class Identity:
    place: str
    """The resolved location, the split and the settings."""
    local: str
    """Those, the code and the files' stamps. It keys all that is reused, and never leaves here."""
    content: str
    is_whole: bool
    """The content digest covers every byte."""
    times: str
    """Covers the files' modification times."""

    def holds_same_bytes(self, other: "Identity") -> bool:
        """Probes can miss an edit, so with them alone no file may have been written to."""
        return self.content == other.content and (self.is_whole or self.times == other.times)


def _everything_at(paths: Sequence[Path]) -> files.FileTable:
    listings = []
    for path in paths:
        if path.is_dir():
            found = sorted(files.walk(path))
            listings += [files.list_files(path, folder, sorted(names)) for folder, names in found]
        else:
            listings.append(files.list_files(path.parent, "", [path.name]))
    return files.FileTable(listings)


def _times(stored: Stored) -> object:
    if isinstance(stored, files.FileTable):
        return fingerprint(stored.times)
    file = stored.file if isinstance(stored, FilePart) else stored
    return (file.origin or file).version.modified


def identify(
    config: DatasetConfig, split: str, source: Source, indexed: Sequence[Stored], state: State
) -> Identity:
    """`indexed` are the lists and tables that were read. Reads the data if it is new here."""
    paths = config.splits.get(split, config.paths)
    data = source.files or [_everything_at(paths)]
    watched = [*data, *source.label_files]
    where = [os.path.realpath(path) for path in paths]
    place = fingerprint(config.format.name, where, split, repr(config.settings))
    stamps = [source.fingerprint, source.stamp, [each.stamp for each in watched]]
    content, is_whole = state.remember_value(
        "digest", [place], stamps, lambda: content_digest(source, data, f"{config.name}/{split}")
    )
    local = fingerprint(place, stamps, [each.stamp for each in indexed])
    return Identity(place, local, content, is_whole, fingerprint(list(map(_times, watched))))
