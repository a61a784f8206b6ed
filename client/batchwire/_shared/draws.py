"""Reproducible random numbers, computed by hashing instead of by a stateful generator.

A draw is a uniform number in [0, 1). It is a hash of the job's seed, the sample's position, the
transform's slot (its index in the pipeline) and the draw's number. Any worker, or the client, can
therefore compute any sample's draws in any order and get the same values. NumPy's generators are
not used, because their streams may change between releases.

Checkpoints rely on these values, so the tests pin them with fixed vectors.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
"""An array of 64-bit hashes."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment: 2**64 over the golden ratio
_ONE = np.uint64(1)


class Purpose(IntEnum):
    """What a hash is for. It is hashed with the seed, so that each use gets independent numbers."""

    ORDER = 0
    TRANSFORMS = 1
    BUCKET_BLOCKS = 2
    SUBSTITUTES = 3
    WEIGHTS = 4
    SUBSET = 5
    SOURCE = 6
    KEY_SUBSET = 7
    PACKING = 8
    STRATA = 9
    BATCH_ORDER = 10
    BUCKET_SAMPLES = 11
    PER_CLASS = 12
    BLOCKS = 13
    WINDOWS = 14


def mix(words: Words) -> Words:
    """Apply SplitMix64's finaliser: a bijection in which each input bit affects all output bits."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def hash_of(*parts: int | NDArray[Any]) -> Words:
    """Hash the integers and arrays together, and return one hash for each broadcast element."""
    numbers: list[Any] = list(itertools.takewhile(lambda part: isinstance(part, int), parts))
    return _extend_hash(_hash_of_numbers(*numbers).copy(), parts[len(numbers) :])


@functools.lru_cache(1024)
def _hash_of_numbers(*numbers: int) -> Words:
    """Hash the leading plain integers, such as the seed, purpose and slot.

    The result is cached, because they are the same in every batch and NumPy is slow on scalars.
    """
    return _extend_hash(np.zeros(1, np.uint64), numbers)


def _extend_hash(state: Words, parts: Sequence[Any]) -> Words:
    for part in parts:
        state = mix(state + (np.array(part, np.uint64, ndmin=1) + _ONE) * _GOLDEN)
    return state


class Draws:
    """The random numbers of one transform, with a row for each sample.

    Reading draws does not consume them: calling `uniform` twice returns the same numbers. Use
    `within` to get further, independent numbers.
    """

    def __init__(self, seed: int, slot: int, positions: Words) -> None:
        self._parts: tuple[Any, ...] = (seed, Purpose.TRANSFORMS, slot, positions[:, None])
        self._rows: Any = slice(None)
        self._uniforms: dict[tuple[int, ...], NDArray[np.float64]] = {}
        self._hashes: dict[tuple[int, ...], Words] = {}

    def _derived(self, parts: tuple[Any, ...], rows: Any) -> Draws:
        """Return draws for other hash inputs or rows, which share this object's caches."""
        other = object.__new__(Draws)
        other._parts, other._rows = parts, rows
        other._uniforms, other._hashes = self._uniforms, self._hashes
        return other

    def __getitem__(self, rows: Any) -> Draws:
        """Select the draws of some samples. The numbers are still computed once, for all rows."""
        if not isinstance(self._rows, slice) or self._rows != slice(None):
            rows = np.arange(len(self._parts[3]))[self._rows][rows]
        return self._derived(self._parts, rows)

    def within(self, member: int) -> Draws:
        """Return an independent set of draws, such as for the nested transform of this number."""
        return self._derived((*self._parts, int(member)), self._rows)

    def for_first(self) -> Draws:
        """Return the first sample's top-level draws, for choices that are made once per batch."""
        return Draws(self._parts[0], self._parts[2], self._parts[3][:1, 0])

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Return each sample's first `count` draws, in [0, 1), with shape (samples, count)."""
        key = (*self._parts[4:], count)
        if key not in self._uniforms:
            self._uniforms[key] = unit(
                _extend_hash(self._hash(self._parts[4:]), [np.arange(count)])
            )
        return np.asarray(self._uniforms[key][self._rows])

    def _hash(self, members: tuple[int, ...]) -> Words:
        """Return the hash for a path of `within` calls. It is cached, as deeper paths extend it."""
        if members not in self._hashes:
            self._hashes[members] = (
                _extend_hash(self._hash(members[:-1]), members[-1:])
                if members
                else hash_of(*self._parts[:4])
            )
        return self._hashes[members]


def unit(words: Words) -> NDArray[np.float64]:
    """Convert hashes to uniform floats in [0, 1), using their top 53 bits."""
    return (words >> np.uint64(11)) * 2.0**-53


def normal(seed: int, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return an array of standard normal values that depends only on `seed` and `shape`."""
    radius, angle = unit(hash_of(seed, np.arange(2 * math.prod(shape)))).reshape(2, *shape)
    return np.asarray(np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle))


def one_normal(radius: float, angle: float) -> float:
    """Convert two uniform draws to one standard normal value, by the Box-Muller transform."""
    return math.sqrt(-2 * math.log1p(-radius)) * math.cos(2 * math.pi * angle)


def _log_gamma(alpha: float, draws: Sequence[float]) -> float:
    """Return the logarithm of a Gamma(alpha) sample, by Marsaglia and Tsang's method.

    The method samples Gamma(alpha + 1) by rejection, with three draws for each attempt. The first
    draw scales that sample down to Gamma(alpha).
    """
    shape = alpha + 2 / 3
    for radius, angle, accept in zip(draws[1::3], draws[2::3], draws[3::3], strict=False):
        x = one_normal(radius, angle)
        cube = (1 + x / math.sqrt(9 * shape)) ** 3
        if cube > 0 and math.log1p(-accept) < x * x / 2 + shape * (1 - cube + math.log(cube)):
            return math.log(shape * cube) + math.log1p(-draws[0]) / alpha
    return math.log(shape)


def beta(alpha: float, draws: Sequence[float]) -> float:
    """Convert uniform draws to one Beta(alpha, alpha) sample, as a ratio of two gamma samples."""
    half = len(draws) // 2
    first, second = _log_gamma(alpha, draws[:half]), _log_gamma(alpha, draws[half:])
    return (1 + math.tanh((first - second) / 2)) / 2


def dirichlet(alpha: float, count: int, draws: Sequence[float]) -> list[float]:
    """Convert uniform draws to a Dirichlet(alpha) sample: `count` weights that add up to 1.

    The draws are divided equally among the weights.
    """
    logs = [_log_gamma(alpha, draws[number::count]) for number in range(count)]
    gammas = [math.exp(each - max(logs)) for each in logs]
    return [each / sum(gammas) for each in gammas]
