"""Per-sample weights as they came. A job's ranks all send the same, and it is held once."""

import hashlib
import weakref


class Chunk:
    def __init__(self, data: bytes, digest: str) -> None:
        self.data, self.digest = data, digest


Upload = tuple[Chunk, ...]

_chunks = weakref.WeakValueDictionary[str, Chunk]()


def shared(data: bytes) -> Chunk:
    digest = hashlib.sha256(data).hexdigest()
    return _chunks.setdefault(digest, Chunk(data, digest))
