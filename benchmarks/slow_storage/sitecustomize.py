"""On a server's PYTHONPATH, this adds READ_DELAY seconds to every opening of a photo.

With READ_IN_TURN, a worker's reads also wait for each other, which holds it to a fixed rate.
"""

import contextlib
import os
import sys
import threading
import time
from typing import Any

_DELAY = float(os.environ.get("READ_DELAY", 0))
_turn = threading.Lock() if "READ_IN_TURN" in os.environ else contextlib.nullcontext()


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and str(arguments[0]).endswith(".jpg"):
        with _turn:
            time.sleep(_DELAY)


if _DELAY:
    sys.addaudithook(_on_event)
