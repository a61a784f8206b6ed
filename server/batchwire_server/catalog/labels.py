"""Reading one field of labels for many samples, without their pictures."""

import functools
from collections import Counter
from collections.abc import Iterator

import numpy as np

from batchwire_server.core.arrays import Indices
from batchwire_server.core.parallel import in_ranges, in_threads, parallel_map
from batchwire_server.errors import BadSample
from batchwire_server.sources.base import Source

UNREADABLE = np.iinfo(np.int64).min
_AT_ONCE = 1024


def _read(source: Source, name: str, indices: range) -> Indices:
    """All at once if the source allows it and none is bad, and else one by one."""
    field = source.schema[name]
    try:
        if len(indices) == 1 or not (source.one_at_a_time or None in field.shape):
            values = np.asarray(source.read(np.array(indices), [name])[name])
            is_multi_hot = field.dtype.startswith("float")
            return np.asarray(values.nonzero()[-1] if is_multi_hot else values.ravel(), np.int64)
    except BadSample:
        if len(indices) == 1:
            return np.array([UNREADABLE])
    singles = [range(index, index + 1) for index in indices]
    spread = in_threads if source.is_remote else map
    return np.concatenate([*spread(functools.partial(_read, source, name), singles)])


def _in_parts(source: Source, name: str) -> Iterator[Indices]:
    read, parts = functools.partial(_read, source, name), in_ranges(len(source), _AT_ONCE)
    return parallel_map(read, parts, "reading labels", "parts", isolated=source.runs_user_code)


def read_labels(source: Source) -> Indices:
    """Each sample's `label`, or UNREADABLE."""
    return np.concatenate(list(_in_parts(source, "label")))


def count_labels(source: Source, name: str) -> Counter[int]:
    """The field is a label, several labels, or floats with a place for each class."""
    counts = Counter[int]()
    for part in _in_parts(source, name):
        counts.update(part.tolist())
    return counts
