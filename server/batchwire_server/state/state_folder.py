"""`State`, the interface through which the rest of the server uses the state folder.

It offers three kinds of storage: `remember` for arrays such as an index, `file` for a derived file
such as an unpacked archive, and `kept` and `seek_index` for blob caches of many small values.
"""

import contextlib
import copy
import json
import logging
import os
import uuid
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchwire_server.state.blob_cache import BlobCache
from batchwire_server.state.budget import Budget, Need, OverBudget
from batchwire_server.state.claims import Claims, NoClaims
from batchwire_server.state.derived_files import DerivedFile
from batchwire_server.state.entries import BLOB_CACHE_KIND, digest, entry_name
from batchwire_server.state.pending_file import PendingFile

Arrays = dict[str, NDArray[Any]]

Value = TypeVar("Value")

_STAMP, _RUN = "_stamp", "_run"

log = logging.getLogger(__name__)


def default_folder() -> Path:
    """Return the state folder to use when --state is not given."""
    if folder := os.environ.get("BATCHWIRE_STATE"):
        return Path(folder)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "batchwire")


class State:
    """A handle on the state folder, which stores the results of slow work for the next start.

    Every entry that this object or a pickled copy of it returns is marked as in use. No server
    removes such an entry while the object lives.

    With `rebuild`, indexes and derived files from earlier server runs are computed again. `size` is
    the budget for `cache/` in bytes, or None for half of the space available on the disk. With
    `keep_fetched=False`, bytes that are read from buckets are not cached.
    """

    def __init__(
        self,
        folder: Path,
        rebuild: bool = False,
        size: int | None = None,
        keep_fetched: bool = True,
    ) -> None:
        self.folder = folder
        self._rebuild, self.keeps_fetched, self._lasts = rebuild, keep_fetched, True
        self._run, self._snapshot = uuid.uuid4().hex, ""
        self._budget, self._claims = Budget(folder, size), Claims(folder)
        self._warned_causes: set[str] = set()

    @property
    def size(self) -> int:
        """The budget for `cache/`, in bytes. The default varies with the disk's free space."""
        return self._budget.size

    @property
    def largest_size(self) -> int:
        """The largest that `size` has been. A job is refused only if it exceeds this.

        Otherwise a disk that is full for a moment would end the jobs that reconnect meanwhile.
        """
        return self._budget.largest_size

    @property
    def steady_size(self) -> int:
        """A budget in bytes that does not shrink as the disk fills up.

        It limits data that cannot be rebuilt, such as snapshots, which must survive a disk that is
        full for a while.
        """
        return self._budget.size_on_empty_disk

    @property
    def has_failed_to_store(self) -> bool:
        """True if this process has computed something that it could not keep."""
        return bool(self._warned_causes)

    def view(self, snapshot: str = "") -> "State":
        """Return a new handle on the same folder, for one opening of a dataset.

        The new handle has its own claims, so its entries stay in use only while it lives. If
        `snapshot` names a snapshot, what is computed for it does not replace the entries for the
        current data.
        """
        view = copy.copy(self)
        view._snapshot = snapshot
        view._claims = Claims(self.folder)
        return view

    def transient(self, is_held: bool) -> "State":
        """Return a new handle for entries that are needed only briefly, such as blocks.

        If `is_held`, they stay in use until `release`. Otherwise they may be evicted at any time.
        """
        view = copy.copy(self)
        view._claims, view._lasts = (Claims if is_held else NoClaims)(self.folder), False
        return view

    def release(self, remove: Callable[[str], bool] | None = None) -> None:
        """Stop using this handle's entries, and remove unused ones whose kind passes `remove`."""
        with contextlib.suppress(OSError):
            names = self._claims.end()
            if removed := {name for name in names if remove and remove(name.partition(".")[0])}:
                self._budget.remove(removed)

    def claim(self, name: str) -> None:
        """Mark a file outside `cache/`, such as a snapshot, as in use while this object lives."""
        self._claims.add(name)

    def hold_for(self, owner: object) -> None:
        """Keep this object's entries in use for as long as `owner` lives."""
        weakref.finalize(owner, lambda state: None, self)

    def clean(self) -> None:
        """Remove entries that are superseded, long unused or over the budget.

        Call this after opening the datasets, because only then is it known which entries are
        superseded.
        """
        try:
            if self._budget.cache.exists():
                self._budget.clean()
        except OSError as error:
            log.warning("cannot clean %s: %s", self._budget.cache, error.strerror)

    def remember(
        self,
        kind: str,
        subject: Sequence[Any],
        stamp: Any,
        compute: Callable[[], Arrays],
        replaces: bool = False,
    ) -> Arrays:
        """Return the arrays from `compute`, which is called only if no current result is stored.

        `kind` names the type of result, such as "leveldb". `subject` identifies what the result is
        about, such as a file's path and the settings. `stamp` identifies the version of that
        subject: a result with another stamp is computed again and replaced. If the result cannot be
        stored, a warning is logged and the result is still returned. With `replaces`, even a
        current result is computed again and replaced.
        """
        name = entry_name(kind, subject)
        path = self._budget.cache / f"{name}.npz"
        self._claims.add(name)
        if not replaces and (arrays := self._load(path, stamp, quietly=True)) is not None:
            return arrays
        if self._snapshot:
            current = copy.copy(self)
            current._snapshot = ""
            return current.remember(kind, [subject, self._snapshot], stamp, compute)
        try:
            pending = PendingFile(
                self._budget, path.name, Need.INDEX, f"indexing the same data ({kind})"
            )
        except OSError as error:
            self._warn_not_stored(error)
            pending = None
        if pending is None:
            return compute()
        with pending:
            if not replaces and (arrays := self._load(path, stamp, quietly=False)) is not None:
                return arrays
            arrays = compute()
            notes = {_STAMP: digest([stamp, sorted(arrays)]), _RUN: self._run}
            members: dict[str, Any] = {**arrays, **notes}
            try:
                np.savez(pending, **members)
                pending.publish(path)  # No sync is needed, as each array has a checksum.
            except OSError as error:
                self._warn_not_stored(error)
            return arrays

    def recall(self, kind: str, subject: Sequence[Any], stamp: Any) -> Arrays | None:
        """Return the arrays that `remember` has stored, or None if there is no current result."""
        name = entry_name(kind, subject)
        arrays = self._load(self._budget.cache / f"{name}.npz", stamp, quietly=False)
        if arrays is not None:
            self._claims.add(name)
        return arrays

    def remember_value(
        self, kind: str, subject: Sequence[Any], stamp: Any, compute: Callable[[], Value]
    ) -> Value:
        """Like `remember`, but for a value that survives a round trip through JSON.

        The value must contain no tuples, and its dictionary keys must be strings.
        """

        def as_arrays() -> Arrays:
            return {"json": np.frombuffer(json.dumps(compute()).encode(), np.uint8)}

        value: Value = json.loads(self.remember(kind, subject, stamp, as_arrays)["json"].tobytes())
        return value

    def file(
        self,
        kind: str,
        subject: Sequence[Any],
        stamp: Any,
        what: str,
        write: Callable[[IO[bytes]], None],
    ) -> Path:
        """Return the path of a derived file, and create the file with `write` if it does not exist.

        `write` gets a binary file that cannot seek, and the file never changes afterwards. `kind`,
        `subject` and `stamp` are as for `remember`. `what` describes the work in logs and errors,
        such as "unpacking /data/x.gz". Errors raised by `write` itself propagate, while a failure
        of the state folder raises SetupError.
        """
        name = entry_name(kind, subject, stamp)
        derived = DerivedFile(self._budget, self._claims, name, what, self._lasts)
        return derived.get(write, self._run, self._rebuild)

    def kept(self, place: str, label: str = "") -> BlobCache:
        """Return the blob cache for the bytes that one split fetches from a bucket.

        `place` identifies where the split's data is, and `label` names the split in the log.
        """
        if not self.keeps_fetched:
            return BlobCache(None)
        return self._store(place, label or place, "fetched")

    def seek_index(self, place: str, label: str) -> BlobCache:
        """Return the blob cache for the seek indexes of one split's JPEGs. See `kept`."""
        return self._store(f"marks of {place}", f"the JPEG seek index of {label}", "computed")

    def _store(self, subject: str, what: str, otherwise: str) -> BlobCache:
        """Open a blob cache. `what` and `otherwise` go into the warning for when it is full."""
        entry = entry_name(BLOB_CACHE_KIND, subject)
        self._claims.add(entry)
        when_full = (
            f"no more of {what} is kept in {self.folder}, so the rest is {otherwise} each time"
        )
        return BlobCache((self.folder, self._budget.given_size, entry, when_full, self._run))

    def _load(self, path: Path, stamp: Any, quietly: bool) -> Arrays | None:
        """Return the stored arrays, or None if they are missing, stale or corrupt."""
        if not os.path.exists(path):
            return None
        try:
            # Reading an array from the archive checks its CRC.
            with open(path, "rb") as file, np.load(file) as archive:
                names = sorted(set(archive) - {_STAMP, _RUN})
                if archive[_STAMP] != digest([stamp, names]):
                    return None
                if self._rebuild and archive[_RUN] != self._run:
                    return None
                return {name: archive[name] for name in archive if name in names}
        except Exception as error:  # zipfile and NumPy raise many types for a corrupt file.
            if not quietly:
                log.warning("%s is damaged and will be rebuilt: %r", path, error)
            return None

    def _warn_not_stored(self, error: OSError) -> None:
        """Warn that an index was not stored, once per cause, as each shard may have an index."""
        if isinstance(error, OverBudget):
            cause, advice = "budget", "Raise --state-size"
        else:
            cause, advice = str(error.errno), "Choose another folder with --state"
        if cause not in self._warned_causes:
            self._warned_causes.add(cause)
            log.warning(
                "cannot keep an index in %s, so the next start computes it again: %s. %s.",
                *(self.folder, error.strerror, advice),
            )
