"""The lengths for `bucket_by`, where a field gives them and the format does not know them."""

import functools

import numpy as np

from batchwire._core.fields import Field
from batchwire._core.text import unknown_name
from batchwire_server.catalog.identity import Identity
from batchwire_server.catalog.shared_arrays import SharedArray, SharedArrays
from batchwire_server.core.arrays import Indices, fingerprint
from batchwire_server.core.parallel import in_ranges, parallel_map
from batchwire_server.core.user_code import UserError, seed_everything
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.errors import BadSample, Refused
from batchwire_server.sources import Source
from batchwire_server.state import Arrays, State

_AT_ONCE = 256


def _is_number(field: Field) -> bool:
    return not field.shape and "int" in field.dtype


def _is_sequence(field: Field) -> bool:
    return field.shape.count(None) == 1 and not field.is_per_instance


def _default_field(source: Source) -> str:
    if "length" in source.schema and _is_number(source.schema["length"]):
        return "length"
    sequences = [name for name, field in source.schema.items() if _is_sequence(field)]
    if not sequences:
        raise Refused(
            "bucket_by needs a format that knows its lengths, or a field that gives them: a whole "
            "number, text, or an array that varies along one axis. The fields are "
            f"{', '.join(source.schema)}."
        )
    return sequences[0]


def _length(source: Source, name: str, index: int) -> int:
    field = source.schema[name]
    if source.is_random:  # so that every replica finds the same
        seed_everything(index)
    try:
        value = source.read(np.array([index]), [name])[name][0]
    except (BadSample, UserError):
        return 0  # it is named when a trainer reaches it
    if field.dtype == "str":
        return len(value)
    return int(value) if _is_number(field) else int(value.shape[field.shape.index(None)])


def _lengths(source: Source, name: str, indices: range) -> Indices:
    return np.array([_length(source, name, index) for index in indices], np.int64)


class LengthTables:
    def __init__(self, identity: Identity, objects: SharedObjects, state: State) -> None:
        self._identity, self._state = identity, state
        self._arrays = SharedArrays(objects)

    def get(self, source: Source, name: str) -> SharedArray | None:
        """None if the source's own lengths serve. `source` has the job's options."""
        if not name and source.lengths is not None:
            return None
        name = name or _default_field(source)
        if (field := source.schema.get(name)) is None:
            raise Refused(f"bucket_by: {unknown_name('field', name, ['length', *source.schema])}")
        if not (_is_number(field) or _is_sequence(field) or field.dtype == "str"):
            raise Refused(
                f"bucket_by: {name!r} is {field}. It must be a whole number, text, or an array "
                "that varies along one axis."
            )
        subject = [self._identity.place, source.fingerprint, name, repr(field)]

        def read() -> Arrays:
            each, parts = (
                functools.partial(_lengths, source, name),
                in_ranges(len(source), _AT_ONCE),
            )
            isolated = source.runs_user_code
            found = parallel_map(each, parts, "reading lengths", "parts", isolated=isolated)
            return {"lengths": np.concatenate(list(found))}

        def remembered() -> Indices:
            return self._state.remember("lengths", subject, self._identity.local, read)["lengths"]

        return self._arrays.get(fingerprint(subject), remembered)
