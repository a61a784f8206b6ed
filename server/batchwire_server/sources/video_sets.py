"""Many videos, indexed once."""

import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np

from batchwire_server.core.parallel import parallel_map
from batchwire_server.decoders.video.index import VideoIndex
from batchwire_server.decoders.video.indexing import index_video
from batchwire_server.errors import BadSample
from batchwire_server.state import Arrays, State
from batchwire_server.storage.file_table import Names
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored import ByteRange

log = logging.getLogger(__name__)

PlaceOf = Callable[[int], ByteRange]
"""Where a video lies, by its number. Raises BadSample. It must pickle."""

_unpacked = functools.lru_cache(16)(VideoIndex.unpacked)


def _indexed(place_of: PlaceOf, number: int) -> tuple[bytes, tuple[int, int, int, int]]:
    try:
        index = index_video(place_of(number))
    except BadSample as error:
        index = VideoIndex(fault=str(error))
    size = (index.width, index.height) if index.turns % 2 else (index.height, index.width)
    return index.packed(), (len(index), *size, len(index.entries))


class VideoSet:
    def __init__(
        self,
        place_of: PlaceOf,
        count: int,
        origin: Location,
        subject: Sequence[object],
        stamp: object,
        state: State,
    ) -> None:
        """`subject` says which videos these are, and `stamp` which version of them."""

        def compute() -> Arrays:
            index, what = functools.partial(_indexed, place_of), f"indexing {origin}"
            found = list(parallel_map(index, range(count), what, "videos", isolated=True))
            facts = np.array([each for _, each in found], np.int64).reshape(-1, 4)
            return {**Names(packed for packed, _ in found).to_arrays(), "facts": facts}

        arrays = state.remember("videos", subject, stamp, compute)
        self.place_of, self._origin = place_of, origin
        self._packed = Names.from_arrays(arrays)
        self.lengths = arrays["facts"][:, 0].copy()
        """In frames; 0 for one that cannot be read."""
        self.sizes = arrays["facts"][:, 1:3].copy()
        """The height and width of each, upright."""
        self._entries = arrays["facts"][:, 3].copy()

    def __len__(self) -> int:
        return len(self.lengths)

    def index(self, number: int) -> VideoIndex:
        return _unpacked(self._packed.raw(number))

    def first_fault(self, name_of: Callable[[int], str]) -> str:
        """The first video that cannot be read, and why; or ""."""
        bad = np.flatnonzero(self.lengths == 0)[:1].tolist()
        return f"{name_of(bad[0])}: {self.index(bad[0]).fault}" if bad else ""

    def report(self, name_of: Callable[[int], str]) -> None:
        if bad := np.count_nonzero(self.lengths == 0):
            log.warning(
                "%s: %s of %s videos cannot be read, and are bad samples. The first is %s",
                *(self._origin, f"{bad:,}", f"{len(self):,}", self.first_fault(name_of)),
            )
        if len(slow := np.flatnonzero((self.lengths > 0) & (self._entries == 0))):
            log.info(
                "%s: %s videos are decoded from their start for each clip, such as %s",
                *(self._origin, f"{len(slow):,}", name_of(int(slow[0]))),
            )
