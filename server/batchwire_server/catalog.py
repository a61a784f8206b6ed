"""The datasets being served."""

import logging
from dataclasses import dataclass

from batchwire._text import unknown_name
from batchwire_server.config import DatasetConfig
from batchwire_server.engine.shelf import Shelf, Ticket
from batchwire_server.errors import BadSample, NotFound, SetupError, cannot_read
from batchwire_server.sources import Source
from batchwire_server.state import State
from batchwire_server.statistics import Statistics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedSplit:
    dataset: str
    name: str
    format: str
    source: Source
    ticket: Ticket
    """What a worker needs to find the same source."""
    statistics: Statistics | None
    """Of the dataset's training split, if it has one."""


def open_sources(config: DatasetConfig, state: State) -> dict[str, Source]:
    """Index a dataset's splits."""
    everywhere = [*config.paths, *(path for paths in config.splits.values() for path in paths)]
    try:
        for path in everywhere:
            path.stat()
        if config.paths:
            sources = config.format.open_paths(config.paths, config.settings, state)
        else:
            sources = config.format.open(config.splits, config.settings, state)
    except BadSample as error:
        raise SetupError(f"{everywhere[0]}: {error}") from None
    except OSError as error:
        raise cannot_read(everywhere[0], error) from None
    for name, source in sources.items():
        if not len(source) and not source.takes_options:
            paths = config.splits.get(name, everywhere)
            raise SetupError(f"split {name!r} has no samples in {', '.join(map(str, paths))}")
    return sources


class Catalog:
    def __init__(self, shelf: Shelf, state: State) -> None:
        self._shelf, self._state = shelf, state
        self.datasets: dict[str, dict[str, ServedSplit]] = {}

    def add(self, config: DatasetConfig) -> None:
        tickets = {
            name: self._shelf.put(source)
            for name, source in open_sources(config, self._state).items()
        }
        # The mapped sources, so that the server keeps no second copy.
        sources: dict[str, Source] = {name: self._shelf.get(each) for name, each in tickets.items()}
        training = next(iter(sources)) if len(sources) == 1 else "train"
        statistics = None
        if training in sources:
            label = f"{config.name}/{training}"
            statistics = Statistics(label, sources[training], self._state, self._shelf)
        splits = {}
        for name, source in sources.items():
            splits[name] = ServedSplit(
                config.name, name, config.format.name, source, tickets[name], statistics
            )
            classes = f", {len(source.classes):,} classes" if source.classes else ""
            log.info("%s/%s: %s samples%s", config.name, name, f"{len(source):,}", classes)
        self.datasets[config.name] = splits

    def find(self, dataset: str, split: str) -> ServedSplit:
        if dataset not in self.datasets:
            raise NotFound(unknown_name("dataset", dataset, self.datasets))
        splits = self.datasets[dataset]
        if not split and len(splits) == 1:
            return next(iter(splits.values()))
        if (split or "train") not in splits:
            raise NotFound(f"{dataset}: {unknown_name('split', split or 'train', splits)}")
        return splits[split or "train"]
