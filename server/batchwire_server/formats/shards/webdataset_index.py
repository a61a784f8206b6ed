"""Indexes a WebDataset tar file: where each member's bytes are, and which sample it belongs to."""

import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats.shards.webdataset_members import parse_ending
from batchwire_server.state import Arrays
from batchwire_server.storage.file_table import Names
from batchwire_server.storage.listing_cache import is_litter
from batchwire_server.storage.stored_file import ByteRange, StoredFile

_METADATA = re.compile(r"__[^/]*__($|/)")  # The `webdataset` library skips these too.
_ONLY_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)+")
_LAST_ENDING = re.compile(r"(.+?)\.([^.]+(?:\.gz)?)", re.DOTALL)


class _Member(NamedTuple):
    ending: str
    offset: int
    size: int


Group = tuple[str, list[_Member]]
"""A sample's name and members."""


def _has_checksum(header: bytes) -> bool:
    """Check a header's sum of bytes, which Adler-32 computes quickly, modulo its prime."""
    stated = int(header[148:154], 8) - 8 * ord(" ") + sum(header[148:156])
    return (zlib.adler32(header) & 0xFFFF) == (stated + 1) % 65521


def _plain_file(opened: IO[bytes], at: int) -> tuple[str, int, int] | None:
    """Parse the usual kind of member, several times faster than `tarfile`. Return None for others.

    That is a regular file with a short name, which may follow an extended header of its times.
    """
    try:
        opened.seek(at)
        if (header := opened.read(512))[156:157] == b"x" and _has_checksum(header):
            size = int(header[124:135], 8)
            if not 0 < size <= 512 or not _ONLY_TIMES.fullmatch(opened.read(512), 0, size):
                return None
            header, at = opened.read(512), at + 1024
        if len(header) < 512 or header[156] != 48 or header[345] or header[135] not in b" \0":
            return None
        size = int(header[124:135], 8)
        name = header[:100].partition(b"\0")[0].decode(errors="surrogateescape")
        return (name, at + 512, size) if size >= 0 and _has_checksum(header) else None
    except ValueError:
        return None


def _is_data(name: str) -> bool:
    folder, _, base = name.rpartition("/")
    top = folder.partition("/")[0]
    is_hidden = base.startswith(".") or (top not in ("", ".") and is_litter(top))
    return not is_hidden and not (name.startswith("__") and _METADATA.match(name))


def _files_in(file: StoredFile, opened: IO[bytes]) -> Iterator[tuple[str, int, int]]:
    """Yield the name, offset and size of each data file in a tar archive."""
    places: dict[str, tuple[int, int]] = {}
    with tarfile.open(fileobj=opened, mode="r:", encoding="utf-8") as archive:
        member = archive.next()
        while member is not None:
            if not member.isdir() and _is_data(member.name):
                # A hard link has no data of its own, and refers to an earlier member's.
                if member.islnk() and member.linkname in places:
                    places[member.name] = places[member.linkname]
                elif member.isreg() and not member.issparse():
                    places[member.name] = member.offset_data, member.size
                elif "." in member.name.rpartition("/")[2]:
                    raise BadSample(f"{member.name} is a link or a special file")
                yield member.name, *places.get(member.name, (0, 0))
            while not archive.pax_headers and (plain := _plain_file(opened, archive.offset)):
                name, offset, size = plain
                archive.offset = offset + (size + 511) // 512 * 512
                if _is_data(name):
                    places[name] = offset, size
                    yield plain
            member = archive.next()
        opened.seek(archive.offset)
        if len(last := opened.read(512)) < 512:
            raise BadSample(ByteRange(file, archive.offset, 512).fault())
        if any(last):  # `tarfile` mistakes a damaged header for the end of the archive.
            raise BadSample(f"the header at offset {archive.offset:,} is damaged")


def _merge_scattered(groups: list[Group]) -> list[Group]:
    """Merge groups that have one name but are not adjacent, unless a field would occur twice."""
    latest: dict[str, list[_Member]] = {}
    joined = []
    for key, members in groups:
        if earlier := latest.get(key):
            fields = {parse_ending(each.ending).field for each in earlier}
            if fields.isdisjoint(parse_ending(each.ending).field for each in members):
                earlier += members
                continue
        latest[key] = members
        joined.append((key, members))
    return joined


def index_members(file: StoredFile, at_last_dot: bool) -> Arrays:
    """Scan a tar file, and return its index as arrays. Raises SetupError if the file is corrupt.

    - `text` and `ends` hold the samples' names, as `Names` stores them.
    - `endings` lists the distinct endings, such as `jpg`.
    - `members` has a row per member: the number of its ending, its offset and its size.
    - `firsts` has each sample's first row in `members`, and then the number of rows.
    - `nameless` holds one example of a member without an ending, if there is any.
    """
    groups: list[Group] = []
    nameless = []
    try:
        with file.open() as opened:
            for name, offset, size in _files_in(file, opened):
                folder, slash, base = name.rpartition("/")
                stem, dot, ending = base.partition(".")
                if not dot:
                    nameless.append(name)
                    continue
                if at_last_dot and (found := _LAST_ENDING.fullmatch(base)):
                    stem, ending = found.groups()
                if not groups or groups[-1][0] != folder + slash + stem:
                    groups.append((folder + slash + stem, []))
                groups[-1][1].append(_Member(ending, offset, size))
    except (tarfile.TarError, BadSample, ValueError) as error:
        raise SetupError(
            f"{file.path}, after sample {len(groups):,}: not a whole tar file: {error}"
        ) from None
    groups, endings = _merge_scattered(groups), dict[str, int]()
    rows = [
        (endings.setdefault(ending, len(endings)), offset, size)
        for _, members in groups
        for ending, offset, size in members
    ]
    return {
        **Names(key for key, _ in groups).to_arrays(),
        "endings": np.array(list(endings), str),
        "members": np.array(rows, np.int64).reshape(-1, 3),
        "nameless": np.array(nameless[:1], str),
        "firsts": np.cumsum([0, *(len(members) for _, members in groups)], dtype=np.int64),
    }
