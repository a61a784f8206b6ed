"""Ask a server which datasets it has, and what one split of a dataset contains.

`datasets`, `DatasetSummary` and `Dataset` are public. `describe` is how a job learns about its
data. It asks every replica, and checks that their answers agree.
"""

from __future__ import annotations

import copy
import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchwire._shared import checks, html_table
from batchwire._shared.exceptions import DataError, RequestError
from batchwire._shared.fields import Field, schema_from_wire
from batchwire._shared.message_text import printable, shorten
from batchwire._shared.wire.protocol_version import check_protocol_version
from batchwire._transport.network.connection import Connection, Interrupted, Metadata, Wait
from batchwire.v1 import batchwire_pb2 as pb
from batchwire.v1.batchwire_pb2_grpc import BatchwireStub

_CLASSES_SHOWN = 20
WHOLE_DIGESTS = ("fingerprint", "content_digest", "code_digest")
"""The names of the digests that cover a whole split, as opposed to one column."""


@dataclass(frozen=True)
class DatasetSummary:
    """One entry in the list that `datasets` returns."""

    name: str
    """The name to pass to a Loader as `dataset`."""
    format: str
    """The format that reads the dataset's files, such as `image-folder`."""
    splits: dict[str, int]
    """The number of samples in each split."""
    problem: str = ""
    """The reason why the dataset is not being served. Empty if it is being served."""


@dataclass(frozen=True)
class Dataset:
    """A description of the split that a Loader reads, before any transform is applied.

    Get it from `loader.dataset`. Its `len` is the number of samples.
    """

    name: str
    """The dataset's name on the server."""
    split: str
    """The split's name, such as `train`."""
    format: str
    """The format that reads the dataset's files, or `mix` for a mix of datasets."""
    samples: int
    """The number of samples that the Loader uses, after `where`, `limit`, `subset` or `indices`."""
    fingerprint: str
    """Identifies the data. It is equal for copies of the same data, wherever they are stored."""
    fields: dict[str, Field]
    """All the fields that a Loader can ask for, by name, including those in `on_request`."""
    classes: list[str] = field(repr=False)
    """The class names. A label is an index into this list."""
    content_digest: str = ""
    """A digest of the data's bytes. It is equal for copies that hold the same bytes."""
    code_digest: str = ""
    """A digest of the user code that the server runs for this Loader. Empty if there is none."""
    other_classes: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """The class names of any further fields that have their own, by field name."""
    class_ids: list[int] = field(default_factory=list, repr=False)
    """The number that the data stores for each label, such as COCO's category id.

    It is empty unless the format numbers its classes in its own way.
    """
    packed: bool = field(default=False, repr=False)
    """True if the samples are rows packed from documents.

    The Loader's `where`, `limit` and `subset` then pick documents, not rows.
    """
    members: dict[str, Dataset] = field(default_factory=dict, repr=False)
    """The datasets of a mix, by name, in the order in which the field `source` numbers them.

    It is empty if the Loader reads a single dataset.
    """
    on_request: list[str] = field(default_factory=list)
    """The fields that are in a batch only if the Loader's `fields` argument names them."""
    column_digests: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """A digest of each `on_request` column that the other digests do not cover, by name."""

    def __len__(self) -> int:
        return self.samples

    def __getstate__(self) -> dict[str, Any]:
        """Leave the column reader out of a pickle, because its connection holds the token."""
        return {name: value for name, value in vars(self).items() if name != "_read_column"}

    def column(self, name: str) -> Any:
        """Return one field of all `len(self)` samples, as a NumPy array or a list of strings.

        The values are in the order of an unshuffled pass, and no transform is applied.

        Args:
            name: The field's name. `"key"` returns the samples' names, and `"index"` returns
                their numbers in the whole split.

        Raises:
            RequestError: The field holds images or audio, varies in shape or is too large, or the
                dataset is packed or is a mix.
        """
        if not isinstance(name, str):
            raise checks.wrong("name", "the name of a field", name)
        if self.members:
            raise RequestError(
                "a mix has no order of its own. Read each dataset's column, as in "
                f"dataset.members[{next(iter(self.members))!r}].column({name!r})."
            )
        if (read := vars(self).get("_read_column")) is None:
            raise RequestError(
                "this copy of a dataset has no server to read from; use loader.dataset.column"
            )
        return read(name)

    def _reading_with(self, read_column: Callable[[str], Any]) -> Dataset:
        """Return a copy whose `column` method calls `read_column`."""
        connected = copy.copy(self)
        object.__setattr__(connected, "_read_column", read_column)
        return connected

    def _repr_html_(self) -> str:
        return html_table.table(f"{self.name}/{self.split}", self._facts())

    def _facts(self) -> list[tuple[str, str]]:
        """Return the rows of the table that a notebook shows for this dataset."""
        facts = [("format", self.format), ("samples", f"{self.samples:,}")]
        served = {name: each for name, each in self.fields.items() if name not in self.on_request}
        facts += [(f"field {name}", str(each)) for name, each in served.items()]
        if self.on_request:
            facts.append(("on request", shorten(", ".join(self.on_request), 1000)))
        if self.classes:
            more = len(self.classes) - _CLASSES_SHOWN
            shown = ", ".join(self.classes[:_CLASSES_SHOWN])
            facts.append(("classes", f"{shown} and {more:,} more" if more > 0 else shown))
        return facts

    @property
    def class_to_idx(self) -> dict[str, int]:
        """The label of each class name, as in torchvision's datasets."""
        return {name: label for label, name in enumerate(self.classes)}

    def decode(self, codes: Any) -> str:
        """Turn one row of a `text` dataset, or a model's predictions for one, back into text."""
        numbers = [int(code) for code in codes]
        if not self.classes:
            return bytes(numbers).decode(errors="replace")
        return "".join(self.classes[number] for number in numbers)


