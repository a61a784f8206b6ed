"""Bytes fetched from a bucket, kept on local disk."""

import contextlib
import hashlib
import os
import tempfile
import zlib
from pathlib import Path


class KeptBytes:
    """Safe in any number of threads and processes. A key's value never changes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        return content[4:] if content[:4] == _checksum(content[4:]) else None

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def put(self, key: str, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(_checksum(data) + data)
            os.replace(file.name, self._path(key))

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data, 1).to_bytes(4, "little")
