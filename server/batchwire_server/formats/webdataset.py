"""WebDataset shards: tar files in which neighbours with one stem make a sample."""

import functools
import logging
import tarfile
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from batchwire_server.core.arrays import Parts, fingerprint
from batchwire_server.core.limits import MAX_FILE_BYTES
from batchwire_server.core.parallel import parallel_map
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats.webdataset_members import (
    Ending,
    check_members,
    ending_named,
    surveys_of,
)
from batchwire_server.sources.features import FeatureSettings, FeatureSource
from batchwire_server.sources.shards import ContainerFormat
from batchwire_server.state import Arrays, State
from batchwire_server.storage.bulk import probes
from batchwire_server.storage.copies import gunzipped
from batchwire_server.storage.file_table import Names
from batchwire_server.storage.locations import Location, resolved
from batchwire_server.storage.stored import ByteRange, StoredFile
from batchwire_server.storage.view import is_litter

log = logging.getLogger(__name__)


def _index(file: StoredFile) -> Arrays:
    keys: list[str] = []
    endings: dict[str, int] = {}
    members: list[tuple[int, int, int]] = []
    firsts, nameless = [], []
    try:
        with file.open() as opened, tarfile.open(fileobj=opened, mode="r:") as archive:
            for member in archive:
                folder, slash, base = member.name.rpartition("/")
                stem, dot, ending = base.partition(".")
                top = folder.partition("/")[0]
                if member.isdir() or not stem or (is_litter(top) and top != "."):
                    continue
                if not dot:
                    nameless.append(member.name)
                    continue
                if not member.isreg() or member.issparse():
                    raise BadSample(f"{member.name} is a link or a special file")
                if keys[-1:] != [folder + slash + stem]:
                    keys.append(folder + slash + stem)
                    firsts.append(len(members))
                members.append(
                    (endings.setdefault(ending, len(endings)), member.offset_data, member.size)
                )
            opened.seek(archive.offset)
            if len(last := opened.read(512)) < 512:
                raise BadSample(ByteRange(file, archive.offset, 512).fault())
            if any(last):  # tarfile takes a damaged header for the end
                raise BadSample(f"the header at offset {archive.offset:,} is damaged")
    except (tarfile.TarError, BadSample, ValueError) as error:
        raise SetupError(
            f"{file.path}, after sample {len(keys):,}: not a whole tar file: {error}"
        ) from None
    return {
        **Names(keys).to_arrays(),
        "endings": np.array(list(endings), str),
        "members": np.array(members, np.int64).reshape(-1, 3),
        "nameless": np.array(nameless[:1], str),
        "firsts": np.array([*firsts, len(members)], np.int64),
    }


def _remembered(state: State, file: StoredFile) -> Arrays:
    return state.remember("members", [resolved(file.path)], file.stamp, lambda: _index(file))


def _inflate(data: bytes) -> bytes:
    inflater = zlib.decompressobj(31)
    try:
        content = inflater.decompress(data, MAX_FILE_BYTES)
    except zlib.error as error:
        raise BadSample(f"a .gz member is damaged: {error}") from None
    if not inflater.eof:
        raise BadSample("a .gz member is cut short, or unpacks to over 1 GiB")
    return content


class Shards(FeatureSource):
    def __init__(self, stored: Sequence[StoredFile], indexes: Sequence[Arrays]) -> None:
        self._files, self._indexes = stored, indexes
        self._endings: list[list[Ending]] = [
            list(map(ending_named, each["endings"].tolist())) for each in indexes
        ]
        self._parts = Parts([len(index["ends"]) for index in indexes])

    def __len__(self) -> int:
        return len(self._parts)

    def _members(self, index: int, names: Collection[str]) -> list[tuple[Ending, ByteRange]]:
        part, place = self._parts.find(index)
        start, end = self._indexes[part]["firsts"][place : place + 2].tolist()
        return [
            (self._endings[part][number], ByteRange(self._files[part], offset, size))
            for number, offset, size in self._indexes[part]["members"][start:end].tolist()
            if self._endings[part][number].field in names
        ]

    def ranges(self, index: int, names: Collection[str]) -> Sequence[ByteRange]:
        return [where for _, where in self._members(index, names)]

    def key(self, index: int) -> str:
        part, place = self._parts.find(index)
        return f"{self._files[part].name}/{Names.from_arrays(self._indexes[part])[place]}"

    def lasting_key(self, index: int) -> str:
        return self.key(index).partition("/")[2]

    def unpack(self, index: int, blobs: Sequence[bytes], names: Collection[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for ((name, ending, role), _), data in zip(self._members(index, names), blobs, strict=True):
            if name in values:
                raise BadSample(f"two of its members would both be {name!r}")
            values[name] = data = _inflate(data) if ending.endswith(".gz") else data
            if (name == "label" and role not in ("picture", "npy")) or ending.endswith("cls"):
                if not data.strip().removeprefix(b"-").isdigit() or len(data) > 18:
                    raise BadSample(f"expected an integer in its .{ending}, found {data[:20]!r}")
                values[name] = np.int64(int(data))
        return values


class WebDatasetFormat(ContainerFormat):
    name = "webdataset"
    endings = (".tar", ".tgz", ".tar.gz")

    def open_shards(self, paths: list[Location], settings: FeatureSettings, state: State) -> Shards:
        stored = gunzipped(paths, state)
        index = functools.partial(_remembered, state)
        indexes = list(parallel_map(index, stored, f"indexing {paths[0].parent}", "shards"))
        source, surveys = Shards(stored, indexes), surveys_of(indexes)
        check_members(paths, indexes, surveys, settings.fields)
        if examples := [
            (p, n) for p, each in zip(paths, indexes, strict=True) for n in each["nameless"]
        ]:
            path, name = examples[0]
            log.warning("%s: passed over members without an ending, such as %r", path, str(name))
        source.describe(stored, surveys, settings, state)
        layout = [fingerprint(each["text"], each["members"][:, 2]) for each in indexes]
        source.set_fingerprints(layout, probes(stored, state))
        return source
