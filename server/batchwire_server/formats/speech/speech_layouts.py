"""Recognises the layouts of speech datasets, and finds their splits.

`find_splits` is the entry point, for both the `speech` format and discovery. It knows manifest
files, Common Voice, LibriSpeech, TIMIT, LJSpeech, Kaldi, Lhotse, and `wav/` next to `txt/`.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from batchwire_server.errors import SetupError
from batchwire_server.formats.speech import kaldi, lhotse
from batchwire_server.formats.speech.corpora import CHAPTER_ENDING
from batchwire_server.formats.speech.speech_settings import AUDIO_COLUMNS
from batchwire_server.sources.base import Splits
from batchwire_server.sources.config_proposals import NeedsKeys, location, toml
from batchwire_server.sources.layout.media_types import IMAGES, MEDIA_TYPES, RECORDINGS, VIDEOS
from batchwire_server.sources.layout.split_names import (
    series_of,
    split_of_folder,
    splits_by_name,
    splits_in_name,
)
from batchwire_server.storage import files
from batchwire_server.storage.locations import Location
from batchwire_server.storage.tables import list_files, record_tables

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_OTHER_TABLES = (".json", ".parquet", *record_tables.JSON_LINES)
_TRIED_IN_SERIES = 8
_MAX_LISTS = 32
_LIBRISPEECH_PART = r"(train|dev|test)[-_](clean|other)([-_]\d+)?"
_COMMON_VOICE_SPLITS = {"train.tsv": "train", "dev.tsv": "val", "test.tsv": "test"}


def _ending(extensions: frozenset[str]) -> bytes:
    return rb"\.(%s)" % "|".join(sorted(each[1:] for each in extensions)).encode()


_CELL_END = rb'"? *([,;|\t\r\n]|$)'
_RECORDING_CELL = re.compile(_ending(RECORDINGS.extensions) + _CELL_END)
_OTHER_CELL = re.compile(_ending(IMAGES.extensions | VIDEOS.extensions) + _CELL_END)
_RECORDING_VALUE = re.compile(
    rb'(?<!\\)"(%s)"\s*:\s*"(?!https?:)[^"\n]{0,1000}%s"|^\s*{[^\n]*(?<!\\)"audio_filepath"\s*:'
    % ("|".join(AUDIO_COLUMNS).encode(), _ending(RECORDINGS.extensions))
)


def _if_permitted(test: Callable[[], bool]) -> bool:
    """Run a test, and return False if permission is denied.

    The tested folder may be any subfolder of an unrelated layout, so it need not be readable.
    """
    with contextlib.suppress(PermissionError):
        return test()
    return False


def has_wav_and_txt(path: Location) -> bool:
    """Return whether a folder has the subfolders `wav` and `txt`."""
    return _if_permitted(lambda: files.is_folder(path / "wav") and files.is_folder(path / "txt"))


def is_kaldi(path: Location) -> bool:
    """Return whether a folder is a Kaldi data folder, which has a `wav.scp`."""
    return _if_permitted(lambda: files.is_file(path / kaldi.RECORDINGS))


def _leads_to(path: Location, folders: str, ending: str, depth: int = 3) -> bool:
    """Return whether a folder holds recordings and a file with this ending, at or below `path`.

    At each level, only the first subfolder that matches the pattern `folders` is searched.
    """
    names = files.names_in(path)
    if f"{ending}\0" in "\0".join([*names, ""]).lower():
        return any(map(RECORDINGS.is_name, names))
    below = [each for each in files.subfolders(path) if re.fullmatch(folders, each.name.lower())]
    return bool(depth and below) and _leads_to(below[0], folders, ending, depth - 1)


def is_librispeech(path: Location) -> bool:
    """Return whether a folder is the LibriSpeech corpus, or one part, speaker or chapter of it."""
    return _if_permitted(lambda: _leads_to(path, rf"\d+|{_LIBRISPEECH_PART}", CHAPTER_ENDING))


def is_timit(path: Location) -> bool:
    """Return whether a folder is the TIMIT corpus, or one split, dialect or speaker of it."""
    return _if_permitted(lambda: _leads_to(path, r"train|test|dr\d|[fm][a-z]{3}\d", ".phn"))


def _lists_ids(path: Location) -> bool:
    """Return whether a file's lines start with the ids of files in `wavs/`, as LJSpeech's do."""
    if not (files.can_list(path) and files.is_folder(path.parent / "wavs")):
        return False
    # Several lines are tried, because the first may be a header.
    lines = list_files.first_bytes(path).decode(errors="replace").strip().splitlines()[:5]
    ids = (re.split("[,;|\t]", line)[0].strip('\ufeff" ') for line in lines)
    is_listed = any(list_files.is_file_in(path.parent, f"wavs/{each}.wav") for each in ids)
    return is_listed or (path.stem == "metadata" and any("|" in line for line in lines))


def _is_manifest(path: Location) -> bool:
    """Return whether a quick look shows a table that names recordings."""
    extension = files.extension(path.name)
    if path.name == _METADATA[2] and files.is_file(path):
        _, first = next(record_tables.parquet_records(path), (0, {}))
        names = (value for key, value in first.items() if key.lower() in AUDIO_COLUMNS)
        return any(isinstance(name, str) and RECORDINGS.is_name(name) for name in names)
    if extension not in (".csv", ".tsv", ".json", *record_tables.JSON_LINES) or not files.is_file(
        path
    ):
        return False
    start = list_files.first_bytes(path).lower()
    if extension not in record_tables.JSON_LINES and (b".wav" in start or b".flac" in start):
        return True
    if extension not in (".csv", ".tsv"):
        return bool(_RECORDING_VALUE.search(start))
    return not _OTHER_CELL.search(start) if _RECORDING_CELL.search(start) else _lists_ids(path)


def _is_list(path: Location) -> bool:
    """Return whether a text file has lines of `recording|words`, as for Coqui and Tacotron."""
    if not files.is_file(path) or b"|" not in (start := list_files.first_bytes(path).lower()):
        return False
    names = re.findall(rb"(?m)^[^|\n]*%s *\|" % _ending(RECORDINGS.extensions), start)
    return 2 * len(names) >= max(1, start.count(b"\n") - 2) or _lists_ids(path)


def _manifests_among(tables: Sequence[Location]) -> list[Location]:
    """Return the tables that are manifests. A long numbered series is judged by its first few."""
    tried, series_with_manifests, found = Counter[str](), set(), []
    for path in tables:
        tried[series := series_of(path.name)] += 1
        if (tried[series] <= _TRIED_IN_SERIES or series in series_with_manifests) and _is_manifest(
            path
        ):
            series_with_manifests.add(series)
            found.append(path)
    return found


def manifests_in(path: Location) -> list[Location]:
    """Return the speech manifests in a folder, or `path` itself if it is one.

    Only the first sort that exists is returned: Lhotse cuts, Lhotse supervisions, tables or text
    lists.
    """
    named = files.named(path, lhotse.NAME.fullmatch, but_not=MEDIA_TYPES)
    found = list(filter(lhotse.is_manifest, named))
    return (
        list(filter(lhotse.has_cuts, found))
        or found
        or _manifests_among(files.contents(path, ".csv", ".tsv", *_OTHER_TABLES))
        or list(filter(_is_list, files.contents(path, ".txt")[:_MAX_LISTS]))
    )


def _common_voice(found: list[Location]) -> Splits:
    """Return Common Voice's splits, or nothing if these are not its tables.

    Its other tables are ignored, because they repeat these or list clips that were rejected.
    """
    by_name = {each.name: each for each in found}
    names = {name: split for name, split in _COMMON_VOICE_SPLITS.items() if name in by_name}
    if not names and "validated.tsv" in by_name:
        names = {"validated.tsv": "train"}
    if not names or b"client_id" not in list_files.first_bytes(by_name[min(names)]):
        return {}
    return {split: [by_name[name]] for name, split in names.items()}


def _splits_of_parts(parts: Mapping[str, Location]) -> Splits:
    """Turn the named parts of a corpus, such as `train-clean-100` and `dev-other`, into splits.

    Evaluation parts keep their names, because they are scored separately. LibriSpeech's training
    parts are merged into `train`. Other corpora's are not, because parts such as Kaldi's
    `train_10k` and `train_sp` repeat each other's utterances.
    """
    for_training = [name for name in parts if splits_in_name(name) == {"train"}]
    splits: Splits = {}
    for name, path in parts.items():
        is_train = name in for_training and (
            len(for_training) == 1 or re.fullmatch(_LIBRISPEECH_PART, name)
        )
        split = "train" if is_train else name if re.search(r"\d", name) else split_of_folder(name)
        splits.setdefault(split or name, []).append(path)
    carved = [name for name in parts if {"train"} < splits_in_name(name)]
    if carved and "train" in parts:
        raise NeedsKeys(
            f"{parts[carved[0]]} may be a part of train that is held out. To use it, name under "
            "`splits` a training set that lacks it. To train on all of train",
            location({name: paths for name, paths in splits.items() if name not in carved}),
        )
    return splits


def splits_of_manifests(found: list[Location], path: Location) -> Splits:
    """Assign the manifests that were `found` in the folder `path` to splits, by their names."""
    names = [lhotse.NAME.fullmatch(each.name) for each in found if lhotse.is_manifest(each)]
    parts = {name[3][1:]: each for name, each in zip(names, found, strict=False) if name}
    if len(parts) == len(found) > 1 and "" not in parts:
        return _splits_of_parts(parts)
    return _common_voice(found) or splits_by_name(found, path)


def _manifests_in_splits(path: Location) -> Splits:
    """Find the manifests in split folders, as Hugging Face and Lhotse write them.

    Examples are `train/metadata.csv` and `train/supervisions.jsonl.gz`.
    """
    splits: Splits = {}
    for folder in files.subfolders(path):
        if name := split_of_folder(folder.name):
            with contextlib.suppress(PermissionError):
                found = manifests_in(folder)
                usual = [each for each in found if each.name in _METADATA][:1]
                if usual := usual or list(filter(lhotse.is_manifest, found)):
                    splits.setdefault(name, []).extend(usual)
    return splits


def find_splits(path: Location) -> Splits:
    """Return the manifests or folders of each split, or none if the path has no known layout."""
    if not files.is_folder(path):
        return {"train": [path]} if manifests_in(path) or path.name == kaldi.RECORDINGS else {}
    if has_wav_and_txt(path):
        _check_no_splits_are_listed(path)
        return {"train": [path]}
    folders = files.subfolders(path)
    if is_timit(path):
        parts = {each.name: each for each in folders if split_of_folder(each.name)}
        return _splits_of_parts(parts) or {"train": [path]}
    if found := manifests_in(path) or list(filter(has_wav_and_txt, folders)):
        return splits_of_manifests(found, path)
    if is_librispeech(path):
        parts = {each.name: each for each in folders if re.fullmatch(_LIBRISPEECH_PART, each.name)}
        return _splits_of_parts(parts) or {"train": [path]}
    if is_kaldi(path):
        return {"train": [path]}
    parts = {each.name: each for each in folders if is_kaldi(each)}
    return _manifests_in_splits(path) or _splits_of_parts(parts)


def _check_no_splits_are_listed(folder: Location) -> None:
    """Refuse a `wav/` folder whose manifests divide it into splits.

    Serving the whole folder as one split would put held-out recordings into training.
    """
    try:
        splits = splits_by_name(manifests_in(folder), folder)
    except SetupError:
        return
    if splits.keys() - {"train"}:
        raise NeedsKeys(
            f"{folder} has manifests for the splits {', '.join(splits)}, which its folder wav "
            f"holds together. To train on them all, set splits = {toml({'train': folder})}. To "
            "keep them apart",
            location(splits),
        )
