"""Asking a server what it has."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwire._core import checks as check
from batchwire._core.fields import Field, schema_from_wire
from batchwire._transport.connection import Connection
from batchwire.v1 import batchwire_pb2 as pb


@dataclass(frozen=True)
class DatasetSummary:
    name: str
    format: str
    splits: dict[str, int]
    """Samples in each split."""
    problem: str = ""
    """Why it is not being served, if it is not."""


@dataclass(frozen=True)
class Dataset:
    """One split, as it is before any transform."""

    name: str
    split: str
    format: str
    samples: int
    fingerprint: str
    fields: dict[str, Field]
    classes: list[str] = field(repr=False)
    """Class names; a label is an index into this list."""

    def __len__(self) -> int:
        return self.samples

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    def decode(self, codes: Any) -> str:
        """The text of one row of a `text` dataset, or of a model's predictions for one."""
        numbers = [int(code) for code in codes]
        if not self.classes:
            return bytes(numbers).decode(errors="replace")
        return "".join(self.classes[number] for number in numbers)


def datasets(url: str | None = None, *, timeout: float = 10) -> list[DatasetSummary]:
    """List what the server at `url` has."""
    response = Connection(url, timeout).call(
        lambda stub, metadata: stub.ListDatasets(pb.ListDatasetsRequest(), metadata=metadata)
    )
    return [
        DatasetSummary(
            dataset.name, dataset.format, dict(sorted(dataset.splits.items())), dataset.problem
        )
        for dataset in response.datasets
    ]


def select(
    dataset: str | None, split: str | None, options: Mapping[str, Any] | None
) -> pb.Selection:
    if not isinstance(dataset, str):
        raise check.wrong("dataset", "the name of a dataset on the server", dataset)
    if "://" in dataset:
        raise ValueError("dataset must be a name, not a URL")
    if not isinstance(split, str | None):
        raise check.wrong("split", "a name", split)
    try:
        options_json = json.dumps(dict(options or {}), sort_keys=True, allow_nan=False)
    except (TypeError, ValueError):
        raise check.wrong("options", "a dict of plain values", options) from None
    return pb.Selection(dataset=dataset, split=split, options_json=options_json)


def describe(connection: Connection, selection: pb.Selection) -> Dataset:
    request = pb.DescribeDatasetRequest(selection=selection)
    responses = connection.call(
        lambda stub, metadata: list(stub.DescribeDataset(request, metadata=metadata))
    )
    split = responses[0].split
    return Dataset(
        name=selection.dataset,
        split=split.name,
        format=split.format,
        samples=split.samples,
        fingerprint=split.fingerprint,
        fields=schema_from_wire(list(split.fields)),
        classes=[name for response in responses for name in response.classes],
    )
