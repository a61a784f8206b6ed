"""Holds a stream's requests back until the blocks of their samples have been loaded."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from batchwire._shared.limits import MAX_PREFETCH
from batchwire._shared.wire.span import Span
from batchwire_server.engine.blocks.block_keeper import BlockKeeper, HeldWindow, WindowKey
from batchwire_server.engine.messages import Task
from batchwire_server.engine.scheduler.scheduler import Scheduler
from batchwire_server.engine.scheduler.stream import Stream
from batchwire_server.engine.worker.task_samples import member_tasks
from batchwire_server.errors import OverLimit
from batchwire_server.pipeline.block_order import Window
from batchwire_server.pipeline.sampling import Sampling
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_source import BlockSource, blocks_of

_HELD_PER_MEMBER = 2


class _Need(NamedTuple):
    """One window of one member of the job."""

    member: int
    window: Window


class BlockGate:
    """Passes a stream's requests on to the scheduler, in order.

    For each member that is read by blocks, the gate holds the window that is being read, and has
    the next one loaded meanwhile. A job without such a member passes straight through.
    """

    def __init__(
        self,
        keeper: BlockKeeper,
        scheduler: Scheduler,
        stream: Stream,
        members: Sequence[tuple[Source, Sampling]],
    ) -> None:
        self._keeper, self._scheduler, self._stream = keeper, scheduler, stream
        self._members: dict[int, tuple[BlockSource, Sampling]] = {
            number: (blocks, sampling)
            for number, (source, sampling) in enumerate(members)
            if sampling.windows and (blocks := blocks_of(source))
        }
        self._waiting: deque[tuple[Span, float]] = deque()
        self._admitted: deque[set[_Need]] = deque()
        """The windows of each request that the scheduler has."""
        self._latest: dict[int, Window] = {}
        self._held: dict[_Need, HeldWindow] = {}
        self._changed = asyncio.Event()
        self._waited = 0.0

    @property
    def waiting_since(self) -> float | None:
        """When the oldest request that is held back arrived, or None if there is none."""
        return self._waiting[0][1] if self._waiting else None

    @property
    def smallest_window(self) -> int | None:
        """The fewest samples that a member's windows hold on average, if any has windows."""
        own = (sampling for _, sampling in self._members.values())
        return min((s.subset.size // s.windows.per_pass for s in own if s.windows), default=None)

    def take_waited_seconds(self) -> float:
        """Return for how long the stream had no work for lack of blocks, since the last call."""
        waited, self._waited = self._waited, 0.0
        return waited

    def ask(self, span: Span) -> None:
        """Take a request. This or `run` raises whatever `Scheduler.ask` does."""
        if not self._members:
            self._scheduler.ask(self._stream, span)
            return
        if len(self._waiting) + len(self._stream.requests) > MAX_PREFETCH:
            raise OverLimit(f"at most {MAX_PREFETCH} batches may be asked for ahead")
        self._waiting.append((span, time.perf_counter()))
        self._changed.set()

    def note_sent(self) -> None:
        """Note that the scheduler is done with a request, whose windows may then be released."""
        if self._members:
            self._changed.set()

    async def run(self) -> None:
        """Pass requests on until cancelled."""
        try:
            while await self._changed.wait():
                self._changed.clear()
                while self._waiting and await self._admit(*self._waiting[0]):
                    self._waiting.popleft()
                self._hold(self._in_use())
        finally:
            for window in self._held.values():
                self._keeper.release(window, is_read=False)

    async def _admit(self, span: Span, arrived_at: float) -> bool:
        """Pass a request on once it can be computed. Return False if others must finish first."""
        needs = self._needs_of(span)
        wanted = (in_use := self._in_use()) | needs
        if in_use and not needs <= in_use and self._is_too_much(wanted):
            return False
        self._latest |= {need.member: need.window for need in sorted(needs)}
        self._hold(wanted)
        began, was_idle = time.perf_counter(), not self._stream.requests
        for need in needs - in_use:
            self._keeper.load(self._held[need])  # It may have failed earlier for lack of room.
        for need in needs - in_use:
            await self._held[need].wait()
        if was_idle or not self._stream.requests:
            self._waited += time.perf_counter() - began
        self._admitted.append(needs)
        self._scheduler.ask(self._stream, span)
        self._stream.requests[-1].asked_at = arrived_at
        return True

    def _needs_of(self, span: Span) -> set[_Need]:
        shares = member_tasks(Task(self._stream.job, span, 0, 0))
        return {
            _Need(number, window)
            for number, share in shares.items()
            if number in self._members
            for window in self._members[number][1].windows_in(share.ranges)
        }

    def _in_use(self) -> set[_Need]:
        while len(self._admitted) > len(self._stream.requests):
            self._admitted.popleft()
        return set().union(*self._admitted)

    def _is_too_much(self, needs: set[_Need]) -> bool:
        members = [need.member for need in needs]
        return any(members.count(each) > _HELD_PER_MEMBER for each in set(members))

    def _hold(self, needs: set[_Need]) -> None:
        """Hold these windows and each member's latest, and the next one if that leaves room."""
        wanted = needs | {_Need(*each) for each in self._latest.items()}
        for member, window in self._latest.items():
            following = _Need(member, self._members[member][1].block_order.after(window))
            if sum(need.member == member for need in wanted) < _HELD_PER_MEMBER:
                wanted.add(following)
        added = sorted(wanted - self._held.keys())
        for need in added:
            source, sampling = self._members[need.member]
            order = sampling.block_order
            key = WindowKey(
                source.id, order.blocks_in(need.window), order.windows.checks_side_tables
            )
            self._held[need] = self._keeper.hold(source, key)
        for need in self._held.keys() - wanted:
            self._keeper.release(self._held.pop(need), is_read=True)
        # A window that a request waits for must not share the network with one that can wait.
        is_waiting = not all(self._held[need].is_settled for need in needs)
        for need in wanted:
            if not self._held[need].has_started and (need in needs or not is_waiting):
                self._keeper.load(self._held[need])
