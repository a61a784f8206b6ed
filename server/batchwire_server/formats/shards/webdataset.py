"""The `webdataset` format: tar shards in which the files that share a stem make one sample.

For example, the tar members `0001.jpg`, `0001.cls` and `0001.txt` are one sample with the fields
`image`, `label` and `text`. Other members become fields that are named after their extensions. Each
shard is indexed once, so that samples can be read in any order by byte range.

In the `webdataset_*` modules, a member is a file in a tar archive, and its ending is the part of
its name after the stem, such as `jpg` or `seg.png`.
"""

import functools
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from batchwire_server.errors import SetupError
from batchwire_server.formats.shards.side_tables import side_columns, side_keys
from batchwire_server.formats.shards.stated_counts import files_beside
from batchwire_server.formats.shards.stream_blocks import StreamBlocks
from batchwire_server.formats.shards.webdataset_index import index_members
from batchwire_server.formats.shards.webdataset_members import (
    check_members,
    recording_fields_to_merge,
    surveys_of,
)
from batchwire_server.formats.shards.webdataset_shards import Shards
from batchwire_server.formats.shards.webdataset_videos import video_members, with_clips
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.runtime.processes.parallel import parallel_map
from batchwire_server.sources.base import Source
from batchwire_server.sources.blocks.block_format import ContainerFormat
from batchwire_server.sources.blocks.block_reader import (
    Loaded,
    NeedsFullIndex,
)
from batchwire_server.sources.blocks.block_table import Block
from batchwire_server.sources.columns.scalars import Scalars
from batchwire_server.sources.containers.container_probe import Survey
from batchwire_server.sources.containers.container_settings import ContainerSettings
from batchwire_server.sources.video.video_clips import FRAMES
from batchwire_server.sources.video.video_sets import Group, VideoSet
from batchwire_server.state import Arrays, State
from batchwire_server.storage.bulk_reads import probes
from batchwire_server.storage.file_table import Names
from batchwire_server.storage.local_copies import decompressed, uncompressed
from batchwire_server.storage.locations import Location, resolved
from batchwire_server.storage.stored_file import StoredFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WebDatasetSettings(ContainerSettings):
    """The configuration keys of the `webdataset` format."""

    name_ends_at: Literal["first dot", "last dot"] = "first dot"
    """The dot in a member's name that separates the sample's name from the ending."""


class TarBlocks(StreamBlocks[Shards]):
    """Indexes tar shards, for a full index or as blocks. A block's detail is its side table."""

    index_bytes = 100

    @property
    def at_last_dot(self) -> bool:
        return getattr(self.settings, "name_ends_at", "") == "last dot"

    @property
    def counted_as(self) -> str:
        return f"{super().counted_as} {self.at_last_dot}"

    def uncompressed(self, file: StoredFile, state: State) -> StoredFile:
        return uncompressed(file, state)

    def index(self, file: StoredFile, state: State) -> tuple[Arrays, int]:
        subject, scan = [resolved(file.path), self.at_last_dot], index_members
        index = state.remember("members", subject, file.stamp, lambda: scan(file, self.at_last_dot))
        return index, len(index["ends"])

    def details(self, files: Sequence[StoredFile]) -> Sequence[Any]:
        return files_beside(files, ".parquet")

    def describe(self, loaded: Sequence[Loaded], state: State) -> Shards:
        stored, indexes = [each.file for each in loaded], [each.index for each in loaded]
        source, surveys = _surveyed(stored, indexes, self.settings)
        if video_members(surveys, len(source), self.settings.fields):
            raise NeedsFullIndex
        _describe(source, stored, surveys, self.settings, state)
        source.set_fingerprints()
        return source

    def joined(self, probed: Shards, loaded: Sequence[Loaded]) -> Shards:
        stored, indexes = [each.file for each in loaded], [each.index for each in loaded]
        paths = [file.path for file in stored]
        check_members(paths, indexes, surveys_of(indexes), self.settings.fields)
        return probed.over(stored, indexes)

    def side_columns(self, block: Block, names: Collection[str]) -> Mapping[str, Scalars]:
        return side_columns(block.detail, names) if block.detail else {}

    def check_side_table(self, loaded: Loaded, state: State) -> None:
        def agrees() -> bool:
            names = Names.from_arrays(loaded.index)
            return side_keys(table) in ([], names.between(0, len(names)))

        if table := loaded.block.detail:
            stamp = [table.stamp, loaded.block.file.stamp]
            if not state.remember_value("side keys", [table.subject], stamp, agrees):
                raise SetupError(
                    f"{table.path} does not list the samples of {loaded.block.file.name} in their "
                    'order, so `where` cannot use it. Hide such tables with ignore = ["*.parquet"].'
                )


def _surveyed(
    stored: Sequence[StoredFile], indexes: Sequence[Arrays], settings: ContainerSettings
) -> tuple[Shards, dict[str, Survey]]:
    """Return the source of these shards, which has no fields yet, and what the indexes say."""
    paths, surveys = [file.path for file in stored], surveys_of(indexes)
    check_members(paths, indexes, surveys, settings.fields)
    if examples := [
        (p, n) for p, each in zip(paths, indexes, strict=True) for n in each["nameless"]
    ]:
        path, name = examples[0]
        log.warning("%s: passed over members without an ending, such as %r", path, str(name))
    return Shards(stored, indexes), surveys


def _describe(
    source: Shards,
    stored: Sequence[StoredFile],
    surveys: dict[str, Survey],
    settings: ContainerSettings,
    state: State,
    videos: Collection[str] = (),
) -> None:
    """Infer the source's fields. `videos` are the members that become clips instead."""
    if recordings := recording_fields_to_merge(surveys, len(source), settings.fields):
        source.join_fields(surveys, recordings, "audio")
    source.add_parts(surveys, settings.fields)
    surveys = {n: s for n, s in surveys.items() if n not in videos or n in settings.fields}
    source.describe(stored, surveys, settings, state, besides=FRAMES if videos else "")


class WebDatasetFormat(ContainerFormat):
    """The format of WebDataset tar shards, which may be compressed."""

    name = "webdataset"
    endings = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
    settings = WebDatasetSettings

    def block_reader(self, settings: ContainerSettings) -> TarBlocks:
        return TarBlocks(settings)

    def open_shards(
        self, paths: list[Location], settings: ContainerSettings, state: State
    ) -> Source:
        stored, reader = decompressed(paths, state), TarBlocks(settings)
        index, what = functools.partial(reader.index, state=state), f"indexing {paths[0].parent}"
        indexes = [each for each, _ in parallel_map(index, stored, what, "shards")]
        source, surveys = _surveyed(stored, indexes, settings)
        videos, fault = None, ""
        if members := video_members(surveys, len(source), settings.fields):
            place_of = functools.partial(source.only_member, members)
            ends = itertools.accumulate((len(each["ends"]) for each in indexes), initial=0)
            groups = [
                Group(range(*span), [file.subject, reader.at_last_dot, members], file.stamp)
                for file, span in zip(stored, itertools.pairwise(ends), strict=True)
            ]
            videos = VideoSet(place_of, groups, paths[0].parent, state)
            if not videos.lengths.any():  # The files may hold only sound.
                fault = videos.first_fault(source.key)
                videos = None
        _describe(source, stored, surveys, settings, state, members if videos else ())
        if fault and not source.encoded_recordings:
            log.warning("%s: no video can be read, so they stay bytes: %s", paths[0].parent, fault)
        layout = [fingerprint(each["text"], each["members"][:, 2]) for each in indexes]
        source.set_fingerprints(layout, probes(stored, state))
        return with_clips(source, videos) if videos else source
