"""Looking up what a manifest names: the recordings' lengths and rates, and the transcripts."""

import functools
import io
from dataclasses import dataclass

import numpy as np
import soundfile

from batchwire._core.text import shorten
from batchwire_server.core.arrays import Indices
from batchwire_server.core.parallel import parallel_map
from batchwire_server.errors import SetupError
from batchwire_server.formats.speech_manifests import Manifest, part_refused, read_manifest
from batchwire_server.state import Arrays, State
from batchwire_server.storage import files, lists, view
from batchwire_server.storage.file_table import FileTable, Listing, Names
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored import StoredFile

_BLOCK_BYTES = 1 << 14
_ROUNDING_SECONDS = 0.011  # manifests give durations to two decimals


@dataclass(frozen=True)
class Utterances:
    listings: list[Listing]
    texts: list[str]
    lengths: Indices
    rates: Indices
    """Both are 0 for a file that is no recording. It is named when a trainer reaches it."""


class _Reader:
    """Lets libsndfile read just a header. It would swallow a fault, which is kept instead."""

    def __init__(self, file: StoredFile) -> None:
        self._file, self._at = file, 0
        self._start = file.read(0, min(file.size, _BLOCK_BYTES))
        self.fault: OSError | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, self._file.size)[whence] + offset)
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, size: int) -> bytes:
        size = max(0, min(size, self._file.size - self._at))
        data = self._start[self._at : self._at + size]
        if len(data) < size:
            try:
                data = self._file.read(self._at, size)
            except OSError as error:
                self.fault = error
        self._at += len(data)
        return data


def _length_and_rate(table: FileTable, index: int) -> tuple[int, int]:
    reader = _Reader(table.file(index))
    try:
        with soundfile.SoundFile(reader, "r") as sound:
            found = sound.frames, sound.samplerate
    except soundfile.LibsndfileError:
        found = 0, 0
    if reader.fault:
        raise reader.fault
    return found


def _transcript(table: FileTable, index: int) -> str:
    return " ".join(lists.text_of(table.file(index)).strip().splitlines())


def _look_up_recordings(path: Location, manifest: Manifest) -> list[Listing]:
    try:
        return files.look_up_listed(path, manifest.root, manifest.recordings)
    except SetupError as error:
        if files.is_folder(path) or manifest.recordings[0].startswith("/"):
            raise
        raise SetupError(
            f"{error}. If its paths do not start at {manifest.root}, name their folder with the "
            "key root_folder."
        ) from None


def _look_up_transcripts(path: Location, manifest: Manifest) -> list[Listing]:
    paths = [] if manifest.inline else manifest.transcripts
    try:
        return files.look_up_listed(path, manifest.root, paths)
    except SetupError:
        if any(files.extension(each)[1:].isalpha() for each in paths[:1]):
            raise
        if len(paths[0]) < 256 and files.exists(manifest.root / paths[0]):
            raise
        raise SetupError(
            f"{path}: expected the path of a transcript file beside each recording, found "
            f"{shorten(paths[0], 100)!r}. The words themselves are read only from SpeechBrain's "
            'JSON: {"ID": {"wav": "PATH", "wrd": "WORDS"}, ...}.'
        ) from None


def _check_ends(path: Location, manifest: Manifest, lengths: Indices, rates: Indices) -> None:
    """An entry may say where it ends, in samples or in seconds, if that is the recording's end."""
    for index, (key, end) in manifest.ends.items():
        length, rate = int(lengths[index]), int(rates[index])
        if rate and min(abs(end - length) / rate, abs(end - length / rate)) > _ROUNDING_SECONDS:
            raise part_refused(path, manifest.recordings[index], key, end)


def open_manifest(path: Location, root_folder: Location | None, state: State) -> Utterances:
    manifest = read_manifest(path, root_folder)
    if not manifest.recordings:
        raise SetupError(f"{path} lists no recordings")
    listings = _look_up_recordings(path, manifest)
    audio, written = (
        FileTable(listings),
        FileTable(_look_up_transcripts(path, manifest)),
    )

    def compute() -> Arrays:
        what = f"indexing {path}"
        headers = parallel_map(
            functools.partial(_length_and_rate, audio), range(len(audio)), what, "files"
        )
        texts = parallel_map(
            functools.partial(_transcript, written), range(len(written)), what, "files"
        )
        lengths, rates = np.array(list(headers), np.int64).T.copy()
        return {"lengths": lengths, "rates": rates, **Names(list(texts)).to_arrays()}

    view.current().indexed.append(written)
    index = state.remember("recordings", [path], [audio.stamp, written.stamp], compute)
    _check_ends(path, manifest, index["lengths"], index["rates"])
    stored = Names.from_arrays(index)
    texts = manifest.transcripts if manifest.inline else [stored[n] for n in range(len(stored))]
    return Utterances(listings, texts, index["lengths"], index["rates"])
