"""A Loader's checked arguments, in three groups.

`JobSpec` decides what the batches contain, `EpochSpec` how they are divided into epochs and among
ranks, and `OutputSpec` the form in which the trainer gets them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from batchwire._batching import Batching, LengthBudget
from batchwire._checkpoint.state_dict import Identity
from batchwire._datasets import Description
from batchwire._schedule import Schedule
from batchwire._settings.ranks import find_rank, may_be_one_of_several
from batchwire._settings.sampling_spec import SamplingSpec
from batchwire._shared import checks
from batchwire._shared.exceptions import RequestError
from batchwire._shared.limits import MAX_BATCH_SIZE, MAX_PREFETCH
from batchwire._shared.sequence_names import tokenizer_digest_name
from batchwire._transport.output import Output, TorchOutput
from batchwire.transforms import Tokenize
from batchwire.transforms._base import Transform, check_pipeline
from batchwire.transforms._containers import functions_called, walk
from batchwire.v1 import batchwire_pb2 as pb

LengthGroups = dict[str, Any]
"""The sizes by which `bucket_by` groups samples, under the names of the protocol's `Buckets`."""

# As values of `bucket_by`, all three names mean that the server finds the lengths itself.
_LENGTH_NAMES = ("length", "audio", "spectrogram")
_SHUFFLED_BY_DEFAULT = {
    "train": True,
    "val": False,
    "valid": False,
    "validation": False,
    "test": False,
}


