"""What the status page shows, as plain values."""

import time
from collections import deque
from itertools import pairwise
from typing import Any, NamedTuple

from batchwire_server.catalog.served import Catalog
from batchwire_server.engine.scheduler import Scheduler
from batchwire_server.service.handlers import VERSION, Handlers
from batchwire_server.service.streaming import Session

_HISTORY_SECONDS, _RATE_SECONDS = 300, 5


class _Reading(NamedTuple):
    time: float
    samples: int
    bytes: int


class _SentByTrainer(NamedTuple):
    time: float
    samples: dict[int, int]
    """By the session's number."""


class Status:
    def __init__(self, catalog: Catalog, scheduler: Scheduler, handlers: Handlers) -> None:
        self._catalog, self._scheduler, self._handlers = catalog, scheduler, handlers
        self._history: deque[_Reading] = deque(maxlen=_HISTORY_SECONDS + 1)
        self._by_trainer: deque[_SentByTrainer] = deque(maxlen=_RATE_SECONDS)

    def tick(self) -> None:
        now, totals = time.monotonic(), self._scheduler.totals
        if not self._history or now - self._history[-1].time >= 1:
            self._history.append(_Reading(now, totals.samples_sent, totals.bytes_sent))
            sent = {session.number: session.samples_sent for session in self._handlers.sessions}
            self._by_trainer.append(_SentByTrainer(now, sent))

    def snapshot(self) -> dict[str, Any]:
        scheduler, history = self._scheduler, list(self._history)
        return {
            "version": VERSION,
            "uptime": self._handlers.uptime,
            "workers": scheduler.pool.size,
            "restarts": scheduler.pool.restarts,
            "memory": {"buffers": scheduler.store.used, "budget": scheduler.store.budget},
            "cache": {
                "bytes": self._handlers.cache.memory_used,
                "budget": self._handlers.cache.memory_budget,
                "disk": self._handlers.cache.disk_used,
                "hits": scheduler.totals.samples_cached / max(1, scheduler.totals.samples_sent),
            },
            "rates": [
                [(new.samples - old.samples) / seconds, (new.bytes - old.bytes) / seconds]
                for old, new in pairwise(history)
                if (seconds := new.time - old.time)
            ],
            "stages": scheduler.totals.stages,
            "computed": scheduler.totals.samples_computed,
            "datasets": [
                {
                    "name": split.label,
                    "format": split.format,
                    "samples": len(split.source),
                    "classes": len(split.source.classes),
                }
                for splits in self._catalog.datasets.values()
                for split in splits.values()
            ],
            "problems": self._catalog.problems,
            "trainers": list(map(self._trainer, self._handlers.sessions)),
            "badSamples": list(scheduler.totals.bad_samples),
        }

    def _trainer(self, session: Session) -> dict[str, Any]:
        then, before = session.opened_at, 0
        oldest = self._by_trainer[0] if self._by_trainer else None
        if oldest and session.number in oldest.samples:
            then, before = oldest.time, oldest.samples[session.number]
        span = session.last_sent
        return {
            "number": session.number,
            "name": session.name,
            "dataset": session.stream.job.label,
            "pipeline": [step.name for step in session.job.transforms],
            "passes": span and (span.start + span.size) / session.stream.job.sampling.subset.size,
            "rate": (session.samples_sent - before) / max(time.monotonic() - then, 1e-3),
        }
