"""Reading an LMDB store without its lock file, so that nothing is written."""

import functools
import threading

import lmdb

from batchwire_server.core import timers
from batchwire_server.core.parallel import run_isolated
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.state import Arrays, State
from batchwire_server.storage import copies, files
from batchwire_server.storage.file_table import Names
from batchwire_server.storage.locations import Location, resolved
from batchwire_server.storage.stored import StoredFile

_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")

# The binding refuses to open one store twice in a process.
_open: dict[str, tuple[StoredFile, lmdb.Environment]] = {}
_lock = threading.Lock()


@functools.lru_cache(256)
def _real_path(file: StoredFile) -> str:
    return file.storage.resolved(file.address)


def _environment(file: StoredFile) -> lmdb.Environment:
    path = _real_path(file)
    known, environment = _open.get(path, (None, None))
    if known is None or known.version != file.version or environment is None:
        if environment is not None:
            environment.close()
        environment = lmdb.open(path, subdir=False, readonly=True, lock=False, readahead=False)
        _open[path] = file, environment
    return environment


def _index(file: StoredFile) -> Arrays:
    if _MAGIC not in file.read(0, min(file.size, 32)):
        raise SetupError(f"{file.path}: expected LMDB's magic number {_MAGIC.hex()} at its start")
    try:
        environment = _environment(file)
        counts = environment.stat()
        size = (environment.info()["last_pgno"] + 1) * counts["psize"]
        if size > file.size:
            raise SetupError(f"{file.path} is cut short: {file.size:,} of {size:,} bytes")
        with environment.begin() as transaction:
            found = transaction.cursor().iternext(values=False)
            keys = [bytes(key) for key, _ in zip(found, range(file.size), strict=False)]
    except lmdb.Error as error:
        raise SetupError(f"{file.path} is damaged: {error}") from None
    if len(keys) != counts["entries"]:
        raise SetupError(f"{file.path} is damaged: {len(keys):,} of {counts['entries']:,} records")
    return Names(keys).to_arrays()


class LMDB:
    def __init__(self, folder: Location, state: State) -> None:
        file = copies.local(files.stored(folder / "data.mdb"), state)

        def compute() -> Arrays:
            return run_isolated(_index, file, f"indexing {folder}")

        self.files = [file]
        self.keys = Names.from_arrays(
            state.remember("lmdb", [resolved(file.path)], file.stamp, compute)
        )

    def file_of(self, index: int) -> StoredFile:
        return self.files[0]

    def value(self, index: int) -> bytes:
        file = self.files[0]
        file.check()
        try:
            with timers.reading(), _lock, _environment(file).begin() as transaction:
                value = transaction.get(self.keys.raw(index))
        except lmdb.Error as error:
            raise BadSample(f"{file.path} is damaged: {error}") from None
        if value is None:
            raise BadSample(f"{file.path} is damaged: it lists this key, but cannot find it")
        return bytes(value)
