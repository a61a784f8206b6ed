"""Images with further fields, all of which are in the index."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from batchwire._core.fields import Field
from batchwire_server.core.arrays import Indices, Samples, fingerprint
from batchwire_server.decoders.images import ImageSettings
from batchwire_server.sources.image_files import ImageFiles
from batchwire_server.state import State
from batchwire_server.storage.file_table import FileTable, Names


class Values(Protocol):
    """One field of every sample."""

    def take(self, indices: Indices) -> Any: ...

    def digest(self) -> str: ...


class Dense:
    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def take(self, indices: Indices) -> NDArray[Any]:
        return self.array[indices]

    def digest(self) -> str:
        return fingerprint(self.array)


class MultiHot:
    """Stored as lists, since a sample has few of what may be thousands of labels."""

    def __init__(self, classes: int, counts: NDArray[Any], members: NDArray[Any]) -> None:
        self._classes, self._members = classes, members.astype(np.int32, copy=False)
        self._starts = np.concatenate([[0], counts.cumsum(dtype=np.int64)])

    def take(self, indices: Indices) -> NDArray[np.float32]:
        rows = np.zeros((len(indices), self._classes), np.float32)
        for row, index in zip(rows, indices.tolist(), strict=True):
            row[self._members[self._starts[index] : self._starts[index + 1]]] = 1
        return rows

    def digest(self) -> str:
        return fingerprint(self._starts, self._members)


class Texts:
    def __init__(self, texts: Names) -> None:
        self._texts = texts

    def take(self, indices: Indices) -> list[str]:
        return [self._texts[index] for index in indices.tolist()]

    def digest(self) -> str:
        return fingerprint(self._texts.text)


class ImagesWithTargets(ImageFiles):
    def __init__(
        self,
        table: FileTable,
        fields: Mapping[str, tuple[Field, Values]],
        classes: Mapping[str, Sequence[str]],
        settings: ImageSettings,
        state: State,
    ) -> None:
        """`classes` has the names of those fields that have any."""
        field, values = fields.get("label", (None, None))
        is_class = field and (field.dtype, field.shape, field.kind) == ("int64", (), "plain")
        labels = values.array if is_class and isinstance(values, Dense) else None
        names = () if labels is None else classes.get("label", ())
        super().__init__(table, labels, names, settings, state)
        self._others = {n: v for n, (_, v) in fields.items() if n != "label" or labels is None}
        if not self._others:  # with the fingerprint of any other images with a class each
            return
        self.schema = {"image": self.schema["image"], **{n: f for n, (f, _) in fields.items()}}
        named = {name: classes[name] for name in fields if classes.get(name)}
        main = "label" if "label" in fields else next(iter(named), "")
        self.classes = named.pop(main, ())
        self.other_classes = named
        digests = [(n, fields[n][0].dtype, each.digest()) for n, each in self._others.items()]
        self.fingerprint = fingerprint(self.fingerprint, digests, self.classes, named)

    def indexed_fields(self, indices: Indices) -> Samples:
        others = {name: values.take(indices) for name, values in self._others.items()}
        return super().indexed_fields(indices) | others
