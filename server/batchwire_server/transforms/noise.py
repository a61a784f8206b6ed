"""Large arrays of noise, which are a pure function of one draw.

Hashing each value, as `Draws` does, would be too slow for a picture. The bits come from a bit
generator instead. NumPy keeps those streams fixed, unlike those of its distributions.
"""

import functools
import math
import statistics
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_LEVELS = 1 << 16


def _levels(draw: float, name: str, shape: Sequence[int]) -> NDArray[np.uint16]:
    count = math.prod(shape)
    bits = np.random.SFC64([int(draw * 2**53), zlib.crc32(name.encode())])
    return np.asarray(bits.random_raw(-(-count // 4))).view(np.uint16)[:count].reshape(shape)


@functools.cache
def _normal_quantiles() -> NDArray[np.float32]:
    quantile = statistics.NormalDist().inv_cdf
    return np.array([quantile((level + 0.5) / _LEVELS) for level in range(_LEVELS)], np.float32)


def normal_noise(draw: float, name: str, shape: Sequence[int]) -> NDArray[np.float32]:
    """Return standard normal values, within ±4.3. Each `name` gives independent ones."""
    return np.asarray(_normal_quantiles().take(_levels(draw, name, shape), mode="wrap"))


def uniform_noise(draw: float, name: str, shape: Sequence[int]) -> NDArray[np.float32]:
    """Return uniform values between -1 and 1. Each `name` gives independent ones."""
    return (_levels(draw, name, shape) - np.float32((_LEVELS - 1) / 2)) * np.float32(2 / _LEVELS)
