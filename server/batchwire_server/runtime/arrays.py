"""Array types that pass between the server's layers, and the `fingerprint` digest."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Samples = dict[str, Any]
"""Several samples by field. Each value is an array with a row per sample, or a list of strings."""
Indices = NDArray[np.int64]

_HASHED_AT_ONCE = 1 << 20


def stack(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stack arrays along a new first axis. A single array is not copied."""
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


def merged(parts: Sequence[tuple[Any, Any]]) -> Any:
    """Merge one field's values from several groups of rows, given the places of each group."""
    if len(parts) == 1:
        return parts[0][1]
    order = np.argsort(np.concatenate([rows for rows, _ in parts]))
    groups = [values for _, values in parts]
    if all(
        isinstance(each, np.ndarray) and each.shape[1:] == groups[0].shape[1:] for each in groups
    ):
        return np.concatenate(groups)[order]
    return list(map([value for each in groups for value in each].__getitem__, order.tolist()))


class Widened(NamedTuple):
    """Wraps an array of narrow integers, so that `fingerprint` hashes its values as int64."""

    array: NDArray[Any]


def fingerprint(*parts: Any) -> str:
    """Return a digest of arrays, bytes and JSON values, as 32 hexadecimal digits.

    An array counts only by its bytes, and not by its shape. Checkpoints hold these digests, so the
    result must never change.
    """
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | Widened):
            rows = part.array if isinstance(part, Widened) else part
            dtype = np.int64 if isinstance(part, Widened) else part.dtype
            rows = rows if rows.ndim == 1 else rows.reshape(-1)
            digest.update((rows.size * np.dtype(dtype).itemsize).to_bytes(8, "little"))
            # The array is hashed in slices, so that a large column is never copied whole.
            for start in range(0, len(rows), _HASHED_AT_ONCE):
                piece = np.ascontiguousarray(rows[start : start + _HASHED_AT_ONCE], dtype)
                digest.update(piece.view(np.uint8).data)
            continue
        if not isinstance(part, bytes):
            part = json.dumps(part, sort_keys=True).encode()
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()[:32]


class PartIndex:
    """Numbers the items of several parts consecutively, such as the samples of several files."""

    def __init__(self, lengths: Sequence[int] | Indices) -> None:
        self.starts = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, dtype=np.int64, out=self.starts[1:])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def find(self, index: int) -> tuple[int, int]:
        """Return the number of the part that holds an item, and the item's index in that part."""
        part = int(self.starts.searchsorted(index, "right")) - 1
        return part, int(index - self.starts[part])
