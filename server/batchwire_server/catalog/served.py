"""The datasets being served."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from batchwire._core.text import unknown_name
from batchwire_server.catalog.config import DatasetConfig, with_configuration
from batchwire_server.catalog.statistics import Statistics
from batchwire_server.catalog.weights import WeightTables
from batchwire_server.core.arrays import fingerprint
from batchwire_server.engine.memory.shared_objects import Handle, SharedObjects
from batchwire_server.errors import BadSample, NotFound, SetupError, Unavailable, cannot_read
from batchwire_server.sources import Source
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.state import State

INDEXING = "indexing"

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ServedSplit:
    config: DatasetConfig
    name: str
    source: Source
    handle: Handle
    """What a worker needs to find the same source."""
    statistics: Statistics | None
    """Of the dataset's training split, if it has one."""
    weights: WeightTables

    @property
    def label(self) -> str:
        return f"{self.config.name}/{self.name}"


ServedSplits = dict[str, ServedSplit]


def open_sources(config: DatasetConfig, state: State) -> dict[str, Source]:
    """Index a dataset's splits."""
    everywhere = [*config.paths, *(path for paths in config.splits.values() for path in paths)]
    first = everywhere[0] if everywhere else config.name
    try:
        for path in everywhere:
            path.stat()
        if not config.splits:
            sources = config.format.open_paths(config.paths, config.settings, state)
        else:
            sources = config.format.open(config.splits, config.settings, state)
    except NeedsKeys as refusal:
        raise with_configuration(config, refusal) from None
    except BadSample as error:
        raise SetupError(f"{first}: {error}") from None
    except OSError as error:
        raise cannot_read(first, error) from None
    for name, source in sources.items():
        source.code = config.code
        stored = [*source.files, *source.label_files]
        source.stamp = fingerprint(source.stamp, [each.stamp for each in stored])
        if not len(source) and not source.takes_options:
            paths = config.splits.get(name, everywhere)
            raise SetupError(f"split {name!r} has no samples in {', '.join(map(str, paths))}")
    return sources


def _versions(sources: dict[str, Source]) -> dict[str, tuple[str, str]]:
    return {name: (source.fingerprint, source.stamp) for name, source in sources.items()}


class Catalog:
    def __init__(self, objects: SharedObjects, state: State) -> None:
        self._objects, self._state = objects, state
        self._weights = WeightTables(objects, state)
        self.datasets: dict[str, ServedSplits] = {}
        self.problems: dict[str, str] = {}
        """Why each of the other datasets is not served."""

    def prepare(self, config: DatasetConfig) -> ServedSplits:
        """Index a dataset, off the event loop. Gives what is being served if nothing changed."""
        opened = open_sources(config, self._state)
        served = self.datasets.get(config.name, {})
        same_files = _versions(opened) == _versions({n: s.source for n, s in served.items()})
        if same_files and all(split.config == config for split in served.values()):
            return served
        handles = {name: self._objects.put(source) for name, source in opened.items()}
        # The mapped sources, so that the server keeps no second copy.
        sources: dict[str, Source] = {
            name: self._objects.get(each) for name, each in handles.items()
        }
        training = next(iter(sources)) if len(sources) == 1 else "train"
        statistics = None
        if training in sources:
            label = f"{config.name}/{training}"
            statistics = Statistics(label, sources[training], self._state, self._objects)
        splits = {}
        for name, source in sources.items():
            weakref.finalize(source, self._objects.remove, handles[name]).atexit = False
            splits[name] = ServedSplit(
                config, name, source, handles[name], statistics, self._weights
            )
            classes = f", {len(source.classes):,} classes" if source.classes else ""
            log.info("%s: %s samples%s", splits[name].label, f"{len(source):,}", classes)
        return splits

    def find(self, dataset: str, split: str, may_see: Callable[[str], bool]) -> ServedSplit:
        """A dataset that the caller may not see is as unknown as one that does not exist."""
        if problem := may_see(dataset) and self.problems.get(dataset):
            kind = Unavailable if problem == INDEXING else NotFound
            raise kind(f"{dataset} is not served: {problem}")
        if dataset not in self.datasets or not may_see(dataset):
            raise NotFound(unknown_name("dataset", dataset, filter(may_see, self.datasets)))
        splits = self.datasets[dataset]
        if not split and len(splits) == 1:
            return next(iter(splits.values()))
        if (split or "train") not in splits:
            raise NotFound(f"{dataset}: {unknown_name('split', split or 'train', splits)}")
        return splits[split or "train"]

    def check_still_served(self, split: ServedSplit, may_see: Callable[[str], bool]) -> None:
        """Raises if a reload should end the streams on this split.

        Where its samples changed, a running job keeps the index that it began on.
        """
        now = self.find(split.config.name, split.name, may_see)
        if now is not split and now.source.fingerprint == split.source.fingerprint:
            raise Unavailable(f"{split.label} was indexed again")
