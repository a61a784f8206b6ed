"""A source whose fields are arrays of fixed-size records."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from batchwire._core.fields import Schema
from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Source
from batchwire_server.state import State
from batchwire_server.storage.bulk import probes
from batchwire_server.storage.remembering import remember_about
from batchwire_server.storage.stored import ByteRange
from batchwire_server.storage.stored_arrays import JoinedArrays, StoredArray


class Records(Source):
    def __init__(
        self,
        columns: Mapping[str, Sequence[StoredArray]],
        schema: Schema,
        state: State,
        descriptions: Sequence[Mapping[str, str]] = (),
    ) -> None:
        """`descriptions` are the fields in the words of each fingerprint, with the current last."""
        self.schema = schema
        # Smallest first, so that labels are copied from a bucket even if the data is too large.
        by_size = sorted(columns, key=lambda name: sum(a.part.size for a in columns[name]))
        self._columns = {name: JoinedArrays(columns[name], state) for name in by_size}
        for arrays in zip(*columns.values(), strict=True):
            if len({len(array) for array in arrays}) > 1:
                counts = (f"{len(a):,} in {a.file.path}" for a in arrays)
                raise SetupError(f"the numbers of records disagree: {', '.join(counts)}")
        stored = [array for name in columns for array in self._columns[name].arrays]
        descriptions = descriptions or [{name: str(field) for name, field in schema.items()}]

        def compute() -> list[str]:
            probed = iter(probes([array.file for array in stored if len(array.shape) > 1], state))
            values = [array.loaded() if len(array.shape) == 1 else next(probed) for array in stored]
            return [fingerprint(list(each.items()), *values) for each in descriptions]

        layouts = [(array.offset, array.dtype, array.shape) for array in stored]
        *self.undeclared_fingerprints, self.fingerprint = remember_about(
            state, "records", [array.file for array in stored], compute, [layouts, descriptions]
        )
        # The largest column is the data, and the others say what is known about it.
        *labels, self.files = ([a.part for a in self._columns[name].arrays] for name in by_size)
        self.label_files = [part for column in labels for part in column]

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        return [each for name in fields for each in self._columns[name].locate(index)]

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        samples = {}
        for name in fields:
            field, values = self.schema[name], self._columns[name].take(indices, self.kept)
            samples[name] = np.asarray(values, field.dtype).reshape(len(indices), *field.shape)
        return samples
