"""Saves, lists and evicts snapshots, which record a dataset's listings in the state folder.

A snapshot holds the storage's answers from one indexing of the dataset. Indexing again with those
answers gives the same samples, even after files were added. docs/identity.md has the file format.

A snapshot is never evicted while any server that shares the state folder serves its listing. Of the
others, those that no job has asked for are evicted first, so that frequent reloads do not push out
a snapshot that a checkpoint needs.
"""

import contextlib
import json
import logging
import os
import time
import zipfile
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

from batchwire._shared.message_text import byte_size
from batchwire_server.catalog.config import UNKNOWN, DatasetConfig, keys_of, plain, with_keys
from batchwire_server.catalog.dataset_opener import OpenedDataset
from batchwire_server.catalog.identity.split_identity import Identity
from batchwire_server.catalog.opening import Opening
from batchwire_server.errors import SetupError
from batchwire_server.formats import FORMATS, added_formats
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.sources.compat import accepted_fingerprints
from batchwire_server.state import State, written_atomically
from batchwire_server.state.claims import claimed
from batchwire_server.state.locks import folder_lock
from batchwire_server.storage.base import Folder, Kind
from batchwire_server.storage.listing_cache import Answers
from batchwire_server.storage.locations import Location, resolved
from batchwire_server.storage.tables.compressed_buffer import CompressedBuffer

FORMAT_VERSION = 2
_SHARE_OF_STATE_SIZE = 10
_MAX_PER_DATASET = 2000
_ABANDONED_SECONDS = 3600
_UNUSED = ".unused"
"""The suffix of an empty marker file beside each snapshot that no job has asked for."""
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """The header of a snapshot file, which is read without unpacking the listings."""

    file: Path
    places: list[str]
    """The resolved paths that were opened."""
    identities: dict[str, Identity]
    fingerprints: dict[str, list[str]]
    config: dict[str, Any] | None
    """All configuration keys that were in effect, other than `storage`. Version 1 has None."""
    written_keys: list[str]
    """The names of those keys that the user wrote, as opposed to those that discovery added."""
    written_places: list[str]
    """The resolved paths that the configuration named."""
    opening: Opening

    @property
    def is_used(self) -> bool:
        """True if some job has asked for this listing."""
        return not self.file.with_suffix(_UNUSED).exists()

    def config_for(self, written: DatasetConfig) -> DatasetConfig | None:
        """Return the configuration to open this snapshot with, given the current configuration.

        Return None unless the current configuration still leads to the same paths. A dataset's name
        may have been given to other data, and must then not give access to the old data.
        """
        today = set(map(resolved, written.all_paths))
        is_covered = today.issuperset(self.written_places) or all(
            any(place == each or place.startswith(f"{each}/") for each in today)
            for place in self.places
        )
        if not is_covered:
            return None
        if self.config is None:
            return _narrowed(written, set(self.places))
        try:
            config = with_keys(written, self._keys_for(self.config, written))
        except ValueError:
            return None
        return config if list(map(resolved, config.all_paths)) == self.places else None

    def _keys_for(self, kept: dict[str, Any], written: DatasetConfig) -> dict[str, Any]:
        """Merge the snapshot's configuration keys with those that the user has written now.

        Keys that discovery found stay as they were. Keys that the user wrote follow the current
        configuration, as they do for the current data. The content digest then decides whether the
        result is the same data.
        """
        given = {key: each for key, each in written.given.items() if key != "ignore"}
        is_read_anew = written.format is not UNKNOWN and written.format.name != kept["format"]
        # The user has replaced the discovered format by another, perhaps by pasting a proposal.
        if is_read_anew and "format" not in self.written_keys:
            return kept | {key: given[key] for key in given.keys() & {"storage"}}
        stale = set(self.written_keys) - {"format", "ignore"}
        return {key: each for key, each in kept.items() if key not in stale} | given

    def answers(self) -> Answers:
        """Unpack the recorded storage answers, or raise SetupError if the file is damaged."""
        try:
            with zipfile.ZipFile(self.file) as archive:
                found = json.loads(archive.read("listings.json"))
                lists = {}
                for number, path in enumerate(found["lists"]):
                    with archive.open(f"lists/{number}") as member:
                        lists[path] = CompressedBuffer(member)
            kinds = {path: Kind(kind) for path, kind in found["kinds"].items()}
            folders = {
                path: Folder(files, inside, identity and tuple(identity))
                for path, (files, inside, identity) in found["folders"].items()
            }
        except _DAMAGE as error:
            raise SetupError(f"{self.file} is damaged: {error!r}") from None
        return Answers(kinds, folders, lists)


