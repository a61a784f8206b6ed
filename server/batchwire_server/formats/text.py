"""Text as windows of characters, whose targets are the characters one further on."""

import codecs
import copy
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from batchwire._core.fields import Field
from batchwire_server.core import tables
from batchwire_server.core.arrays import Indices, Parts, Samples, fingerprint
from batchwire_server.core.progress import progress
from batchwire_server.errors import SetupError
from batchwire_server.formats.signatures import check_is_bare, start_of
from batchwire_server.formats.text_recognition import doubt_about, text_files
from batchwire_server.sources.base import Count, Format, NoKeys, Source, Splits
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.sources.splits import splits_by_name
from batchwire_server.state import Arrays, State
from batchwire_server.storage import copies, files
from batchwire_server.storage.bulk import probes
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored import StoredFile

_LANTERN_ALPHABET = " " + string.ascii_lowercase
_MARK_EVERY = 256
_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class TextOptions:
    sequence_length: Count = 20
    stride: Count | None = None
    encoding: Literal["bytes", "lantern"] = "bytes"
    alphabet: str | list[str] | None = None
    other: str | None = None
    """Stands for every character that the alphabet lacks."""


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _index(file: StoredFile) -> Arrays:
    """Where every 256th character starts, and which characters occur before the last line end."""
    check_is_bare(file, start_of(file), "text")
    data = file.mapped()
    start = len(codecs.BOM_UTF8) if data[:3].tobytes() == codecs.BOM_UTF8 else 0
    line_end = len(tail := data[-64:].tobytes()) - len(tail.rstrip(b"\r\n"))
    decoder = codecs.getincrementaldecoder("utf-8")()
    marks, count = [np.zeros(0, np.int64)], 0
    characters: set[int] = set()
    try:
        with progress(f"indexing {file.path}", "bytes", file.size) as bar:
            for at in range(start, file.size, _BLOCK_BYTES):
                block = data[at : at + _BLOCK_BYTES]
                starts = np.flatnonzero(block & 0xC0 != 0x80)
                marks.append(at + starts[-count % _MARK_EVERY :: _MARK_EVERY])
                count += len(starts)
                body = block[: max(0, file.size - line_end - at)].tobytes()
                characters.update(np.flatnonzero(np.bincount(_code_points(decoder.decode(body)))))
                bar.update(len(block))
            decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        count = -1  # it can still be served as bytes
    return {
        "marks": np.concatenate(marks),
        "characters": np.array(sorted(characters), np.uint32),
        "count": np.array(count),
        "line_end": _code_points(tail[len(tail) - line_end :].decode()),
    }


