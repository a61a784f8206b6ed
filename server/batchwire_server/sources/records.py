"""A source whose fields are arrays of fixed-size records."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from batchwire._core.fields import Schema
from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.errors import SetupError
from batchwire_server.sources.base import Source
from batchwire_server.state import State
from batchwire_server.storage.bulk import probes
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
        self._columns = {name: JoinedArrays(arrays) for name, arrays in columns.items()}
        for arrays in zip(*columns.values(), strict=True):
            if len({len(array) for array in arrays}) > 1:
                counts = (f"{len(a):,} in {a.file.path}" for a in arrays)
                raise SetupError(f"the numbers of records disagree: {', '.join(counts)}")
        stored = [array for arrays in columns.values() for array in arrays]
        descriptions = descriptions or [{name: str(field) for name, field in schema.items()}]

        def compute() -> list[str]:
            probed = iter(probes([array.file for array in stored if len(array.shape) > 1], state))
            values = [
                array.take(...) if len(array.shape) == 1 else next(probed) for array in stored
            ]
            return [fingerprint(list(each.items()), *values) for each in descriptions]

        subject = [[(a.file.path, a.offset, a.dtype, a.shape) for a in stored], descriptions]
        *self.undeclared_fingerprints, self.fingerprint = state.remember_value(
            "records", subject, [array.file.stamp for array in stored], compute
        )
        # The largest column is the data, and the others say what is known about it.
        parts = [[array.part for array in arrays] for arrays in columns.values()]
        *labels, self.files = sorted(parts, key=lambda column: sum(part.size for part in column))
        self.label_files = [part for column in labels for part in column]

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        samples = {}
        for name in fields:
            field, values = self.schema[name], self._columns[name].take(indices)
            samples[name] = np.asarray(values, field.dtype).reshape(len(indices), *field.shape)
        return samples
