"""Copies in the state folder, of files that cannot be read in place."""

import functools
import gzip
import zlib
from collections.abc import Callable, Sequence
from typing import IO

from batchwire_server.core.parallel import in_ranges, in_threads, parallel_map
from batchwire_server.core.progress import progress
from batchwire_server.errors import SetupError
from batchwire_server.state import State
from batchwire_server.storage import files, view
from batchwire_server.storage.locations import Location, resolved
from batchwire_server.storage.stored import ByteRange, StoredFile

_BLOCK_BYTES, _BLOCKS_AT_ONCE = 8 << 20, 8


def made_from(
    file: StoredFile, part: str, state: State, write: Callable[[IO[bytes]], None], doing: str
) -> StoredFile:
    """What `write` makes of a file, once. `part` tells it from other copies of the same file."""
    subject = [resolved(file.path), part]
    copy = state.file("copy", subject, file.stamp, f"{doing} {file.path}", write)
    with view.apart():  # it may have been made since the view was taken
        return files.stored(copy)._replace(origin=file.original, part=part)


def local(file: StoredFile, state: State) -> StoredFile:
    """The file itself, or a copy if it is in a bucket. For what must be mapped."""

    def fetch(target: IO[bytes]) -> None:
        blocks = [ByteRange(file, r.start, len(r)) for r in in_ranges(file.size, _BLOCK_BYTES)]
        with progress(f"fetching {file.path}", "bytes", file.size) as bar:
            for data in in_threads(ByteRange.read, blocks, _BLOCKS_AT_ONCE):
                bar.update(target.write(data))

    return made_from(file, "", state, fetch, "fetching") if file.is_remote else file


def local_files(paths: Sequence[Location], state: State) -> list[StoredFile]:
    return all_local([files.stored(path) for path in paths], state)


def all_local(stored: Sequence[StoredFile], state: State) -> list[StoredFile]:
    if not any(file.is_remote for file in stored):
        return list(stored)
    return list(in_threads(functools.partial(local, state=state), stored, 4))


def _is_gzipped(file: StoredFile) -> bool:
    return file.read(0, min(file.size, 3)) == b"\x1f\x8b\x08"


def _gunzipped(state: State, file: StoredFile) -> StoredFile:
    def unpack(target: IO[bytes]) -> None:
        try:
            with (
                file.open() as packed,
                gzip.open(packed) as plain,
                progress(f"unpacking {file.path}", "bytes") as bar,
            ):
                while block := plain.read(1 << 20):
                    bar.update(target.write(block))
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise SetupError(f"{file.path} is cut short or damaged: {error}") from None

    return made_from(file, "gunzipped", state, unpack, "unpacking")


def gunzipped(paths: Sequence[Location], state: State) -> list[StoredFile]:
    """Each file itself, or a plain copy if it is gzipped."""
    stored = [files.stored(path) for path in paths]

    def compute() -> list[bool]:
        return list(parallel_map(_is_gzipped, stored, f"indexing {paths[0].parent}", "files"))

    flags = state.remember_value("gzipped", paths, [file.stamp for file in stored], compute)
    packed = [file for file, is_gzipped in zip(stored, flags, strict=True) if is_gzipped]
    # zlib lets other threads run.
    copies = dict(
        zip(packed, in_threads(functools.partial(_gunzipped, state), packed, 8), strict=True)
    )
    return [copies.get(file, file) for file in stored]
