"""Files of token ids, as windows whose targets are one token further on."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwire._core.fields import Field
from batchwire_server.core import tables
from batchwire_server.core.arrays import Indices, Parts, Samples, fingerprint
from batchwire_server.errors import SetupError
from batchwire_server.formats.token_files import Layout, index_beside, layout_of
from batchwire_server.sources.base import Count, Source
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.sources.shards import ShardedFormat
from batchwire_server.state import State
from batchwire_server.storage import copies
from batchwire_server.storage.bulk import probes
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored import StoredFile
from batchwire_server.storage.stored_arrays import StoredArray


@dataclass(frozen=True)
class TokenOptions:
    sequence_length: Count = 1024
    stride: Count | None = None


@dataclass(frozen=True)
class TokenSettings(TokenOptions):
    dtype: Literal["", "uint8", "uint16", "uint32", "int16", "int32", "int64"] = ""


class TokenWindows(Source):
    takes_options = True

    def __init__(self, arrays: Sequence[StoredArray], defaults: TokenOptions, state: State) -> None:
        self._arrays, self._defaults = arrays, defaults
        self._content = fingerprint(
            arrays[0].dtype.name, probes([array.file for array in arrays], state)
        )
        if any(array.offset for array in arrays):  # 0.1.0 took these files' headers for tokens
            self._content = fingerprint(self._content, [array.offset for array in arrays])
        self.files = [array.part for array in arrays]
        self._cut(defaults)

    def with_options(self, options: Mapping[str, Any]) -> Source:
        changed = copy.copy(self)
        changed._cut(
            tables.convert({**vars(self._defaults), **options}, TokenOptions, what="option")
        )
        return changed

    def _cut(self, options: TokenOptions) -> None:
        self._length, self._stride = (
            options.sequence_length,
            options.stride or options.sequence_length,
        )
        self._parts = Parts(
            [max(0, (len(a) - self._length - 1) // self._stride + 1) for a in self._arrays]
        )
        field = Field(self._arrays[0].dtype.name, (self._length,), widens=True)
        self.schema = {"input": field, "target": field}
        self.fingerprint = fingerprint(self._content, self._length, self._stride)

    def __len__(self) -> int:
        return len(self._parts)

    def key(self, index: int) -> str:
        part, window = self._parts.find(index)
        return f"{self._arrays[part].file.name}:{window * self._stride}"

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        parts = self._parts.starts.searchsorted(indices, "right") - 1
        starts = (indices - self._parts.starts[parts]) * self._stride
        windows = np.empty((len(indices), self._length + 1), self.schema["input"].dtype)
        for part in np.unique(parts).tolist():
            rows = parts == part
            windows[rows] = self._arrays[part].take(
                starts[rows, None] + np.arange(self._length + 1)
            )
        return {"input": windows[:, :-1], "target": windows[:, 1:]}


def _layouts(stored: list[StoredFile], state: State) -> list[Layout]:
    pairs = [(file, index_beside(file)) for file in stored]
    stamp = [[file.stamp, index and index.stamp] for file, index in pairs]

    def compute() -> list[list[Any]]:
        return [list(layout_of(*pair)) for pair in pairs]

    found = state.remember_value("tokens", [file.path for file in stored], stamp, compute)
    return [Layout(*each) for each in found]


def _declared_dtype(stored: list[StoredFile], layouts: list[Layout]) -> str:
    for file, layout in zip(stored, layouts, strict=True):
        if not layout.is_tokens:
            name = np.dtype(layout.dtype).name
            raise NeedsKeys(
                f"{file.path} does not say that it holds token ids. If it does, and they are "
                + name,
                {"dtype": name},
            )
    return str(np.dtype(layouts[0].dtype).name)


class TokensFormat(ShardedFormat[TokenSettings]):
    name = "tokens"
    settings = TokenSettings
    endings = (".bin", ".tokens")

    def open_shards(self, paths: list[Location], settings: TokenSettings, state: State) -> Source:
        stored = copies.local_files(paths, state)
        layouts = _layouts(stored, state)
        name = settings.dtype or _declared_dtype(stored, layouts)
        arrays = []
        for file, layout in zip(stored, layouts, strict=True):
            dtype = np.dtype(name).newbyteorder("<")
            if layout.declared_by:
                dtype = np.dtype(layout.dtype)
                if dtype.name != name:
                    raise SetupError(
                        f"{file.path} holds {dtype.name}, as {layout.declared_by} says, but is to "
                        f"be read as {name}. Set dtype to what all the split's files hold."
                    )
            size = file.size - layout.offset
            if size % dtype.itemsize or not size:
                raise SetupError(f"{file.path}: {size:,} bytes are no whole run of {dtype.name}")
            arrays.append(StoredArray(file, dtype, (size // dtype.itemsize,), layout.offset))
        return TokenWindows(arrays, TokenOptions(settings.sequence_length, settings.stride), state)
