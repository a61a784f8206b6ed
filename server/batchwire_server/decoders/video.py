"""Exact random access to the frames of a local video file."""

import contextlib
import zlib
from collections.abc import Iterator
from itertools import islice

import cv2
import numpy as np
from numpy.typing import NDArray

from batchwire_server.decoders.images import Pixels
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.storage.stored import StoredFile


@contextlib.contextmanager
def _opened(file: StoredFile) -> Iterator[cv2.VideoCapture]:
    # FFmpeg also takes playlists, which could name any other file or a URL.
    start = file.read(0, min(file.size, 12))
    if start[8:] != b"AVI " and start[4:8] != b"ftyp":
        raise BadSample(f"expected an AVI or MP4 video, but it starts with {start!r}")
    video = cv2.VideoCapture(file.address, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    try:
        yield video
    finally:
        video.release()


def _frames(video: cv2.VideoCapture) -> Iterator[Pixels]:
    while (result := video.read())[0]:
        yield np.asarray(result[1], np.uint8)


def frame_checksums(file: StoredFile) -> NDArray[np.uint32]:
    """Decode the whole video in order."""
    try:
        with _opened(file) as video:
            claimed = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
            checksums = [zlib.crc32(frame.data) for frame in _frames(video)]
        start = file.read(0, 8)
        is_cut = start.startswith(b"RIFF") and int.from_bytes(start[4:], "little") > file.size
        if not checksums or is_cut:
            raise BadSample(f"it is cut short or damaged: {len(checksums)} of {claimed} frames")
    except BadSample as error:
        raise SetupError(f"{file.path}: {error}") from None
    return np.array(checksums, np.uint32)


def read_frames(file: StoredFile, start: int, checksums: NDArray[np.uint32]) -> list[Pixels]:
    """RGB frames from `start` on. Seeking can land on the wrong one, which the checksums show."""
    for seek in (True, False):
        with _opened(file) as video:
            if seek:
                video.set(cv2.CAP_PROP_POS_FRAMES, start)
            first = 0 if seek else start
            frames = list(islice(_frames(video), first, first + len(checksums)))
        if [zlib.crc32(frame.data) for frame in frames] == checksums.tolist():
            return [np.asarray(cv2.cvtColor(each, cv2.COLOR_BGR2RGB), np.uint8) for each in frames]
    file.check()
    raise BadSample("the frames differ from those that were indexed; restart with --rebuild")
