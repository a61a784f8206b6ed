"""WAV and FLAC recordings with their transcripts."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from batchwire._core.fields import Field
from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.decoders.audio import decode_recording
from batchwire_server.errors import SetupError
from batchwire_server.formats.speech_index import open_manifest
from batchwire_server.formats.speech_manifests import is_manifest
from batchwire_server.sources.base import Source, Splits
from batchwire_server.sources.located import Hints, LocatedSource
from batchwire_server.sources.named_files import NamedFilesFormat
from batchwire_server.sources.proposals import NeedsKeys, location, toml
from batchwire_server.sources.splits import splits_by_name
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.file_table import FileTable, Names
from batchwire_server.storage.locations import Location
from batchwire_server.storage.stored import ByteRange


@dataclass(frozen=True)
class SpeechSettings:
    sample_rate: Annotated[int, msgspec.Meta(ge=1000, le=384_000)] = 16_000
    root_folder: Location | None = None
    """Where a manifest's paths start, if not beside it."""


class Recordings(LocatedSource):
    cacheable = True

    def __init__(
        self, table: FileTable, texts: list[str], lengths: Indices, sample_rate: int
    ) -> None:
        self._table, self._texts = table, Names(texts)
        self.lengths, self.sample_rate = lengths, sample_rate
        self.characters = Counter("".join(texts))
        self.schema = {"audio": Field("float32", (None,), "audio"), "text": Field("str")}
        names = Names([Path(table.names[n]).name for n in range(len(table))])  # no root
        self.fingerprint = fingerprint(names.text, table.sizes, self._texts.text, sample_rate)
        self.files = [table]

    def __len__(self) -> int:
        return len(self._table)

    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        return [self._table.whole(index)] if "audio" in fields else []

    def key(self, index: int) -> str:
        return self._table.names[index]

    def lasting_key(self, index: int) -> str:
        return self._table.relative_name(index)

    def indexed_fields(self, indices: Indices) -> Samples:
        return {"text": [self._texts[index] for index in indices.tolist()]}

    def decode(
        self, index: int, blobs: Sequence[bytes], fields: Collection[str], hints: Hints
    ) -> Samples:
        return {"audio": decode_recording(blobs[0], self.sample_rate).mean(axis=1)[None]}


def _manifests(path: Location) -> list[Location]:
    if is_manifest(path) or not files.is_folder(path):
        return [path] if is_manifest(path) else []
    return list(filter(is_manifest, files.contents(path))) or list(
        filter(is_manifest, files.subfolders(path))
    )


def _check_no_splits_are_listed(folder: Location) -> None:
    """All of wav/ as one split would put what is held out into training."""
    try:
        splits = splits_by_name(list(filter(is_manifest, files.contents(folder))), folder)
    except SetupError:
        return
    if splits.keys() - {"train"}:
        raise NeedsKeys(
            f"{folder} has manifests for the splits {', '.join(splits)}, which its folder wav "
            f"holds together. To train on them all, set splits = {toml({'train': folder})}. To "
            "keep them apart",
            location(splits),
        )


class SpeechFormat(NamedFilesFormat[SpeechSettings]):
    name = "speech"
    settings = SpeechSettings

    def data_files(self, path: Location) -> list[Location]:
        return _manifests(path)

    def find_splits(self, path: Location, settings: SpeechSettings) -> Splits:
        if files.is_folder(path) and is_manifest(path):
            _check_no_splits_are_listed(path)
        return super().find_splits(path, settings)

    def open_split(self, paths: list[Location], settings: SpeechSettings, state: State) -> Source:
        parts = [open_manifest(path, settings.root_folder, state) for path in paths]
        rates = set(np.concatenate([part.rates for part in parts]).tolist()) - {0}
        if len(rates) == 1 and (rate := rates.pop()) != settings.sample_rate:
            raise NeedsKeys(
                f"the recordings of {paths[0]} have {rate} samples a second, not "
                f"{settings.sample_rate}, and are never resampled. To use them as they are",
                {"sample_rate": rate},
            )
        return Recordings(
            FileTable([listing for part in parts for listing in part.listings]),
            [text for part in parts for text in part.texts],
            np.concatenate([part.lengths for part in parts]),
            settings.sample_rate,
        )
