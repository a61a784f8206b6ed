"""Which files were read into an index, such as lists and tables.

No sample is read from them afterwards, so nothing else would notice that they have been edited.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from batchwire_server.storage.files import FileTable
from batchwire_server.storage.packed import PackedFile

_noted: ContextVar[list[PackedFile | FileTable] | None] = ContextVar("noted", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[PackedFile | FileTable]]:
    files: list[PackedFile | FileTable] = []
    token = _noted.set(files)
    try:
        yield files
    finally:
        _noted.reset(token)


def note(file: PackedFile | FileTable) -> None:
    """Call before reading it."""
    if (files := _noted.get()) is not None:
        files.append(file)