@dataclass(frozen=True, eq=False)
class JobSpec:
    """The settings that decide the batch at a range of positions.

    They are sent to the server, and those that affect resuming are saved in checkpoints.
    """

    selection: pb.Selection
    sampling: SamplingSpec
    transforms: tuple[Transform, ...]
    fields: tuple[str, ...]
    kinds: Mapping[str, str]
    ragged: tuple[str, ...]
    shuffle: bool | None
    """Whether to shuffle, or None to decide by the split's name."""
    by_blocks: bool
    shuffle_window: int
    """The window of `by_blocks`, or 0 for the server's default."""
    seed: int
    has_given_seed: bool
    by_length: bool
    """True if `bucket_by` was given."""
    length_field: str
    """The field that `bucket_by` names, or empty to let the server find the lengths."""
    batching: Batching | None
    draft: bool
    replace_bad: bool
    mark_real: bool
    """True if batches have the field "is_real", which marks filler and substitutes as False."""

    @classmethod
    def parse(
        cls,
        selection: pb.Selection,
        sampling: SamplingSpec,
        *,
        transforms: Sequence[Transform],
        fields: Sequence[str] | None,
        kinds: Mapping[str, str] | None,
        ragged: Sequence[str],
        shuffle: bool | str | None,
        shuffle_window: int | None,
        seed: int | None,
        bucket_by: str | None,
        batching: Batching | None,
        draft: bool,
        on_error: str,
        pad_last: bool,
    ) -> JobSpec:
        """Check the Loader's arguments of the same names."""
        if fields is not None and not fields:
            raise checks.wrong("fields", "at least one name, or None for all", fields)
        if bucket_by and not isinstance(bucket_by, str):
            raise checks.wrong("bucket_by", '"length", or the name of a field', bucket_by)
        if batching is not None:
            _check_batching(batching, sampling, bucket_by)
        if by_blocks := isinstance(shuffle, str) and shuffle == "blocks":
            _check_blocks(sampling, batching)
        elif isinstance(shuffle, str):
            raise checks.wrong("shuffle", 'True, False or "blocks"', shuffle)
        elif shuffle_window is not None:
            raise ValueError('shuffle_window needs shuffle="blocks"')
        if shuffle_window is not None:
            shuffle_window = checks.integer("shuffle_window", shuffle_window, 1, 2**62)
        first_steps = batching._first_steps() if batching else ()
        replace_bad = checks.choice("on_error", on_error, ["raise", "replace"]) == "replace"
        return cls(
            selection=selection,
            sampling=sampling,
            transforms=(*first_steps, *check_pipeline(transforms)),
            batching=batching,
            fields=checks.names("fields", fields or ()),
            kinds=checks.names_by_name("kinds", {} if kinds is None else kinds),
            ragged=checks.names("ragged", ragged),
            shuffle=None if shuffle is None else by_blocks or checks.flag("shuffle", shuffle),
            by_blocks=by_blocks,
            shuffle_window=shuffle_window or 0,
            seed=0 if seed is None else checks.integer("seed", seed, 0, 2**64 - 1),
            has_given_seed=seed is not None,
            by_length=bool(bucket_by),
            length_field="" if bucket_by in _LENGTH_NAMES else bucket_by or "",
            draft=checks.flag("draft", draft),
            replace_bad=replace_bad,
            mark_real=checks.flag("pad_last", pad_last) or replace_bad,
        )

    def is_shuffled(self, split: str) -> bool:
        """Return whether to shuffle. Raises RequestError if the user must choose for this split."""
        if self.shuffle is not None:
            return self.shuffle
        if split not in _SHUFFLED_BY_DEFAULT:
            raise RequestError(
                f"the name of split {split!r} does not say whether to shuffle it. "
                "Pass shuffle=True or shuffle=False."
            )
        return _SHUFFLED_BY_DEFAULT[split]

    @property
    def used_fields(self) -> frozenset[str]:
        """The fields that the job asks for, selects by or groups by, also by their stored names."""
        columns = (*self.sampling.columns(), *(self.batching._columns() if self.batching else ()))
        # A column such as `json.score` is a part of the field `json`.
        outer = (".".join(c.split(".")[:n]) for c in columns for n in range(1, c.count(".") + 1))
        steps = [step for _, step in walk(self.transforms) if isinstance(step, Tokenize)]
        texts = (name for step in steps for name in (step.field, step.pair) if name)
        tokenizers = (tokenizer_digest_name(step.tokenizer) for step in steps)
        names = (*self.fields, self.length_field, *columns, *outer, *texts, *tokenizers)
        return frozenset((*names, *(name.removeprefix("stored.") for name in names)))

    @property
    def reads_in_order(self) -> bool:
        """True if the job is known to read plain samples in stored order."""
        shuffle = (
            _SHUFFLED_BY_DEFAULT.get(self.selection.split) if self.shuffle is None else self.shuffle
        )
        is_plain = self.selection.options_json in ("", "{}") and self.sampling.indices is None
        return shuffle is False and is_plain and not self.batching

    def describe_request(self) -> pb.DescribeDatasetRequest:
        """Return the request that asks a server to describe this job's split."""
        return pb.DescribeDatasetRequest(
            selection=self.selection,
            limit=self.sampling.limit,
            pick=self.sampling.pick(),
            kinds=self.kinds if self.sampling.columns() else {},
            functions=functions_called(self.transforms),
            shuffle_blocks=self.by_blocks,
            in_order=self.reads_in_order,
        )

    def to_wire(
        self, whole_split: Description, buckets: LengthGroups | None, batch_size: int = 0
    ) -> pb.Job:
        """Return the Job message, which also pins the digests of the listing that it must read.

        `whole_split` describes that listing, before any limit or subset. Only `batching` needs the
        `batch_size`.
        """
        job = pb.Job(
            batching=self.batching._to_wire(batch_size) if self.batching else None,
            selection=self.selection,
            transforms=[
                pb.Transform(name=step.name, arguments_json=json.dumps(step.arguments()))
                for step in self.transforms
            ],
            fields=self.fields,
            kinds=self.kinds,
            ragged=self.ragged,
            shuffle=self.is_shuffled(whole_split.dataset.split),
            shuffle_blocks=self.by_blocks,
            shuffle_window=self.shuffle_window,
            seed=self.seed,
            buckets=pb.Buckets(**buckets, field=self.length_field) if buckets else None,
            draft=self.draft,
            replace_bad=self.replace_bad,
            mark_real=self.mark_real,
            client_runs_tail=True,
            **whole_split.version._asdict(),
        )
        job.selection.dataset, job.selection.split = (
            whole_split.dataset.name,
            whole_split.dataset.split,
        )
        job.MergeFrom(self.sampling.to_wire(whole_split.dataset))
        return job

    def for_column(self, whole_split: Description, name: str) -> pb.Job:
        """Return the request for one field of this job's samples."""
        sampling = replace(self.sampling, weights=None, repeats=1)
        spec = replace(self, sampling=sampling, transforms=(), fields=(name,), shuffle=False)
        spec = replace(spec, batching=None, by_blocks=False, shuffle_window=0)
        return spec.to_wire(whole_split._replace(used_fields=spec.used_fields), None)

    def identity(
        self, whole_split: Description, buckets: LengthGroups | None, batch_size: int
    ) -> Identity:
        """Return the part of `to_wire` that a checkpoint must match."""
        sampling = self.sampling.identity() or {}
        if self.length_field:
            sampling["bucket_by"] = self.length_field
        if self.by_blocks and whole_split.default_window:
            sampling["shuffle_window"] = self.shuffle_window or whole_split.default_window
        # The number of rows of a packed split does not reveal the limit.
        if whole_split.dataset.packed and self.sampling.limit:
            sampling["limit"] = self.sampling.limit
        return Identity(
            samples=self.sampling.count(whole_split),
            options=json.loads(self.selection.options_json),
            transforms=self.transforms,
            kinds=dict(self.kinds) or None,
            shuffle=self.is_shuffled(whole_split.dataset.split),
            seed=self.seed,
            buckets=buckets,
            batching=self.batching._identity(batch_size) if self.batching else None,
            draft=self.draft,
            row_length=whole_split.row_length,
            sampling=sampling or None,
            file_stamps=whole_split.file_stamps,
            reader_revision=whole_split.reader_revision,
            **whole_split.version._asdict(),
        )


