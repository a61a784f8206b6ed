"""Keeps a large dataset's local listings in the state folder, so that a later start need not wait.

Two kinds of answer are saved, each under a digest of its question:

- The names in a folder. They are valid for as long as the folder's stamp is unchanged.
- The versions of a list of files. A file can be edited without a change to its folder, so these are
  only assumed to be valid, and `assumptions_hold` must confirm them afterwards.
"""

import hashlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire_server.kernels.file_status import stat_files
from batchwire_server.runtime.arrays import Indices
from batchwire_server.runtime.processes.parallel import in_ranges, in_threads
from batchwire_server.state import Arrays, State
from batchwire_server.storage import folder_stamps
from batchwire_server.storage.base import Folder
from batchwire_server.storage.local_files import LOOKED_UP_AT_ONCE, packed_names, scan_folder

MIN_FILES = 10_000
"""Nothing is saved for a dataset of fewer files, which is listed quickly enough."""

_KIND, _LAYOUT = "listings", 1
_KEY_BYTES = 16
_CHECKING_THREADS = 16

Answer = bytes | memoryview


def _key(*question: bytes) -> bytes:
    digest = hashlib.sha256()
    for part in question:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()[:_KEY_BYTES]


def _to_arrays(answers: dict[bytes, Answer]) -> Arrays:
    return {
        "keys": np.frombuffer(b"".join(answers), np.uint8),
        "ends": np.cumsum(list(map(len, answers.values())), dtype=np.int64),
        "answers": np.frombuffer(b"".join(answers.values()), np.uint8),
    }


def _from_arrays(arrays: Arrays) -> dict[bytes, Answer]:
    keys, data = arrays["keys"].reshape(-1, _KEY_BYTES), arrays["answers"].data
    spans = itertools.pairwise([0, *arrays["ends"].tolist()])
    return {key.tobytes(): data[start:end] for key, (start, end) in zip(keys, spans, strict=True)}


def _packed_lists(lists: Sequence[Sequence[str]]) -> bytes:
    """Pack lists of names. A name holds neither a NUL nor a slash, so those separate them."""
    return os.fsencode("/".join(map("\0".join, lists)))


def _unpacked_lists(packed: Answer) -> list[list[str]]:
    return [each.split("\0") if each else [] for each in os.fsdecode(bytes(packed)).split("/")]


class SavedListings:
    """Lists folders and looks up files for one opening of a dataset, with the saved answers."""

    def __init__(self, state: State, subject: Sequence[Any], may_assume: bool) -> None:
        """Load the answers that were saved for `subject`, which identifies the dataset.

        Unless `may_assume` is set, every file is looked up, and only folders' names are reused.
        """
        self._state, self._subject, self._may_assume = state, subject, may_assume
        arrays = state.recall(_KIND, subject, _LAYOUT)
        self._saved = _from_arrays(arrays) if arrays else {}
        self._given: dict[bytes, Answer] = {}
        """The answers of this opening, which `save` puts in the place of the saved ones."""
        self._assumed: dict[bytes, tuple[str, bytes]] = {}
        """The folder and the names of each look-up that was answered without asking the disk."""
        self._file_counts: dict[str, int] = {}
        self._version_counts: dict[bytes, int] = {}
        self._devices = folder_stamps.reliable_devices()

    @property
    def has_assumed(self) -> bool:
        """True if some files' versions were taken from the state folder."""
        return bool(self._assumed)

    def folder(self, address: str) -> Folder:
        """Return the sorted names in a folder, which is listed only if it may have changed."""
        status = folder_stamps.folder_status(address)
        stamp = folder_stamps.stamp_of(status) if status.st_dev in self._devices else ""
        key = _key(b"folder", os.fsencode(address), stamp.encode())
        answer = self._saved.get(key)
        lists = None if answer is None else _unpacked_lists(answer)
        if lists is None or not self._links_are_unchanged(address, lists[2], lists[1]):
            answer, lists = None, list(map(sorted, scan_folder(address)))
            if stamp and self._links_are_unchanged(address, lists[2], lists[1]):
                answer = _packed_lists(lists)
        if answer is not None:
            self._given[key] = answer
        self._file_counts[address] = len(lists[0])
        return Folder(lists[0], lists[1], (status.st_dev, status.st_ino))

    def _links_are_unchanged(self, address: str, links: list[str], folders: list[str]) -> bool:
        """Return whether just those links lead to folders that are among `folders`.

        A link's target can appear, vanish or be replaced without a change to the link's folder.
        """
        found: set[str] = set()
        for part in in_ranges(len(links), LOOKED_UP_AT_ONCE):
            names = links[part.start : part.stop]
            _, errors = self.stat_files(address, packed_names(address, names))
            others = (names[row] for row in np.flatnonzero(errors).tolist())
            found.update(name for name in others if os.path.isdir(os.path.join(address, name)))
        return found == set(folders).intersection(links)

    def stat_files(self, folder: str, names: bytes) -> tuple[Indices, NDArray[np.int32]]:
        """Return what `kernels.file_status.stat_files` does, or did when the answer was saved.

        An answer is saved only if all its files were found, so a missing file is never assumed.
        """
        key = _key(b"versions", os.fsencode(folder), names)
        if self._may_assume and key in self._saved:
            self._assumed[key], self._given[key] = (folder, names), self._saved[key]
        if (answer := self._given.get(key)) is not None:
            versions = np.frombuffer(answer, np.int64).reshape(-1, 3).copy()
            errors = np.zeros(len(versions), np.int32)
        else:
            versions, errors = stat_files(folder, names)
            if not errors.any():
                self._given[key] = versions.tobytes()
        self._version_counts[key] = len(versions)
        return versions, errors

    def save(self) -> None:
        """Replace the saved answers by those of this opening, if they differ."""
        files = max(sum(self._file_counts.values()), sum(self._version_counts.values()))
        kept = self._given if files >= MIN_FILES else {}
        saved, self._saved = self._saved, {}
        if kept.keys() != saved.keys() or any(
            answer is not saved[key] and answer != bytes(saved[key]) for key, answer in kept.items()
        ):
            self._state.remember(
                _KIND, self._subject, _LAYOUT, lambda: _to_arrays(kept), replaces=True
            )

    def assumptions_hold(self) -> bool:
        """Look up the files whose versions were assumed, and return whether all are unchanged."""

        def holds(key: bytes) -> bool:
            try:
                versions, errors = stat_files(*self._assumed[key])
            except OSError:
                return False
            return not errors.any() and versions.tobytes() == bytes(self._given[key])

        return all(in_threads(holds, list(self._assumed), _CHECKING_THREADS))
