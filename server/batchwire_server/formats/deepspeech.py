"""Lantern's DeepSpeech batch files, served by utterance."""

import struct
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.sources.base import Format, NoKeys, Source, Splits
from batchwire_server.sources.speech_fields import speech_schema
from batchwire_server.sources.splits import splits_by_name
from batchwire_server.state import Arrays, State
from batchwire_server.storage import files
from batchwire_server.storage.packed import PackedFile, Parts, probes

# The columns of the index.
_OFFSET, _BINS, _STORED_FRAMES, _FRAMES, _TARGET_OFFSET, _TARGET_SIZE = range(6)


def _index(file: PackedFile) -> Arrays:
    rows, at, where = [], 8, "its header"
    try:
        size, batches = struct.unpack("<ii", file.read(0, 8))
        if min(size, batches) < 1:
            raise BadSample(
                f"expected a batch size and a count above 0, found {size} and {batches}"
            )
        for batch in range(batches):
            where = f"batch {batch}"
            bins, frames = struct.unpack("<ii", file.read(at, 8))
            if min(bins, frames) < 1:
                raise BadSample(f"expected bins and frames above 0, found {bins} and {frames}")
            first, each = at + 8, 4 * bins * frames
            tables = file.read(first + size * each, 8 * size)
            shares = np.frombuffer(tables, "<f4", size)
            targets = np.frombuffer(tables, "<i4", size, 4 * size).astype(np.int64)
            if not ((shares >= 0.5 / frames) & (shares <= 1)).all() or targets.min() < 0:
                raise BadSample("expected percentages in (0, 1] and target sizes of at least 0")
            at = first + size * each + 8 * size
            own_frames = np.maximum(1, np.rint(shares.astype(np.float64) * frames))
            columns = [first + each * np.arange(size), bins, frames, own_frames]
            columns += [at + 4 * (targets.cumsum() - targets), targets]
            rows.append(np.stack(np.broadcast_arrays(*columns), axis=1).astype(np.int64))
            at += 4 * int(targets.sum())
            file.read(at, 0)
        if at != file.size:
            raise BadSample(f"expected the end of the file, found {file.size - at:,} more bytes")
    except BadSample as error:
        raise SetupError(f"{file.path}, {where}: {error}") from None
    return {"rows": np.concatenate(rows)}


class Utterances(Source):
    def __init__(
        self, stored: Sequence[PackedFile], indexes: Sequence[Indices], state: State
    ) -> None:
        self._files, self._rows = stored, np.concatenate(indexes)
        self._parts = Parts([len(rows) for rows in indexes])
        bins = np.unique(self._rows[:, _BINS])
        if len(bins) > 1:
            raise SetupError(f"{stored[0].path}: the batches differ in their bins: {bins.tolist()}")
        self.schema = speech_schema(int(bins[0]), "int32")
        self.lengths = self._rows[:, _FRAMES].copy()
        self.fingerprint = fingerprint(self._rows, probes(stored, state))
        self.files = stored

    def __len__(self) -> int:
        return len(self._rows)

    def key(self, index: int) -> str:
        part, place = self._parts.find(index)
        return f"{self._files[part].path.name}:{place}"

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        rows = self._rows[indices]
        samples = {
            "percentage": rows[:, _FRAMES].astype(np.float32),
            "target_size": rows[:, _TARGET_SIZE].astype(np.int32),
        }
        file = self._files[self._parts.find(indices[0])[0]]
        offset, bins, stored_frames, frames, target_offset, target_size = rows[0].tolist()
        if "spectrogram" in fields:
            values = np.frombuffer(file.read(offset, 4 * bins * stored_frames), "<f4")
            samples["spectrogram"] = values.reshape(1, 1, bins, stored_frames)[..., :frames]
        if "target" in fields:
            samples["target"] = np.frombuffer(file.read(target_offset, 4 * target_size), "<i4")[
                None
            ]
        return samples


def _batch_files(path: Path) -> list[Path]:
    return [each for each in files.contents(path, ".bin") if "deepspeech" in each.name.lower()]


class DeepSpeechFormat(Format[NoKeys]):
    name = "deepspeech"
    settings = NoKeys

    def recognises(self, path: Path) -> bool:
        return bool(_batch_files(path))

    def find_splits(self, path: Path, settings: NoKeys) -> Splits:
        return splits_by_name(_batch_files(path) or [path], path)

    def open_split(self, paths: list[Path], settings: NoKeys, state: State) -> Source:
        def rows(file: PackedFile) -> Indices:
            subject, stamp = [file.path.resolve()], file.stamp
            return state.remember("deepspeech", subject, stamp, lambda: _index(file))["rows"]

        stored = [PackedFile.at(path) for path in paths]
        return Utterances(stored, [rows(file) for file in stored], state)
