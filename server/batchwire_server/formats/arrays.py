"""NumPy arrays whose first axis is the samples: an .npz archive, or .npy files side by side."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from batchwire_server.core.parallel import in_threads
from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.evidence import Evidence, Seen
from batchwire_server.sources.fingerprints import kinds_variants, words_for_arrays
from batchwire_server.sources.inference import decide
from batchwire_server.sources.kinds import USUAL_CHANNELS, check_kinds
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.sources.records import Records
from batchwire_server.sources.splits import split_named
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.containers.npy import npz_names, open_known_npy, open_npz_member
from batchwire_server.storage.locations import BucketPath, Location
from batchwire_server.storage.stored_arrays import StoredArray

Columns = dict[str, list[StoredArray]]

_NUMBER = re.compile(r"[0-9a-f]{8,}|\d+")
_MOST_FIELDS, _MOST_NUMBERED_FIELDS = 32, 3
_NO_READER = 'cannot be served as arrays: stack them, or read them with format = "python".'


@dataclass(frozen=True)
class ArraySettings:
    kinds: dict[str, str] = field(default_factory=dict)
    first_axis: Literal["samples"] | None = None
    """Unset, a folder is refused if its files may each be one sample."""

    def __post_init__(self) -> None:
        check_kinds(self.kinds)


def _split_and_rest(name: str) -> tuple[str | None, str]:
    """x_train is the field x of the split train."""
    words = re.split(r"[_.-]", name)
    split = next(filter(None, map(split_named, words)), None)
    return split, "_".join(word for word in words if not split_named(word)) or "data"


def _arrays_at(path: Location, state: State) -> list[tuple[str | None, str, StoredArray]]:
    found = []
    for file in files.contents(path, ".npy", ".npz"):
        split, rest = _split_and_rest(file.stem) if files.is_folder(path) else (None, "data")
        if file.suffix.lower() == ".npy":
            found.append((split, rest, open_known_npy(files.stored(file), state)))
            continue
        for member in npz_names(file):
            own_split, name = _split_and_rest(member)
            found.append((own_split or split, name, open_npz_member(file, member, state)))
    if not found:
        raise SetupError(f"{path}: expected .npy or .npz files with arrays in them")
    return found


def _check_npy_files(folder: Location, stems: Sequence[str]) -> None:
    """Refuse files that look like one for each sample, not for each field."""
    series = Counter(_NUMBER.sub("#", stem) for stem in stems)
    has_unnumbered = any("#" not in pattern for pattern in series)
    longest = max(series.values(), default=0)
    if len(stems) > _MOST_FIELDS or longest > (_MOST_NUMBERED_FIELDS if has_unnumbered else 1):
        raise NeedsKeys(
            f"{folder} holds {len(stems):,} .npy files, such as {stems[0]} and {stems[1]}. One "
            f"file for each sample {_NO_READER} If they are shards, list them in `path`. If each "
            "is one field, and its first axis is the samples",
            {"first_axis": "samples"},
        )


def _check_npz_files(paths: Sequence[Location], state: State) -> None:
    """Refuse archives that may each be one sample. Nothing but their shapes can tell."""
    by_members: dict[tuple[str, ...], Location] = {}
    for path in paths:
        names = tuple(sorted(npz_names(path)))
        first = by_members.setdefault(names, path)
        if first == path or not names:
            continue
        shapes = {name: open_npz_member(first, name, state).shape for name in names}
        ranks = set(map(len, shapes.values()))
        # Very many archives of points and their labels are more likely clouds than shards.
        has_labels = 1 in ranks and max(ranks) > (1 if len(paths) <= _MOST_FIELDS else 2)
        has_images = any(len(each) == 4 and each[3] in USUAL_CHANNELS for each in shapes.values())
        has_tokens = len(shapes.get("input_ids", ())) == 2
        lengths = {(_split_and_rest(name)[0], shape[:1]) for name, shape in shapes.items()}
        if len(lengths) > len(dict(lengths)) or 0 in ranks:
            raise SetupError(
                f"{first} holds arrays of the shapes {shapes}, whose first axis is not the "
                f"samples. One file for each sample {_NO_READER}"
            )
        if has_labels or has_images or has_tokens:
            return
        raise NeedsKeys(
            f"{first} and {path.name} hold arrays such as {shapes}, which may be one sample or "
            f"many. One file for each sample {_NO_READER} If their first axis is the samples",
            {"first_axis": "samples"},
        )


def _check_first_axis(folder: Location, state: State) -> None:
    by_split: dict[str | None, list[Location]] = {}
    for file in files.contents(folder, ".npy", ".npz"):
        by_split.setdefault(_split_and_rest(file.stem)[0], []).append(file)
    for found in by_split.values():
        _check_npy_files(folder, [file.stem for file in found if file.suffix.lower() == ".npy"])
        _check_npz_files([file for file in found if file.suffix.lower() == ".npz"], state)


def _seen(array: StoredArray) -> Seen:
    dtype, shape = array.dtype.name, array.shape[1:]
    is_label = not shape and array.dtype.kind in "iu" and dtype != "uint64"
    return Seen("int64" if is_label else dtype, (shape,), is_fixed=True)


def _source(columns: Columns, settings: ArraySettings, state: State) -> Source:
    most = max(map(len, columns.values()))
    for name, arrays in columns.items():
        if len(arrays) != most or not all(array.shape for array in arrays):
            raise SetupError(f"{arrays[0].file.path}: {name!r} is not an array of every sample")
    firsts = {name: arrays[0] for name, arrays in columns.items()}
    evidence = Evidence({name: _seen(array) for name, array in firsts.items()}, settings.kinds)
    try:
        schema = decide(evidence)
    except ValueError as error:
        raise SetupError(f"{next(iter(firsts.values())).file.path}: {error}") from None
    words = [words_for_arrays(firsts, kinds) for kinds in kinds_variants(settings.kinds)]
    source = Records(columns, schema, state, words)
    source.evidence = evidence
    return source


class ArraysFormat(Format[ArraySettings]):
    name = "arrays"
    settings = ArraySettings

    def recognises(self, path: Location) -> bool:
        return bool(files.contents(path, ".npy", ".npz"))

    def open_paths(
        self, paths: list[Location], settings: ArraySettings, state: State
    ) -> dict[str, Source]:
        for path in paths:
            if files.is_folder(path) and not settings.first_axis:
                _check_first_axis(path, state)
        splits: dict[str, Columns] = {}
        spread = in_threads if any(isinstance(path, BucketPath) for path in paths) else map
        for found in spread(functools.partial(_arrays_at, state=state), paths):
            for split, name, array in found:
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
