"""Derived files, such as an unpacked archive, which are written once and then read in place.

Beside each derived file is a small JSON record of its checksum, size and times, so a `stat` call is
normally enough to show that the file is intact. The file is read to verify its checksum only if its
size or times differ, or if a power cut may have lost part of it.
"""

import contextlib
import functools
import logging
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

import msgspec

from batchwire._shared.message_text import byte_size
from batchwire_server.errors import NoRoom
from batchwire_server.state.budget import Budget, Need, OverBudget
from batchwire_server.state.claims import Claims
from batchwire_server.state.pending_file import PendingFile

MODIFIED = 10**18
"""The modification time, in nanoseconds, that every valid derived file has. Any edit changes it."""
_MIN_SYNCED_BYTES = 16 << 20  # From this size on, a sync adds little to the time of writing.

log = logging.getLogger(__name__)


class _Record(msgspec.Struct):
    checksum: int
    status: tuple[int, int, int]
    """The file's size, modification time and status change time (ctime)."""
    unsynced_in: str | None
    """The id of the boot in which the file was written, or None if it was synced to disk."""
    run: str
    """The id of the server run that last wrote or verified the file."""


class DerivedFile:
    """Finds, verifies or creates one derived file, for `State.file`."""

    def __init__(self, budget: Budget, claims: Claims, name: str, what: str, lasts: bool) -> None:
        """`lasts` is false for a file that is soon removed, which is neither logged nor synced."""
        self._lasts = lasts
        self._budget, self._claims, self._name, self._what = budget, claims, name, what
        self._record_path = budget.cache / f"{name}.json"

    def get(self, write: Callable[[IO[bytes]], None], run: str, rebuild: bool) -> Path:
        """Return the file's path, after creating it with `write` if it is missing or corrupt.

        `run` is the id of this server run. With `rebuild`, a file from another run is written
        again.
        """

        def claimed_record() -> _Record | None:
            record = self._read_record()
            if record is None or (rebuild and record.run != run):
                return None  # The old file stays unclaimed, so it can be evicted for the new one.
            self._claims.add(self._name)
            return record

        if (record := claimed_record()) and self._is_untouched(record):
            return self._path(record.checksum)
        with self._folder_faults():
            pending = PendingFile(self._budget, self._record_path.name, Need.FILE, self._what)
        with pending:
            record = claimed_record()
            if record and self._is_untouched(record):
                return self._path(record.checksum)
            with self._folder_faults():
                is_valid = record is not None and self._verify(record.checksum, record.status[0])
            checksum, is_synced = (
                (record.checksum, True) if record and is_valid else self._make(write)
            )
            path = self._path(checksum)
            with self._folder_faults():
                record = _Record(checksum, _status(path), None if is_synced else _boot(), run)
                pending.write(msgspec.json.encode(record))
                pending.publish(self._record_path)
            return path

    def _make(self, write: Callable[[IO[bytes]], None]) -> tuple[int, bool]:
        """Write the file. Return its checksum, and whether it was synced to disk."""
        level = logging.INFO if self._lasts else logging.DEBUG
        log.log(level, "%s into %s", self._what, self._budget.folder)
        with self._folder_faults():
            pending = PendingFile(self._budget, f"{self._name}.bin", Need.FILE, self._what)
        with pending:
            try:
                write(cast(IO[bytes], pending))
            except Exception:
                if not pending.fault:
                    raise
            with self._folder_faults(pending.size):
                if pending.fault:
                    raise pending.fault
                self._claims.add(self._name)
                # An identical file that exists is not replaced, as a replica may be reading it.
                if self._verify(pending.checksum, pending.size):
                    return pending.checksum, True
                sync = self._lasts and pending.size >= _MIN_SYNCED_BYTES
                pending.publish(self._path(pending.checksum), MODIFIED, sync)
                return pending.checksum, sync

    def _path(self, checksum: int) -> Path:
        """Return the file's path, which includes its checksum.

        So a rebuild that produces different bytes does not replace a file that a replica is
        reading.
        """
        return self._budget.cache / f"{self._name}.{checksum:08x}.bin"

    def _read_record(self) -> _Record | None:
        try:
            return msgspec.json.decode(self._record_path.read_bytes(), type=_Record)
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    def _is_untouched(self, record: _Record) -> bool:
        try:
            status = _status(self._path(record.checksum))
        except OSError:
            return False
        is_as_written = status == record.status and status[1] == MODIFIED
        return is_as_written and record.unsynced_in in (None, _boot())

    def _verify(self, checksum: int, size: int) -> bool:
        """Return whether the file exists and has this checksum and size.

        A valid file is synced and given the time `MODIFIED`. A corrupt file is deleted.
        """
        path, found = self._path(checksum), 0
        if not path.exists():
            return False
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                found = zlib.crc32(block, found)
            if (found, file.tell()) == (checksum, size):
                os.fsync(file.fileno())
                if (status := os.fstat(file.fileno())).st_mtime_ns != MODIFIED:
                    os.utime(file.fileno(), ns=(status.st_atime_ns, MODIFIED))
                return True
        log.warning("%s is damaged and will be rebuilt", path)
        path.unlink(missing_ok=True)
        return False

    @contextlib.contextmanager
    def _folder_faults(self, written: int = 0) -> Iterator[None]:
        """Turn an OSError from the state folder into a NoRoom that says what to do."""
        folder = self._budget.folder
        try:
            yield
        except OverBudget as error:
            stopped = f" It was stopped after {byte_size(written)}." if written else ""
            raise NoRoom(
                f"{self._what}: {error.strerror}, beside what is in use in {folder}.{stopped} "
                "Raise --state-size."
            ) from None
        except OSError as error:
            raise NoRoom(
                f"{self._what}: cannot write to {folder} as user id {os.getuid()}: "
                f"{error.strerror or error}. Choose another folder with --state."
            ) from None


def _status(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _boot() -> str:
    """Return an id of the machine's current boot, or a random id if the system has none."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return uuid.uuid4().hex