class TextWindows(Source):
    takes_options = True

    def __init__(
        self, stored: Sequence[StoredFile], indexes: Sequence[Arrays], state: State
    ) -> None:
        self._files, self._indexes = stored, indexes
        self._content = fingerprint(probes(stored, state))
        self.files = stored
        self._configure(TextOptions())

    def with_options(self, options: Mapping[str, Any]) -> Source:
        changed = copy.copy(self)
        changed._configure(tables.convert(options, TextOptions, what="option"))
        return changed

    def _configure(self, options: TextOptions) -> None:
        self._length = options.sequence_length
        self._stride = options.stride or options.sequence_length
        if options.alphabet is not None and options.encoding == "lantern":
            raise ValueError("give either encoding or alphabet")
        alphabet = _LANTERN_ALPHABET if options.encoding == "lantern" else options.alphabet
        sizes = [file.size for file in self._files]
        if alphabet is not None:
            sizes = self._use_alphabet(list(alphabet), options.other)
        self._parts = Parts([max(0, (n - self._length - 1) // self._stride + 1) for n in sizes])
        field = Field("int64", (self._length,), range=(0, (len(self.classes) or 256) - 1))
        self.schema = {"input": field, "target": field}
        self.fingerprint = fingerprint(
            self._content, self._length, self._stride, self.classes, options.other
        )

    def _use_alphabet(self, symbols: list[str], other: str | None) -> list[int]:
        """Gives each file's length in characters."""
        if {len(symbol) for symbol in symbols} != {1} or len(set(symbols)) < len(symbols):
            raise ValueError("alphabet must be different single characters")
        if other is not None and other not in symbols:
            raise ValueError(f"other must be a character of the alphabet, got {other!r}")
        self.classes = symbols
        points = _code_points("".join(symbols))
        self._codes = np.full(points.max() + 2, symbols.index(other) if other else -1)
        self._codes[points] = np.arange(len(symbols))
        sizes = []
        for file, index in zip(self._files, self._indexes, strict=True):
            if index["count"] < 0:
                raise ValueError(f"{file.path.name} is not UTF-8, so it can only be read as bytes")
            unknown = "".join(map(chr, np.setdiff1d(index["characters"], points)[:40]))
            if unknown and other is None:
                raise ValueError(
                    f"{file.path.name} holds characters that the alphabet lacks: {unknown!r}. "
                    f'Add them, or name a stand-in with the option "other".'
                )
            keeps_line_end = np.isin(index["line_end"], points).all()
            sizes.append(int(index["count"]) - (0 if keeps_line_end else len(index["line_end"])))
        return sizes

    def __len__(self) -> int:
        return len(self._parts)

    def key(self, index: int) -> str:
        part, window = self._parts.find(index)
        return f"{self._files[part].path.name}:{window * self._stride}"

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        parts = self._parts.starts.searchsorted(indices, "right") - 1
        starts = (indices - self._parts.starts[parts]) * self._stride
        windows = np.empty((len(indices), self._length + 1), np.int64)
        for part in np.unique(parts).tolist():
            rows, file = parts == part, self._files[part]
            if self.classes and self._indexes[part]["count"] != file.size:
                windows[rows] = [self._characters(part, start) for start in starts[rows].tolist()]
            else:
                windows[rows] = file.mapped()[starts[rows, None] + np.arange(self._length + 1)]
            file.check()
        if self.classes:
            windows = self._codes.take(windows, mode="clip")
        return {"input": windows[:, :-1], "target": windows[:, 1:]}

    def _characters(self, part: int, start: int) -> NDArray[np.uint32]:
        mark, skipped = divmod(start, _MARK_EVERY)
        offset, count = self._indexes[part]["marks"][mark], skipped + self._length + 1
        data = self._files[part].mapped()[offset : offset + 4 * count].tobytes()
        text = codecs.getincrementaldecoder("utf-8")().decode(data)  # the end may cut a character
        return _code_points(text[skipped:count])


class TextFormat(Format[NoKeys]):
    name = "text"
    settings = NoKeys

    def recognises(self, path: Location) -> bool:
        """Raises SetupError where there is text, but it does not account for the path."""
        texts = text_files(path)
        if all("readme" in each.name.lower() for each in texts):
            return False
        if doubt := doubt_about(path, texts):
            advice = f'{doubt}. If it is meant as plain text, it needs format = "text". For that'
            keys = {"format": self.name, "path": path}
            raise NeedsKeys(advice, keys).for_dataset(path.stem or "data", keys)
        return True

    def find_splits(self, path: Location, settings: NoKeys) -> Splits:
        if files.is_folder(path) and not text_files(path):
            raise SetupError(f"{path} holds no .txt file. Name its files in `path` or `splits`.")
        return splits_by_name(text_files(path) or [path], path)

    def open_split(self, paths: list[Location], settings: NoKeys, state: State) -> Source:
        def index(file: StoredFile) -> Arrays:
            if file.size < 2:
                raise SetupError(f"{file.path} is too short for an input and a target")
            return state.remember("characters", [file.path], file.stamp, lambda: _index(file))

        stored = copies.local_files(paths, state)
        return TextWindows(stored, [index(file) for file in stored], state)
