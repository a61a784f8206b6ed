"""Keeping a job's next batches on their way, across epochs and broken streams."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

from batchwire._codec import Batch
from batchwire._connection import Connection
from batchwire._schedule import Span
from batchwire._stream import Stream
from batchwire.v1 import batchwire_pb2 as pb

MAX_BYTES_AHEAD = 1 << 30


def _bytes_in(batch: Batch) -> int:
    return sum(
        sum(getattr(item, "nbytes", len(item)) for item in value)
        if isinstance(value, list)
        else value.nbytes
        for value in batch.values()
    )


class Feed:
    def __init__(self, connection: Connection, job: pb.Job, prefetch: int) -> None:
        self._connection = connection
        self.job = job
        self._prefetch = prefetch
        self._depth = min(prefetch, 2)  # until a batch shows how large they are
        self._stream: Stream | None = None
        self._upcoming: Iterator[Span] = iter(())

    def take(self, span: Span, forecast: Callable[[], Iterator[Span]]) -> Batch:
        """The batch for `span`. `forecast` gives it again, then those likely to be wanted next."""
        return self._connection.retry(lambda: self._take(span, forecast))

    def _take(self, span: Span, forecast: Callable[[], Iterator[Span]]) -> Batch:
        stream = self._stream
        if stream is None or not stream.asked or stream.asked[0] != span:
            self.close()
            stream = self._stream = Stream(self._connection, self.job)
            self._upcoming = forecast()
        try:
            self._ask_ahead(stream)
            batch = stream.take()
            fitting = MAX_BYTES_AHEAD // max(1, _bytes_in(batch))
            self._depth = max(1, min(self._prefetch, fitting))
            self._ask_ahead(stream)
        except BaseException:
            self.close()
            raise
        return batch

    def _ask_ahead(self, stream: Stream) -> None:
        for span in islice(self._upcoming, max(0, self._depth - len(stream.asked))):
            stream.ask(span)

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()
