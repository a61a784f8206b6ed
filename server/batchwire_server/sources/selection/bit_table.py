"""A set of sample indices that takes two bits for each sample of the split.

The table has two rows of int64. The first holds a bit for each sample, and the second the number of
bits that are set before each word. So the n-th sample of the set is found without a list of them.
"""

from collections.abc import Iterable

import numpy as np

from batchwire_server.runtime.arrays import Indices
from batchwire_server.sources.columns.scalars import Mask

_WORD = 64


def bit_table(masks: Iterable[Mask]) -> Indices:
    """Build the table from consecutive masks over the samples."""
    packed, rest = bytearray(), np.zeros(0, bool)
    for mask in masks:
        joined = np.concatenate([rest, mask])
        whole = len(joined) // _WORD * _WORD
        packed += np.packbits(joined[:whole], bitorder="little").data
        rest = joined[whole:]
    # The last word is never full, so that the end of the samples has a rank too.
    packed += np.packbits(rest, bitorder="little").tobytes().ljust(_WORD // 8, b"\0")
    words = np.frombuffer(packed, "<i8")
    table = np.zeros((2, len(words)), np.int64)
    table[0] = words
    np.cumsum(np.bitwise_count(words[:-1].view(np.uint64)), dtype=np.int64, out=table[1, 1:])
    return table


def size_of(table: Indices) -> int:
    """Return the number of samples in the set."""
    return int(table[1, -1]) + int(np.bitwise_count(table[0, -1].view(np.uint64)))


def ranks_in(table: Indices, indices: Indices) -> Indices:
    """Return how many samples of the set come before each index."""
    words, bits = np.divmod(indices, _WORD)
    below = (np.uint64(1) << bits.astype(np.uint64)) - np.uint64(1)
    return np.asarray(table[1, words] + np.bitwise_count(table[0, words].view(np.uint64) & below))


def select(table: Indices, numbers: Indices) -> Indices:
    """Return the indices of the samples that have these numbers within the set."""
    words = table[1].searchsorted(numbers, "right") - 1
    bits, wanted = table[0, words].view(np.uint64), numbers - table[1, words]
    places = np.zeros(len(numbers), np.uint64)
    for width in map(np.uint64, (32, 16, 8, 4, 2, 1)):  # This is a binary search within the word.
        before = np.bitwise_count(bits << (np.uint64(_WORD) - places - width))
        places += width * (before <= wanted)
    return np.asarray(words * _WORD + places.astype(np.int64))
