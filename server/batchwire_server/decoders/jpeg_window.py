"""Decoding only a window of a JPEG, with TurboJPEG 3.

No Python binding exposes its cropping, so this calls the library that the `turbojpeg` wheel
carries. Where there is no such wheel, every JPEG is decoded whole, to the same pixels.
"""

import ctypes
import importlib.util
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Box = tuple[int, int, int, int]
"""Top, left, height, width."""
Window = Callable[[int, int], Box]
"""Given an image's height and width, the only part of it that will be looked at."""

_DECOMPRESS, _RGB = 1, 0
_STOP_ON_WARNING, _SUBSAMPLING, _COLOURS, _PROGRESSIVE = 0, 4, 8, 12
_YCBCR, _GREY = 1, 2
# Chroma is interpolated from its neighbours, so the window's edge columns would come out
# differently without a margin. A window must also start on a block: 4:1:1's are the widest.
_MARGIN = 4
_BLOCK_WIDTHS = {0: 8, 1: 16, 2: 16, 3: 8, 4: 8, 5: 32}


class _Region(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("x", "y", "w", "h")]


class WindowDecoder:
    def __init__(self, library_path: str) -> None:
        self._library = library = ctypes.CDLL(library_path)
        pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        library.tj3Init.restype = pointer
        library.tj3Destroy.argtypes = [pointer]
        library.tj3Get.argtypes = [pointer, number]
        library.tj3Set.argtypes = [pointer, number, number]
        library.tj3DecompressHeader.argtypes = [pointer, ctypes.c_char_p, size]
        library.tj3SetCroppingRegion.argtypes = [pointer, _Region]
        library.tj3Decompress8.argtypes = [pointer, ctypes.c_char_p, size, pointer, number, number]

    def decode(
        self, data: bytes, height: int, width: int, box: Box, known_sound: bool
    ) -> NDArray[np.uint8] | None:
        """The whole (H, W, 3) array, in which only the box is sure to be filled in.

        None if anything about the file is unusual; the full decoder then has the last word.
        """
        library = self._library
        # A handle keeps tables from earlier files, which would hide that this one lacks them.
        handle = library.tj3Init(_DECOMPRESS)
        try:
            library.tj3Set(handle, _STOP_ON_WARNING, 1)
            if library.tj3DecompressHeader(handle, data, len(data)):
                return None
            block = _BLOCK_WIDTHS.get(library.tj3Get(handle, _SUBSAMPLING))
            is_usual = library.tj3Get(handle, _COLOURS) in (_YCBCR, _GREY)
            if not block or not is_usual or library.tj3Get(handle, _PROGRESSIVE):
                return None
            top, left, rows, columns = box
            right = min(width, left + columns + _MARGIN + block)
            left = max(0, left - _MARGIN) // block * block
            # Damage often shows only at the end of the data, so the first reading goes on to there.
            region = _Region(left, top, right - left, rows if known_sound else height - top)
            pixels = np.empty((height, width, 3), np.uint8)
            target = pixels.ctypes.data + 3 * (top * width + left)
            if library.tj3SetCroppingRegion(handle, region) or library.tj3Decompress8(
                handle, data, len(data), target, 3 * width, _RGB
            ):
                return None
            return pixels
        finally:
            library.tj3Destroy(handle)


def _find_decoder() -> WindowDecoder | None:
    spec = importlib.util.find_spec("turbojpeg")
    # PyTurboJPEG takes the same module name, but is pure Python.
    if spec is None or not (spec.origin or "").endswith(".so"):
        return None
    return WindowDecoder(str(spec.origin))


window_decoder = _find_decoder()
