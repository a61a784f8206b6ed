"""Files of token ids, as windows whose targets are one token further on."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwire._core.fields import Field
from batchwire_server.core import tables
from batchwire_server.core.arrays import fingerprint
from batchwire_server.core.parallel import parallel_map
from batchwire_server.errors import SetupError
from batchwire_server.formats.token_files import Layout, index_beside, layout_of
from batchwire_server.sources.base import Count, Source
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.sources.shards import ShardedFormat
from batchwire_server.sources.windows import Windows
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.bulk import probes
from batchwire_server.storage.locations import Location
from batchwire_server.storage.remembering import remember_about
from batchwire_server.storage.stored import StoredFile
from batchwire_server.storage.stored_arrays import StoredArray, ready_to_serve


@dataclass(frozen=True)
class TokenOptions:
    sequence_length: Count = 1024
    stride: Count | None = None


@dataclass(frozen=True)
class TokenSettings(TokenOptions):
    dtype: Literal["", "uint8", "uint16", "uint32", "int16", "int32", "int64"] = ""


class TokenWindows(Windows):
    def __init__(self, arrays: Sequence[StoredArray], defaults: TokenOptions, state: State) -> None:
        super().__init__(arrays)
        self._defaults = defaults
        self._content = fingerprint(
            arrays[0].dtype.name, probes([array.file for array in arrays], state)
        )
        if any(array.offset for array in arrays):  # 0.1.0 took these files' headers for tokens
            self._content = fingerprint(self._content, [array.offset for array in arrays])
        self._configure(defaults)

    def with_options(self, options: Mapping[str, Any]) -> Source:
        changed = copy.copy(self)
        changed._configure(
            tables.convert({**vars(self._defaults), **options}, TokenOptions, what="option")
        )
        return changed

    def _configure(self, options: TokenOptions) -> None:
        length = options.sequence_length
        field = Field(self.arrays[0].dtype.name, (length,), widens=True)
        self.cut([len(array) for array in self.arrays], length, options.stride, field)
        self.fingerprint = fingerprint(self._content, self.length, self.stride)


def _layout_of(pair: tuple[StoredFile, StoredFile | None]) -> Layout:
    return layout_of(*pair)


def _layouts(stored: list[StoredFile], state: State) -> list[Layout]:
    pairs = [(file, index_beside(file)) for file in stored]
    indexes = [index for _, index in pairs if index]

    def compute() -> list[list[Any]]:
        found = parallel_map(_layout_of, pairs, f"indexing {stored[0].path.parent}", "files")
        return [list(layout) for layout in found]

    found = remember_about(state, "tokens", [*stored, *indexes], compute)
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
        stored = [files.stored(path) for path in paths]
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
        options = TokenOptions(settings.sequence_length, settings.stride)
        return TokenWindows(ready_to_serve(arrays, state), options, state)
