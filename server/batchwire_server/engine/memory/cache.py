"""The sample cache, seen from the server: which pipelines have a file, and how large each may get.

Shuffled epochs defeat LRU, so a full cache keeps what it has. Only a file that no stream uses is
given up, and only when another needs the room.
"""

import contextlib
import fcntl
import logging
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from batchwire_server.engine.memory.cache_file import (
    Header,
    Place,
    empty_size,
    locked,
    read_header,
    write_header,
)
from batchwire_server.engine.memory.mappings import anonymous_file, give_back
from batchwire_server.errors import SetupError

_GRACE_SECONDS = 2  # for a trainer that is reconnecting
_MOST_IDLE_FILES = 64
_SUFFIX = ".samples-v1"

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Section:
    place: Place
    descriptor: int
    header: Header
    users: int = 0
    idle_since: float = 0


class Tier:
    """In memory, or in `folder`."""

    def __init__(self, budget: int, folder: Path | None = None) -> None:
        self.budget, self._folder = budget, folder
        self._sections: dict[str, _Section] = {}
        self._made = 0
        if folder is not None:
            try:
                self._adopt(folder)
            except BlockingIOError:
                raise SetupError(f"another server is using the disk cache {folder}") from None
            except OSError as error:
                raise SetupError(
                    f"cannot cache in {folder} as user id {os.getuid()}: {error.strerror}"
                ) from None

    @property
    def used(self) -> int:
        return sum(section.header.end for section in self._sections.values())

    def acquire(self, key: str, samples: int) -> Place | None:
        if key not in self._sections:
            self._make_room(empty_size(samples))
            if self.used + empty_size(samples) > self.budget:
                return None
            try:
                self._sections[key] = self._create(key, samples)
            except OSError as error:
                log.warning("cannot cache samples: %s", error)
                return None
        elif self._sections[key].header.end < empty_size(samples):  # cut short on the disk
            self._remove(self._sections[key])
            return self.acquire(key, samples)
        self._sections[key].users += 1
        self.tick()
        return self._sections[key].place

    def release(self, key: str) -> None:
        self._sections[key].users -= 1
        self._sections[key].idle_since = time.monotonic()

    def tick(self) -> None:
        """Share the free room among the files in use."""
        with contextlib.ExitStack() as locks, contextlib.suppress(OSError):
            open_ones = [
                s for s in self._sections.values() if s.users or s.header.quota > s.header.end
            ]
            ours = [each for each in open_ones if locks.enter_context(locked(each.descriptor))]
            for section in ours:
                section.header = read_header(section.descriptor)
            promised = sum(
                max(0, s.header.quota - s.header.end) for s in open_ones if s not in ours
            )
            share = max(0, self.budget - self.used - promised) // max(
                1, sum(bool(s.users) for s in ours)
            )
            for section in ours:
                end, quota, is_full = section.header
                new_quota = end + share * bool(section.users)
                section.header = Header(end, new_quota, is_full and new_quota <= quota)
                write_header(section.descriptor, section.header)
        if any(section.users and section.header.is_full for section in self._sections.values()):
            self._make_room(self.budget - self.used + 1)

    def _make_room(self, size: int) -> None:
        unused = [s for s in self._sections.values() if not s.users]
        for number, section in enumerate(sorted(unused, key=lambda s: s.idle_since)):
            is_short = self.used + size > self.budget or len(unused) - number > _MOST_IDLE_FILES
            if is_short and time.monotonic() - section.idle_since > _GRACE_SECONDS:
                self._remove(section)

    def _create(self, key: str, samples: int) -> _Section:
        if self._folder is not None:
            path = str(self._folder / f"{key}{_SUFFIX}")
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        elif sys.platform == "linux":
            descriptor = anonymous_file("cache")
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:
            descriptor, path = tempfile.mkstemp(_SUFFIX)
        header = Header(empty_size(samples), 0, 0)
        try:
            os.ftruncate(descriptor, header.end if self._folder else self.budget)
            write_header(descriptor, header)
        except OSError:
            os.close(descriptor)
            raise
        self._made += 1  # workers must not take it for an earlier file with the same key
        place = Place(f"{key}.{self._made}", path, os.fstat(descriptor).st_ino, bool(self._folder))
        return _Section(place, descriptor, header)

    def _remove(self, section: _Section) -> None:
        del self._sections[section.place.key.partition(".")[0]]
        with contextlib.suppress(OSError):
            if not section.place.path.startswith("/proc/"):
                os.unlink(section.place.path)
            # Workers may still have it open, so its space is taken back here.
            if self._folder is not None:
                os.ftruncate(section.descriptor, 0)
            else:
                with mmap.mmap(section.descriptor, 0) as memory:
                    give_back(memory, 0, len(memory))
        os.close(section.descriptor)

    def _adopt(self, folder: Path) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        fcntl.flock(
            os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
        for path in sorted(folder.glob(f"*{_SUFFIX}"), key=os.path.getmtime):
            descriptor = os.open(path, os.O_RDWR)
            status = os.fstat(descriptor)
            # The file's size is the truth: its header may be older, after a power cut.
            header = Header(status.st_size, status.st_size, 0)
            place = Place(path.stem, str(path), status.st_ino, True)
            self._sections[path.stem] = _Section(place, descriptor, header, idle_since=-1e9)
            with contextlib.suppress(OSError):
                write_header(descriptor, header)
        self._make_room(0)


class Tiers(NamedTuple):
    """One that is turned off has a budget of 0."""

    memory: Tier
    disk: Tier

    @contextlib.contextmanager
    def lease(self, key: str, samples: int, may_last: bool) -> Iterator[tuple[Place, ...]]:
        usable = [tier for tier in (self if may_last else self[:1]) if samples and tier.budget]
        held = [(tier, place) for tier in usable if (place := tier.acquire(key, samples))]
        try:
            yield tuple(place for _, place in held)
        finally:
            for tier, _ in held:
                tier.release(key)
