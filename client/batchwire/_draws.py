"""Random numbers as hashes of (seed, position, transform's slot, draw number).

Checkpoints rely on these values, so fixed vectors in the tests pin them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)
_DRAWS = 1  # keeps these hashes apart from other uses of the seed


def mix(words: Words) -> Words:
    """SplitMix64's finaliser: a bijection in which every bit moves every other."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def hash_of(*parts: int | NDArray[Any]) -> Words:
    """One hash for each element of the parts, which broadcast against each other."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = mix(state + (np.array(part, np.uint64, ndmin=1) + _ONE) * _GOLDEN)
    return state


class Draws:
    """One transform's random numbers, a row for each sample."""

    def __init__(self, seed: int, slot: int, positions: Words) -> None:
        self._parts = (seed, _DRAWS, slot, positions[:, None])
        self._rows = slice(None)
        self._made: dict[int, NDArray[np.float64]] = {}

    def __getitem__(self, rows: slice) -> Draws:
        """The draws of some of the samples. They are still made once, for all of them."""
        part = object.__new__(Draws)
        part._parts, part._rows, part._made = self._parts, rows, self._made
        return part

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Each sample's first `count` draws, from 0 up to but not including 1."""
        if count not in self._made:
            words = hash_of(*self._parts, np.arange(count))
            self._made[count] = (words >> np.uint64(11)) * 2.0**-53
        return self._made[count][self._rows]
