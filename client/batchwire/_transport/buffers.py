"""Memory for arrays, reused once the user has let go of them."""

from __future__ import annotations

import math
import mmap
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST_POOLED = 1 << 17
_MOST_SPARES = 8


class Buffers:
    """Saves the page faults of fresh memory, which cost more than filling it does."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        self._spares: deque[memoryview] = deque(maxlen=_MOST_SPARES)
        # glibc raises its own mmap and trim thresholds on seeing a large block freed. gRPC's
        # messages then come from memory that is already mapped. Each of its arenas goes on to
        # keep twice this size, so it is no larger than a few messages need.
        np.empty(8 << 20, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        # Mapped, because malloc would keep a freed batch in the arena of each reader thread.
        # With room for a larger batch, which costs nothing until it is written to.
        room = size + size // 2
        memory = self._spare(size) or memoryview(mmap.mmap(-1, room, access=mmap.ACCESS_COPY))
        # Every view of the result has `root` as its base, so `root` is the last of them to go.
        root = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(root, self._spares.append, memory).atexit = False
        return root.view(dtype).reshape(shape)

    def _spare(self, size: int) -> memoryview | None:
        with self._lock:  # finalizers only ever append, so they need none
            for _ in range(len(self._spares)):
                memory = self._spares.pop()
                if size <= len(memory) <= 3 * size:
                    return memory
                self._spares.appendleft(memory)
        return None


_in_use: weakref.WeakSet[Buffers] = weakref.WeakSet()


def shared_buffers() -> Buffers:
    """One pool for all of a process's streams, which goes with the last of them."""
    with Buffers._lock:
        buffers = next(iter(_in_use), None) or Buffers()
        _in_use.add(buffers)
    return buffers
