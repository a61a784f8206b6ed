"""The state folder: what is slow to work out, kept between runs.

Every entry is checked when it is loaded, and is built again if it is stale or damaged.
"""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchwire_server.errors import SetupError
from batchwire_server.state.kept import KeptBytes

__all__ = ["Arrays", "KeptBytes", "State", "default_folder", "written_atomically"]

Arrays = dict[str, NDArray[Any]]

Value = TypeVar("Value")

FORMAT_VERSION = 2
_STAMP = "_stamp"

log = logging.getLogger(__name__)


def default_folder() -> Path:
    if folder := os.environ.get("BATCHWIRE_STATE"):
        return Path(folder)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "batchwire")


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[IO[bytes]]:
    """A file for its owner alone, which appears whole or not at all."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".part-", delete=False) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
        except BaseException:
            os.unlink(file.name)
            raise


def stamp_of(*paths: Path) -> list[tuple[int, int, int]]:
    """Changes when a file is rewritten, even to the same size and modification time."""
    return [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(os.stat, paths)]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, value], default=str).encode()).hexdigest()


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


class State:
    def __init__(self, folder: Path, rebuild: bool = False) -> None:
        self.folder = folder
        self._rebuild = rebuild
        self._fresh: set[Path] = set()

    def remember(
        self, kind: str, subject: Sequence[Any], stamp: Any, compute: Callable[[], Arrays]
    ) -> Arrays:
        """What `compute` gives. `subject` says what it is about, and `stamp` which version."""
        path = self._path(kind, subject, ".npz")
        arrays = self._load(path, stamp)
        if arrays is None:
            arrays = compute()
            self._save(path, stamp, arrays)
        return arrays

    def remember_value(
        self, kind: str, subject: Sequence[Any], stamp: Any, compute: Callable[[], Value]
    ) -> Value:
        """`remember` for a value that JSON keeps as it is: no tuples, and only strings as keys."""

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
        """A file that `write` makes once, and that never changes.

        `what` is for logs and errors, such as "unpacking /data/x.gz". Errors of `write`'s own pass
        through, while a fault of the state folder is a SetupError.
        """
        path, record = (self._path(kind, [subject, stamp], suffix) for suffix in (".bin", ".npz"))
        known = self._load(record, stamp)
        if known is None or not path.exists() or _checksum(path) != known["checksum"]:
            log.info("%s into %s", what, self.folder)
            with contextlib.ExitStack() as stack:
                with self._blamed(what):
                    file = stack.enter_context(written_atomically(path))
                write(file)
                with self._blamed(what):
                    stack.close()
            self._save(record, stamp, {"checksum": np.array(_checksum(path))})
        return path

    def unpacked(self, packed: Path, part: str, write: Callable[[IO[bytes]], None]) -> Path:
        """A copy with random access of a file that has none."""
        subject = [packed.resolve(), part]
        return self.file("unpacked", subject, stamp_of(packed), f"unpacking {packed}", write)

    def kept(self, name: str) -> KeptBytes:
        """The store of bytes fetched from `name`, the place of a dataset."""
        return KeptBytes(self._path("kept", [name], ""))

    @contextlib.contextmanager
    def _blamed(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"{what}: cannot write to {self.folder} as user id {os.getuid()}: "
                f"{error.strerror or error}. Choose another folder with --state."
            ) from None

    def _path(self, kind: str, subject: Sequence[Any], suffix: str) -> Path:
        return self.folder / "cache" / f"{kind}-{_digest(subject)[:24]}{suffix}"

    def _load(self, path: Path, stamp: Any) -> Arrays | None:
        if not path.exists() or (self._rebuild and path not in self._fresh):
            return None
        try:
            with open(path, "rb") as file, np.load(file) as archive:  # each member has a CRC
                arrays = dict(archive)
            return arrays if arrays.pop(_STAMP) == _digest([stamp, sorted(arrays)]) else None
        except Exception as error:  # zipfile and NumPy raise many kinds on a damaged file
            log.warning("%s is damaged and will be rebuilt: %r", path, error)
            return None

    def _save(self, path: Path, stamp: Any, arrays: Arrays) -> None:
        members: dict[str, Any] = {**arrays, _STAMP: _digest([stamp, sorted(arrays)])}
        try:
            with written_atomically(path) as file:
                np.savez(file, **members)
            self._fresh.add(path)
        except OSError as error:
            log.warning("cannot keep %s for the next start: %s", path, error.strerror)
