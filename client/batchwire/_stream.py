"""One StreamBatches call, and the thread that turns its messages into finished batches."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections import deque
from collections.abc import Iterator

import grpc

from batchwire._buffers import Buffers
from batchwire._codec import Assembly, Batch, unframe
from batchwire._connection import Connection, Interrupted, log, translate
from batchwire._errors import DataError, Error
from batchwire._fields import schema_from_wire
from batchwire._schedule import Span
from batchwire._tail import conversions
from batchwire._text import printable
from batchwire.transforms._base import build
from batchwire.v1 import batchwire_pb2 as pb

_METHOD = "/batchwire.v1.Batchwire/StreamBatches"


class Stream:
    def __init__(self, connection: Connection, job: pb.Job) -> None:
        self.asked: deque[Span] = deque()
        """Spans asked for and not yet taken, oldest first."""
        self._unanswered: deque[Span] = deque()  # the same, less those that have arrived
        self._address = connection.address
        self._answers: queue.SimpleQueue[Batch | Exception] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._requests.put(pb.StreamBatchesRequest(job=job).SerializeToString())
        self._channel = connection.open_channel()
        method: grpc.StreamStreamMultiCallable[bytes, bytes] = self._channel.stream_stream(_METHOD)
        self._call = method(iter(self._requests.get, None))
        self._reader = threading.Thread(target=self._read, name="batchwire-reader", daemon=True)
        self._reader.start()

    def ask(self, span: Span) -> None:
        self.asked.append(span)
        self._unanswered.append(span)
        batch = pb.BatchRequest(start=span.start, count=span.size, filler=span.filler)
        self._requests.put(pb.StreamBatchesRequest(batch=batch).SerializeToString())

    def take(self) -> Batch:
        """Wait for the oldest span asked for. After any exception the stream is of no use."""
        answer = None
        while answer is None:
            with contextlib.suppress(queue.Empty):  # on Windows only a timed wait sees Ctrl-C
                answer = self._answers.get(timeout=0.5)
        if isinstance(answer, Exception):
            raise answer
        self.asked.popleft()
        return answer

    def close(self) -> None:
        self._call.cancel()
        self._requests.put(None)

    def _read(self) -> None:
        try:
            for answer in self._receive():
                self._unanswered.popleft()
                self._answers.put(answer)
                del answer  # so that its buffers are free as soon as the trainer lets go
            self._answers.put(Interrupted("the server ended the stream"))
        except grpc.RpcError as error:
            self._answers.put(translate(error, self._address))
        except Error as error:
            self._answers.put(error)
        except Exception as cause:
            failure = Error(f"could not read the answer from {self._address}: {cause!r}")
            failure.__cause__ = cause
            self._answers.put(failure)
        finally:
            self._requests.put(None)
            self._channel.close()

    def _receive(self) -> Iterator[Batch | DataError]:
        buffers = Buffers()
        tail = {}
        assembly = None
        for message in self._call:
            response, data = unframe(message)
            if response.HasField("opened"):
                steps = [build(t.name, json.loads(t.arguments_json)) for t in response.opened.tail]
                for note in response.opened.notes:
                    log.warning("%s", printable(note))
                tail = conversions(schema_from_wire(list(response.opened.fields)), steps)
                continue
            if response.HasField("failure"):
                assembly = None
                yield DataError(f"{response.failure.message}\n{response.failure.traceback}".strip())
                continue
            if response.HasField("header"):
                self._check_header(response.header)
                assembly = Assembly(response.header, buffers.empty)
            if assembly is None:
                raise Error(f"{self._address} sent data without a header")
            assembly.add(data)
            if assembly.complete:
                batch, assembly = assembly.batch(), None
                for name, convert in tail.items():
                    if isinstance(batch[name], list):
                        batch[name] = [convert(sample[None])[0] for sample in batch[name]]
                    else:
                        batch[name] = convert(batch[name], buffers.empty)
                yield batch
                del batch

    def _check_header(self, header: pb.BatchHeader) -> None:
        if not self._unanswered or self._unanswered[0][:2] != (header.start, header.count):
            raise Error(f"{self._address} sent a batch that was not asked for")
