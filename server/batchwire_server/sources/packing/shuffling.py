"""Permutations of many small groups at once. Checkpoints rely on them, so vectors pin them."""

import numpy as np

from batchwire._core.draws import Words, mix
from batchwire_server.core.arrays import Indices

_ROUNDS = 4


def permuted(places: Indices, counts: Indices, keys: Words) -> Indices:
    """Each place through the permutation of its own count that its own key chooses."""
    sizes = counts.astype(np.uint64)
    result = _feistel(places.astype(np.uint64), sizes, keys)
    while (outside := np.flatnonzero(result >= sizes)).size:  # cycle walking
        result[outside] = _feistel(result[outside], sizes[outside], keys[outside])
    return result.astype(np.int64)


def _feistel(values: Words, counts: Words, keys: Words) -> Words:
    """Over a nearly square grid only just larger than each count."""
    left_size = np.ceil(np.sqrt(counts)).astype(np.uint64)
    right_size = (counts + left_size - np.uint64(1)) // left_size
    left, right = np.divmod(values, right_size)
    for number in range(1, _ROUNDS + 1):
        shift = mix(keys + right + np.uint64(number << 40)) % left_size
        left, right = right, (left + shift) % left_size
        left_size, right_size = right_size, left_size
    return left * right_size + right
