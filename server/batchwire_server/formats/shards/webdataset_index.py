"""Indexes a WebDataset tar file: where each member's bytes are, and which sample it belongs to."""

import contextlib
import itertools
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO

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


_Member = tuple[str, int, int]
"""A member's name, offset and size."""


def _has_checksum(header: bytes) -> bool:
    """Check a header's sum of bytes, in which the sum's own field counts as spaces.

    Adler-32 computes one more than such a sum quickly, modulo its prime.
    """
    blanked = zlib.adler32(header[156:], zlib.adler32(header[:148], 1 + 8 * ord(" ")))
    return blanked & 0xFFFF == (int(header[148:154], 8) + 1) % 65521 and header[154:156] == b"\0 "


def _plain_files(opened: IO[bytes], at: int) -> Iterator[_Member]:
    """Parse members of the usual kind from an offset on, several times faster than `tarfile`.

    That is a regular file with a short name, which may follow an extended header of its times.
    """
    seek, read = opened.seek, opened.read
    with contextlib.suppress(ValueError, IndexError):
        while True:
            seek(at)
            if (header := read(512))[156] == ord("x") and _has_checksum(header):
                size = int(header[124:135], 8)
                if not 0 < size <= 512 or not _ONLY_TIMES.fullmatch(read(512), 0, size):
                    return
                header, at = read(512), at + 1024
            if header[156] != 48 or header[345] or header[135] not in b" \0" or len(header) < 512:
                return
            if (size := int(header[124:135], 8)) < 0 or not _has_checksum(header):
                return
            yield header[:100].partition(b"\0")[0].decode(errors="surrogateescape"), at + 512, size
            at += (size + 1023) & -512


def _is_data(name: str) -> bool:
    if "/" not in name and not name.startswith((".", "__")):
        return True
    folder, _, base = name.rpartition("/")
    top = folder.partition("/")[0]
    is_hidden = base.startswith(".") or (top not in ("", ".") and is_litter(top))
    return not is_hidden and not _METADATA.match(name)


def _files_in(file: StoredFile, opened: IO[bytes]) -> Iterator[_Member]:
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
            for plain in () if archive.pax_headers else _plain_files(opened, archive.offset):
                name, offset, size = plain
                archive.offset = offset + ((size + 511) & -512)
                if _is_data(name):
                    places[name] = offset, size
                    yield plain
            member = archive.next()
        opened.seek(archive.offset)
        if len(last := opened.read(512)) < 512:
            raise BadSample(ByteRange(file, archive.offset, 512).fault())
        if any(last):  # `tarfile` mistakes a damaged header for the end of the archive.
            raise BadSample(f"the header at offset {archive.offset:,} is damaged")


def _merge_scattered(keys: list[str], groups: list[list[int]], fields: list[str]) -> list[int]:
    """Merge groups that have one name but are not adjacent, unless a field would occur twice.

    A group has the rows of its members, and `fields` has each row's field. This returns the numbers
    of the groups that are left.
    """
    latest: dict[str, list[int]] = {}
    left = []
    for number, (key, rows) in enumerate(zip(keys, groups, strict=True)):
        earlier = latest.get(key)
        if earlier and {fields[row] for row in earlier}.isdisjoint(fields[row] for row in rows):
            earlier += rows
        else:
            latest[key] = rows
            left.append(number)
    return left


def index_members(file: StoredFile, at_last_dot: bool) -> Arrays:
    """Scan a tar file, and return its index as arrays. Raises SetupError if the file is corrupt.

    - `text` and `ends` hold the samples' names, as `Names` stores them.
    - `endings` lists the distinct endings, such as `jpg`.
    - `members` has a row per member: the number of its ending, its offset and its size.
    - `firsts` has each sample's first row in `members`, and then the number of rows.
    - `nameless` holds one example of a member without an ending, if there is any.
    """
    keys, firsts, nameless, numbers = list[str](), list[int](), list[str](), list[int]()
    endings, latest = dict[str, int](), None
    try:
        with file.open() as opened:
            for name, offset, size in _files_in(file, opened):
                start = name.rfind("/") + 1
                if (dot := name.find(".", start)) < 0:
                    nameless.append(name)
                    continue
                if at_last_dot and (found := _LAST_ENDING.fullmatch(name, start)):
                    dot = found.end(1)
                if (key := name[:dot]) != latest:
                    keys.append(latest := key)
                    firsts.append(len(numbers) // 3)
                numbers += endings.setdefault(name[dot + 1 :], len(endings)), offset, size
    except (tarfile.TarError, BadSample, ValueError) as error:
        raise SetupError(
            f"{file.path}, after sample {len(keys):,}: not a whole tar file: {error}"
        ) from None
    members, texts = np.array(numbers, np.int64).reshape(-1, 3), np.array(list(endings), str)
    firsts.append(len(members))
    if len(set(keys)) < len(keys):
        groups = [list(range(*each)) for each in itertools.pairwise(firsts)]
        fields = [parse_ending(text).field for text in texts[members[:, 0]].tolist()]
        left = _merge_scattered(keys, groups, fields)
        keys, members = [keys[n] for n in left], members[[row for n in left for row in groups[n]]]
        firsts = [0, *itertools.accumulate(len(groups[n]) for n in left)]
        # The endings are numbered in the order in which the samples have them.
        order = list(dict.fromkeys(members[:, 0].tolist()))
        texts, members[:, 0] = texts[order], np.argsort(order)[members[:, 0]]
    return {
        **Names(keys).to_arrays(),
        "endings": texts,
        "members": members,
        "nameless": np.array(nameless[:1], str),
        "firsts": np.array(firsts, np.int64),
    }
