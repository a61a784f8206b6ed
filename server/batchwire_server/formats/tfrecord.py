"""TFRecord files of any Examples."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchwire_server.core.arrays import fingerprint
from batchwire_server.core.parallel import parallel_map
from batchwire_server.errors import BadSample
from batchwire_server.sources.base import Source
from batchwire_server.sources.features import FeatureSettings, FeatureSource
from batchwire_server.sources.inference import is_coordinates_name, probe_indices
from batchwire_server.sources.shards import ShardedFormat
from batchwire_server.state import Arrays, State
from batchwire_server.storage.containers.tfrecords import (
    TFRECORD_EXTENSIONS,
    read_example,
    record_places,
)
from batchwire_server.storage.packed import PackedFile, Parts, gunzipped, probes
from batchwire_server.storage.readahead import Read

_NUMBERED = re.compile(r".*\.tfrecords?-\d+-of-\d+|(train|validation|test)-\d+-of-\d+")


def _places(file: PackedFile) -> list[tuple[int, int]]:
    return list(record_places(file))


def _value(feature: Any) -> Any:
    if feature.HasField("bytes_list"):
        strings = feature.bytes_list.value
        return strings[0] if len(strings) == 1 else b"\n".join(strings)
    if feature.HasField("float_list"):
        return np.array(feature.float_list.value, np.float32)
    return np.array(feature.int64_list.value, np.int64)


class Examples(FeatureSource):
    def __init__(
        self, stored: Sequence[PackedFile], index: Arrays, settings: FeatureSettings
    ) -> None:
        self._files, self._places, self._parts = stored, index["places"], Parts(index["counts"])
        self._scalars: set[str] = set()
        sizes: dict[str, set[int]] = {}
        for number in probe_indices(len(self)) if len(self) else ():
            try:
                for name, value in self.values(number, None).items():
                    sizes.setdefault(name, set()).add(0 if isinstance(value, bytes) else value.size)
            except BadSample:
                continue
        # An Example stores a number as a list of one.
        is_list = (*settings.shapes, *filter(is_coordinates_name, sizes))
        self._scalars = {
            name for name, seen in sizes.items() if seen == {1} and name not in is_list
        }

    def __len__(self) -> int:
        return len(self._parts)

    def verify(self, index: int) -> None:
        self._files[self._parts.find(index)[0]].check()

    def reads(self, index: int, fields: Collection[str]) -> list[Read]:
        offset, size = self._places[index].tolist()
        return self._files[self._parts.find(index)[0]].reads((offset, size), (offset + size, 4))

    def key(self, index: int) -> str:
        part, number = self._parts.find(index)
        return f"{self._files[part].name}:{number}"

    def values(self, index: int, names: Collection[str] | None) -> dict[str, Any]:
        features = read_example(
            self._files[self._parts.find(index)[0]], *self._places[index].tolist()
        )
        values = {
            name: _value(features[name]) for name in sorted(features) if not names or name in names
        }
        for name in self._scalars & values.keys():
            if np.shape(values[name]) == (1,):
                values[name] = values[name][0]
        return values


class TFRecordFormat(ShardedFormat[FeatureSettings]):
    name = "tfrecord"
    settings = FeatureSettings
    endings = (*TFRECORD_EXTENSIONS, *(f"{ending}.gz" for ending in TFRECORD_EXTENSIONS))

    def is_shard(self, path: Path) -> bool:
        return super().is_shard(path) or bool(_NUMBERED.fullmatch(path.name))

    def open_shards(self, paths: list[Path], settings: FeatureSettings, state: State) -> Source:
        stored = [gunzipped(path, state) for path in paths]

        def compute() -> Arrays:
            each = list(parallel_map(_places, stored, f"indexing {paths[0].parent}", "files"))
            places = np.array([place for places in each for place in places], np.int64).reshape(
                -1, 2
            )
            return {"places": places, "counts": np.array([len(places) for places in each])}

        stamp = [file.stamp for file in stored]
        index = state.remember("tfrecord", [path.resolve() for path in paths], stamp, compute)
        source = Examples(stored, index, settings)
        source.describe(settings, paths[0])
        source.fingerprint = fingerprint(
            index["places"], probes(stored, state), settings.fingerprinted()
        )
        source.files = stored
        return source
