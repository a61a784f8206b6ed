"""Decoding a whole recording. Of one that is cut short, libsndfile gives the part that is there,
whose transcript would then be wrong. So each container's own claim is checked first."""

import io
import re
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import soundfile
from numpy.typing import NDArray

from batchwire_server.core.limits import MAX_AUDIO_SAMPLES
from batchwire_server.decoders import mp3
from batchwire_server.errors import BadSample

_UNKNOWN_SIZE = 0x7F000000  # a recorder that writes to a pipe leaves a size near the largest
_OGG_LAST_PAGE = 4
_SIGNATURE = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|NIST_1A"
    rb"|FORM....AIF[FC]",
    re.DOTALL,
)


def _check_size(claimed: int, there: int) -> None:
    if there < claimed:
        raise BadSample(f"the recording is cut short: {there:,} of {claimed:,} bytes")


def _chunks(data: bytes, order: Literal["little", "big"]) -> Iterator[tuple[bytes, int, int]]:
    """Each one's name, where its content starts, and the size that it claims."""
    at = 12
    while at + 8 <= len(data):
        size = int.from_bytes(data[at + 4 : at + 8], order)
        yield data[at : at + 4], at + 8, size
        at += 8 + size + size % 2


def _check_chunks(data: bytes, frames: int) -> None:
    """WAV, RF64 and AIFF."""
    long_size = None
    for name, at, size in _chunks(data, "big" if data[:4] in (b"RIFX", b"FORM") else "little"):
        if name == b"ds64":
            long_size = int.from_bytes(data[at + 8 : at + 16], "little")
        elif name in (b"data", b"SSND"):
            if long_size is not None:
                _check_size(long_size, len(data) - at)
            elif size < _UNKNOWN_SIZE:
                _check_size(size, len(data) - at)
            return


def _check_w64(data: bytes, frames: int) -> None:
    if (size := int.from_bytes(data[16:24], "little")) < _UNKNOWN_SIZE:
        _check_size(size, len(data))


def _check_au(data: bytes, frames: int) -> None:
    order: Literal["little", "big"] = "big" if data.startswith(b".snd") else "little"
    start, size = (int.from_bytes(data[at : at + 4], order) for at in (4, 8))
    if size < _UNKNOWN_SIZE:
        _check_size(size, len(data) - start)


def _check_nist(data: bytes, frames: int) -> None:
    claim = re.search(rb"\nsample_count -i (\d{1,18})", data[:4096].partition(b"end_head")[0])
    if claim and frames < int(claim[1]):
        raise BadSample(f"the recording is cut short: {frames:,} of {int(claim[1]):,} samples")


def _check_ogg(data: bytes, frames: int) -> None:
    at, flags = 0, 0
    while data.startswith(b"OggS", at) and at + 27 <= len(data):
        flags, segments = data[at + 5], data[at + 26]
        at += 27 + segments + sum(data[at + 27 : at + 27 + segments])
    if at > len(data) or not flags & _OGG_LAST_PAGE:
        raise BadSample("the recording is cut short: its last page is missing")


def _leave_to_decoder(data: bytes, frames: int) -> None:
    """It reports the length that the header claims, and then fails or gives less."""


_CHECKS: dict[str, Callable[[bytes, int], None]] = {
    **dict.fromkeys(("WAV", "WAVEX", "RF64", "AIFF"), _check_chunks),
    **dict.fromkeys(("FLAC", "MP3"), _leave_to_decoder),
    "W64": _check_w64,
    "AU": _check_au,
    "NIST": _check_nist,
    "OGG": _check_ogg,
}


def is_recording(start: bytes) -> bool:
    """By the first bytes of a file."""
    return bool(_SIGNATURE.match(start))


def is_mp3(sound: soundfile.SoundFile) -> bool:
    return (sound.format, sound.subtype) == ("MP3", "MPEG_LAYER_III")


def unreadable(error: soundfile.LibsndfileError) -> BadSample:
    return BadSample(f"not a whole WAV, FLAC, MP3 or Ogg file: {error.error_string}")


def check_length(samples: int) -> None:
    if not 0 < samples <= MAX_AUDIO_SAMPLES:
        raise BadSample(f"{samples:,} samples; the limit is {MAX_AUDIO_SAMPLES:,}")


def check_rate(found: int, expected: int) -> None:
    if found != expected:
        raise BadSample(
            f"expected {expected} samples a second, found {found}; remove the key sample_rate, "
            "and use T.Resample"
        )


def mono(audio: NDArray[np.float32]) -> NDArray[np.float32]:
    """The mean of the channels. It may use the memory of `audio`."""
    if audio.shape[1] > 1:
        return np.asarray(audio.mean(axis=1))
    audio += np.float32(0)  # which turns -0 into 0, as a mean does
    return audio[:, 0]


def decode_with_rate(data: bytes) -> tuple[NDArray[np.float32], int]:
    """(samples, channels), and the sample rate."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            if sound.format not in _CHECKS:
                raise BadSample(
                    f"it is {sound.format_info}, where a missing end would go unnoticed; convert "
                    "it to WAV or FLAC"
                )
            _CHECKS[sound.format](data, sound.frames)
            return _read(sound, data), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise unreadable(error) from None


def _read(sound: soundfile.SoundFile, data: bytes) -> NDArray[np.float32]:
    length, frames = sound.frames, None
    if is_mp3(sound) and not mp3.states_length(lambda at, size: data[at : at + size]):
        frames = mp3.scan(data)
        length = frames.length
    check_length(length * sound.channels)
    if frames and sound.frames < length:  # libsndfile would stop at its guess
        return mp3.decode_part(data[frames.bounds[0] : frames.bounds[-1]], 0, length)
    audio: NDArray[np.float32] = sound.read(length, dtype="float32", always_2d=True)
    if len(audio) < length:
        raise BadSample(f"cut short: {len(audio):,} of {length:,} samples")
    return audio
