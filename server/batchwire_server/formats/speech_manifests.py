"""The ways of pairing recordings with transcripts."""

import json
import logging
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from batchwire._core.text import shorten
from batchwire_server.errors import SetupError
from batchwire_server.storage import files, lists
from batchwire_server.storage.locations import Location

AUDIO_EXTENSIONS = (".wav", ".flac")

_START_KEYS = ("start", "offset", "begin", "start_time", "begin_time", "start_seg")
_END_KEYS = ("stop", "end", "stop_time", "end_time", "end_seg")
_ROOT_VARIABLE = re.compile(r"^\{\w+\}/")  # such as {data_root}/

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Manifest:
    root: Location
    recordings: list[str]
    transcripts: list[str]
    inline: bool = False
    """The transcripts are the words themselves, not paths."""
    ends: dict[int, tuple[str, float]] = field(default_factory=dict)
    """The key and value with which some entries say where they end."""


def is_manifest(path: Location) -> bool:
    if files.is_folder(path):
        try:
            return files.is_folder(path / "wav") and files.is_folder(path / "txt")
        except PermissionError:  # it may be any subfolder of another layout
            return False
    if files.extension(path.name) not in (".csv", ".tsv", ".json") or not files.is_file(path):
        return False
    start = lists.first_bytes(path).lower()
    return any(extension.encode() in start for extension in AUDIO_EXTENSIONS)


def read_manifest(path: Location, root_folder: Location | None) -> Manifest:
    if files.is_folder(path):
        return _read_folder(path)
    if files.extension(path.name) in (".json", ".jsonl"):
        return _read_json(path, root_folder)
    rows = lists.read_rows(path, 2, "a WAV or FLAC path and a transcript's path", _parse)
    return Manifest(root_folder or path.parent, [row[0] for row in rows], [row[1] for row in rows])


def part_refused(path: Location, recording: str, key: str, value: Any) -> SetupError:
    return SetupError(
        f"{path}: an entry is only a part of {recording} ({key} is {shorten(repr(value), 40)}), "
        "and parts are not read. Cut the recordings into a file for each transcript."
    )


def _read_folder(path: Location) -> Manifest:
    if not is_manifest(path):
        raise SetupError(
            f"{path} holds neither the folders wav and txt, nor a CSV or JSON manifest that names "
            "WAV or FLAC files"
        )
    found = sorted(folder + name for folder, names in files.tree(path / "wav") for name in names)
    names = [name for name in found if files.extension(name) in AUDIO_EXTENSIONS]
    if others := [name for name in found if files.extension(name) not in AUDIO_EXTENSIONS]:
        message = "%s: passed over %d files that are not WAV or FLAC, such as %s"
        log.warning(message, path / "wav", len(others), others[0])
    texts = [f"txt/{name.rpartition('.')[0]}.txt" for name in names]
    return Manifest(path, [f"wav/{name}" for name in names], texts)


def _parse(cells: list[str]) -> list[str] | None:
    for ordered in (cells, cells[::-1]):
        if files.extension(ordered[0]) in AUDIO_EXTENSIONS:
            return [lists.listed_path(cell) for cell in ordered]
    return None


def _is_another_object(error: json.JSONDecodeError) -> bool:
    return error.msg == "Extra data" and error.doc.startswith("{", error.pos)


def _load_json(path: Location) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise SetupError(
                f"{path} has the key {shorten(key, 100)!r} twice, so one would be lost"
            )
        return table

    json_lines = SetupError(
        f"{path} is in JSON Lines, as NeMo's manifests are, and those are not read. Convert it to "
        'SpeechBrain\'s JSON: {"ID": {"wav": "PATH", "wrd": "WORDS"}, ...}.'
    )
    try:
        content = json.loads(lists.read_text(path), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and _is_another_object(error):
            raise json_lines from None
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path}: expected an object with `root_path` and `samples`")
    if "audio_filepath" in content:
        raise json_lines
    return content


def _by_lower_case(entry: Any) -> dict[str, Any]:
    return {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}


def _text(path: Location, entry: Any, *keys: str) -> str:
    values = _by_lower_case(entry)
    value = next((values[key] for key in keys if key in values), None)
    if isinstance(value, dict) and "file" in value:  # SpeechBrain's other way to name a part
        raise part_refused(path, shorten(str(value["file"]), 200), keys[0], value)
    if not isinstance(value, str) or "\0" in value:
        found = shorten(json.dumps(entry), 200)
        raise SetupError(f"{path}: expected an object with text in {keys[0]!r}, found {found}")
    return value


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.inf


def _ends(
    path: Location, entries: list[Any], recordings: list[str]
) -> dict[int, tuple[str, float]]:
    """Refuses an entry that starts inside its recording."""
    ends = {}
    for index, entry in enumerate(entries):
        values = {key: value for key, value in _by_lower_case(entry).items() if value is not None}
        starts = [key for key in _START_KEYS if key in values]
        for key in starts:
            if _number(values[key]) != 0:
                raise part_refused(path, recordings[index], key, values[key])
        # Without a start, a duration only describes the recording.
        keys = (*_END_KEYS, "duration") if starts else _END_KEYS
        if end := next((key for key in keys if key in values), None):
            ends[index] = end, _number(values[end])
    return ends


def _read_json(path: Location, root_folder: Location | None) -> Manifest:
    content = _load_json(path)
    if isinstance(entries := content.get("samples"), list):  # deepspeech.pytorch's layout
        below = _text(path, content, "root_path") if content.get("root_path") else ""
        recordings, transcripts = (
            [lists.listed_path(_text(path, entry, key)) for entry in entries]
            for key in ("wav_path", "transcript_path")
        )
        root = root_folder or path.parent / lists.listed_path(below)
        return Manifest(root, recordings, transcripts, ends=_ends(path, entries, recordings))
    entries = list(content.values())  # SpeechBrain's
    named = (lists.listed_path(_text(path, entry, "wav")) for entry in entries)
    recordings = [_ROOT_VARIABLE.sub("", name) for name in named]
    words = [_text(path, entry, "wrd", "words") for entry in entries]
    ends = _ends(path, entries, recordings)
    return Manifest(root_folder or path.parent, recordings, words, inline=True, ends=ends)
