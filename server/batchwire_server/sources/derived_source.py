"""A wrapper that selects rows of another source and adds columns to them.

It implements the configuration keys that work on any format, such as `join`, `split_column` and
`classes`. The code for those keys is in `formats/common/`.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire._shared.fields import Schema
from batchwire_server.runtime.arrays import Indices, Samples, fingerprint
from batchwire_server.sources.base import Source
from batchwire_server.sources.columns.column_types import (
    Columns,
    class_names_of,
    digests_of,
    digests_on_request,
    scalars_of,
    served_by_default,
)
from batchwire_server.sources.columns.scalars import Mask, Scalars
from batchwire_server.sources.source_traits import FieldFacts, Provenance, Reading
from batchwire_server.state import BlobCache
from batchwire_server.storage.stored_file import ByteRange

_INHERITED = {
    name
    for traits in (FieldFacts, Provenance, Reading)
    for name, default in vars(traits).items()
    if not name.startswith("_") and not callable(default) and not isinstance(default, property)
} - {"corrections"}
"""The names of the attributes that a derived source copies from its base."""
_TEXT_BYTES = 256  # This is a guess at the size of one value in a column of text.


def inherit_traits(source: Source, base: Source) -> None:
    """Copy the optional attributes of `base` to a source that wraps it."""
    vars(source).update({name: getattr(base, name) for name in _INHERITED})


class Derived(Source):
    """A source made of the given `rows` of `base`, plus `columns` with a value for each such row.

    A column replaces a field of the base that has the same name.

    A trainer's options may turn each row into several consecutive samples, such as the clips of a
    video. Also, an index past the end may encode a draw (see `Source.drawn`). Both are preserved
    when indices are translated for the base.
    """

    def __init__(self, base: Source, rows: Indices, columns: Columns) -> None:
        self._rows, self.columns, self._base_rows = rows, columns, len(base)
        served = served_by_default(columns)
        is_whole = np.array_equal(rows, np.arange(len(base)))
        changes = [fingerprint(rows), digests_of(served), *class_names_of(served)]
        self._changes = changes if served or not is_whole else []
        self.corrections = base.corrections
        self._adopt(base)

    def _adopt(self, base: Source) -> None:
        """Wrap `base`, copy its attributes, and combine its fingerprints and classes with ours."""
        inherit_traits(self, base)
        self._base, self._per_row = base, len(base) // self._base_rows
        self.fingerprint, *self.undeclared_fingerprints = (
            fingerprint(each, *self._changes) if self._changes else each
            for each in (base.fingerprint, *base.undeclared_fingerprints)
        )
        self.on_request = [name for name in base.on_request if name not in self.columns]
        self.on_request += [name for name, each in self.columns.items() if each.on_request]
        classes, others = class_names_of(self.columns)
        if base.classes and "label" not in self.columns:
            classes, others = base.classes, {n: c.classes for n, c in self.columns.items()}
        self.classes = classes
        self.other_classes = {n: c for n, c in {**base.other_classes, **others}.items() if c}
        if base.lengths is not None:
            self.lengths = base.lengths[self._in_base(np.arange(len(self)))]

    def _over(self, base: Source) -> "Derived":
        changed = copy.copy(self)
        changed._adopt(base)
        return changed

    @property
    def schema(self) -> Schema:
        return self._base.schema | {name: each.field for name, each in self.columns.items()}

    @schema.setter
    def schema(self, schema: Schema) -> None:
        """Pass a schema with a trainer's `kinds` to the base, which reads its fields by it."""
        self._base = copy.copy(self._base)
        self._base.schema = {n: schema.get(n, field) for n, field in self._base.schema.items()}

    @property
    def kept(self) -> BlobCache | None:
        return self._base.kept

    @kept.setter
    def kept(self, kept: BlobCache | None) -> None:
        # The base is copied because other splits may be derived from it too.
        self._base = copy.copy(self._base)
        self._base.kept = kept

    def __len__(self) -> int:
        return len(self._rows) * self._per_row

    def _in_base(self, indices: Any) -> Any:
        """Translate indices of this source, or a single index, into those of the base."""
        draws, samples = divmod(indices, len(self))
        rows, within = divmod(samples, self._per_row)
        return self._rows[rows] * self._per_row + within + draws * len(self._base)

    def _read(
        self,
        read: Callable[[Indices, Collection[str]], Samples],
        indices: Indices,
        fields: Collection[str],
    ) -> Samples:
        stored = [name for name in fields if name not in self.columns]
        samples = read(self._in_base(indices), stored) if stored else {}
        rows = indices % len(self) // self._per_row
        return samples | {n: self.columns[n].values.take(rows) for n in fields if n in self.columns}

    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        return self._read(self._base.read, indices, fields)

    def bulk_bytes(self, fields: Collection[str]) -> int | None:
        size = self._base.bulk_bytes([name for name in fields if name not in self.columns])
        own = (self.columns[name].field for name in fields if name in self.columns)
        return None if size is None else size + sum(f.sample_bytes or _TEXT_BYTES for f in own)

    def read_encoded(self, indices: Indices, fields: Collection[str]) -> Samples:
        return self._read(self._base.read_encoded, indices, fields)

    def column(self, name: str) -> NDArray[Any] | list[str] | None:
        everything = np.arange(len(self))
        if name in self.columns:
            whole: NDArray[Any] | list[str] = self.read(everything, [name])[name]
            return whole
        if isinstance(values := self._base.column(name), list):
            return [values[index] for index in self._in_base(everything).tolist()]
        return None if values is None else values[self._in_base(everything)]

    def without_fillers(self) -> Source:
        changed = copy.copy(self)
        changed._base = self._base.without_fillers()
        return changed

    def indexed_scalars(self, name: str) -> Scalars | None:
        everything = np.arange(len(self))
        if own := scalars_of(self.columns, name, len(self._rows)):
            return own.take(everything // self._per_row)
        column = self._base.indexed_scalars(name)
        return column and column.take(self._in_base(everything))

    def read_scalars(self, indices: Indices, name: str) -> tuple[Any, Mask | None] | None:
        return self._base.read_scalars(self._in_base(indices), name)

    def column_digests(self) -> dict[str, str]:
        return self._base.column_digests() | digests_on_request(self.columns)

    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        stored = [name for name in fields if name not in self.columns]
        return self._base.locate(int(self._in_base(index)), stored) if stored else ()

    def verify(self, index: int) -> None:
        self._base.verify(int(self._in_base(index)))

    def key(self, index: int) -> str:
        return self._base.key(int(self._in_base(index)))

    def lasting_key(self, index: int) -> str:
        return self._base.lasting_key(int(self._in_base(index)))

    def drawn(self, indices: Indices, draws: NDArray[np.float64]) -> Indices:
        drawn = self._base.drawn(self._in_base(indices), draws)
        return indices + drawn // len(self._base) * len(self)

    @property
    def is_drafted(self) -> bool:
        return self._base.is_drafted

    def drafted(self, side: int) -> Source:
        changed = copy.copy(self)
        changed._base = self._base.drafted(side)
        return changed

    def with_options(self, options: Mapping[str, Any]) -> Source:
        base = self._base.with_options(options)
        return self if base is self._base else self._over(base)

    def for_fields(self, named: Collection[str]) -> Source:
        narrowed = copy.copy(self)
        narrowed._base = self._base.for_fields(named)
        narrowed.unservable = narrowed._base.unservable
        narrowed.columns = {n: c for n, c in self.columns.items() if not c.on_request or n in named}
        return narrowed

    def set_up(self) -> None:
        self._base.set_up()


def indices_in_base(source: Source, indices: Indices) -> Indices:
    """Translate a source's indices into those of its `base_of`."""
    if not isinstance(source, Derived):
        return indices
    return indices_in_base(source._base, source._in_base(indices))


def starts_in(source: Source, starts: Indices) -> Indices:
    """Translate the starts of consecutive ranges of `base_of(source)` into the source's indices."""
    if not isinstance(source, Derived):
        return starts
    assert not (np.diff(source._rows) < 0).any(), "the rows of a derived source must ascend"
    return source._rows.searchsorted(starts_in(source._base, starts))


def base_of(source: Source) -> Source:
    """Return the source that a format built, below any derived sources."""
    return base_of(source._base) if isinstance(source, Derived) else source
