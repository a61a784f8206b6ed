"""Reading a recording's header, or some of its samples, and not the rest of the file."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
import soundfile
from numpy.typing import NDArray

from batchwire_server.decoders import mp3
from batchwire_server.decoders.audio import check_length, is_mp3, unreadable
from batchwire_server.errors import BadSample


class Blocks:
    """A file for libsndfile, read in blocks. libsndfile would swallow a fault, so that is kept."""

    def __init__(self, read: mp3.Read, size: int, block_bytes: int) -> None:
        self._read, self.size, self._block_bytes, self._at = read, size, block_bytes, 0
        self._blocks: dict[int, bytes] = {}
        self.fault: OSError | BadSample | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, self.size)[whence] + offset)
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, size: int) -> bytes:
        try:
            data = self.read_at(self._at, size)
        except (OSError, BadSample) as error:
            self.fault, data = error, b""
        self._at += len(data)
        return data

    def read_at(self, offset: int, size: int) -> bytes:
        stop, step, pieces = min(offset + size, self.size), self._block_bytes, []
        for start in range(offset - offset % step, stop, step):
            if start not in self._blocks:
                self._blocks[start] = self._read(start, min(step, self.size - start))
            pieces.append(self._blocks[start][max(0, offset - start) : stop - start])
        return b"".join(pieces)

    def whole(self) -> bytes:
        return self._read(0, self.size)


@contextlib.contextmanager
def _opened(file: Blocks) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(file, "r") as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise file.fault or unreadable(error) from None
    if file.fault:
        raise file.fault


def read_header(file: Blocks) -> tuple[int, int, bool]:
    """The length, the sample rate, and whether it is an MP3 file."""
    with _opened(file) as sound:
        length, rate, has_frames = sound.frames, sound.samplerate, is_mp3(sound)
    if has_frames and not mp3.states_length(file.read_at):
        length = mp3.scan(file.whole()).length
    return length, rate, has_frames


def decode_segment(file: Blocks, start: int, length: int) -> NDArray[np.float32]:
    """(samples, channels)."""
    with _opened(file) as sound:
        check_length(length * sound.channels)
        sound.seek(start)
        audio: NDArray[np.float32] = sound.read(length, dtype="float32", always_2d=True)
    if len(audio) < length:
        raise BadSample(f"cut short: {len(audio):,} of {length:,} samples")
    return audio
