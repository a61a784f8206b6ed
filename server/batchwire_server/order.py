"""Which sample stands at a position. Checkpoints rely on this, so fixed vectors pin it."""

import math

import numpy as np
from numpy.typing import NDArray

from batchwire._draws import Words, hash_of, mix

_ORDER = 0  # keeps these hashes apart from other uses of the seed
_ROUNDS = 6
# A Feistel network over few values is visibly uneven, and sorting so few is as quick.
_SORTED_UP_TO = 1024


def sample_indices(positions: Words, samples: int, seed: int, shuffle: bool) -> NDArray[np.int64]:
    passes, places = np.divmod(positions, np.uint64(samples))
    if not shuffle:
        return places.astype(np.int64)
    return permute(places, samples, hash_of(seed, _ORDER, passes))


def permute(places: Words, count: int, keys: Words) -> NDArray[np.int64]:
    """Map each place below `count` through the permutation that its key chooses."""
    if count <= _SORTED_UP_TO:
        distinct, row = np.unique(keys, return_inverse=True)
        ranking = np.argsort(hash_of(distinct[:, None], np.arange(count)), kind="stable")
        return ranking[row, places].astype(np.int64)
    result = _feistel(places, count, keys)
    while (outside := np.flatnonzero(result >= count)).size:  # cycle walking
        result[outside] = _feistel(result[outside], count, keys[outside])
    return result.astype(np.int64)


def _feistel(values: Words, count: int, keys: Words) -> Words:
    """A permutation of a nearly square grid only just larger than `count`, so walks are rare."""
    side = math.isqrt(count - 1) + 1
    left_size, right_size = np.uint64(side), np.uint64(-(-count // side))
    left, right = np.divmod(values, right_size)
    for round_number in range(1, _ROUNDS + 1):
        shift = mix(keys + right + np.uint64(round_number << 40)) % left_size
        left, right = right, (left + shift) % left_size
        left_size, right_size = right_size, left_size
    return left * right_size + right
