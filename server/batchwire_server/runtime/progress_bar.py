"""Shows the progress of slow work, as a bar on a terminal or else as occasional log lines."""

import logging
import sys
import threading
from typing import Any

from tqdm import tqdm

from batchwire_server.runtime import setup_tasks

log = logging.getLogger(__name__)


class _LogLines:
    def write(self, text: str) -> None:
        if text.strip():
            log.info("%s", text.strip())

    def flush(self) -> None:
        pass


class _Bar(tqdm):  # type: ignore[type-arg]
    def update(self, n: float = 1) -> bool | None:
        setup_tasks.report_progress()
        return super().update(n)


# tqdm's own lock is a named semaphore, which a helper process would leak if it were killed.
_Bar.set_lock(threading.RLock())


def progress(what: str, unit: str, total: int | None = None) -> "tqdm[Any]":
    """Return a tqdm bar with the label `what`.

    Inside a setup task, each update also renews the task's deadline, and raises Abandoned if nobody
    waits for the task any more.
    """
    on_terminal = sys.stderr.isatty()
    setup_tasks.report_progress(what)
    return _Bar(
        desc=what,
        unit=f" {unit}",
        total=total,
        unit_scale=True,
        leave=False,
        delay=0.5,
        file=sys.stderr if on_terminal else _LogLines(),
        mininterval=0.2 if on_terminal else 2,
        position=None if on_terminal else 0,
        ncols=None if on_terminal else 0,
    )
