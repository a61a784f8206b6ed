"""The server's figures, as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from batchwire_server.catalog.served import Catalog
from batchwire_server.engine.memory.cache import SampleCache
from batchwire_server.engine.scheduler import Scheduler

_COUNTERS = {
    "streams": "Streams opened",
    "samples_computed": "Samples that workers read and transformed",
    "samples_sent": "Samples sent to trainers",
    "samples_cached": "Samples sent that came from a cache or another job's batch",
    "samples_replaced": "Bad samples that got a stand-in",
    "batches_sent": "Batches sent to trainers",
    "batches_failed": "Batches that ended in an error",
    "bytes_sent": "Bytes sent to trainers",
}


class _Collector(Collector):
    def __init__(self, catalog: Catalog, scheduler: Scheduler, cache: SampleCache) -> None:
        self._catalog, self._scheduler, self._cache = catalog, scheduler, cache

    def collect(self) -> Iterator[Metric]:
        scheduler, store, pool = self._scheduler, self._scheduler.store, self._scheduler.pool
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"batchwire_{name}", meaning, getattr(scheduler.totals, name))
        yield CounterMetricFamily("batchwire_worker_restarts", "Workers replaced", pool.restarts)
        for name, meaning, value in (
            ("workers", "Worker processes", pool.size),
            ("streams_open", "Trainers connected", len(scheduler.streams)),
            ("cache_bytes", "Decoded samples in memory", self._cache.memory_used),
            ("disk_cache_bytes", "Decoded samples on disk", self._cache.disk_used),
            ("buffer_bytes", "Shared memory held by batches", store.used),
            ("buffer_budget_bytes", "The most that batches may hold", store.budget),
            (
                "datasets_unserved",
                "Datasets that are broken or indexing",
                len(self._catalog.problems),
            ),
        ):
            yield GaugeMetricFamily(f"batchwire_{name}", meaning, value)
        stages = CounterMetricFamily(
            "batchwire_stage_seconds", "Time spent, by stage", labels=["stage", "clock"]
        )
        for stage, (wall, cpu) in scheduler.totals.stages.items():
            stages.add_metric([stage, "wall"], wall)
            stages.add_metric([stage, "cpu"], cpu)
        yield stages
        sizes = GaugeMetricFamily(
            "batchwire_dataset_samples", "Samples", labels=["dataset", "split"]
        )
        for name, splits in self._catalog.datasets.items():
            for split in splits.values():
                sizes.add_metric([name, split.name], len(split.source))
        yield sizes


def registry_for(catalog: Catalog, scheduler: Scheduler, cache: SampleCache) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(catalog, scheduler, cache))
    ProcessCollector(registry=registry)
    return registry
