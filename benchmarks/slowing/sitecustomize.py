"""On a server's PYTHONPATH, this slows it down as these variables say.

READ_DELAY    seconds are added to every opening of a photo
READ_IN_TURN  a worker's reads also wait for each other, which holds it to a fixed rate
SEND_RATE     each serving process is held to so many bytes a second
"""

import asyncio
import contextlib
import os
import sys
import threading
import time
from typing import Any

_DELAY = float(os.environ.get("READ_DELAY", 0))
_turn = threading.Lock() if "READ_IN_TURN" in os.environ else contextlib.nullcontext()
_SAVED_SECONDS = 0.02  # so that a late wake-up costs none of the rate
_SERVING_PROCESS = "batchwire_server.service.serving_process"
_free_at = 0.0


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and str(arguments[0]).endswith(".jpg"):
        with _turn:
            time.sleep(_DELAY)


def _hold(rate: float) -> None:
    from batchwire_server.core.process import tune_process

    tune_process()
    from batchwire_server.service.sending import GrpcCall

    plain_write = GrpcCall.write

    async def write(call: Any, message: bytes) -> None:
        global _free_at
        _free_at = max(_free_at, time.monotonic() - _SAVED_SECONDS) + len(message) / rate
        await asyncio.sleep(_free_at - time.monotonic())
        await plain_write(call, message)

    GrpcCall.write = write  # type: ignore[method-assign, assignment]


if _DELAY:
    sys.addaudithook(_on_event)
if "SEND_RATE" in os.environ and {"serve", _SERVING_PROCESS} & {*sys.orig_argv}:
    _hold(float(os.environ["SEND_RATE"]))
