"""Makes Python's cycle collector run rarely while many lasting objects are being created."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_RARE_THRESHOLD = 100_000
_usual_threshold, _lock, _users = gc.get_threshold()[0], threading.Lock(), 0


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raise the collector's threshold for as long as any thread is in such a block."""
    _count_user(1)
    try:
        yield
    finally:
        _count_user(-1)


def _count_user(change: int) -> None:
    global _users
    with _lock:
        _users += change
        gc.set_threshold(_RARE_THRESHOLD if _users else _usual_threshold)
