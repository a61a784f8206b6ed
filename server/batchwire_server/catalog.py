"""The datasets being served."""

import logging
from dataclasses import dataclass

from batchwire._text import unknown_name
from batchwire_server.config import DatasetConfig
from batchwire_server.engine.shelf import Shelf, Ticket
from batchwire_server.errors import NotFound, SetupError, cannot_read
from batchwire_server.sources import Source, Splits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedSplit:
    dataset: str
    name: str
    format: str
    source: Source
    ticket: Ticket
    """What a worker needs to find the same source."""


def open_sources(config: DatasetConfig) -> dict[str, Source]:
    """Index a dataset's splits."""
    everywhere = [*config.paths, *(path for paths in config.splits.values() for path in paths)]
    try:
        for path in everywhere:
            path.stat()
        splits: Splits = dict(config.splits)
        for path in config.paths:
            for name, paths in config.format.find_splits(path, config.settings).items():
                splits.setdefault(name, []).extend(paths)
        sources = config.format.open(splits, config.settings)
    except OSError as error:
        raise cannot_read(everywhere[0], error) from None
    for name, source in sources.items():
        if not len(source):
            paths = splits.get(name, everywhere)
            raise SetupError(f"split {name!r} has no samples in {', '.join(map(str, paths))}")
    return sources


class Catalog:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self.datasets: dict[str, dict[str, ServedSplit]] = {}

    def add(self, config: DatasetConfig) -> None:
        splits = {}
        for name, source in open_sources(config).items():
            ticket = self._shelf.put(source)
            mapped = self._shelf.get(ticket)  # so that the server keeps no second copy
            splits[name] = ServedSplit(config.name, name, config.format.name, mapped, ticket)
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
