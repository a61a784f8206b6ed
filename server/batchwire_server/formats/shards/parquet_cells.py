"""Converts a column's cells in many rows to their field, as `ContainerSource` does for one row.

These functions never report a bad sample. They return None instead, and the rows are then read one
at a time, which finds the row at fault and gives its message.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwire._shared.fields import Field
from batchwire_server.fields.named_values import converted
from batchwire_server.runtime.arrays import Indices
from batchwire_server.sources.containers.container_settings import ContainerSettings
from batchwire_server.storage.containers.arrow_values import served_dtype
from batchwire_server.storage.containers.copied_rows import Cells


def field_values(
    name: str, cells: Cells, field: Field, settings: ContainerSettings, filler: Callable[[str], Any]
) -> Any:
    """Return the cells as one array, or as a list if they are text or differ in shape.

    `filler` returns the value that stands for a null in the named field, or None if there is none.
    """
    slot, values, nulls, shapes = cells
    if nulls is None or not nulls.any():
        nulls = fill = None
    elif (fill := filler(name)) is None:
        return None
    if slot is None:
        assert nulls is not None
        return [fill] * len(nulls) if field.dtype == "str" else np.repeat([fill], len(nulls), 0)
    if name in settings.dtypes or (slot.holds == "text") != (field.dtype == "str"):
        return None
    if slot.holds == "text":
        return None if name in settings.shapes else _filled(values, nulls, fill)
    if slot.holds == "number":
        values = _as(values, served_dtype(name, values.dtype))
    if values is None or (values := _as(values, field.dtype)) is None:
        return None
    if shapes is not None:
        return _arrays(values, shapes, nulls, fill, field, settings.shapes.get(name))
    if field.shape or name in settings.shapes:
        return None
    return values if nulls is None else np.where(nulls, fill, values)


def _as(values: Any, dtype: Any) -> Any:
    return values if values.dtype == dtype else converted(values, dtype)


def _filled(values: list[Any], nulls: Any, fill: Any) -> list[Any]:
    for row in () if nulls is None else np.flatnonzero(nulls).tolist():
        values[row] = fill
    return values


def _arrays(
    values: Any,
    shapes: Indices,
    nulls: Any,
    fill: Any,
    field: Field,
    declared: tuple[int, ...] | None,
) -> Any:
    """Cut `values` into one array for each row. `declared` is the entry in the key `shapes`."""
    counts, rows = shapes.prod(1), slice(None) if nulls is None else ~nulls
    if declared is not None:
        if (counts[rows] != math.prod(declared)).any():
            return None
        shapes = np.outer(counts > 0, np.array(declared, np.int64))
    if shapes.shape[1] != len(field.shape) or not field.shape:
        return None
    for axis, length in enumerate(field.shape):
        if length is not None and (shapes[rows, axis] != length).any():
            return None
    if nulls is None and (shapes == shapes[0]).all():
        return values.reshape(len(shapes), *shapes[0])
    arrays = [values[a:b] for a, b in itertools.pairwise([0, *counts.cumsum().tolist()])]
    if len(field.shape) > 1:
        arrays = list(map(np.ndarray.reshape, arrays, shapes.tolist()))
    return stacked_if_alike(_filled(arrays, nulls, fill))


def stacked_if_alike(values: list[Any]) -> Any:
    """Return the rows' values as one array, unless they are text or differ in shape."""
    if isinstance(values[0], str) or any(each.shape != values[0].shape for each in values):
        return values
    return np.array(values)
