"""A column of text that stays small at ten million rows, where a list of strings would not."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cramjam
import numpy as np
from numpy.typing import DTypeLike, NDArray

from batchwire_server.core.arrays import Parts

MOST_ROWS_IN_CHUNK = 4096
_ALL_DIFFERENT = np.arange(MOST_ROWS_IN_CHUNK, dtype=np.uint16)


class Chunk(NamedTuple):
    """Neighbouring cells, with each different value stored once."""

    packed: bytes
    """The values, with NULs between them, compressed."""
    codes: NDArray[np.uint16]
    """Each row's value."""
    uses_all: bool = True

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Chunk":
        """Blanks around a cell are dropped. Raises ValueError for what is not plain text."""
        code_of = dict(zip(dict.fromkeys(cells), itertools.count()))
        text = "\0".join(map(str.strip, code_of)).encode()
        if text.count(b"\0") != len(code_of) - 1:
            raise ValueError("a cell holds a NUL")
        packed = bytes(cramjam.zstd.compress(text, 1))
        if len(code_of) == len(cells):
            return cls(packed, _ALL_DIFFERENT[: len(cells)])
        return cls(packed, np.fromiter(map(code_of.__getitem__, cells), np.uint16, len(cells)))

    @classmethod
    def empty(cls, rows: int) -> "Chunk":
        return cls.of([""])._replace(codes=np.zeros(rows, np.uint16))

    def _values(self) -> list[str]:
        return bytes(cramjam.zstd.decompress(self.packed)).decode().split("\0")

    def unpacked(self) -> tuple[list[str], NDArray[Any]]:
        """The values that its rows have, in the order of their first rows, and the codes."""
        values = self._values()
        if self.uses_all:
            return values, self.codes
        used = list(dict.fromkeys(self.codes.tolist()))
        renumbered = np.zeros(len(values), np.uint16)
        renumbered[used] = np.arange(len(used))
        return [values[code] for code in used], renumbered[self.codes]

    def cells(self) -> list[str]:
        return list(map(self._values().__getitem__, self.codes.tolist()))


class Column:
    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = [chunk for chunk in chunks if len(chunk.codes)]
        self._parts = Parts([len(chunk.codes) for chunk in self.chunks])

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Column":
        starts = range(0, len(cells), MOST_ROWS_IN_CHUNK)
        return cls([Chunk.of(cells[start : start + MOST_ROWS_IN_CHUNK]) for start in starts])

    @classmethod
    def empty(cls, rows: int) -> "Column":
        return cls([Chunk.empty(rows)])

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, row: int) -> str:
        """Slow. It is for messages."""
        chunk, place = self._parts.find(row)
        return self.chunks[chunk].cells()[place]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(chunk.cells() for chunk in self.chunks)

    def values(self) -> Iterator[str]:
        """Every value at least once, and in far fewer steps than there are rows if they repeat."""
        return itertools.chain.from_iterable(chunk.unpacked()[0] for chunk in self.chunks)

    def first(self) -> str:
        """The first cell that is not empty."""
        return next(filter(None, self.values()), "")

    def find(self, test: Callable[[str], object]) -> int | None:
        """The first row whose cell passes."""
        for start, chunk in zip(self._parts.starts.tolist(), self.chunks, strict=False):
            values, codes = chunk.unpacked()
            if (code := next((n for n, each in enumerate(values) if test(each)), None)) is not None:
                return int(start + np.argmax(codes == code))
        return None

    def mapped(self, convert: Callable[[str], Any], dtype: DTypeLike) -> NDArray[Any]:
        result = np.empty(len(self), dtype)
        for start, chunk in zip(self._parts.starts.tolist(), self.chunks, strict=False):
            values, codes = chunk.unpacked()
            result[start : start + len(codes)] = np.array(list(map(convert, values)), dtype)[codes]
        return result

    def count_into(self, counts: Counter[str], most: int) -> None:
        """It stops once there are more than `most` different values."""
        for chunk in self.chunks:
            values, codes = chunk.unpacked()
            for value, count in zip(values, np.bincount(codes).tolist(), strict=True):
                counts[value] += count
            if len(counts) > most:
                return

    def repeated_rows(self) -> NDArray[np.int64]:
        """All rows whose cell is in another row too. Rarely, a few others."""
        hashes = self.mapped(hash, np.int64)
        ordered = np.sort(hashes)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        return np.flatnonzero(np.isin(hashes, repeated)) if len(repeated) else repeated

    def where(self, chosen: NDArray[np.bool_]) -> "Column":
        parts = np.split(chosen, self._parts.starts[1:-1])
        return Column(
            [
                chunk if part.all() else Chunk(chunk.packed, chunk.codes[part], uses_all=False)
                for chunk, part in zip(self.chunks, parts, strict=True)
            ]
        )
