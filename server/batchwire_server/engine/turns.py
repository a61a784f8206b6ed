"""Whose turn it is: that of the stream which has used the least worker time."""

from collections.abc import Callable
from dataclasses import dataclass

from batchwire_server.engine.messages import Job, Lost, Report
from batchwire_server.engine.streams import Stream

# One hiccup of the machine must not cost a stream many turns. If its samples really have become
# heavier, the estimate follows within a few runs.
_MAX_CHARGE_FACTOR = 2
_YIELDING_FACTOR = 2  # half of that time passes on the tasks that it already has in the workers
_MOST_YIELDING_SECONDS = 2


def work_seconds(job: Job, report: Report) -> float:
    """What a run cost. Reads that are made far ahead overlap, so waiting for them is no work."""
    return report.cpu_seconds if job.reads_far_ahead else report.seconds


@dataclass
class _Account:
    used: float = 0
    """Worker seconds."""
    yields_until: float = 0
    """Until then it goes after all the others."""


class Turns:
    def __init__(self, workers: int, now: Callable[[], float]) -> None:
        self._workers, self._now = max(1, workers), now
        self._accounts: dict[Stream, _Account] = {}
        self._wanting: dict[Stream, _Account] = {}  # those that may have work to hand out
        self._level = 0.0  # what the streams that are being served have used

    def open(self, stream: Stream) -> None:
        self._accounts[stream] = _Account()

    def close(self, stream: Stream) -> None:
        self._accounts.pop(stream, None)
        self._wanting.pop(stream, None)

    def want(self, stream: Stream) -> None:
        if stream not in self._wanting:
            account = self._wanting[stream] = self._accounts[stream]
            account.used = max(account.used, self._level)  # idle time earns no credit

    def rest(self, stream: Stream) -> None:
        """It has nothing to hand out, until `want` is called again."""
        self._wanting.pop(stream, None)

    def in_order(self) -> list[Stream]:
        now, accounts = self._now(), self._wanting
        return sorted(accounts, key=lambda s: (accounts[s].yields_until > now, accounts[s].used))

    def charge(self, stream: Stream, estimate: float) -> None:
        """As a run is handed out."""
        account = self._accounts[stream]
        self._level = max(self._level, account.used)
        account.used += estimate

    def settle(self, stream: Stream, estimate: float, report: Report | Lost) -> None:
        """Replace the estimate by what the run cost."""
        account = self._accounts.get(stream)
        if account is None:
            return
        if isinstance(report, Report):
            seconds = work_seconds(stream.job, report)
            account.used += min(seconds, _MAX_CHARGE_FACTOR * estimate) - estimate
            self._yield_for(account, report.seconds - seconds)
        elif stream.job.reads_far_ahead:
            account.used -= estimate
            self._yield_for(account, report.seconds)
        else:
            account.used += report.seconds - estimate

    def _yield_for(self, account: _Account, waited: float) -> None:
        """A stream that kept a worker waiting lets the others go first, while its reads go on.

        It is charged nothing for that, and earns no credit by it.
        """
        if waited > 0:
            now = self._now()
            until = max(account.yields_until, now) + _YIELDING_FACTOR * waited / self._workers
            account.yields_until = min(until, now + _MOST_YIELDING_SECONDS)
            account.used = max(account.used, self._level)
