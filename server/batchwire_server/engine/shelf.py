"""Sharing sources with the workers, so that an index exists once however many map it."""

import mmap
import os
import pickle
import threading
from typing import Any, NamedTuple

from batchwire_server.engine.shared import anonymous_file, give_back, round_up

_ALIGNMENT = 64


class Ticket(NamedTuple):
    offset: int
    sizes: tuple[int, ...]
    """Of the pickle, then of each array in it."""

    @property
    def span(self) -> int:
        return round_up(sum(round_up(size, _ALIGNMENT) for size in self.sizes))


class Shelf:
    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = anonymous_file("indexes") if descriptor is None else descriptor
        self._end = 0
        self._lock = threading.Lock()

    def put(self, item: object) -> Ticket:
        arrays: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(item, protocol=5, buffer_callback=arrays.append)
        parts = [memoryview(pickled), *(array.raw() for array in arrays)]
        with self._lock:
            ticket = Ticket(self._end, tuple(map(len, parts)))
            self._end += ticket.span
            os.ftruncate(self.descriptor, self._end)
        for place, part in zip(self._places(ticket), parts, strict=True):
            place[:] = part
        return ticket

    def get(self, ticket: Ticket) -> Any:
        pickled, *arrays = self._places(ticket)
        return pickle.loads(pickled, buffers=arrays)

    def remove(self, ticket: Ticket) -> None:
        with mmap.mmap(self.descriptor, ticket.span, offset=ticket.offset) as mapping:
            give_back(mapping, 0, ticket.span)

    def _places(self, ticket: Ticket) -> list[memoryview]:
        mapping = mmap.mmap(self.descriptor, ticket.span, offset=ticket.offset)
        places, at = [], 0
        for size in ticket.sizes:
            places.append(memoryview(mapping)[at : at + size])
            at += round_up(size, _ALIGNMENT)
        return places
