"""The running job behind a Loader, which ties its data, its progress and its batches together.

A `JobRunner` binds to a listing of each dataset when it first needs the server. At the start of
each `for` loop it checks the job against other loaders and ranks, and opens a `Feed`. The iterators
in `_iterators.py` then call `deliver` for each batch.
"""

from __future__ import annotations

import copy
import itertools
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from batchwire._batch_schedule import BatchSchedule, JobBatchSizes
from batchwire._batching import PerClass
from batchwire._checkpoint import state_dict
from batchwire._checkpoint.mixture_state import MixState
from batchwire._checkpoint.progress import Progress
from batchwire._datasets import Dataset, Version
from batchwire._job import label_check, order_check, shared_listings
from batchwire._job.column_reader import ColumnReader
from batchwire._job.listing_choice import ListingChooser
from batchwire._job.members import JobMember, for_each
from batchwire._job.mixture import member_states, mixed_dataset, mixed_identity, mixed_request
from batchwire._job.rank_agreement import RankAgreement
from batchwire._schedule import Cursor, Schedule
from batchwire._settings.mixture_spec import MixSpec, check_mix_settings
from batchwire._settings.sampling_spec import saved_where
from batchwire._settings.specs import EpochSpec, JobSpec, LengthGroups, OutputSpec
from batchwire._shared.batch_order import BATCH_POSITIONS, BatchSizes
from batchwire._shared.carried_pass import CarriedPass
from batchwire._shared.exceptions import RequestError, UnavailableError
from batchwire._shared.message_text import printable
from batchwire._shared.wire.span import Span
from batchwire._stats import Recorder
from batchwire._transport.feed import Feed
from batchwire._transport.network.connection import Connection
from batchwire._transport.stream_checks import StreamChecks
from batchwire.v1 import batchwire_pb2 as pb

_BUCKET_STEPS = 50
"""With `bucket_by`, samples are sorted by length within windows of this many steps."""
_MAX_RANKS_SORTED_TOGETHER = 8
"""With more ranks, each rank's part of a window is sorted separately, which costs the same on any
number of them."""

log = logging.getLogger("batchwire")


