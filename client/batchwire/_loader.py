"""The trainer's view: an iterable of batches that can be saved and resumed."""

from __future__ import annotations

import copy
import inspect
import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from batchwire import _checkpoint as checkpoint
from batchwire._core import checks as check
from batchwire._core.errors import Error, RequestError, ResumeError
from batchwire._core.limits import MAX_BATCH_SIZE, MAX_PREFETCH
from batchwire._core.span import Span
from batchwire._datasets import Dataset, Description, Version, describe, select
from batchwire._progress import Progress
from batchwire._ranks import find_rank
from batchwire._sampling import Sampling
from batchwire._schedule import Cursor, Schedule
from batchwire._stats import Recorder, Stats
from batchwire._transport.agreement import Agreement
from batchwire._transport.connection import Connection
from batchwire._transport.feed import Feed
from batchwire._transport.forks import claim_process
from batchwire._transport.output import Output, TorchOutput
from batchwire.transforms._base import Transform, check_pipeline
from batchwire.transforms._containers import Custom, walk
from batchwire.v1 import batchwire_pb2 as pb

_BUCKET_STEPS = 50
_LENGTH_NAMES = ("length", "audio", "spectrogram")  # three names for one thing
_SHUFFLED_BY_DEFAULT = {
    "train": True,
    "val": False,
    "valid": False,
    "validation": False,
    "test": False,
}

log = logging.getLogger("batchwire")