def datasets(
    url: str | None = None, *, config: Mapping[str, Any] | None = None, timeout: float = 10
) -> list[DatasetSummary]:
    """List the datasets that a server has.

    Args:
        url: The server's address, as for a `Loader`.
        config: The dataset's configuration for a `local:PATH` address, as for a `Loader`.
        timeout: How many seconds to wait for a server before raising `UnavailableError`.
    """
    response = Connection(url, timeout, config=config).call(
        lambda stub, metadata: stub.ListDatasets(pb.ListDatasetsRequest(), metadata=metadata)
    )
    return [
        DatasetSummary(
            dataset.name, dataset.format, dict(sorted(dataset.splits.items())), dataset.problem
        )
        for dataset in response.datasets
    ]


def select(dataset: object, split: object, options: Mapping[str, Any] | None) -> pb.Selection:
    """Check a Loader's `dataset`, `split` and `options`, and return them as a protocol message."""
    dataset = "" if dataset is None else dataset  # An empty name means the server's only dataset.
    if not isinstance(dataset, str):
        raise checks.wrong(
            "dataset", "the name of a dataset on the server, or a dict of shares", dataset
        )
    if "://" in dataset:
        raise ValueError("dataset must be a name, not a URL")
    if not isinstance(split, str | None):
        raise checks.wrong("split", "a name", split)
    try:
        options_json = json.dumps(dict(options or {}), sort_keys=True, allow_nan=False)
    except (TypeError, ValueError):
        raise checks.wrong("options", "a dict of plain values", options) from None
    return pb.Selection(dataset=dataset, split=split, options_json=options_json)


class Version(NamedTuple):
    """The digests that identify a job's data and user code. An empty digest means unknown."""

    fingerprint: str
    content_digest: str
    code_digest: str
    column_digests: Mapping[str, str] = {}
    """The digests of the on-request columns that the job uses, by name."""

    def digests(self) -> dict[str, str]:
        """Return each digest, keyed by the words that name it in error messages."""
        whole = {name.replace("_", " "): getattr(self, name) for name in WHOLE_DIGESTS}
        return whole | {f"column {name!r}": each for name, each in self.column_digests.items()}

    def differences(self, other: Version) -> list[str]:
        """Return the names of the digests that are known in both versions and differ."""
        theirs = other.digests()
        known = {what: own for what, own in self.digests().items() if own and theirs.get(what)}
        return [what for what, own in known.items() if own != theirs[what]]


class Description(NamedTuple):
    """A server's answer about one listing of a split, with the details that users do not see.

    A listing is the set of files that a server found when it indexed the split. A server can keep
    serving an earlier listing after files have been added.
    """

    dataset: Dataset
    subset_samples: int
    """How many samples the request's filter, limit and subset leave."""
    file_stamps: str = ""
    """Digests of the files' sizes and modification times, which tell copies of a large split apart.

    See Split.file_stamps in the protocol.
    """
    reader_revision: int = 0
    """A number that grows with each server release that corrects wrong samples."""
    used_fields: Collection[str] = ()
    """The fields that the job asks for by name."""
    disputed_columns: Collection[str] = ()
    """The on-request columns that the job does not use, and in which the replicas differ."""
    default_window: int = 0
    """The `shuffle_window` of a job that gives none, or 0 unless the split is read by blocks."""

    @property
    def row_length(self) -> int:
        """The number of tokens in a packed row, or 0 if the samples are not packed."""
        return (
            (next(iter(self.dataset.fields.values())).shape[0] or 0) if self.dataset.packed else 0
        )

    @property
    def version(self) -> Version:
        dataset = self.dataset
        columns = {n: each for n, each in dataset.column_digests.items() if n in self.used_fields}
        return Version(dataset.fingerprint, dataset.content_digest, dataset.code_digest, columns)


