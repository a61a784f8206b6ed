"""Reading a recording's header, or some of its samples, and not the rest of the file."""

import contextlib
from collections.abc import Iterator

import numpy as np
import soundfile
from numpy.typing import NDArray

from batchwire_server.decoders import mp3
from batchwire_server.decoders.audio import check_length, is_mp3, unreadable
from batchwire_server.decoders.blocks import Blocks
from batchwire_server.errors import BadSample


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
