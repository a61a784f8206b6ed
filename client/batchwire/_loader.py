"""The public Loader, an iterable of batches that can be checkpointed and resumed.

The Loader checks its arguments (see `_settings`) and delegates the rest to a `JobRunner`, which
holds all the state that changes.
"""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from batchwire._accelerate_guard import guard_prepare
from batchwire._batching import Batching
from batchwire._datasets import Dataset, select
from batchwire._from_torchvision import from_torchvision
from batchwire._iterators import EndlessIterator, EpochIterator
from batchwire._job.resume import restore
from batchwire._job.runner import JobRunner
from batchwire._notebook_display import as_html
from batchwire._settings.mixture_spec import MixSpec
from batchwire._settings.sampling_spec import SamplingSpec
from batchwire._settings.specs import EpochSpec, JobSpec, OutputSpec
from batchwire._shared import checks
from batchwire._shared.exceptions import RequestError
from batchwire._shared.limits import MAX_REQUEST_BYTES
from batchwire._shared.message_text import unknown_name
from batchwire._shared.wire.span import Span
from batchwire._stats import Stats
from batchwire._transport.network.connection import Connection
from batchwire.transforms._base import Transform, check_pipeline
from batchwire.v1 import batchwire_pb2 as pb


class Loader:
    """An iterable of batches that a batchwire server makes from one split of a dataset.

    Each `for` loop over a Loader is one epoch. A batch is a dict of NumPy arrays, with one entry
    for each field. Strings and ragged fields are lists. The Loader does not contact the server
    until you ask for something that needs it, such as its length, its state or a batch.

    In distributed training, create the same Loader on every rank. Each rank then reads its own part
    of every step. A step is one batch on each rank.

    Args:
        url: The server's address, as `host:port`, `unix:PATH` or a `batchwire://` URL. Separate
            the addresses of replicas with commas. `local:PATH` starts a server for the data at
            that path on this machine. The default is the environment variable BATCHWIRE_URL.
        dataset: The dataset's name, as `batchwire ls` shows it. To mix several datasets, pass
            the share of each, such as `{"web": 0.7, "code": 0.3}`. The default is the server's
            only dataset.
        split: The split's name. The default is `train`, or the only split. For a mix, this may
            be a dict with a split for each dataset.
        batch_size: The number of samples in a batch on this rank. Only a `LengthBudget` needs none.
        batching: Decides which samples share a batch. Pass a `LengthBudget`, `AspectBuckets`,
            `SameValue` or `PerClass`.
        share_schedule: The later shares of a mix, as in `{1_000_000: {"web": 0.5, "code": 0.5}}`.
            A key is the number of samples that all ranks together have read by then, or with
            `batching` the number of batches.
        config: The dataset's configuration, with the keys that it would have in a .toml file.
            Only for a `local:PATH` address.
        transforms: The steps to apply to each sample, from `batchwire.transforms` or from
            torchvision.
        options: The settings that the dataset's format lets each experiment choose. In a mix,
            a dict under a dataset's name holds the options for that dataset alone.
        fields: The names of the fields to deliver, in order. Some fields are delivered only if
            you name them here: `"index"` (the sample's number), `"key"` (its name), those in
            `dataset.on_request`, and a mix's `"source"` (the number of the sample's dataset).
        kinds: The kind of each field that the server cannot classify by itself, such as
            `{"depth": "dense"}`. A field's kind decides how transforms treat it.
        as_tuple: Deliver each batch as a tuple in the order of `fields`, instead of a dict.
        ragged: The names of the fields whose samples may differ in shape. These fields are
            delivered as lists.
        shuffle: Whether to shuffle the samples. The default is True for the split `train`, and
            False for `val`, `valid`, `validation` and `test`. Other splits have no default.
            `"blocks"` shuffles shards or row groups, and then the samples within a window of them.
            It starts at once on data of any size, and reads each block whole.
        shuffle_window: About how many stored samples `shuffle="blocks"` mixes at a time. The
            default is about 2 GiB, or 32 larger blocks. The server holds two windows on its disk.
        seed: Decides the order of the samples and every random augmentation. The default is 0.
            All ranks must use the same seed.
        rank: This process's rank. By default it comes from torch.distributed, or from the
            launcher's environment variables.
        world_size: The number of ranks, with the same default. Pass both `rank` and
            `world_size`, or neither.
        shard: True divides the data among the ranks, and False gives every rank all of it. A
            shuffled Loader shards by default. An unshuffled Loader that detects several ranks
            raises an error unless you choose.
        replication: How many neighbouring ranks get the same batches. Use it when several
            ranks hold parts of one model, as in tensor parallelism.
        drop_last: Leave out an epoch's last step if there are too few samples to fill it.
        pad_last: Fill an epoch's last step with other samples. This adds the boolean field
            `"is_real"`, which is False for the filler.
        steps_per_epoch: Make each epoch this many steps long, instead of one pass over the
            data. Each epoch continues where the previous one ended.
        bucket_by: Put samples of similar length into the same step. Pass `"length"`, or the
            name of the field that holds or has the length.
        where: Use only the samples for which a condition on their columns is true, such as
            `"score > 0.3 and width >= 512"`. It applies before `limit` and `subset`. For a mix,
            this may be a dict with a condition for each dataset.
        limit: Use only the first `limit` samples.
        indices: Use only the samples with these numbers. Without shuffling, they come in this
            order. This cannot be combined with `where`, `limit` or `subset`.
        subset: Use a fixed random part of the samples. Pass a fraction, or a range of
            fractions, such as `(0, 0.9)` for training and `(0.9, 1)` for validation. A list of
            ranges takes all of them.
        subset_seed: Decides which samples are in the subset.
        subset_by: How to pick the subset, which is required with `subset`. `"key"` picks by
            name, so each sample stays in its subset as the data grows. `"position"` gives
            exact counts, but reassigns all samples if their number changes. The name of a column,
            such as `"patient"`, keeps the samples with equal values in one subset.
        stratify: The name of a column, such as `"label"`. Each of its values then has the same
            share in every subset.
        weights: Draw samples with replacement, with these weights. Pass `"balanced"` to make
            all classes equally likely, a dict of weights by class, the name of a column, or one
            number per sample.
        repeats: Deliver each drawn sample this many times, with different augmentations. The
            length of an epoch does not change.
        output: `"numpy"` for arrays, or `"torch"` for tensors. The default is `"torch"` if you
            pass a `device` or a torchvision pipeline that makes tensors, and otherwise
            `"numpy"`.
        device: The PyTorch device on which to deliver the tensors.
        draft: Let the server decode large JPEGs at a reduced scale. This changes the pixels.
        on_error: What to do about a bad sample. `"raise"` raises a `DataError`. `"replace"`
            delivers another sample in its place, which is False in the field `"is_real"`.
        prefetch: How many batches to request ahead from each replica, up to 1 GiB in all. Small
            batches are requested in groups, and so further ahead.
        transport: `"auto"` reads batches from the server's memory if the server runs on this
            machine under your user, and otherwise uses gRPC. `"grpc"` always uses gRPC.
        timeout: How many seconds to wait for a server before raising `UnavailableError`.
    """

    def __init__(
        self,
        url: str | None = None,
        dataset: str | Mapping[str, float] | None = None,
        split: str | Mapping[str, str] | None = None,
        *,
        batch_size: int | None = None,
        batching: Batching | None = None,
        share_schedule: Mapping[int, Mapping[str, float]] | None = None,
        config: Mapping[str, Any] | None = None,
        transforms: Sequence[Transform] | Any = (),
        options: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = None,
        kinds: Mapping[str, str] | None = None,
        as_tuple: bool = False,
        ragged: Sequence[str] = (),
        shuffle: bool | Literal["blocks"] | None = None,
        shuffle_window: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shard: bool | None = None,
        replication: int = 1,
        drop_last: bool = False,
        pad_last: bool = False,
        steps_per_epoch: int | None = None,
        where: str | Mapping[str, str] | None = None,
        limit: int | None = None,
        indices: Any = None,
        subset: float | tuple[float, float] | Sequence[tuple[float, float]] | None = None,
        subset_by: str | None = None,
        stratify: str | None = None,
        subset_seed: int = 0,
        weights: Any = None,
        repeats: int = 1,
        bucket_by: str | None = None,
        draft: bool = False,
        on_error: Literal["raise", "replace"] = "raise",
        output: Literal["numpy", "torch"] | None = None,
        device: Any = None,
        prefetch: int = 4,
        transport: Literal["auto", "grpc"] = "auto",
        timeout: float = 120,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        guard_prepare(Loader)
        transforms, makes_tensors = from_torchvision(transforms)
        output = output or ("torch" if makes_tensors else None)
        epochs = EpochSpec.parse(
            batch_size=batch_size,
            batching=batching,
            drop_last=drop_last,
            pad_last=pad_last,
            steps_per_epoch=steps_per_epoch,
            rank=rank,
            world_size=world_size,
            shard=shard,
            replication=replication,
        )
        connection = Connection(url, timeout, epochs.is_in_a_launch, config)
        mix = None
        if isinstance(dataset, Mapping):
            mix = MixSpec.parse(dataset, split, options, where, share_schedule)
        elif share_schedule is not None:
            raise ValueError("share_schedule needs a mix. Pass a dict of shares as the dataset.")
        sampling = SamplingSpec.parse(
            where=None if mix else where,
            stratify=stratify,
            on_error=on_error,
            limit=limit,
            subset=subset,
            subset_by=subset_by,
            subset_seed=subset_seed,
            weights=weights,
            repeats=repeats,
            indices=indices,
        )
        spec = JobSpec.parse(
            mix.as_one() if mix else select(dataset, split, options),
            sampling,
            transforms=transforms,
            fields=fields,
            kinds=kinds,
            ragged=ragged,
            shuffle=shuffle,
            shuffle_window=shuffle_window,
            seed=seed,
            bucket_by=bucket_by,
            batching=batching,
            draft=draft,
            on_error=on_error,
            pad_last=pad_last,
        )
        form = OutputSpec.parse(
            output=output, device=device, as_tuple=as_tuple, prefetch=prefetch, transport=transport
        )
        self._job = JobRunner(connection, spec, mix, epochs, form)
        # `replace` gets the checked copies, because the caller may change the originals later.
        checked = {"weights": sampling.weights, "indices": sampling.indices, "output": output}
        checked["config"] = json.loads(connection.config or "null")
        self._arguments |= {"transforms": check_pipeline(transforms), **checked}

    batch_sampler = None
    """Always None. Lightning expects this attribute on any object that has a `sampler`."""

    @property
    def batch_size(self) -> int | None:
        """The number of samples in a full batch on this rank, or None if it was given none."""
        return self._job.epochs.shape.batch_size or None

    @property
    def dataset(self) -> Dataset:
        """A description of the split, with its length, classes, fields and columns.

        All later batches come from the data that it describes, even if files are added meanwhile.
        """
        return self._job.readable_dataset()

    @property
    def sampler(self) -> Sampler:
        """An object with a length and `set_epoch`, for code that expects a DistributedSampler."""
        return Sampler(self)

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch, which is the same on every rank."""
        schedule = self._job.schedule()
        return schedule.steps_left(schedule.epoch(self._job.progress.current(schedule).epoch))

    def __iter__(self) -> Iterator[Any]:
        return EpochIterator(self._job)

    def forever(self) -> Iterator[Any]:
        """Return an endless iterator over the batches of one epoch after another."""
        return EndlessIterator(self._job)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `for` loop runs, counting from 0.

        Without this call, each loop runs the epoch after the previous one. If you have just loaded
        a state and pass that state's epoch, the loop still resumes at the saved position.
        """
        self._job.progress.set_epoch(checks.integer("epoch", epoch, 0))

    def skip(self, steps: int) -> None:
        """Make the next `for` loop start at this step of its epoch.

        The skipped batches are never read.
        """
        self._job.progress.skip(checks.integer("steps", steps, 0))

    def batch(self, step: int, epoch: int = 0) -> Any:
        """Return this rank's batch at any step, without changing the loader's progress.

        `step` and `epoch` count from 0. This raises an `IndexError` if the epoch has no such step.
        """
        return self._job.fetch_one(self._span_at(step, epoch))

    def preview(self, step: int = 0, epoch: int = 0, jpeg: bool = False) -> bytes:
        """Return a contact sheet of a batch's first samples, as the bytes of an image file.

        Args:
            step: The batch's step in its epoch, counting from 0.
            epoch: The batch's epoch, counting from 0.
            jpeg: Return a JPEG file instead of a PNG file.
        """
        span = self._span_at(step, epoch)
        batch = pb.BatchRequest(start=span.start, count=span.size, filler=span.filler)
        request = pb.PreviewRequest(job=self._job.to_wire(), batch=batch, jpeg=jpeg)
        if request.ByteSize() > MAX_REQUEST_BYTES:
            raise RequestError(
                "a preview takes at most 1 MiB of `indices` and `weights`, at 8 and 4 bytes each"
            )
        answer = self._job.connection.call(
            lambda stub, metadata: stub.Preview(request, metadata=metadata)
        )
        return bytes(answer.picture)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's progress as a dict of plain JSON values, to save in a checkpoint.

        The state counts the batches that you have received, not those that were prefetched. You can
        load any one rank's state on all ranks, even if the number of ranks has changed.
        """
        return self._job.save()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Load a state from `state_dict`, so that the next `for` loop continues from it.

        If files were only added to the dataset since the state was saved, the loader goes back to
        the data that it had then. Pass `strict=False` to move on to the new data.

        Args:
            state: What `state_dict` returned.
            strict: If False, accept a state whose data or settings differ, and log a warning. The
                loader keeps the saved position, or only the epoch if the number of samples
                differs. In a mix with new shares or datasets, each dataset continues from the
                point that it had reached.

        Raises:
            ResumeError: The state is not valid, or `strict` is True and the state was saved with
                other data, transforms, seed or sampling.
        """
        restore(self._job, state, strict)

    def replace(self, **changes: Any) -> Loader:
        """Return a new Loader with some arguments changed, on the same data and at the same place.

        The new Loader's next `for` loop continues where this Loader is, even in the middle of an
        epoch. If the changes alter the number of samples, that epoch starts again instead. If they
        alter the batches of `batching`, the next pass begins. If they alter the `sequence_length`
        of packed rows, the rest of the pass is joined or cut into rows of the new length. This
        Loader's stream is closed.

        Args:
            **changes: New values for the Loader's arguments. `dataset`, `split` and `config`
                cannot be used to change the data, except that a mix can get new shares.
        """
        for name in changes:
            if name not in self._arguments:
                raise TypeError(f"replace: {unknown_name('argument', name, self._arguments)}")
        is_mix = self._job.is_mix and isinstance(changes.get("dataset"), Mapping)
        if "split" in changes or ("dataset" in changes and not is_mix):
            raise ValueError(
                "replace keeps the data. For another dataset or split, make a new Loader."
            )
        other = Loader(**{**self._arguments, **changes})
        if "url" not in changes and other._job.connection.config != self._job.connection.config:
            raise ValueError("replace keeps the data. For another config, make a new Loader.")
        if not changes.keys() & {"url", "timeout"}:
            other._job.connection = self._job.connection
        restore(other._job, self.state_dict(), strict=False, is_intended=True)
        self.close()
        return other

    def stats(self) -> Stats:
        """Return how much has been delivered, how long the trainer waited, and the bottleneck."""
        return self._job.recorder.stats()

    def close(self) -> None:
        """End the stream and free the prefetched batches.

        The loader stays usable, and opens a new stream when you read from it again.
        """
        self._job.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        """Reject assignments to settings, which would silently have no effect.

        Other attributes are allowed, because frameworks set their own markers on loaders.
        """
        if name in _SETTINGS:
            raise _cannot_change("loader", name)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        name = self._job.spec.selection.dataset
        return f"<batchwire.Loader {f'{name!r} ' if name else ''}at {self._job.connection}>"

    def _repr_html_(self) -> str:
        return as_html(self._job, lambda job: self._on(job).preview(0, job.cursor().epoch, True))

    def _on(self, job: JobRunner) -> Loader:
        """Return a copy of this loader that runs another job. The framework adapters use it."""
        other = copy.copy(self)
        other._job = job
        return other

    def _span_at(self, step: int, epoch: int) -> Span:
        step, epoch = checks.integer("step", step, 0), checks.integer("epoch", epoch, 0)
        return self._job.schedule().span_at(step, epoch)


class Sampler:
    """The value of `loader.sampler`, for PyTorch code that expects a DistributedSampler."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        """Return the number of samples that this rank gets in a whole epoch, filler included."""
        job = self._loader._job
        return job.schedule().samples_in(job.cursor().epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop, as `Loader.set_epoch` does."""
        self._loader.set_epoch(epoch)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS or name in _SAMPLER_SETTINGS:
            raise _cannot_change("loader.sampler", name)
        super().__setattr__(name, value)


# These attributes cannot be assigned. They include PyTorch's names for the same settings.
_SETTINGS = {*inspect.signature(Loader).parameters, "transform", "collate_fn", "sampler", "epoch"}
_SAMPLER_SETTINGS = {"indices", "num_samples", "num_replicas", "replacement", "generator"}


def _cannot_change(owner: str, name: str) -> AttributeError:
    if name == "epoch":
        return AttributeError(f"{owner}.epoch cannot be set; call {owner}.set_epoch(epoch)")
    argument = name if name in inspect.signature(Loader).parameters else "ARGUMENT"
    return AttributeError(
        f"{owner}.{name} cannot be changed, since a Loader's settings are fixed. "
        f"loader = loader.replace({argument}=...) returns a new Loader that continues from here."
    )