def _check_batching(batching: Any, sampling: SamplingSpec, bucket_by: str | None) -> None:
    if not isinstance(batching, Batching):
        expected = "a LengthBudget, AspectBuckets, SameValue or PerClass from batchwire"
        raise checks.wrong("batching", expected, batching)
    others = {"bucket_by": bucket_by, "weights": sampling.weights is not None}
    for name, is_given in (others | {"repeats": sampling.repeats > 1}).items():
        if is_given:
            raise ValueError(f"batching cannot go with {name}, as both decide what a batch holds")


def _check_blocks(sampling: SamplingSpec, batching: Batching | None) -> None:
    others = {"weights": sampling.weights, "indices": sampling.indices, "batching": batching}
    for name in (name for name, value in others.items() if value is not None):
        raise ValueError(
            f'shuffle="blocks" cannot go with {name}, which takes samples from all over the data'
        )


def _checked_batch_size(batch_size: int | None, batching: Batching | None) -> int:
    if batch_size is None and isinstance(batching, LengthBudget):
        return 0
    if batch_size is None:
        raise TypeError("a Loader needs a batch_size, unless it has batching=LengthBudget(...)")
    batch_size = checks.integer("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    if isinstance(batching, Batching):
        batching._to_wire(batch_size)
    return batch_size


@dataclass(frozen=True)
class EpochSpec:
    """The settings that cut positions into epochs and steps, and divide them among the ranks."""

    shape: Schedule
    """A template for the schedule. The number of samples and the ranks are filled in later."""
    given_rank: tuple[int, int] | None
    """The rank and the world size, if the user passed them."""
    shard: bool | None

    @classmethod
    def parse(
        cls,
        *,
        batch_size: int | None,
        batching: Batching | None,
        drop_last: bool,
        pad_last: bool,
        steps_per_epoch: int | None,
        rank: int | None,
        world_size: int | None,
        shard: bool | None,
        replication: int,
    ) -> EpochSpec:
        """Check the Loader's arguments of the same names."""
        if drop_last and pad_last:
            raise ValueError("drop_last and pad_last exclude each other")
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        if steps_per_epoch is not None:
            steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, 1)
        shape = Schedule(
            samples=0,
            batch_size=_checked_batch_size(batch_size, batching),
            drop_last=checks.flag("drop_last", drop_last),
            pad_last=checks.flag("pad_last", pad_last),
            steps_per_epoch=steps_per_epoch,
            replication=checks.integer("replication", replication, 1),
        )
        if shard is False and shape.replication > 1:
            raise ValueError("shard=False gives every rank the same batches; leave out replication")
        given_rank = None
        if world_size is not None:
            world_size = checks.integer("world_size", world_size, 1)
            given_rank = checks.integer("rank", rank, 0, world_size - 1), world_size
        return cls(shape, given_rank, None if shard is None else checks.flag("shard", shard))

    @property
    def is_in_a_launch(self) -> bool:
        """True if the process may be one of several ranks, whether or not they share the data."""
        return (self.given_rank or (0, 1))[1] > 1 or may_be_one_of_several()

    def current_rank(self) -> tuple[int, int]:
        """Return the rank and the world size by which the data is divided.

        They are looked up on each call, because a launcher may start after the Loader is created.
        """
        if self.shard is False:
            return 0, 1
        return self.data_parallel_rank(*(self.given_rank or find_rank()))

    def data_parallel_rank(self, rank: int, world_size: int) -> tuple[int, int]:
        """Convert a process's rank and world size to those of its replication group.

        The processes of one group read the same batches, so they count as a single rank.
        """
        replication = self.shape.replication
        if world_size % replication:
            raise RequestError(
                f"replication={replication} does not divide the world size, which is {world_size}"
            )
        return rank // replication, world_size // replication


@dataclass(frozen=True)
class OutputSpec:
    """The settings for how batches reach the trainer."""

    as_torch: bool
    device: Any
    as_tuple: bool
    prefetch: int
    may_share_memory: bool

    @classmethod
    def parse(
        cls, *, output: str | None, device: Any, as_tuple: bool, prefetch: int, transport: str
    ) -> OutputSpec:
        """Check the Loader's arguments of the same names."""
        output = output or ("numpy" if device is None else "torch")
        as_torch = checks.choice("output", output, ["numpy", "torch"]) == "torch"
        if device is not None and not as_torch:
            raise ValueError('device needs output="torch"')
        return cls(
            as_torch=as_torch,
            device=device,
            as_tuple=checks.flag("as_tuple", as_tuple),
            prefetch=checks.integer("prefetch", prefetch, 1, MAX_PREFETCH),
            may_share_memory=checks.choice("transport", transport, ["auto", "grpc"]) == "auto",
        )

    def open(self) -> Output:
        """Return the `Output` that converts batches. This imports PyTorch if tensors are wanted."""
        return TorchOutput(self.device) if self.as_torch else Output()
