"""The arrays that pass between the layers, and digests of them."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Samples = dict[str, Any]
"""Each field's values stacked along a first axis: an array, or a list for strings."""
Indices = NDArray[np.int64]


def stack(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


def fingerprint(*parts: Any) -> str:
    """A digest of arrays, bytes and JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        elif not isinstance(part, bytes):
            part = json.dumps(part, sort_keys=True).encode()
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()[:32]


class Parts:
    """Numbers the samples of several files, one after the other."""

    def __init__(self, lengths: Sequence[int] | Indices) -> None:
        self.starts = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, dtype=np.int64, out=self.starts[1:])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def find(self, index: int) -> tuple[int, int]:
        """The part, and the place in it."""
        part = int(self.starts.searchsorted(index, "right")) - 1
        return part, int(index - self.starts[part])
