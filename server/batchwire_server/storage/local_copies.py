"""Derived files for data that cannot be read in place, because it is compressed or remote.

Such a file is unpacked or downloaded once into the state folder. The `StoredFile` that is returned
reads the derived file, but keeps the original's path for messages.
"""

import bz2
import functools
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from batchwire_server.errors import SetupError
from batchwire_server.runtime.processes.parallel import in_ranges, in_threads, parallel_map
from batchwire_server.runtime.progress_bar import progress
from batchwire_server.state import State
from batchwire_server.state.derived_files import MODIFIED
from batchwire_server.storage import files
from batchwire_server.storage.base import FileChanged, FileTouched
from batchwire_server.storage.local_files import DERIVED
from batchwire_server.storage.locations import Location, resolved
from batchwire_server.storage.stored_file import ByteRange, StoredFile

COPY_KIND = "copy"
"""The kind of entry in the state folder that `derived_from` makes."""

_BLOCK_BYTES, _BLOCKS_AT_ONCE = 8 << 20, 8


def derived_file(
    kind: str,
    subject: Sequence[Any],
    stamp: Any,
    what: str,
    write: Callable[[IO[bytes]], None],
    state: State,
) -> StoredFile:
    """Call `State.file`, and return the derived file as a `StoredFile`."""
    path = state.file(kind, subject, stamp, what, write)
    # Expect the time of a valid file, as this one may have been touched since it was verified.
    return StoredFile(
        DERIVED, str(path), DERIVED.version_of(path.stat())._replace(modified=MODIFIED)
    )


def derived_from(
    file: StoredFile, part: str, state: State, write: Callable[[IO[bytes]], None], doing: str
) -> StoredFile:
    """Return the file that `write` derives from `file`, which is written once for each version.

    `part` distinguishes it from other files derived from the same file. `doing` is a verb for the
    log, such as "unpacking".
    """
    subject = [resolved(file.path), part]
    copy = derived_file(COPY_KIND, subject, file.stamp, f"{doing} {file.path}", write, state)
    return copy._replace(origin=file.original, part=part)


def local(file: StoredFile, state: State) -> StoredFile:
    """Return a file that can be memory-mapped: the file itself, or a download if it is remote."""

    def fetch(target: IO[bytes]) -> None:
        blocks = [ByteRange(file, r.start, len(r)) for r in in_ranges(file.size, _BLOCK_BYTES)]
        with progress(f"fetching {file.path}", "bytes", file.size) as bar:
            for data in in_threads(ByteRange.read, blocks, _BLOCKS_AT_ONCE):
                bar.update(target.write(data))

    return derived_from(file, "", state, fetch, "fetching") if file.is_remote else file


def local_files(paths: Sequence[Location], state: State) -> list[StoredFile]:
    """Look up the paths, and return their files as `all_local` does."""
    return all_local([files.stored(path) for path in paths], state)


def all_local(stored: Sequence[StoredFile], state: State) -> list[StoredFile]:
    """Return the `local` form of each file. Several downloads run at once."""
    if not any(file.is_remote for file in stored):
        return list(stored)
    return list(in_threads(functools.partial(local, state=state), stored, 4))


_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zlib": rb"\x78[\x01\x9c\xda\x5e]",
}
_OPENERS: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_START_BYTES, _UNPACKED_AT_ONCE = 12, 1 << 20


def _compression(is_plain: Callable[[bytes], bool] | None, file: StoredFile) -> str:
    """Return the name of a file's compression, judged by its first bytes, or "" if it has none."""
    start = file.read(0, min(file.size, _START_BYTES))
    if is_plain and is_plain(start):
        return ""
    found = next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, start)), "")
    return "" if found == "zlib" and not is_plain else found


def _blocks(packed: IO[bytes], compression: str) -> Iterator[bytes]:
    if compression in _OPENERS:
        with _OPENERS[compression](packed) as plain:
            yield from iter(lambda: plain.read(_UNPACKED_AT_ONCE), b"")
        return
    inflater = zlib.decompressobj()
    while not inflater.eof:
        data = inflater.unconsumed_tail or packed.read(_UNPACKED_AT_ONCE)
        block = inflater.decompress(data, _UNPACKED_AT_ONCE)
        if not data and not block and not inflater.eof:
            raise EOFError("the compressed stream has no end")
        yield block
    if inflater.unused_data or packed.read(1):
        raise EOFError("there are extra bytes after the end of the compressed stream")


def _decompressed(state: State, compressed: tuple[StoredFile, str]) -> StoredFile:
    file, compression = compressed

    def unpack(target: IO[bytes]) -> None:
        try:
            with file.open() as packed, progress(f"unpacking {file.path}", "bytes") as bar:
                for block in _blocks(packed, compression):
                    bar.update(target.write(block))
        except (OSError, zlib.error, lzma.LZMAError, EOFError) as error:
            if getattr(error, "errno", None) or isinstance(error, FileChanged | FileTouched):
                raise
            raise SetupError(f"{file.path} is cut short or damaged: {error}") from None

    return derived_from(file, "decompressed", state, unpack, "unpacking")


def uncompressed(
    file: StoredFile, state: State, is_plain: Callable[[bytes], bool] | None = None
) -> StoredFile:
    """Like `decompressed`, for one file. A remote file is decompressed as it arrives."""
    look = functools.partial(_compression, is_plain, file)
    compression = state.remember_value("compression", [file.subject], file.stamp, look)
    return _decompressed(state, (file, compression)) if compression else file


def decompressed(
    paths: Sequence[Location], state: State, is_plain: Callable[[bytes], bool] | None = None
) -> list[StoredFile]:
    """Return the file at each path, or a decompressed copy of it if it is compressed.

    `is_plain` recognises an uncompressed file of the format by its first 12 bytes. Without it, zlib
    compression is not detected, because zlib's signature too easily occurs by chance.
    """
    stored = [files.stored(path) for path in paths]

    def compute() -> list[str]:
        look = functools.partial(_compression, is_plain)
        return list(parallel_map(look, stored, f"indexing {paths[0].parent}", "files"))

    kinds = state.remember_value("compression", paths, [file.stamp for file in stored], compute)
    packed = [(file, kind) for file, kind in zip(stored, kinds, strict=True) if kind]
    # Threads are enough, because the decompression libraries release the GIL.
    unpacked = in_threads(functools.partial(_decompressed, state), packed, 8)
    copies = {file: copy for (file, _), copy in zip(packed, unpacked, strict=True)}
    return [copies.get(file, file) for file in stored]
