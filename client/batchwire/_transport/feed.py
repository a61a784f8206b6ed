"""Keeping a job's next batches on their way, across epochs, broken streams and replicas."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from batchwire._core.errors import DataError
from batchwire._core.limits import MAX_PREFETCH
from batchwire._core.span import Span
from batchwire._core.text import printable
from batchwire._transport.connection import Connection, Interrupted, log
from batchwire._transport.forks import claim_process, in_forked_child
from batchwire._transport.output import Output
from batchwire._transport.replica import Replica, Slot
from batchwire._transport.stream import Delivery, Stream
from batchwire.v1 import batchwire_pb2 as pb

MAX_BYTES_AHEAD = 1 << 30
_TICK_SECONDS = 0.05
_SETTLED_TICK_SECONDS = 1  # on Windows, only a timed wait sees Ctrl-C
_LEAST_STUCK_SECONDS = 0.1


class Feed:
    """The trainer's thread makes every decision, inside `take`. Reader threads only report."""

    def __init__(self, connection: Connection, job: pb.Job, prefetch: int, output: Output) -> None:
        self.job, self.output = job, output
        self._connection = connection
        self._prefetch = prefetch
        self._changed = threading.Condition()
        self._replicas: dict[str, Replica] = {}
        self._window: deque[Slot] = deque()
        self._upcoming: Iterator[Span] = iter(())
        self._batch_bytes: int | None = None
        self._first_opened: pb.Opened | None = None

    def take(self, span: Span, forecast: Callable[[], Iterator[Span]]) -> Delivery:
        """The batch for `span`. `forecast` gives it again, then those likely to be wanted next."""
        claim_process()
        with self._changed:
            try:
                if not self._window or self._window[0].span != span:
                    self.close()
                    self._upcoming = forecast()
                answer = self._wait_for_head()
                if isinstance(answer, DataError):
                    raise answer
                self._window.popleft()
                self._batch_bytes = _bytes_in(list(answer.batch.values()))
                self._ask_ahead()
            except BaseException:
                self.close()
                raise
        return answer

    def close(self) -> None:
        if in_forked_child():
            return
        with self._changed:
            while self._replicas:
                self._replicas.popitem()[1].drop()
            self._window.clear()

    def _wait_for_head(self) -> Delivery | DataError:
        last_contact = time.monotonic()
        while not self._window or (answer := self._window[0].answer) is None:
            replicas = self._replicas.values()
            if any(replica.connected for replica in replicas):
                last_contact = time.monotonic()
            elif replicas and all(replica.failure for replica in replicas):
                self._give_up_if_due(time.monotonic() - last_contact)
            self._ask_ahead()
            self._ask_again_if_stuck()
            is_settled = len(replicas) == 1 and all(replica.stream for replica in replicas)
            self._changed.wait(_SETTLED_TICK_SECONDS if is_settled else _TICK_SECONDS)
        return answer

    def _give_up_if_due(self, waited: float) -> None:
        causes = [replica.failure for replica in self._replicas.values() if replica.failure]
        for cause in causes:
            if not isinstance(cause, Interrupted):
                raise cause
        if waited > self._connection.timeout:
            raise self._connection.unavailable(waited, causes[0])

    def _connect(self) -> None:
        addresses = self._connection.addresses()
        for address in self._replicas.keys() - addresses:
            self._replicas.pop(address).drop()
        for address in addresses:
            if address not in self._replicas:
                self._replicas[address] = Replica(address)
            replica = self._replicas[address]
            if replica.stream is None and time.monotonic() >= replica.retry_at:
                replica.stream = Stream(self._connection, address, self.job, self.output, self)

    def _ask_ahead(self) -> None:
        self._connect()
        streaming = [replica for replica in self._replicas.values() if replica.stream]
        # A lone server is asked before it has opened the stream, which saves a round trip.
        usable = [r for r in streaming if r.opened or len(self._replicas) == 1]
        depth = min(self._prefetch, 2)  # until a batch shows how large they are
        if self._batch_bytes is not None:
            fitting = MAX_BYTES_AHEAD // max(1, self._batch_bytes)
            depth = self._prefetch * len(usable)
            if len(usable) > 1 and self._window and self._window[0].answer is None:
                # One late batch must not leave the other replicas with nothing to do.
                depth += min(2 * depth, sum(slot.answer is not None for slot in self._window))
            depth = max(1, min(depth, fitting, MAX_PREFETCH))
        self._window.extend(map(Slot, islice(self._upcoming, max(0, depth - len(self._window)))))
        for slot in self._window:
            if slot.answer is None and not slot.asked_of and (replica := _quickest(usable)):
                replica.ask(slot)

    def _ask_again_if_stuck(self) -> None:
        head = self._window[0]
        others = [r for r in self._replicas.values() if r.opened and r not in head.asked_of]
        other = _quickest(others)
        if other is None or not head.asked_of:
            return
        patience = _LEAST_STUCK_SECONDS + 2 * other.wait_for_another(_usual_pace(others))
        if all(replica.silence > patience for replica in head.asked_of):
            stuck = set(head.asked_of)
            for slot in self._window:
                if slot.answer is None and stuck >= set(slot.asked_of):
                    (_quickest(others) or other).ask(slot)

    def _owner(self, stream: Stream) -> Replica | None:
        """None for a stream that has been dropped since."""
        self._changed.notify()
        replica = self._replicas.get(stream.address)
        return replica if replica and replica.stream is stream else None

    def connected(self, stream: Stream) -> None:
        with self._changed:
            if replica := self._owner(stream):
                replica.connected = True

    def opened(self, stream: Stream, opened: pb.Opened) -> None:
        with self._changed:
            if self._first_opened is None:
                self._first_opened = opened
                for note in opened.notes:
                    log.warning("%s", printable(note))
            if opened.statistics_digest != self._first_opened.statistics_digest:
                raise DataError(
                    f"{stream.address} holds other data: its training split gives another mean "
                    "than the one that this job began with"
                )
            if replica := self._owner(stream):
                replica.opened, replica.failure = True, None

    def answered(self, stream: Stream, answer: Delivery | DataError) -> None:
        with self._changed:
            if replica := self._owner(stream):
                slot = replica.answered()
                slot.answer = slot.answer or answer

    def ended(self, stream: Stream, cause: Exception) -> None:
        with self._changed:
            if not (replica := self._owner(stream)):
                return
            is_news = type(replica.failure) is not type(cause)
            replica.failed(cause)
            if is_news and (len(self._replicas) > 1 or isinstance(cause, Interrupted)):
                self._connection.report(replica.address, cause)


def _usual_pace(replicas: list[Replica]) -> float:
    return min(filter(None, (replica.pace() for replica in replicas)), default=0.01)


def _quickest(replicas: list[Replica]) -> Replica | None:
    usual = _usual_pace(replicas)
    with_room = (replica for replica in replicas if len(replica.owed) < MAX_PREFETCH)
    return min(with_room, key=lambda replica: replica.wait_for_another(usual), default=None)


def _bytes_in(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_bytes_in, value))
    return len(value) if isinstance(value, str) else int(value.nbytes)
