"""What a packet's first bytes say of its picture. A container's flags are not proof enough."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_START_CODE, _VOP = b"\0\0\1", b"\0\0\1\xb6"
_PACKS_FRAMES = re.compile(rb"DivX\d+(b|Build)\d+p")
_X264 = re.compile(rb"x264 - core (\d{1,4})")
_MOST_PLACEHOLDER_BYTES = 8
_WHOLE_PICTURES = ("mjpeg", "prores", "dnxhd")


class Unsure(Exception):
    """Only decoding can tell which frames the video has."""


class Picture(NamedTuple):
    start: int
    size: int
    """Where it lies in its packet."""
    is_entry: bool = False
    """No picture that is shown after it depends on one stored before it."""
    is_closed: bool = False
    """Nor is any that is stored after it shown before it."""
    is_disposable: bool = False
    is_shown: bool = True


class Bitstream:
    """Is given a video's packets in order. This one is for codecs whose pictures stand alone."""

    reorders = False
    """Pictures may be stored in another order than they are shown."""

    def __init__(self, extradata: bytes) -> None:
        self.extradata = extradata
        self.options: dict[str, str] = {}
        """What a decoder learns from the first packet, for one that starts later."""
        self._new_parameters: set[bytes] = set()

    def _with_parameters(self, picture: Picture, parameters: Collection[bytes]) -> Picture:
        """Those that the extradata lacks hold for all later packets, so an entry must have them."""
        self._new_parameters.update(each for each in parameters if each not in self.extradata)
        is_entry = picture.is_entry and self._new_parameters.issubset(parameters)
        return picture._replace(
            is_entry=is_entry,
            is_closed=is_entry and picture.is_closed,
            is_disposable=picture.is_disposable and not parameters,
        )

    def pictures(self, data: bytes, is_key: bool) -> list[Picture]:
        return [Picture(0, len(data), True, True, is_disposable=True)]


class _Vp8(Bitstream):
    def pictures(self, data: bytes, is_key: bool) -> list[Picture]:
        is_entry = not data[0] & 1
        return [Picture(0, len(data), is_entry, is_entry, is_shown=bool(data[0] & 0x10))]


class _Vp9(Bitstream):
    def pictures(self, data: bytes, is_key: bool) -> list[Picture]:
        flags = data[0] << 1 if data[0] & 0x30 == 0x30 else data[0]  # profile 3 has a bit more
        repeats, is_inter, is_shown = flags & 8, flags & 4, flags & 2
        has_several = data[-1] & 0xE0 == 0xC0  # hidden ones, and one that is shown
        if not (repeats or is_shown or has_several):
            raise Unsure
        is_entry = not repeats and not is_inter
        return [Picture(0, len(data), is_entry, is_entry)]


class _Av1(Bitstream):
    def pictures(self, data: bytes, is_key: bool) -> list[Picture]:
        """Each packet shows one frame, and the format requires its key packets to stand alone."""
        return [Picture(0, len(data), is_key, is_key)]


class _NalUnits(Bitstream):
    reorders = True
    _LENGTH_AT: int
    """The byte of the extradata that says how units are framed."""

    @property
    def _has_lengths(self) -> bool:
        """Before each unit, rather than start codes."""
        return self.extradata.startswith(b"\1") and len(self.extradata) > self._LENGTH_AT

    def _units(self, data: bytes) -> Iterator[bytes]:
        if not self._has_lengths:
            units = (each.rstrip(b"\0") for each in data.split(_START_CODE))
            yield from (each.ljust(2, b"\0") for each in units if each)
            return
        at, width = 0, 1 + (self.extradata[self._LENGTH_AT] & 3)
        while at < len(data):
            size = int.from_bytes(data[at : at + width])
            at += width + size
            if not size or at > len(data):
                raise Unsure
            yield data[at - size : at].ljust(2, b"\0")