class Loader:
    """Batches of one split, made by a batchwire server. Each `for` loop over it is one epoch.

    Nothing is contacted until a length, a state or a batch is needed.

    Args:
        url: `host:port`, `unix:PATH` or a `batchwire://` URL; commas list replicas. By default
            the variable BATCHWIRE_URL.
        dataset: A name that `batchwire ls` shows.
        split: By default `train`, or the only split.
        batch_size: Samples per batch on this rank.
        transforms: Steps from `batchwire.transforms`.
        options: The format's experiment settings.
        fields: Which fields to deliver, in order. `"index"` and `"key"` come only when named.
        kinds: What fields are, where the server cannot know, such as `{"depth": "dense"}`.
        as_tuple: Deliver tuples in the order of `fields`, not dicts.
        ragged: Fields to deliver as lists, whose samples may differ in shape.
        shuffle: By default on for `train`, and off for `val`, `valid`, `validation` and `test`.
        seed: Decides the order and every random draw. All ranks must use the same.
        rank, world_size: By default found from torch.distributed or the launcher.
        shard: False gives every rank all the data. An unshuffled loader that finds itself among
            several ranks must be told which is meant.
        drop_last: Leave out an epoch's last step if it is short.
        pad_last: Fill up an epoch's last step, and add the boolean field `"is_real"`.
        steps_per_epoch: Cut the endless run of passes into epochs of this many steps.
        bucket_by: "length" groups samples of similar length into the same step.
        limit: Use only the first `limit` samples.
        subset, subset_seed: A random share of the samples, or (from, to) of them, such as (0, 0.9)
            for training and (0.9, 1) for validation.
        subset_by: Needed with `subset`. "key" keeps each sample in its subset as the data grows.
            "position" gives exact counts, and deals the samples anew if their number changes.
        weights: Draw with replacement: "balanced", a dict by class, or one number per sample.
        repeats: Each drawn sample comes this many times, with different augmentations.
        output, device: "torch" gives tensors; a device implies that.
        draft: Let large JPEGs decode at a reduced scale. The pixels differ.
        on_error: "replace" puts a stand-in, false in `"is_real"`, in a bad sample's place.
        prefetch: Batches to ask of each replica ahead, up to 1 GiB of them.
        timeout: Seconds without a server before an `UnavailableError`.
    """

    def __init__(
        self,
        url: str | None = None,
        dataset: str | None = None,
        split: str | None = None,
        *,
        batch_size: int,
        transforms: Sequence[Transform] = (),
        options: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = None,
        kinds: Mapping[str, str] | None = None,
        as_tuple: bool = False,
        ragged: Sequence[str] = (),
        shuffle: bool | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shard: bool | None = None,
        drop_last: bool = False,
        pad_last: bool = False,
        steps_per_epoch: int | None = None,
        limit: int | None = None,
        subset: float | tuple[float, float] | None = None,
        subset_by: Literal["key", "position"] | None = None,
        subset_seed: int = 0,
        weights: Any = None,
        repeats: int = 1,
        bucket_by: str | None = None,
        draft: bool = False,
        on_error: Literal["raise", "replace"] = "raise",
        output: Literal["numpy", "torch"] | None = None,
        device: Any = None,
        prefetch: int = 4,
        timeout: float = 120,
    ) -> None:
        if drop_last and pad_last:
            raise ValueError("drop_last and pad_last exclude each other")
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        if fields is not None and not fields:
            raise check.wrong("fields", "at least one name, or None for all", fields)
        replace_bad = check.choice("on_error", on_error, ["raise", "replace"]) == "replace"
        self._connection = Connection(url, timeout)
        self._transforms = check_pipeline(transforms)
        self._job = pb.Job(
            selection=select(dataset, split, options),
            transforms=[
                pb.Transform(name=step.name, arguments_json=json.dumps(step.arguments()))
                for step in self._transforms
            ],
            fields=check.names("fields", fields or ()),
            kinds=check.names_by_name("kinds", {} if kinds is None else kinds),
            ragged=check.names("ragged", ragged),
            seed=check.integer("seed", seed, 0, 2**64 - 1),
            mark_real=check.flag("pad_last", pad_last) or replace_bad,
            replace_bad=replace_bad,
            draft=check.flag("draft", draft),
            client_runs_tail=True,
        )
        self._shape = Schedule(
            samples=0,
            batch_size=check.integer("batch_size", batch_size, 1, MAX_BATCH_SIZE),
            drop_last=check.flag("drop_last", drop_last),
            pad_last=bool(pad_last),
            steps_per_epoch=None
            if steps_per_epoch is None
            else check.integer("steps_per_epoch", steps_per_epoch, 1),
        )
        self._sampling = Sampling(limit, subset, subset_by, subset_seed, weights, repeats)
        output = output or ("numpy" if device is None else "torch")
        self._as_torch = check.choice("output", output, ["numpy", "torch"]) == "torch"
        if device is not None and not self._as_torch:
            raise ValueError('device needs output="torch"')
        self._device = device
        self._place = None
        if world_size is not None:
            world_size = check.integer("world_size", world_size, 1)
            self._place = check.integer("rank", rank, 0, world_size - 1), world_size
        self._shuffle = None if shuffle is None else check.flag("shuffle", shuffle)
        self._shard = None if shard is None else check.flag("shard", shard)
        self._as_tuple = check.flag("as_tuple", as_tuple)
        self._prefetch = check.integer("prefetch", prefetch, 1, MAX_PREFETCH)
        self._bucket_by = bucket_by and check.choice("bucket_by", bucket_by, _LENGTH_NAMES)
        self._buckets: dict[str, Any] | None = None  # fixed by the first pass or a loaded state
        self._progress = Progress()
        self._recorder = Recorder()
        self._described: Description | None = None
        self._agreement = Agreement()
        self._feed: Feed | None = None
        self._passes = 0  # begun or cut off; tells an iterator whether it is still the live one
        self._lock = threading.RLock()  # threads may share an iterator

    batch_sampler = None
    """Lightning looks for one on anything that has a `sampler`."""

    @property
    def batch_size(self) -> int:
        return self._shape.batch_size

    @property
    def dataset(self) -> Dataset:
        """The split's length, classes and fields. Every later batch comes from this same data."""
        whole = self._whole_split()
        return replace(whole.dataset, samples=self._sampling.count(whole))

    @property
    def sampler(self) -> Sampler:
        return Sampler(self)

    def __len__(self) -> int:
        """Batches in a whole epoch, the same on every rank."""
        schedule = self._schedule()
        return schedule.steps_left(schedule.epoch(self._progress.current(schedule).epoch))

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self)

    def forever(self) -> Iterator[Any]:
        """Batches of one epoch after another, without end."""
        return _Forever(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming a loaded state's epoch keeps its position."""
        self._progress.set_epoch(check.integer("epoch", epoch, 0))

    def skip(self, steps: int) -> None:
        """Start the next pass at this step of its epoch. What is skipped is never read."""
        self._progress.skip(check.integer("steps", steps, 0))

    def batch(self, step: int, epoch: int = 0) -> Any:
        """Fetch this rank's batch at any step, leaving the loader where it is."""
        span = self._span_at(step, epoch)
        feed = self._new_feed(self._current_job())
        try:
            return self._deliver(feed, span, lambda: iter([span]))
        finally:
            feed.close()

    def preview(self, step: int = 0, epoch: int = 0, jpeg: bool = False) -> bytes:
        """A contact sheet of the start of that batch, as the bytes of a PNG or JPEG file."""
        span = self._span_at(step, epoch)
        batch = pb.BatchRequest(start=span.start, count=span.size, filler=span.filler)
        request = pb.PreviewRequest(job=self._current_job(), batch=batch, jpeg=jpeg)
        answer = self._connection.call(
            lambda stub, metadata: stub.Preview(request, metadata=metadata)
        )
        return bytes(answer.picture)

    def state_dict(self) -> dict[str, Any]:
        """Progress as plain JSON values. Any rank's state resumes all ranks, however many."""
        return checkpoint.save(self._identity(), self._progress.current(self._schedule()))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved state at the next `for` loop.

        If the data, the pipeline or the seed differs, this raises a `ResumeError`, unless `strict`
        is False. The position is then kept, or only the epoch if the number of samples differs.
        """
        saved, cursor = checkpoint.load(state)
        if self._described is None or self._described.version.differences(saved.version):
            found = self._describe(saved.version)
            if self._described is None or not found.version.differences(saved.version):
                self._described, self._agreement = found, Agreement()
        current = self._identity()
        if saved.buckets and current.buckets:  # the order depends on their sizes
            current = replace(current, buckets=saved.buckets)
        differences = "; ".join(saved.differences(current))
        if differences and strict:
            raise ResumeError(
                f"cannot resume {self.dataset.name!r}: {differences}. {saved.advice(current)}"
            )
        if differences:
            log.warning("resuming %r although %s", self.dataset.name, differences)
        if saved.samples != current.samples:
            schedule = replace(self._schedule(), restored=None)
            cursor = schedule.epoch(cursor.epoch + (cursor.left == 0))
        self._buckets = current.buckets
        self._progress.restore(cursor)
        self._passes += 1

    def stats(self) -> Stats:
        """What has been delivered, the time spent waiting, and what holds the trainer back."""
        return self._recorder.stats()

    def close(self) -> None:
        """End the stream and free what was prefetched. Reading again opens a new one."""
        if self._feed is not None:
            self._feed.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """For launchers that pickle a loader into processes that they spawn."""
        return {**vars(self), "_feed": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __setattr__(self, name: str, value: Any) -> None:
        """Frameworks may set markers of their own. A setting would be taken and then ignored."""
        if name in _SETTINGS:
            raise _cannot_change("loader", name)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        name = self._job.selection.dataset
        return f"<batchwire.Loader {name!r} at {self._connection}>"

    def _variant(
        self,
        shape: Schedule,
        place: tuple[int, int],
        device: Any = None,
        shuffle: bool | None = None,
    ) -> Loader:
        """For adapters: a loader of its own at this cursor, dealt out anew, that gives tensors.

        `device` and `shuffle` count only where this loader was not given its own.
        """
        self._whole_split()  # so that both read the same data
        variant: Loader = copy.deepcopy(self)
        variant._shape, variant._place, variant._shard, variant._as_torch = shape, place, True, True
        variant._device = device if self._device is None else self._device
        variant._shuffle = shuffle if self._shuffle is None else self._shuffle
        variant._recorder = self._recorder
        return variant

    def _whole_split(self) -> Description:
        with self._lock:
            if self._described is None:
                self._described = self._describe(None)
            return self._described

    def _describe(self, saved: Version | None) -> Description:
        request = self._sampling.to_request()
        request.selection.CopyFrom(self._job.selection)
        steps = (step for _, step in walk(self._transforms))
        request.functions.extend(step.function for step in steps if isinstance(step, Custom))
        return describe(self._connection, request, saved)

    def _new_feed(self, job: pb.Job) -> Feed:
        output = TorchOutput(self._device) if self._as_torch else Output()
        return Feed(self._connection, job, self._prefetch, output, self._agreement)

    def _span_at(self, step: int, epoch: int) -> Span:
        return self._schedule().span_at(
            check.integer("step", step, 0), check.integer("epoch", epoch, 0)
        )

    def _shuffled(self) -> bool:
        if self._shuffle is not None:
            return self._shuffle
        split = self.dataset.split
        if split not in _SHUFFLED_BY_DEFAULT:
            raise RequestError(
                f"the name of split {split!r} does not say whether to shuffle it. "
                "Pass shuffle=True or shuffle=False."
            )
        return _SHUFFLED_BY_DEFAULT[split]

    def _schedule(self) -> Schedule:
        # Ranks are looked up each time: a launcher may start after the loader was built.
        rank, world_size = (0, 1) if self._shard is False else self._place or find_rank()
        if world_size > 1 and not (self._shard or self._place or self._shuffled()):
            raise RequestError(
                f"this unshuffled loader is one of {world_size} ranks. Pass shard=True to split "
                "the data among them, or shard=False to read all of it here."
            )
        return replace(
            self._shape,
            samples=len(self.dataset),
            rank=rank,
            world_size=world_size,
            restored=self._progress.restored,
        )

    def _identity(self) -> checkpoint.Identity:
        return checkpoint.Identity(
            samples=len(self.dataset),
            **self._whole_split().version._asdict(),
            kinds=dict(self._job.kinds) or None,
            options=json.loads(self._job.selection.options_json),
            shuffle=self._shuffled(),
            seed=self._job.seed,
            transforms=self._transforms,
            buckets=self._bucket_sizes(),
            draft=self._job.draft,
            sampling=self._sampling.identity(),
        )

    def _bucket_sizes(self) -> dict[str, Any] | None:
        if self._buckets or not self._bucket_by:
            return self._buckets
        block = self.batch_size * self._schedule().world_size
        across_passes = self._shape.steps_per_epoch is not None
        return {"window": _BUCKET_STEPS * block, "block": block, "across_passes": across_passes}

    def _current_job(self) -> pb.Job:
        job = pb.Job(shuffle=self._shuffled(), **self._whole_split().version._asdict())
        job.MergeFrom(self._job)
        job.MergeFrom(self._sampling.to_wire(self._whole_split().dataset))
        rank, world_size = self._schedule().rank, self._schedule().world_size
        job.rank = rank
        job.trainer = socket.gethostname() + f", rank {rank} of {world_size}" * (world_size > 1)
        job.selection.split = self.dataset.split
        if buckets := self._bucket_sizes():
            job.buckets.CopyFrom(pb.Buckets(**buckets))
        return job

    def _begin_pass(self) -> tuple[Feed, Schedule, Cursor]:
        schedule = self._schedule()
        cursor = self._progress.begin_pass(schedule, self._shuffled())
        self._passes += 1
        self._buckets = self._bucket_sizes()
        job = self._current_job()
        if self._feed is None or self._feed.job != job:
            self.close()
            self._feed = self._new_feed(job)
            log.info(
                "reading %s/%s: seed %d, epoch %d from sample %d, rank %d of %d",
                *(self.dataset.name, self.dataset.split, self._job.seed),
                *(cursor.epoch, cursor.consumed, schedule.rank, schedule.world_size),
            )
        return self._feed, schedule, cursor

    def _deliver(self, feed: Feed, span: Span, forecast: Callable[[], Iterator[Span]]) -> Any:
        began = time.perf_counter()
        delivery = feed.take(span, forecast)
        self._recorder.record(delivery, time.perf_counter() - began)
        batch = feed.output.hand_over(delivery.batch, delivery.ticket)
        return tuple(batch.values()) if self._as_tuple else batch


class _Pass:
    """One epoch's batches. Frameworks make iterators and drop them, so only `next` has effects."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._number: int | None = None

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Any:
        claim_process()  # in a forked child, the lock may be held for ever
        with self._loader._lock:
            return self._next()

    def _next(self) -> Any:
        loader = self._loader
        if self._number is None:
            self._feed, self._schedule, self._cursor = loader._begin_pass()
            self._number = loader._passes
        schedule, cursor = self._schedule, self._cursor
        if not schedule.steps_left(cursor):
            raise StopIteration
        if self._number != loader._passes:
            raise Error(
                "this pass was cut off by a newer pass or by load_state_dict. To look at a batch "
                "in the middle of an epoch, use loader.batch(step) or a second Loader."
            )
        span, after = schedule.step(cursor)
        batch = loader._deliver(self._feed, span, lambda: schedule.spans_from(cursor))
        self._cursor = after
        loader._progress.advance(after)
        return batch


class _Forever:
    """Unlike a generator, it can be shared by threads, and goes on after an error or Ctrl-C."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._pass = loader, _Pass(loader)

    def __iter__(self) -> _Forever:
        return self

    def __next__(self) -> Any:
        claim_process()
        with self._loader._lock:
            while True:
                try:
                    return next(self._pass)
                except StopIteration:
                    self._pass = _Pass(self._loader)


class Sampler:
    """Stands where PyTorch code expects a DistributedSampler."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        """Samples that this rank gets in a whole epoch, filler included."""
        schedule, steps = self._loader._schedule(), len(self._loader)
        epoch = self._loader._progress.current(schedule).epoch
        full_steps = max(0, steps - 2)
        last = sum(schedule.span_at(step, epoch).size for step in range(full_steps, steps))
        return full_steps * schedule.batch_size + last

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS or name in _SAMPLER_SETTINGS:
            raise _cannot_change("loader.sampler", name)
        super().__setattr__(name, value)


# With the names that PyTorch's loaders and samplers have for the same things.
_SETTINGS = {*inspect.signature(Loader).parameters, "transform", "collate_fn", "sampler", "epoch"}
_SAMPLER_SETTINGS = {"indices", "num_samples", "num_replicas", "replacement", "generator"}


def _cannot_change(owner: str, name: str) -> AttributeError:
    if name == "epoch":
        return AttributeError(f"{owner}.epoch cannot be set; call {owner}.set_epoch(epoch)")
    return AttributeError(
        f"{owner}.{name} cannot be changed, since a Loader's settings are fixed. Make a new Loader "
        "with the new value, and go on from where this one is with "
        "new.load_state_dict(loader.state_dict(), strict=False)."
    )