def _narrowed(config: DatasetConfig, places: set[str]) -> DatasetConfig:
    """Leave out the paths that were added to the configuration since a snapshot of version 1."""

    def among(paths: list[Location]) -> list[Location]:
        return [path for path in paths if resolved(path) in places]

    splits = {name: kept for name, paths in config.splits.items() if (kept := among(paths))}
    narrowed = replace(config, paths=among(config.paths), splits=splits)
    return replace(narrowed if narrowed.all_paths else config, ignore=(), written=config)


def mark_as_used(file: Path | None) -> None:
    """Record that a job has asked for the listing in this snapshot."""
    if file is not None:
        with contextlib.suppress(OSError):
            file.with_suffix(_UNUSED).unlink(missing_ok=True)
            os.utime(file)


class Snapshots:
    """The snapshot files of all datasets in one state folder."""

    def __init__(self, state: State) -> None:
        self._state, self._folder = state, state.folder / "snapshots"

    def save(self, config: DatasetConfig, opened: OpenedDataset) -> Path | None:
        """Save a snapshot of an opened dataset, and return its file, or None if it has no paths.

        A failure to write is only logged, because it affects nothing but a later resume.
        """
        if not config.all_paths:
            return None
        written, keys = config.as_written, plain(keys_of(config))
        # Paths are saved as lists, so that a comma in a name is not taken for a separator.
        if config.splits:
            keys["splits"] = plain(config.splits)
        else:
            keys["path"] = plain(config.paths)
        keys.pop("storage", None)
        header = {
            "version": FORMAT_VERSION,
            "config": keys,
            "opening": opened.opening._asdict(),
            "written_keys": list(written.given),
            "written_places": list(map(resolved, written.all_paths)),
            "paths": list(map(resolved, config.paths)),
            "splits": {name: list(map(resolved, paths)) for name, paths in config.splits.items()},
            "identities": {name: asdict(each) for name, each in opened.identities.items()},
            "fingerprints": {
                name: accepted_fingerprints(source) for name, source in opened.sources.items()
            },
        }
        data = {name: [e.content, e.times, e.columns] for name, e in opened.identities.items()}
        places = [header[key] for key in ("paths", "splits", "written_places")]
        name = fingerprint(places, header["fingerprints"], data)
        file = self._folder / fingerprint(config.name) / f"{name}.zip"
        opened.state.claim(file.name)
        try:
            if not _read_header(file, quietly=True):
                with written_atomically(file) as target:
                    _write(target, header, opened.answers)
                file.with_suffix(_UNUSED).touch()
            self._drop_if_too_large(file, config.name)
        except OSError as error:
            log.warning("cannot keep a snapshot of %s in %s: %s", config.name, self._folder, error)
        return file

    def of(self, config: DatasetConfig) -> list[Snapshot]:
        """Return a dataset's snapshots, with the most recently used first and version 1 last.

        Version 1 named each folder of snapshots after both the dataset and its format at that time.
        """
        formats = dict.fromkeys(each.name for each in (*FORMATS, *added_formats()))
        names = [fingerprint(config.name), *(fingerprint(config.name, each) for each in formats)]
        paths = (file for name in names for file, _ in _newest_first(self._folder / name, "*.zip"))
        found = map(_read_header, paths)
        return [snapshot for snapshot in found if snapshot]

    def keep_within_budget(self) -> None:
        """Evict snapshots until they fit in a tenth of the state folder's budget.

        This looks at the snapshots of all datasets, so call it only once for each load.
        """
        try:
            self._evict()
        except OSError as error:
            log.warning("cannot clean %s: %s", self._folder, error.strerror)

    @property
    def _budget(self) -> int:
        return self._state.steady_size // _SHARE_OF_STATE_SIZE

    def _drop_if_too_large(self, saved: Path, name: str) -> None:
        if 512 * saved.stat().st_blocks > self._budget:
            _remove(saved)
            log.warning(
                "the listing of %s does not fit in %s, a tenth of --state-size, so its jobs "
                "cannot resume once files are added",
                *(name, byte_size(self._budget)),
            )

    def _evict(self) -> None:
        if not self._folder.exists():
            return
        room = self._budget
        unused = {file.stem for file in self._folder.glob(f"*/*{_UNUSED}")}
        snapshots, kept = _newest_first(self._folder, "*/*.zip"), Counter[Path]()
        with folder_lock(self._state.folder):
            in_use = claimed(self._state.folder)
            snapshots.sort(key=lambda each: (each[0].name not in in_use, each[0].stem in unused))
            for file, size in snapshots:
                if file.name in in_use:
                    # Touching the file keeps it recent, so that it also survives a restart.
                    with contextlib.suppress(OSError):
                        os.utime(file)
                elif size > room or kept[file.parent] >= _MAX_PER_DATASET:
                    _remove(file)
                    continue
                room -= size
                kept[file.parent] += 1
        for file, _ in _newest_first(self._folder, "*/.part-*"):
            with contextlib.suppress(OSError):
                if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()


