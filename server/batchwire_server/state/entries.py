"""How the entries in the state folder's `cache/` are named, measured and listed.

An entry is the set of files whose names are the same up to the second dot:

    KIND.SUBJECT.npz                          arrays, from `State.remember`
    KIND.SUBJECT-STAMP.json, .CHECKSUM.bin    a derived file's record, and the file itself
    kept.SUBJECT.index, .data                 a blob cache

A further suffix `.part` marks a pending file, which is being written by the process that holds its
lock.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchwire_server.state.locks import abandoned

FORMAT_VERSION = 3
BLOCK_BYTES = 4096
BLOB_CACHE_KIND = "kept"
"""The kind of entry that is a blob cache."""

_NAME_BYTES = 256  # An allowance for the space that a file's name takes in its directory.
_ENTRY = re.compile(r"([^.]+\.[0-9a-f]{24}(?:-[0-9a-f]{24})?)\..+")


def digest(value: Any) -> str:
    """Return a hash of a JSON value as 24 hex digits. It changes with `FORMAT_VERSION`."""
    text = json.dumps([FORMAT_VERSION, value], default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def entry_name(kind: str, *identifiers: Any) -> str:
    """Return the name of an entry, without a file extension.

    The identifiers are the subject, followed by the stamp if several versions of the entry may be
    in use at once.
    """
    return f"{re.sub('[^a-z0-9]', '_', kind)}.{'-'.join(map(digest, identifiers))}"


def whole_blocks(size: int) -> int:
    """Round a size in bytes up to a multiple of the disk block size."""
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def cost(status: os.stat_result) -> int:
    """Return how many bytes of the budget a file uses.

    Holes in a sparse file count too, because a writer reserves space by extending its file.
    """
    taken = max(status.st_blocks * 512, whole_blocks(status.st_size))
    return taken + _NAME_BYTES if taken else 0


def mark_used(cache: Path, name: str) -> None:
    """Record that an entry was used just now, by updating a modification time.

    A derived file's record is touched, and not the file itself, whose readers would take a new time
    for a change.
    """
    suffix = (
        ".index" if name.startswith(f"{BLOB_CACHE_KIND}.") else ".json" if "-" in name else ".npz"
    )
    with contextlib.suppress(OSError):
        os.utime(cache / f"{name}{suffix}")


@dataclass
class Entry:
    """The files of one entry, and the bytes of the budget that they use together."""

    name: str
    paths: list[Path] = field(default_factory=list)
    size: int = 0
    last_used: float = 0
    created: float = 0
    """When a derived file was created, as a Unix time. It is 0 for other kinds of entry."""

    @property
    def subject(self) -> str:
        """The name without its stamp, which is the same for all versions of the entry."""
        return self.name.partition("-")[0]

    @property
    def is_blob_cache(self) -> bool:
        """True if the entry is a blob cache."""
        return self.name.startswith(f"{BLOB_CACHE_KIND}.")

    def remove(self) -> None:
        """Delete the entry's files."""
        for path in self.paths:
            with contextlib.suppress(FileNotFoundError):
                # Truncating frees the space even if an idle worker still has the file open.
                if self.is_blob_cache:
                    os.truncate(path, 0)
                path.unlink()


def files_of(cache: Path, names: Collection[str]) -> list[tuple[str, Path]]:
    """Return the finished files of these entries, each after its entry's name."""
    matches = filter(None, map(_ENTRY.fullmatch, os.listdir(cache)))
    return [(m[1], cache / m[0]) for m in matches if m[1] in names and not m[0].endswith(".part")]


def sweep(cache: Path) -> tuple[list[Entry], int]:
    """Return the entries, least recently used first, and the total size of `cache/` in bytes.

    This also deletes pending files whose writer has died. The caller must hold the folder's lock.
    """
    entries: dict[str, Entry] = {}
    cache.mkdir(0o700, exist_ok=True)
    total = cost(cache.stat())
    for path in cache.iterdir():
        with contextlib.suppress(FileNotFoundError):
            match = _ENTRY.fullmatch(path.name)
            if not match:  # Other files, such as the demo's images, are counted but never removed.
                total += sum(cost(each.lstat()) for each in _tree(path))
            elif path.suffix == ".part":
                with abandoned(path) as is_abandoned:
                    if is_abandoned:
                        path.unlink()
                    else:
                        total += cost(path.lstat())
            else:
                status = path.lstat()
                entry = entries.setdefault(match[1], Entry(match[1]))
                entry.paths.append(path)
                entry.size += cost(status)
                entry.last_used = max(entry.last_used, status.st_mtime)
                if path.suffix == ".bin":
                    entry.created = max(entry.created, status.st_ctime)
                total += cost(status)
    return sorted(entries.values(), key=lambda entry: entry.last_used), total


def _tree(path: Path) -> Iterator[Path]:
    yield path
    if not path.is_symlink():
        for folder, folders, files in os.walk(path):
            yield from (Path(folder, name) for name in (*folders, *files))
