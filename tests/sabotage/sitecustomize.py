"""On a test server's PYTHONPATH, this makes opening certain files crash, hang, fail or dawdle.

A file NAME misbehaves while a file NAME.HOW lies in the folder that SABOTAGE names.
"""

import errno
import os
import signal
import sys
import time

_ORDERS = os.environ.get("SABOTAGE")
_IN_WORKER = "batchwire_server.engine.worker" in sys.orig_argv


def _on_event(event, arguments):
    if event != "open" or not isinstance(arguments[0], str) or not arguments[0].endswith(".png"):
        return
    for order in os.listdir(_ORDERS):
        name, _, how = order.rpartition(".")
        if name not in arguments[0]:
            continue
        if how == "once":
            os.unlink(os.path.join(_ORDERS, order))
        if how in ("crash", "once"):
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "fault":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        time.sleep(600 if how == "hang" else int(how) / 1000)


if _ORDERS and _IN_WORKER:
    sys.addaudithook(_on_event)
