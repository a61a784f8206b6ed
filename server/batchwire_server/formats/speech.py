"""WAV and FLAC recordings with their transcripts."""

import functools
import io
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import soundfile

from batchwire._core.fields import Field
from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.core.limits import MAX_AUDIO_SAMPLES
from batchwire_server.core.parallel import parallel_map
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats.speech_manifests import is_manifest, read_manifest
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.splits import splits_by_name
from batchwire_server.state import Arrays, State
from batchwire_server.storage import files, journal, lists
from batchwire_server.storage.readahead import Read


@dataclass(frozen=True)
class SpeechSettings:
    sample_rate: Annotated[int, msgspec.Meta(ge=1000, le=384_000)] = 16_000


def _check_wav_is_whole(data: bytes) -> None:
    """libsndfile would give the part that is there, whose transcript would then be wrong."""
    at = 12
    while data.startswith(b"RIFF") and at + 8 <= len(data):
        size, left = int.from_bytes(data[at + 4 : at + 8], "little"), len(data) - at - 8
        # A recorder that writes to a pipe leaves a size near the largest possible.
        if data[at : at + 4] == b"data" and left < size < 0x7FFF0000:
            raise BadSample(f"the recording is cut short: {left:,} of {size:,} bytes")
        at += 8 + size + size % 2


class Recordings(Source):
    cacheable = True

    def __init__(
        self, table: files.FileTable, texts: list[str], lengths: Indices, sample_rate: int
    ) -> None:
        self._table, self._texts = table, files.Names(texts)
        self.lengths, self.sample_rate = lengths, sample_rate
        self.characters = Counter("".join(texts))
        self.schema = {"audio": Field("float32", (None,), "audio"), "text": Field("str")}
        names = files.Names([Path(table.names[n]).name for n in range(len(table))])  # no root
        self.fingerprint = fingerprint(names.text, table.sizes, self._texts.text, sample_rate)
        self.files = [table]

    def __len__(self) -> int:
        return len(self._table)

    def verify(self, index: int) -> None:
        self._table.verify(index)

    def reads(self, index: int, fields: Collection[str]) -> list[Read]:
        return self._table.reads(index) if "audio" in fields else []

    def key(self, index: int) -> str:
        return self._table.names[index]

    def lasting_key(self, index: int) -> str:
        return self._table.relative_name(index)

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        samples: Samples = {"text": [self._texts[index] for index in indices.tolist()]}
        if "audio" not in fields:
            return samples
        data = self._table.read(indices[0])
        _check_wav_is_whole(data)
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as sound:
                if sound.samplerate != self.sample_rate:
                    raise BadSample(
                        f"expected {self.sample_rate} samples a second, found {sound.samplerate}; "
                        "resample it, or set sample_rate"
                    )
                if not 0 < sound.frames * sound.channels <= MAX_AUDIO_SAMPLES:
                    raise BadSample(f"{sound.frames:,} samples; the limit is {MAX_AUDIO_SAMPLES:,}")
                audio = sound.read(dtype="float32", always_2d=True)
                if len(audio) < sound.frames:
                    raise BadSample(f"cut short: {len(audio):,} of {sound.frames:,} samples")
        except soundfile.LibsndfileError as error:
            raise BadSample(f"not a whole WAV or FLAC file: {error.error_string}") from None
        samples["audio"] = audio.mean(axis=1)[None]
        return samples


def _length(table: files.FileTable, index: int) -> int:
    with open(table.path(index), "rb") as file:
        try:
            return int(soundfile.info(file).frames)
        except soundfile.LibsndfileError:
            return 0  # it is named when a trainer reaches it


def _transcript(table: files.FileTable, index: int) -> str:
    return " ".join(lists.read_text(Path(table.path(index))).strip().splitlines())


def _open_manifest(path: Path, state: State) -> tuple[list[files.Listing], list[str], Indices]:
    manifest = read_manifest(path)
    if not manifest.recordings:
        raise SetupError(f"{path} lists no recordings")
    listings = files.look_up_listed(path, manifest.root, manifest.recordings)
    paths = [] if manifest.inline else manifest.transcripts
    audio = files.FileTable(listings)
    written = files.FileTable(files.look_up_listed(path, manifest.root, paths))

    def compute() -> Arrays:
        what = f"indexing {path}"
        lengths = parallel_map(functools.partial(_length, audio), range(len(audio)), what, "files")
        texts = parallel_map(
            functools.partial(_transcript, written), range(len(written)), what, "files"
        )
        return {
            "lengths": np.array(list(lengths), np.int64),
            **files.Names(list(texts)).to_arrays(),
        }

    stamp = [audio.stamp, written.stamp]
    journal.note(written)
    index = state.remember("speech", [path.resolve()], stamp, compute)
    stored = files.Names.from_arrays(index)
    texts = manifest.transcripts if manifest.inline else [stored[n] for n in range(len(stored))]
    return listings, texts, index["lengths"]


def _manifests(path: Path) -> list[Path]:
    if is_manifest(path) or not path.is_dir():
        return [path] * is_manifest(path)
    return list(filter(is_manifest, files.contents(path))) or list(
        filter(is_manifest, files.subfolders(path))
    )


class SpeechFormat(Format[SpeechSettings]):
    name = "speech"
    settings = SpeechSettings

    def recognises(self, path: Path) -> bool:
        return bool(_manifests(path))

    def find_splits(self, path: Path, settings: SpeechSettings) -> Splits:
        return splits_by_name(_manifests(path) or [path], path)

    def open_split(self, paths: list[Path], settings: SpeechSettings, state: State) -> Source:
        listings, texts, lengths = zip(
            *(_open_manifest(path, state) for path in paths), strict=True
        )
        return Recordings(
            files.FileTable([listing for each in listings for listing in each]),
            [text for each in texts for text in each],
            np.concatenate(lengths),
            settings.sample_rate,
        )
