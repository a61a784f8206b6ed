"""Looking up what a manifest names: the recordings' lengths and rates, and the transcripts."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwire_server.core.arrays import Indices, fingerprint
from batchwire_server.core.parallel import parallel_map
from batchwire_server.decoders import mp3
from batchwire_server.decoders.audio_parts import read_header
from batchwire_server.decoders.blocks import Blocks
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats.speech.entries import Manifest
from batchwire_server.formats.speech.segments import spans
from batchwire_server.formats.speech.settings import SpeechSettings
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.state import Arrays, State
from batchwire_server.storage import files, lists, view
from batchwire_server.storage.file_table import FileTable, Listing, Names

_HEADER_BYTES = 1 << 14
_FOLDERS_TRIED = 32

ENTRY = np.dtype(
    [
        ("file", np.int64),  # its number in the table
        ("rate", np.int64),  # 0 if the file is no recording; it is named when a trainer reaches it
        ("start", np.int64),
        ("length", np.int64),
        ("is_part", bool),
        ("mp3", np.int64, 3),  # an `mp3.Part`, or zeros
    ]
)


@dataclass(frozen=True)
class Utterances:
    listings: list[Listing]
    entries: np.ndarray
    """Of ENTRY."""
    texts: list[str]
    labels: list[str]


def _header(table: FileTable, index: int) -> tuple[int, int, bool]:
    file = table.file(index)
    try:
        return read_header(Blocks(file.read, file.size, _HEADER_BYTES))
    except BadSample:
        return 0, 0, False


def _transcript(table: FileTable, index: int) -> str:
    return " ".join(lists.text_of(table.file(index)).strip().splitlines())


def _mp3_parts(table: FileTable, wanted: tuple[int, list[tuple[int, int]]]) -> list[mp3.Part]:
    number, stretches = wanted
    try:
        frames = mp3.scan(table.whole(number).read())
    except BadSample as error:
        raise SetupError(f"{table.path(number)}: {error}") from None
    return [frames.part(start, start + length) for start, length in stretches]


def _elsewhere(manifest: Manifest, error: SetupError, name: str) -> SetupError:
    """Proposes a place nearby where the first recording is."""
    root, parts = manifest.root, name.split("/")
    if name.startswith("/") or parts[0].endswith(":"):
        for cut in range(2, len(parts)):
            if lists.is_file_in(root, rest := "/".join(parts[cut:])):
                advice = f"{error}. If {name} is now {root / rest}"
                return NeedsKeys(advice, {"strip_prefix": "/".join(parts[:cut])})
        return SetupError(f"{error}. The keys strip_prefix and root_folder say where it is now.")
    advice = f"{error}. If its paths do not start at {root}, name their folder with the key "
    with contextlib.suppress(OSError):
        nearby = [root.parent, *files.subfolders(root), *files.subfolders(root.parent)]
        found = [each for each in nearby[:_FOLDERS_TRIED] if lists.is_file_in(each, name)]
        if len(found) == 1:
            return NeedsKeys(f"{advice}root_folder. If it is {found[0]}", {"root_folder": found[0]})
    return SetupError(f"{advice}root_folder.")


def _look_up_recordings(manifest: Manifest, names: Sequence[str]) -> list[Listing]:
    try:
        return files.look_up_listed(manifest.path, manifest.root, names)
    except SetupError as error:
        if files.is_folder(manifest.path) or lists.is_file_in(manifest.root, names[0]):
            raise
        raise _elsewhere(manifest, error, names[0]) from None


def _measure(manifest: Manifest, audio: FileTable, split: str, state: State) -> Arrays:
    """The recordings' headers, and the content of the transcripts' files."""
    written = FileTable(files.look_up_listed(manifest.path, manifest.root, manifest.text_files))

    def compute() -> Arrays:
        what = f"indexing {manifest.path}"
        headers = parallel_map(functools.partial(_header, audio), range(len(audio)), what, "files")
        texts = parallel_map(
            functools.partial(_transcript, written), range(len(written)), what, "files"
        )
        return {"headers": np.array(list(headers), np.int64), **Names(list(texts)).to_arrays()}

    view.current().indexed.append(written)
    subject = [manifest.path, split]
    return state.remember("recordings", subject, [audio.stamp, written.stamp], compute)


def _place_mp3_parts(
    manifest: Manifest, audio: FileTable, entries: np.ndarray, split: str, state: State
) -> Indices:
    stretches = np.stack([entries["file"], entries["start"], entries["length"]], axis=1)

    def compute() -> Arrays:
        by_file: dict[int, list[tuple[int, int]]] = {}
        order = np.argsort(stretches[:, 0], kind="stable")
        for number, start, length in stretches[order].tolist():
            by_file.setdefault(number, []).append((start, length))
        find, what = functools.partial(_mp3_parts, audio), f"indexing {manifest.path}"
        found = parallel_map(find, list(by_file.items()), what, "files")
        parts = np.empty_like(stretches)
        parts[order] = [part for each in found for part in each]
        return {"parts": parts}

    stamp = [audio.stamp, fingerprint(stretches)]
    return state.remember("segments", [manifest.path, split], stamp, compute)["parts"]


def index_manifest(
    manifest: Manifest,
    split: str,
    settings: SpeechSettings,
    state: State,
    listings: list[Listing] | None = None,
) -> Utterances:
    """`listings` are its recordings, if they have been looked up."""
    numbers: dict[str, int] = {}
    entries = np.zeros(len(manifest.recordings), ENTRY)
    entries["file"] = [numbers.setdefault(name, len(numbers)) for name in manifest.recordings]
    listings = listings or _look_up_recordings(manifest, list(numbers))
    audio = FileTable(listings)
    index = _measure(manifest, audio, split, state)
    lengths, entries["rate"], is_mp3 = index["headers"][entries["file"]].T
    entries["start"], entries["length"] = spans(
        manifest, lengths, entries["rate"], settings.segment_unit
    )
    entries["is_part"] = entries["length"] != lengths
    if len(rows := np.flatnonzero(entries["is_part"] & (is_mp3 != 0))):
        entries["mp3"][rows] = _place_mp3_parts(manifest, audio, entries[rows], split, state)
    stored = Names.from_arrays(index)
    texts = manifest.texts or [stored[number] for number in range(len(stored))]
    return Utterances(listings, entries, texts, manifest.labels)