def describe(
    connection: Connection,
    request: pb.DescribeDatasetRequest,
    saved: Version | None = None,
    saved_stamps: str = "",
    used_fields: Collection[str] = (),
) -> Description:
    """Ask all replicas to describe a split, and return the description that they agree on.

    Taking the first answer would let ranks that reach different replicas begin on different data.
    If the replicas still disagree at the connection's timeout, this raises DataError.

    `saved` is the version to look for, such as a checkpoint's. Any replica that has that version
    settles the question, whatever the others say.

    If replicas hold different copies of the same data, this prefers the newest reader revision,
    then the copy with `saved_stamps`, and then the copy that most replicas have.
    """
    if saved:
        request.fingerprint, request.content_digest = saved.fingerprint, saved.content_digest
        for name in saved.column_digests.keys() & used_fields:
            request.column_digests[name] = saved.column_digests[name]

    def ask(stub: BatchwireStub, metadata: Metadata) -> Description:
        responses = []
        for response in stub.DescribeDataset(request, metadata=metadata):
            if response.problem:
                raise RequestError(printable(response.problem))
            responses.append(response)
        return _description(responses)._replace(used_fields=used_fields)

    wait = Wait(connection)
    heard: dict[str, Description] = {}
    while True:
        addresses = connection.addresses()
        answers, causes = connection.ask_each(ask, addresses)
        # A slow or restarting replica keeps its last answer, so that its silence does not count as
        # agreement.
        heard |= answers
        heard = {address: heard[address] for address in addresses if address in heard}
        found = _in_order_of_preference(list(answers.values()), saved_stamps)
        if saved and (fitting := [each for each in found if not each.version.differences(saved)]):
            return _with_disputes(fitting[0], fitting)
        if not found:
            connection.give_up_if_due(causes, wait.seconds)
            wait.pause(causes[0])
        elif disagreement := _disagreement(found[0], heard):
            if wait.is_over:
                raise DataError(f"{disagreement}. Make them equal, or leave one out of the URL.")
            wait.pause(disagreement)
        elif saved and not wait.is_over and any(isinstance(c, Interrupted) for c in causes):
            wait.pause("the replicas that answer hold other data than the saved state")
        else:
            return _with_disputes(found[0], heard.values())


def _with_disputes(chosen: Description, answers: Collection[Description]) -> Description:
    """Return `chosen`, with a note of the columns in which any other answer differs from it."""
    disputed = {
        name
        for name, digest in chosen.dataset.column_digests.items()
        if any(each.dataset.column_digests.get(name, digest) != digest for each in answers)
    }
    return chosen._replace(disputed_columns=disputed)


def _in_order_of_preference(answers: list[Description], saved_stamps: str) -> list[Description]:
    replicas = Counter(each.file_stamps for each in answers)
    return sorted(
        answers,
        key=lambda each: (
            -each.reader_revision,
            each.file_stamps != saved_stamps,
            -replicas[each.file_stamps],
        ),
    )


def _disagreement(first: Description, answers: Mapping[str, Description]) -> str:
    """Return a sentence that says how the replicas differ, or "" if they agree."""
    found = [name for each in answers.values() for name in each.version.differences(first.version)]
    if not found:
        return ""
    what = found[0]
    listed = ", ".join(
        f"{address} has {each.version.digests().get(what) or 'none'} "
        f"({len(each.dataset):,} samples)"
        for address, each in answers.items()
    )
    return f"the replicas of {first.dataset.name!r} differ in their {what}: {listed}"


def _description(responses: list[pb.DescribeDatasetResponse]) -> Description:
    split = responses[0].split
    check_protocol_version(split.protocol_version)
    other_classes: dict[str, list[str]] = {}
    for part in (each.other_classes for each in responses if each.HasField("other_classes")):
        other_classes.setdefault(part.field, []).extend(part.names)
    classes = [each for response in responses for each in response.classes]
    class_ids = [each for response in responses for each in response.class_ids]
    dataset = Dataset(
        name=split.dataset,
        split=split.name,
        format=split.format,
        samples=split.samples,
        fingerprint=split.fingerprint,
        fields=schema_from_wire(list(split.fields)),
        classes=classes,
        content_digest=split.content_digest,
        code_digest=split.code_digest,
        other_classes=other_classes,
        class_ids=class_ids,
        packed=split.packed,
        on_request=list(split.on_request),
        column_digests=dict(split.column_digests),
    )
    return Description(
        dataset,
        split.subset_samples,
        split.file_stamps,
        split.reader_revision,
        default_window=split.default_window,
    )