class _H264(_NalUnits):
    _LENGTH_AT = 4

    def pictures(self, data: bytes, is_key: bool) -> list[Picture]:
        slices, parameters, recovers_at_once = [], [], False
        for unit in self._units(data):
            kind = unit[0] & 31
            if kind in (1, 5):
                slices.append(unit[:2])
            elif kind in (7, 8):
                parameters.append(unit)
            elif kind == 6 and unit[1] == 6 and len(unit) > 3:
                recovers_at_once = unit[3] & 0xE0 == 0xC0  # after 0 frames, exactly, and unbroken
            elif kind == 6 and (build := _X264.search(unit)):
                first = self.options.setdefault("x264_build", build[1].decode())
                if first != build[1].decode():
                    raise Unsure
        if len([each for each in slices if each[1] & 0x80]) != 1:  # slices that begin a picture
            raise Unsure
        is_idr, is_reference = slices[0][0] & 31 == 5, slices[0][0] & 0x60
        is_entry = is_idr or (is_key and recovers_at_once)
        picture = Picture(0, len(data), is_entry, is_idr, is_disposable=not is_reference)
        return [self._with_parameters(picture, parameters)]


class _Hevc(_NalUnits):
    _LENGTH_AT = 21

    def pictures(self, data: bytes, is_key: bool) -> list[Picture]:
        firsts, parameters = [], []
        for unit in self._units(data):
            kind = unit[0] >> 1 & 63
            if kind in (16, 17, 18, 36, 37):  # after a splice, some pictures are not shown
                raise Unsure
            if kind in (32, 33, 34):
                parameters.append(unit)
            elif kind < 32 and unit[2:3] >= b"\x80":
                firsts.append(kind)
        if len(firsts) != 1:
            raise Unsure
        # A picture that its own temporal layer does not need may still serve a higher one.
        has_one_layer = self._has_lengths and self.extradata[self._LENGTH_AT] >> 3 & 7 == 1
        is_disposable = has_one_layer and firsts[0] < 16 and firsts[0] % 2 == 0
        picture = Picture(0, len(data), firsts[0] in (19, 20, 21), firsts[0] == 20, is_disposable)
        return [self._with_parameters(picture, parameters)]


class Mpeg4(Bitstream):
    """DivX packs a B-frame into the packet before it, and later has a placeholder for that."""

    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self.awaits_placeholder = False
        self._is_first = True

    def pictures(self, data: bytes, is_key: bool) -> list[Picture]:
        first = data.find(_VOP)
        if not 0 <= first < len(data) - len(_VOP):
            raise Unsure
        headers = data[:first].partition(b"\0\0\1\xb3")[0]  # up to the time code
        if self._is_first and headers not in self.extradata:
            self.extradata += headers  # they name the encoder, whose faults the decoder follows
        self._is_first = False
        kind = data[first + len(_VOP)] >> 6  # I, P, B or S
        if len(data) - first <= _MOST_PLACEHOLDER_BYTES:
            if not self.awaits_placeholder or kind == 2:
                raise Unsure
            self.awaits_placeholder = False
            return []
        if self.awaits_placeholder and kind != 2:
            raise Unsure
        second = data.find(_VOP, first + 1)
        picture = Picture(0, len(data), kind == 0, is_disposable=kind == 2)
        picture = self._with_parameters(picture, headers.split(_START_CODE)[1:])
        if kind == 2 and not picture.is_disposable:
            raise Unsure
        if second < 0:
            return [picture]
        is_b_frame = b"\x80" <= data[second + len(_VOP) :][:1] < b"\xc0"
        is_expected = _PACKS_FRAMES.search(self.extradata) and not self.awaits_placeholder
        if not is_b_frame or not is_expected or data.count(_VOP) > 2:
            raise Unsure
        self.awaits_placeholder = True
        packed = Picture(second, len(data) - second, is_disposable=True)
        return [picture._replace(size=second), packed]


_BY_CODEC: dict[str, type[Bitstream]] = {
    "h264": _H264,
    "hevc": _Hevc,
    "mpeg4": Mpeg4,
    "vp8": _Vp8,
    "vp9": _Vp9,
    "av1": _Av1,
    **dict.fromkeys(_WHOLE_PICTURES, Bitstream),
}


def bitstream_of(codec: str, extradata: bytes) -> Bitstream:
    if codec not in _BY_CODEC:
        raise Unsure
    return _BY_CODEC[codec](extradata)
