"""NumPy arrays whose first axis is the samples: an .npz archive, or .npy files side by side."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from batchwire._core.fields import Field
from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.inference import Kind, is_coordinates_name
from batchwire_server.sources.records import Records
from batchwire_server.sources.splits import split_named
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.packed import (
    PackedFile,
    StoredArray,
    npz_names,
    open_npy,
    open_npz_member,
)

Columns = dict[str, list[StoredArray]]


@dataclass(frozen=True)
class ArraySettings:
    kinds: dict[str, Kind] = field(default_factory=dict)


def _split_and_rest(name: str) -> tuple[str | None, str]:
    """x_train is the field x of the split train."""
    words = re.split(r"[_.-]", name)
    split = next(filter(None, map(split_named, words)), None)
    return split, "_".join(word for word in words if not split_named(word)) or "data"


def _arrays_at(path: Path, state: State) -> list[tuple[str | None, str, StoredArray]]:
    found = []
    for file in files.contents(path, ".npy", ".npz"):
        split, rest = _split_and_rest(file.stem) if path.is_dir() else (None, "data")
        if file.suffix.lower() == ".npy":
            found.append((split, rest, open_npy(PackedFile.at(file))))
            continue
        for member in npz_names(file):
            own_split, name = _split_and_rest(member)
            found.append((own_split or split, name, open_npz_member(file, member, state)))
    if not found:
        raise SetupError(f"{path}: expected .npy or .npz files with arrays in them")
    return found


def _field(name: str, array: StoredArray, sizes: set[tuple[int, ...]], kind: str | None) -> Field:
    dtype, shape = array.dtype.name, array.shape[1:]
    is_integer, bounds = array.dtype.kind in "iu", (0, 255) if dtype == "uint8" else None
    if kind is None:
        if len(shape) in (3, 4) and shape[-1] in (1, 3, 4) and (bounds or not is_integer):
            kind = "image" if len(shape) == 3 else "clip"
        elif array.dtype.kind in "biu" and shape in sizes:
            kind = "mask"
        elif is_coordinates_name(name):
            kind = "coordinates"
        else:
            is_target = name in ("y", "target", "targets") or "label" in name
            kind = "tensor" if shape and not is_target and (bounds or not is_integer) else "plain"
    if len(shape) != {"image": 3, "clip": 4, "mask": 2}.get(kind, len(shape)):
        raise SetupError(f"{array.file.shown}: {name!r} has the shape {shape}, which no {kind} has")
    if is_integer and not shape and dtype != "uint64":
        return Field("int64")
    return Field(dtype, shape, kind, bounds, widens=kind == "mask" and is_integer)


def _source(columns: Columns, settings: ArraySettings, state: State) -> Source:
    for name, arrays in columns.items():
        if len(arrays) != max(map(len, columns.values())) or not all(a.shape for a in arrays):
            raise SetupError(f"{arrays[0].file.shown}: {name!r} is not an array of every sample")
    sizes: set[tuple[int, ...]] = {
        arrays[0].shape[1:3] for arrays in columns.values() if len(arrays[0].shape) == 4
    }
    schema = {
        n: _field(n, arrays[0], sizes, settings.kinds.get(n)) for n, arrays in columns.items()
    }
    return Records(columns, schema, state)


class ArraysFormat(Format[ArraySettings]):
    name = "arrays"
    settings = ArraySettings

    def recognises(self, path: Path) -> bool:
        return bool(files.contents(path, ".npy", ".npz"))

    def open_paths(
        self, paths: list[Path], settings: ArraySettings, state: State
    ) -> dict[str, Source]:
        splits: dict[str, Columns] = {}
        for split, name, array in (each for path in paths for each in _arrays_at(path, state)):
            splits.setdefault(split or "train", {}).setdefault(name, []).append(array)
        return {split: _source(columns, settings, state) for split, columns in splits.items()}

    def open(self, splits: Splits, settings: ArraySettings, state: State) -> dict[str, Source]:
        sources = {}
        for split, paths in splits.items():
            found = self.open_paths(paths, settings, state)
            if len(found) > 1 and split not in found:
                raise SetupError(
                    f"{paths[0]} holds the splits {', '.join(found)}, but no {split!r}"
                )
            sources[split] = found.get(split) or next(iter(found.values()))
        return sources
