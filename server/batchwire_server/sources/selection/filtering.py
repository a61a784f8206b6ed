"""Applies a parsed `where` expression to whole columns.

Missing values behave as in pandas with nullable dtypes. A comparison with one is neither true nor
false, and so is its negation. `in` with a list is false for one.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwire._shared.message_text import shorten, unknown_name
from batchwire._shared.where import Name, Test
from batchwire_server.errors import Refused
from batchwire_server.sources.columns.scalars import NUMBER, TEXT, TRUTH, Mask, Scalars

_COMPARE: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


class _Outcome(NamedTuple):
    """Where a condition is true, and where it is false. Elsewhere it is unknown."""

    true: Mask
    false: Mask


def matching(test: Test, columns: Mapping[str, Scalars]) -> Mask:
    """Return where the condition is true. Raises Refused if it compares unlike types."""
    return _outcome(test, columns).true


def _outcome(test: Test, columns: Mapping[str, Scalars]) -> _Outcome:
    how, operands = test
    if how in ("and", "or"):
        parts = (_outcome(each, columns) for each in operands)
        return functools.reduce(_both if how == "and" else _either, parts)
    if how == "not":
        true, false = _outcome(operands[0], columns)
        return _Outcome(false, true)
    if not isinstance(operands[0], Name):
        how, operands = _MIRRORED.get(how, how), operands[::-1]
    name, column = operands[0].name, columns[operands[0].name]
    if how == "is None":
        return _Outcome(column.is_null, ~column.is_null)
    # A column without any value has no type either. One block of a split may have such a column.
    if any(isinstance(each, Name) and columns[each.name].is_null.all() for each in operands):
        never = np.zeros(len(column.is_null), bool)
        return _Outcome(never, ~never if how == "in" else never)
    if how == "in":
        found = _is_among(name, column, operands[1]) & ~column.is_null
        return _Outcome(found, ~found)
    is_known = ~column.is_null
    if how == "is true":
        found = _truth(name, column)
    elif how == "contains":
        found = _contains(name, column, operands[1])
    elif isinstance(other := operands[1], Name):
        found = _compare_columns(how, name, column, other.name, columns[other.name])
        is_known &= ~columns[other.name].is_null
    else:
        found = _compare_with_value(how, name, column, other)
    return _Outcome(found & is_known, ~found & is_known)


def _both(one: _Outcome, other: _Outcome) -> _Outcome:
    return _Outcome(one.true & other.true, one.false | other.false)


def _either(one: _Outcome, other: _Outcome) -> _Outcome:
    return _Outcome(one.true | other.true, one.false & other.false)


def _described(name: str, column: Scalars) -> str:
    return f"{name!r} holds {column.holds}, such as {column.shown(int(column.is_null.argmin()))}"


def _truth(name: str, column: Scalars) -> Mask:
    if column.holds != TRUTH:
        raise Refused(f"{_described(name, column)}, so it needs a comparison, as in {name} == ...")
    return column.values


def _contains(name: str, column: Scalars, part: str) -> Mask:
    if column.holds != TEXT:
        raise Refused(f"{_described(name, column)}, so it cannot contain {shorten(part, 100)!r}")
    return column.by_text(lambda texts: [part in text for text in texts])


def _comparable(name: str, column: Scalars, value: Any, may_be_class: bool) -> Any:
    """Return a value as the column stores it. A class name becomes its label."""
    holds = TEXT if isinstance(value, str) else TRUTH if isinstance(value, bool) else NUMBER
    if holds == TEXT and column.classes and may_be_class:
        if value not in column.classes:
            raise Refused(f"{name}: {unknown_name('class', value, column.classes)}")
        return column.classes.index(value)
    if holds != column.holds:
        shown = shorten(repr(value), 100)
        raise Refused(f"{_described(name, column)}, so it cannot be compared with {shown}")
    if value == "" and column.is_from_cells:
        raise Refused(f"an empty cell of {name!r} is a missing value. Write `{name} is None`.")
    return value


def _compare_with_value(how: str, name: str, column: Scalars, value: Any) -> Mask:
    compare, value = _COMPARE[how], _comparable(name, column, value, how in ("==", "!="))
    if column.holds == TEXT:
        return column.by_text(lambda texts: [compare(text, value) for text in texts])
    with np.errstate(over="ignore"):  # A value too large for a float32 counts as infinite.
        return np.asarray(compare(column.values, value))


def _compare_columns(how: str, name: str, column: Scalars, other_name: str, other: Scalars) -> Mask:
    if column.holds != other.holds:
        raise Refused(f"{_described(name, column)}, but {_described(other_name, other)}")
    if column.classes and other.classes and list(column.classes) != list(other.classes):
        raise Refused(f"{name!r} and {other_name!r} number different classes")
    as_objects = functools.partial(np.array, dtype=object)
    sides = (c.by_text(as_objects) if c.holds == TEXT else c.values for c in (column, other))
    return np.asarray(_COMPARE[how](*sides), bool)


def _is_among(name: str, column: Scalars, given: Sequence[Any]) -> Mask:
    values = {_comparable(name, column, each, may_be_class=True) for each in given}
    if column.holds == TEXT:
        return column.by_text(lambda texts: [text in values for text in texts])
    if (dtype := column.values.dtype).kind in "iu":
        limits = np.iinfo(dtype)
        values = {int(v) for v in values if v == int(v) and limits.min <= v <= limits.max}
    with np.errstate(over="ignore"):
        return np.isin(column.values, np.array(list(values), dtype))
