"""The frames of an MP3 file.

Without a Xing header libsndfile guesses the length from the first frame, and stops there. To reach
a part it reads all that comes before. Knowing where the frames lie mends both.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire_server.errors import BadSample

Read = Callable[[int, int], bytes]
"""Takes an offset and a size, and gives less at the end."""

_MPEG_1 = 3
_RATES = {_MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KILOBITS_AT_LOW_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_XING_FIELDS = {1: 4, 2: 4, 4: 100, 8: 4}  # the bytes that each flag adds
_DECODER_DELAY = 529
_RESERVOIR_BYTES, _MOST_HEADER_BYTES = 511, 38
_ZEROS = re.compile(rb"\0*")


class _Header(NamedTuple):
    size: int
    samples: int
    rate: int
    content: int
    """Where the side information ends."""


class Part(NamedTuple):
    """The bytes to decode for some samples, and how many samples come out before those."""

    start: int
    stop: int
    skip: int


class Frames(NamedTuple):
    bounds: Sequence[int]
    """Where each starts, and where the last ends."""
    samples_each: int
    delay: int
    """Samples at the start that are no part of the recording."""

    @property
    def length(self) -> int:
        return (len(self.bounds) - 1) * self.samples_each - self.delay

    def part(self, start: int, stop: int) -> Part:
        """A frame overlaps those before it, whose data may in turn lie in still earlier ones."""
        start, stop, count = start + self.delay, stop + self.delay, len(self.bounds) - 1
        first, reservoir = min(max(0, start // self.samples_each - 2), count), 0
        while first and reservoir < _RESERVOIR_BYTES:
            first -= 1
            reservoir += max(1, self.bounds[first + 1] - self.bounds[first] - _MOST_HEADER_BYTES)
        end = min(-(-stop // self.samples_each), count)
        return Part(self.bounds[first], self.bounds[end], start - first * self.samples_each)


def _header(data: bytes, at: int) -> _Header | None:
    """Of a frame of layer III, if one starts there."""
    if at + 4 > len(data) or data[at] != 0xFF or data[at + 1] & 0xE6 != 0xE2:
        return None
    version, rate_code = data[at + 1] >> 3 & 3, data[at + 2] >> 2 & 3
    kilobits = (_KILOBITS if version == _MPEG_1 else _KILOBITS_AT_LOW_RATES)[data[at + 2] >> 4]
    if version not in _RATES or rate_code == 3 or not kilobits:
        return None
    rate, is_mono = _RATES[version][rate_code], data[at + 3] >> 6 == 3
    if version == _MPEG_1:
        samples, content = 1152, 21 if is_mono else 36
    else:
        samples, content = 576, 13 if is_mono else 21
    padding = data[at + 2] >> 1 & 1
    return _Header(samples * 125 * kilobits // rate + padding, samples, rate, content)


def _after_tags(read: Read, at: int) -> int:
    while len(tag := read(at, 10)) == 10 and tag.startswith(b"ID3"):
        footer = 10 if tag[5] & 0x10 else 0
        at += 10 + (tag[6] << 21 | tag[7] << 14 | tag[8] << 7 | tag[9]) + footer
    return at


def _next_frame(data: bytes, at: int) -> int:
    at = _after_tags(lambda offset, size: data[offset : offset + size], at)
    zeros = _ZEROS.match(data, min(at, len(data)))
    return zeros.end() if zeros else at


def _xing(data: bytes, at: int) -> tuple[int, int] | None:
    """If the frame there is such a header: the frames that it claims, and the encoder's delay."""
    header = _header(data, at)
    content = data[at + header.content : at + header.size] if header else b""
    if content[:4] not in (b"Xing", b"Info"):
        return None
    flags = int.from_bytes(content[4:8], "big")
    claimed = int.from_bytes(content[8:12], "big") if flags & 1 else 0
    lame = content[8 + sum(size for flag, size in _XING_FIELDS.items() if flags & flag) :]
    return claimed, int.from_bytes(lame[21:24], "big") >> 12 if lame[:1].strip(b"\0") else 0


def states_length(read: Read) -> bool:
    start = read(_after_tags(read, 0), 8192)
    xing = _xing(start, _next_frame(start, 0))
    return bool(xing and xing[0])


def scan(data: bytes) -> Frames:
    at, bounds, delay = _next_frame(data, 0), [], 0
    if not (first := _header(data, at)):
        raise BadSample(f"not a whole MP3 file: no frame starts at byte {at:,}")
    if xing := _xing(data, at):
        at, delay = at + first.size, xing[1] + _DECODER_DELAY if xing[0] else 0
    end = at
    while header := _header(data, at):
        if header.rate != first.rate:
            raise BadSample(f"its sample rate changes at byte {at:,}")
        bounds.append(at)
        end = at + header.size
        at = end if data.startswith(b"\xff", end) else _next_frame(data, end)
    if end > len(data) or not bounds:
        raise BadSample("the recording is cut short: its last frame is not whole")
    if at < len(data) and not data.startswith((b"TAG", b"APETAGEX", b"LYRICSBEGIN"), at):
        raise BadSample(f"not a whole MP3 file: no frame starts at byte {at:,}")
    return Frames([*bounds, end], first.samples, delay)


def decode_part(data: bytes, skip: int, length: int) -> NDArray[np.float32]:
    """(samples, channels), from the bytes of a `Part`."""
    import av  # only here, so that the serving process never loads FFmpeg

    codec = av.CodecContext.create("mp3float", "r")
    assert isinstance(codec, av.AudioCodecContext)
    pieces, at, expected = [], 0, 0
    try:
        while header := _header(data, at):
            frame = data[at : at + header.size]
            packet = av.Packet(len(frame))  # with the padding that FFmpeg needs
            packet.update(frame)
            pieces += [each.to_ndarray() for each in codec.decode(packet)]
            at, expected = _next_frame(data, at + header.size), expected + header.samples
        audio = np.concatenate(pieces, axis=1)
    except (av.FFmpegError, ValueError) as error:
        raise BadSample(f"not a whole MP3 file: {error}") from None
    if audio.shape[1] != expected or expected < skip + length:
        raise BadSample(f"cut short: {max(0, audio.shape[1] - skip):,} of {length:,} samples")
    return np.asarray(audio[:, skip : skip + length].T, np.float32)
