"""The ways of pairing recordings with transcripts."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwire._core.text import shorten
from batchwire_server.errors import SetupError
from batchwire_server.storage import files, lists

AUDIO_EXTENSIONS = (".wav", ".flac")


@dataclass(frozen=True)
class Manifest:
    root: Path
    recordings: list[str]
    transcripts: list[str]
    inline: bool = False
    """The transcripts are the words themselves, not paths."""


def is_manifest(path: Path) -> bool:
    if path.is_dir():
        return os.path.isdir(path / "wav") and os.path.isdir(path / "txt")
    if files.extension(path.name) not in (".csv", ".tsv", ".json") or not path.is_file():
        return False
    start = lists.first_text(path).lower()
    return any(extension in start for extension in AUDIO_EXTENSIONS)


def read_manifest(path: Path) -> Manifest:
    if path.is_dir():
        found = sorted(f + name for f, names in files.walk(path / "wav") for name in names)
        names = [name for name in found if files.extension(name) in AUDIO_EXTENSIONS]
        texts = [f"txt/{name.rpartition('.')[0]}.txt" for name in names]
        return Manifest(path, [f"wav/{name}" for name in names], texts)
    if files.extension(path.name) == ".json":
        return _read_json(path)
    rows = lists.read_rows(path, 2, "a WAV or FLAC path and a transcript's path", _parse)
    return Manifest(path.parent, [row[0] for row in rows], [row[1] for row in rows])


def _parse(cells: list[str]) -> list[str] | None:
    for ordered in (cells, cells[::-1]):
        if files.extension(ordered[0]) in AUDIO_EXTENSIONS:
            return [lists.listed_path(cell) for cell in ordered]
    return None


def _read_json(path: Path) -> Manifest:
    try:
        content = json.loads(lists.read_text(path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None

    def text(entry: Any, *keys: str) -> str:
        values = {k.lower(): v for k, v in entry.items()} if isinstance(entry, dict) else {}
        value = next((values[key] for key in keys if key in values), None)
        if not isinstance(value, str) or "\0" in value:
            found = shorten(json.dumps(entry), 200)
            raise SetupError(f"{path}: expected an object with text in {keys[0]!r}, found {found}")
        return value

    if not isinstance(content, dict):
        raise SetupError(f"{path}: expected an object with `root_path` and `samples`")
    if isinstance(content.get("samples"), list):
        root = lists.listed_path(text(content, "root_path")) if content.get("root_path") else ""
        recordings, transcripts = (
            [lists.listed_path(text(entry, key)) for entry in content["samples"]]
            for key in ("wav_path", "transcript_path")
        )
        return Manifest(path.parent / root, recordings, transcripts)
    # SpeechBrain's layout
    recordings = [text(entry, "wav").removeprefix("{data_root}/") for entry in content.values()]
    words = [text(entry, "wrd", "words") for entry in content.values()]
    return Manifest(path.parent, recordings, words, inline=True)