def _remove(snapshot: Path) -> None:
    snapshot.unlink(missing_ok=True)
    snapshot.with_suffix(_UNUSED).unlink(missing_ok=True)


def _newest_first(folder: Path, pattern: str) -> list[tuple[Path, int]]:
    """Return the matching files, newest first, each with the bytes that it takes on disk."""
    found = []
    for file in folder.glob(pattern):
        with contextlib.suppress(OSError):  # A replica may have just removed the file.
            status = file.stat()
            found.append((status.st_mtime_ns, file, 512 * status.st_blocks))
    return [(file, size) for _, file, size in sorted(found, reverse=True)]


def _write(target: IO[bytes], header: dict[str, Any], answers: Answers) -> None:
    listings = {
        "kinds": {path: kind.value for path, kind in answers.kinds.items()},
        "folders": {path: [f.files, f.folders, f.identity] for path, f in answers.folders.items()},
        "lists": list(answers.lists),
    }
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("snapshot.json", json.dumps(header, default=str))
        archive.writestr("listings.json", json.dumps(listings))
        for number, content in enumerate(answers.lists.values()):
            with archive.open(f"lists/{number}", "w", force_zip64=True) as member:
                member.writelines(content.blocks())


def _read_header(file: Path, quietly: bool = False) -> Snapshot | None:
    """Read a snapshot's header. Return None if the file is missing, damaged or too new."""
    try:
        with zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read("snapshot.json"))
        if header["version"] not in (1, FORMAT_VERSION):
            raise ValueError(f"its version is {header['version']}, which is a later release's")
        identities = {name: Identity(**each) for name, each in header["identities"].items()}
        places = [*header["paths"], *(path for each in header["splits"].values() for path in each)]
        written = header.get("written_keys", []), header.get("written_places", places)
        opening = Opening(**header.get("opening", {}))
        return Snapshot(
            file,
            places,
            identities,
            header["fingerprints"],
            header.get("config"),
            *written,
            opening,
        )
    except _DAMAGE as error:
        if not quietly:
            log.warning("passing over the snapshot %s: %r", file, error)
        return None
