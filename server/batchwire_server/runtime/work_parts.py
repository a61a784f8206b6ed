"""Divides one-time work on files among the parts of `batchwire-server prepare --part`."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_part = contextvars.ContextVar("work_part", default=(0, 1))


class PartDone(BaseException):
    """Ends the opening of a dataset that cannot go on without the results of the other parts.

    It is not an `Exception`, so that no handler mistakes it for a fault in the data.
    """


@contextlib.contextmanager
def doing(number: int, parts: int) -> Iterator[None]:
    """Do only the part with this number, counted from 0, inside the block."""
    token = _part.set((number, parts))
    try:
        yield
    finally:
        _part.reset(token)


def is_divided() -> bool:
    """Return whether other parts do some of the work."""
    return _part.get()[1] > 1


def own(items: Sequence[Item]) -> Sequence[Item]:
    """Return the items that belong to this part. Outside `prepare`, that is all of them."""
    number, parts = _part.get()
    return items[number::parts]
