"""Holds back all of a process's requests for as long as the Hub has asked it to.

The Hub counts API calls and downloads separately, so each kind of request has a limit of its own.
"""

import contextlib
import email.utils
import errno
import logging
import math
import re
import threading
import time
from collections.abc import Mapping

from batchwire_server.storage.buckets import bucket_storage
from batchwire_server.storage.buckets.bucket_errors import Outage

_MAX_WAIT_SECONDS = 3600
_UNSTATED_SECONDS = 10
_MARGIN_SECONDS = 0.5  # The stated time is in whole seconds.
_TICK_SECONDS = 0.2
_EXHAUSTED = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")

log = logging.getLogger(__name__)


class RateLimited(Outage):
    """The error for a request that must wait until the Hub's rate limit is reset."""

    @property
    def patience(self) -> float:
        """A request may have to wait for several of the Hub's periods, which is no outage."""
        return super().patience + _MAX_WAIT_SECONDS


def stated_seconds(headers: Mapping[str, str]) -> float:
    """Return for how long a response with the status 429 asks the client to wait."""
    stated: list[float] = [int(each) for each in _EXHAUSTED.findall(headers.get("ratelimit", ""))]
    after = headers.get("retry-after", "").strip()
    if after.isdecimal():
        stated.append(float(after))
    else:
        with contextlib.suppress(ValueError):
            stated.append(email.utils.parsedate_to_datetime(after).timestamp() - time.time())
    return max(0, *stated) if stated else _UNSTATED_SECONDS


class RateLimit:
    """The time before which no request of one kind may be sent."""

    def __init__(self) -> None:
        self._until, self._lock = 0.0, threading.Lock()

    def hold(self, seconds: float, shown: str) -> None:
        """Let no request pass for this long. The path `shown` is for the log."""
        with self._lock:
            now = time.monotonic()
            if now >= self._until:
                log.warning("%s: the Hub's rate limit is reached; waiting %.0f s", shown, seconds)
            self._until = max(self._until, now + min(seconds, _MAX_WAIT_SECONDS) + _MARGIN_SECONDS)

    def wait(self, shown: str, began: float) -> None:
        """Return once a request, which was first tried at the time `began`, may be sent.

        A worker raises RateLimited instead of waiting, so that it can serve other jobs meanwhile.
        """
        while (left := self._until - time.monotonic()) > 0:
            cause = f"the Hub's rate limit is reached for another {math.ceil(left)} s"
            if not bucket_storage.waits_out_outages:
                raise RateLimited(errno.EAGAIN, cause, shown)
            if time.monotonic() - began > _MAX_WAIT_SECONDS:
                raise OSError(errno.EBUSY, f"{cause}, after an hour of waiting", shown)
            bucket_storage.on_arrival()
            time.sleep(min(left, _TICK_SECONDS))


_limits: dict[tuple[str, str], RateLimit] = {}


def limit_of(endpoint: str, kind: str) -> RateLimit:
    """Return this process's limit for one kind of request to a Hub."""
    return _limits.setdefault((endpoint, kind), RateLimit())
