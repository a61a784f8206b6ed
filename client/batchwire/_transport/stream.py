"""One StreamBatches call, and the thread that turns its messages into finished batches."""

from __future__ import annotations

import functools
import json
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

from batchwire._core.codec import Assembly, Batch, unframe
from batchwire._core.errors import DataError, Error
from batchwire._core.fields import schema_from_wire
from batchwire._core.span import Span
from batchwire._tail.tail import Tail
from batchwire._transport.buffers import shared_buffers
from batchwire._transport.connection import Connection, Interrupted
from batchwire._transport.output import Output
from batchwire.transforms._base import build
from batchwire.v1 import batchwire_pb2 as pb

_METHOD = "/batchwire.v1.Batchwire/StreamBatches"
_WEIGHTS_PER_MESSAGE = 1 << 19


@dataclass(frozen=True)
class Delivery:
    batch: Batch
    header: pb.BatchHeader
    tail_seconds: float
    ticket: Any
    """For `Output.hand_over`."""

    @property
    def wire_bytes(self) -> int:
        return sum(tensor.byte_count for tensor in self.header.tensors)


class Listener(Protocol):
    """Called on the reader thread."""

    def connected(self, stream: Stream) -> None: ...
    def opened(self, stream: Stream, opened: pb.Opened) -> None: ...
    def answered(self, stream: Stream, answer: Delivery | DataError) -> None: ...
    def ended(self, stream: Stream, cause: Exception) -> None: ...


def _opening(job: pb.Job) -> Iterator[pb.StreamBatchesRequest]:
    first, weights = pb.StreamBatchesRequest(job=job), job.weights.by_sample
    if weights:
        first.job.weights.by_sample = b""
    yield first
    for start in range(0, len(weights), _WEIGHTS_PER_MESSAGE):
        yield pb.StreamBatchesRequest(more_weights=weights[start : start + _WEIGHTS_PER_MESSAGE])


class Stream:
    def __init__(
        self, connection: Connection, address: str, job: pb.Job, output: Output, listener: Listener
    ) -> None:
        self.address = address
        self._connection, self._listener = connection, listener
        self._unanswered: deque[Span] = deque()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._job, self._output, self._traceback = job, output, ""
        for request in _opening(job):
            self._requests.put(request.SerializeToString())
        self._channel = connection.open_channel(address)
        method: grpc.StreamStreamMultiCallable[bytes, bytes] = self._channel.stream_stream(_METHOD)
        self._call = method(iter(self._requests.get, None), metadata=connection.metadata)
        threading.Thread(target=self._read, name="batchwire-reader", daemon=True).start()

    def ask(self, span: Span) -> None:
        self._unanswered.append(span)
        batch = pb.BatchRequest(start=span.start, count=span.size, filler=span.filler)
        self._requests.put(pb.StreamBatchesRequest(batch=batch).SerializeToString())

    def close(self) -> None:
        self._call.cancel()
        self._requests.put(None)

    def _read(self) -> None:
        cause: Exception = Interrupted("the server ended the stream")
        try:
            if self._call.initial_metadata():
                self._listener.connected(self)
            for answer in self._receive():
                self._unanswered.popleft()
                self._listener.answered(self, answer)
                del answer  # so that its buffers are free as soon as the trainer lets go
        except grpc.RpcError as error:
            cause = self._connection.translate(error, self.address)
            if self._traceback:
                cause = type(cause)(f"{cause}\n{self._traceback}")
        except Error as error:
            cause = error
        except Exception as error:
            cause = Error(f"could not read the answer from {self.address}: {error!r}")
            cause.__cause__ = error
        self._listener.ended(self, cause)
        self._requests.put(None)
        self._channel.close()

    def _receive(self) -> Iterator[Delivery | DataError]:
        buffers = shared_buffers()
        tail = None
        assembly = None
        for message in self._call:
            response, data = unframe(message)
            if response.HasField("opened"):
                steps = [build(t.name, json.loads(t.arguments_json)) for t in response.opened.tail]
                schema = schema_from_wire(list(response.opened.fields))
                first_slot = len(self._job.transforms) - len(steps)
                tail = Tail(schema, steps, first_slot, self._job.seed, buffers.empty)
                self._listener.opened(self, response.opened)
                continue
            if tail is None:
                self._traceback = response.failure.traceback
                continue
            if response.HasField("failure"):
                assembly = None
                yield DataError(f"{response.failure.message}\n{response.failure.traceback}".strip())
                continue
            if response.HasField("header"):
                header = self._checked(response.header)
                assembly = Assembly(header, buffers.empty)
            if assembly is None:
                raise Error(f"{self.address} sent data without a header")
            assembly.add(data)
            if assembly.complete:
                batch, assembly = assembly.batch(), None
                began = time.perf_counter()
                finish = functools.partial(tail, start=header.start, count=header.count)
                batch, ticket = self._output.prepare(batch, finish)
                yield Delivery(batch, header, time.perf_counter() - began, ticket)
                del batch

    def _checked(self, header: pb.BatchHeader) -> pb.BatchHeader:
        if not self._unanswered or self._unanswered[0][:2] != (header.start, header.count):
            raise Error(f"{self.address} sent a batch that was not asked for")
        return header
