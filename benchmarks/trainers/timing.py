"""The loop that times every side. It runs in each side's own environment, so it imports nothing."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any


def settings() -> dict[str, Any]:
    return dict(json.loads(sys.argv[1]))


def report(open_batches: Callable[[], Iterable[Any]]) -> None:
    """Time an endless run of image batches, and print the figures as one line of JSON."""
    warm_up, seconds = settings()["warm_up"], settings()["seconds"]
    opened = time.perf_counter()
    batches = iter(open_batches())
    first = next(batches)
    first_batch = time.perf_counter() - opened
    kind = {
        "shape": sorted(first.shape[1:]),
        "batch_size": len(first),
        "dtype": str(first.dtype).rpartition(".")[2],
    }
    del first
    while time.perf_counter() - opened < first_batch + warm_up:
        next(batches)
    began, samples = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        samples += len(next(batches))
    rate = samples / (time.perf_counter() - began)
    print(json.dumps({"rate": rate, "first_batch": first_batch, "kind": kind}), flush=True)