class JobRunner:
    """All of a Loader's state that changes. A single dataset is treated as a job of one member."""

    def __init__(
        self,
        connection: Connection,
        spec: JobSpec,
        mix: MixSpec | None,
        epochs: EpochSpec,
        output: OutputSpec,
    ) -> None:
        self.is_mix = mix is not None
        """True if the user gave shares. The request and the checkpoint then list the members."""
        self.members = [JobMember(spec.selection, where=spec.sampling.where)]
        self._share_changes = mix.changes if mix else ()
        if mix is not None:
            check_mix_settings(spec)
            self.members = list(map(JobMember, mix.selections, mix.quotas, mix.wheres))
            epochs = replace(epochs, shape=replace(epochs.shape, epochs_are_passes=False))
        self.connection, self.spec, self.epochs, self.output = connection, spec, epochs, output
        self.progress = Progress()
        self.recorder = Recorder()
        self.loop_number = 0
        """Incremented by each new loop or loaded state, so that an iterator knows it is stale."""
        self.lock = threading.RLock()  # Threads may share an iterator.
        self.fixed_length_groups: LengthGroups | None = None
        """The sizes for `bucket_by`, once the first loop or a loaded state has fixed them."""
        self.loaded_mix: MixState | None = None
        """Where each member of a mix continues, if a state has been loaded."""
        self.carried: CarriedPass | None = None
        """The rest of a pass that began with another sequence_length. A mix has one per member."""
        self._stream_checks, self._ranks = StreamChecks(), RankAgreement()
        self._feed: Feed | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the feed and the lock, so that launchers can pickle a Loader."""
        return {**vars(self), "_feed": None, "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def bind(self) -> list[JobMember]:
        """Return the members. The first call asks a server, and binds each member to its data."""

        def bind_one(member: JobMember) -> None:
            member.bound_to = self._chooser(member).for_new_job()

        with self.lock:
            for_each([each for each in self.members if each.bound_to is None], bind_one)
        return self.members

    def rebind(self, saved: Mapping[JobMember, tuple[Version, str]], among_snapshots: bool) -> None:
        """Bind members to the data that a state was saved on, if any replica has that data.

        `saved` holds each member's version and file stamps. `among_snapshots` lets the server look
        among the earlier listings that it has saved.
        """

        def rebind_one(member: JobMember) -> None:
            chooser = self._chooser(member)
            found = chooser.for_state(member.bound_to, *saved[member], among_snapshots)
            if found is not member.bound_to:
                member.bound_to, self._stream_checks = found, StreamChecks()

        for_each(list(saved), rebind_one)

    @property
    def server_version(self) -> str:
        """The versions of the servers that were read from. Empty until a stream has opened."""
        return ", ".join(self._stream_checks.versions)

    def dataset(self) -> Dataset:
        """Describe what the job reads."""
        return self._as_one([member.dataset_in(self.spec) for member in self.bind()])

    def readable_dataset(self) -> Dataset:
        """Return the dataset for the user, with a working `column` method.

        The result holds the connection, and so keeps a `local:` server running.
        """
        return self._as_one(
            [
                member.dataset_in(self.spec)._reading_with(
                    ColumnReader(self.connection, member.spec_in(self.spec), member.listing)
                )
                for member in self.bind()
            ]
        )

    def schedule(self) -> Schedule:
        """Return the schedule for the job's number of samples and this process's current rank."""
        rank, world_size = self.epochs.current_rank()
        asked_to_shard = self.epochs.shard or self.epochs.given_rank
        if world_size > 1 and not asked_to_shard and not self._is_shuffled():
            raise RequestError(
                f"this unshuffled loader is one of {world_size} ranks. Pass shard=True to split "
                "the data among them, or shard=False to read all of it here."
            )
        plain = replace(
            self.epochs.shape,
            samples=self._batches() or self._samples(),
            rank=rank,
            world_size=world_size,
            restored=self.progress.restored,
        )
        return self._by_batches(plain) if self.spec.batching else plain

    def _by_batches(self, plain: Schedule) -> BatchSchedule:
        seed = self.spec.seed if self._is_shuffled() else None
        sizes = JobBatchSizes(tuple(self._batch_sizes()), self._mix_state().schedule, seed)
        draws_more = isinstance(self.spec.batching, PerClass)
        return BatchSchedule(**vars(plain), sizes=sizes, draws_more=draws_more)

    def _batch_sizes(self) -> list[BatchSizes]:
        """Return the sizes of each member's batches, or nothing if the job has no `batching`."""
        size, members = self.epochs.shape.batch_size, self.bind() if self.spec.batching else []
        with self.lock:
            return [member.batch_sizes(self.connection, self.spec, size) for member in members]

    def cursor(self) -> Cursor:
        """Return the cursor that a checkpoint should hold now."""
        return self.progress.current(self.schedule())

    def to_wire(self) -> pb.Job:
        """Return the Job message, including the details that identify this trainer."""
        schedule = self.schedule()
        job = self.request()
        job.rank, job.world_size = schedule.rank, schedule.world_size
        job.trainer = f"{socket.gethostname()}, pid {os.getpid()}"
        job.program = printable(os.path.basename(sys.argv[0]) if sys.argv else "")
        if schedule.world_size > 1:
            job.trainer += f", rank {schedule.rank} of {schedule.world_size}"
        return job

    def request(self) -> pb.Job:
        """Return the part of `to_wire` that decides the batches."""
        groups, size = self._length_groups(), self.epochs.shape.batch_size
        requests = [self._spec_of(each).to_wire(each.listing, groups, size) for each in self.bind()]
        if self.carried:
            requests[0].carried.CopyFrom(pb.CarriedPass(**self.carried._asdict()))
        return mixed_request(requests, self._mix_state()) if self.is_mix else requests[0]

    def identity(self) -> state_dict.Identity:
        """Return the data and settings that a checkpoint must match to resume this job."""
        first, size = self.bind()[0], self.epochs.shape.batch_size
        identity = self._spec_of(first).identity(first.listing, self._length_groups(), size)
        identity = replace(identity, batches=self._batches(), carried=self.carried)
        if not self.is_mix:
            return identity
        return mixed_identity(identity, self.dataset(), self.members, self.spec)

    def save(self) -> dict[str, Any]:
        """Return the job's checkpoint, as plain JSON values."""
        identity = self.identity()
        if (revision := self._stream_checks.reader_revision) is not None:
            identity = replace(identity, reader_revision=revision)
        state = state_dict.save(identity, self.cursor())
        return state | {"mix": self._mix_state().save()} if self.is_mix else state

    def follow(self, resumed: JobRunner) -> None:
        """Copy everything except the cursor from a variant that has loaded a state.

        This is for framework adapters that set the cursor themselves.
        """
        self.fixed_length_groups, self.loaded_mix = resumed.fixed_length_groups, resumed.loaded_mix
        self.carried = resumed.carried

    def begin_loop(self, iterator: order_check.LoopIterator) -> tuple[Feed, Schedule, Cursor]:
        """Begin a `for` loop, and return its feed, its schedule and its first cursor.

        The previous loop's feed is reused if the job is unchanged, which keeps the prefetched
        batches.
        """
        schedule, order = self.schedule(), self._default_order()
        self._check_may_read(schedule, is_loop=True)
        if order:
            order_check.check(self, order)
        cursor = self.progress.begin_loop(schedule, self._is_shuffled())
        self.loop_number += 1
        self.fixed_length_groups = self._length_groups()
        job = self.to_wire()
        if self._feed is None or self._feed.job != job:
            self.close()
            self._feed = self._new_feed(job)
            log.info(
                "reading %s/%s: seed %d, epoch %d from sample %d, rank %d of %d",
                *(self.dataset().name, self._split(), job.seed),
                *(cursor.epoch, cursor.consumed, schedule.rank, schedule.world_size),
            )
        label_check.begin(self, str(self.connection), self.dataset())
        if order:
            order_check.begin(self, iterator, order)
        return self._feed, schedule, cursor

    def deliver(self, feed: Feed, span: Span, forecast: Callable[[], Iterator[Span]]) -> Any:
        """Wait for the batch at `span`, record its timings, and return it in the user's format.

        `forecast` is as for `Feed.take`.
        """
        position = span.start // BATCH_POSITIONS if self.spec.batching else span.start
        if self.is_mix and position < feed.job.mix.origin:
            raise RequestError(
                f"this step is at position {position:,}, and the mix was changed at "
                f"{feed.job.mix.origin:,}. To read earlier steps, use a Loader with the shares "
                "and a state of that time."
            )
        self._ranks.check_again()
        began = time.perf_counter()
        try:
            taken = feed.take(span, forecast)
        except UnavailableError:
            self.recorder.record_outage(time.perf_counter() - began)
            raise
        self.recorder.record(taken, time.perf_counter() - began)
        batch = feed.output.hand_over(taken.finished.batch, taken.finished.copied)
        return tuple(batch.values()) if self.output.as_tuple else batch

    def fetch_one(self, span: Span) -> Any:
        """Return one batch through a temporary feed, so that a running loop is not disturbed."""
        self._check_may_read(self.schedule(), is_loop=False)
        feed = self._new_feed(self.to_wire())
        try:
            return self.deliver(feed, span, lambda: iter([span]))
        finally:
            feed.close()

    def close(self) -> None:
        """End the job's streams. Reading again opens new ones."""
        label_check.end(self)
        order_check.end(self)
        if self._feed is not None:
            self._feed.close()

    def variant(
        self,
        shape: Schedule,
        rank: tuple[int, int],
        device: Any = None,
        shuffle: bool | None = None,
        seed: int | None = None,
    ) -> JobRunner:
        """Return an independent copy of this job that has another schedule and delivers tensors.

        The framework adapters use this. The copy starts at this job's cursor, and shares its
        statistics. `rank` is a pair of the rank and the world size. `device` and `shuffle` apply
        only if the user did not give the Loader their own, but `seed` overrides the job's seed.
        """
        self.bind()  # Binding before the copy makes both jobs read the same data.
        variant = copy.deepcopy(self)
        variant.recorder = self.recorder
        of_process = rank[0] * shape.replication, rank[1] * shape.replication
        variant.epochs = EpochSpec(shape, of_process, shard=True)
        if self.output.device is not None:
            device = self.output.device
        variant.output = replace(self.output, as_torch=True, device=device)
        if self.spec.shuffle is None:
            variant.spec = replace(self.spec, shuffle=shuffle)
        if seed is not None:
            variant.spec = replace(variant.spec, seed=seed, has_given_seed=True)
        return variant

    def _chooser(self, member: JobMember) -> ListingChooser:
        return ListingChooser(self.connection, member.spec_in(self.spec), self.epochs, self._ranks)

    def _spec_of(self, member: JobMember) -> JobSpec:
        return replace(member.spec_in(self.spec), shuffle=self._is_shuffled())

    def _as_one(self, datasets: list[Dataset]) -> Dataset:
        """Return the only member's dataset, or the combined description of a mix."""
        if not self.is_mix:
            return datasets[0]
        return mixed_dataset(self.spec.selection.dataset, self._split(), self._samples(), datasets)

    def declared_mix(self) -> MixState:
        """Return the state of a mix of the job's members that begins at position 0."""
        batches = list(map(len, self._batch_sizes())) or [0] * len(self.members)
        return MixState(member_states(self.bind(), self.spec, batches), changes=self._share_changes)

    def _mix_state(self) -> MixState:
        if self.loaded_mix is None:
            return self.declared_mix()
        return self.loaded_mix.continued_as(self.declared_mix(), self.loaded_mix.origin)

    def _check_may_read(self, schedule: Schedule, is_loop: bool) -> None:
        """Raise if this job's data or settings do not fit those of other loaders or ranks."""
        parts = [member.listing for member in self.bind()]
        for member in self.members:
            sampling, dataset = member.spec_in(self.spec).sampling, member.listing.dataset
            shared_listings.note_reading(str(self.connection), dataset, sampling)
            shared_listings.note_subset(member, str(self.connection), dataset, sampling)
        stamps = [part.file_stamps for part in parts]
        if schedule.world_size * schedule.replication > 1:
            stamps = self._ranks.check_settings(
                self.connection,
                self.epochs.given_rank,
                self.dataset(),
                self._shared_by_ranks(),
                schedule,
                stamps,
                is_loop,
            )
        self._stream_checks.trust_copies(self.connection, stamps)

    def _shared_by_ranks(self) -> state_dict.Identity:
        """Return the identity, with the settings of a mix that also decide its samples."""
        identity, wheres = self.identity(), [member.where for member in self.members]
        if not self.is_mix:
            return identity
        quotas = [[member.quota for member in self.members], self._share_changes]
        own = {"where": saved_where(" | ".join(wheres)), "shares": saved_where(str(quotas))}
        return replace(identity, sampling=(identity.sampling or {}) | own)

    def _default_order(self) -> order_check.DefaultOrder | None:
        """Return what `order_check` compares, or None if the job has a seed or is not shuffled."""
        if self.spec.has_given_seed or not self._is_shuffled():
            return None
        sampling = self.spec.sampling.identity() or {}
        picked = [sampling.get(name) for name in ("subset", "indices", "subset_by", "stratify")]
        picked.append([member.where for member in self.members])
        return order_check.DefaultOrder(str(self.connection), self.dataset(), picked)

    def _in_use(self) -> list[bool]:
        """Return whether each member has a share at any time."""
        first = [member.quota for member in self.members]
        return list(map(any, zip(first, *(each for _, each in self._share_changes), strict=True)))

    def _samples(self) -> int:
        in_use = itertools.compress(self.bind(), self._in_use())
        return sum(self.spec.sampling.count(each.listing) for each in in_use)

    def _batches(self) -> int:
        """Return the number of batches in a pass, or 0 if the job has no `batching`."""
        return sum(map(len, itertools.compress(self._batch_sizes(), self._in_use())))

    def _split(self) -> str:
        return " + ".join(dict.fromkeys(each.listing.dataset.split for each in self.bind()))

    def _is_shuffled(self) -> bool:
        answers = {self.spec.is_shuffled(each.listing.dataset.split) for each in self.bind()}
        if len(answers) > 1:
            raise RequestError(
                f"the names of the splits {self._split()} do not agree on whether to shuffle. "
                "Pass shuffle=True or shuffle=False."
            )
        return answers.pop()

    def _length_groups(self) -> LengthGroups | None:
        if self.fixed_length_groups or not self.spec.by_length:
            return self.fixed_length_groups
        schedule = self.schedule()
        block = schedule.batch_size * schedule.world_size
        across_passes = schedule.steps_per_epoch is not None
        groups = {"window": _BUCKET_STEPS * block, "block": block, "across_passes": across_passes}
        if schedule.world_size > _MAX_RANKS_SORTED_TOGETHER:
            groups["stripe"] = schedule.batch_size
        return groups

    def _new_feed(self, job: pb.Job) -> Feed:
        output, checks = self.output, self._stream_checks
        return Feed(
            self.connection, job, output.prefetch, output.open(), checks, output.may_share_memory
        )
