"""Loads windows of blocks in helper processes, and holds each for as long as a stream needs it."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from batchwire_server.runtime.blocking_calls import in_thread
from batchwire_server.runtime.processes.background_pool import BackgroundPool
from batchwire_server.runtime.processes.parallel import in_threads
from batchwire_server.sources.blocks.block_reader import BlockReader
from batchwire_server.sources.blocks.block_source import BlockSource, load_block
from batchwire_server.sources.blocks.block_table import Block
from batchwire_server.state import State
from batchwire_server.storage.containers.parquet_parts import FOOTER_KIND
from batchwire_server.storage.stored_file import StoredFile

# One helper loads several blocks at once, as far as these limits go, so that their waits overlap.
_MIN_AT_ONCE, _MAX_AT_ONCE, _MAX_BYTES_AT_ONCE = 2, 16, 64 << 20
_READ_BYTES = 4 << 20

log = logging.getLogger(__name__)


class WindowKey(NamedTuple):
    """What makes two windows the same, whichever jobs they belong to."""

    split: str
    blocks: tuple[int, ...]
    checks_side_tables: bool


def _read_through(file: StoredFile) -> None:
    """Bring a file into the page cache. That is much faster than reading it in shuffled order."""
    room = bytearray(_READ_BYTES)
    with file.open() as opened:
        while opened.readinto(room):  # type: ignore[attr-defined]
            pass


def _load(reader: BlockReader[Any], state: State, checks_side: bool, blocks: list[Block]) -> None:
    def load(block: Block) -> None:
        if not (file := load_block(reader, state, checks_side, block).file).origin:
            _read_through(file)

    list(in_threads(load, blocks))


def _shares(blocks: Sequence[Block], helpers: int) -> Iterator[list[Block]]:
    """Divide a window's blocks into the lists that a helper takes at a time."""
    most = min(_MAX_AT_ONCE, -(-len(blocks) // helpers))
    share: list[Block] = []
    for block in blocks:
        is_large = sum(each.extent.size for each in (*share, block)) > _MAX_BYTES_AT_ONCE
        if len(share) == most or (is_large and len(share) >= _MIN_AT_ONCE):
            yield share
            share = []
        share.append(block)
    yield share


class HeldWindow:
    """A window that some streams need. Its blocks cannot be evicted from the state folder."""

    def __init__(self, source: BlockSource, key: WindowKey, pool: BackgroundPool) -> None:
        self.source, self.key, self.users, self._pool = source, key, 0, pool
        self.state = source.state.transient(is_held=True)
        self._loading: asyncio.Task[bool] | None = None
        self.is_wanted = True

    @property
    def has_started(self) -> bool:
        return self._loading is not None

    @property
    def is_settled(self) -> bool:
        """True if the blocks are loaded, or have failed to load."""
        return self._loading is not None and self._loading.done()

    def start(self, after: Sequence["asyncio.Future[Any]"]) -> None:
        """Begin to load the blocks once those other tasks have ended, unless that has succeeded."""
        if self._loading is None or (self._loading.done() and not self._loading.result()):
            self._loading = asyncio.create_task(self._load(after))

    async def wait(self) -> None:
        """Return once the blocks are loaded, or have failed to load."""
        if self._loading:
            await asyncio.shield(self._loading)

    async def abandon(self) -> None:
        """Load no further blocks, and wait for those that are under way."""
        self.is_wanted = False
        await self.wait()

    async def _load(self, after: Sequence["asyncio.Future[Any]"]) -> bool:
        if after:
            await asyncio.wait(after)
        source, helpers = self.source, max(1, self._pool.size)
        shares = _shares(list(map(source.table.block, self.key.blocks)), helpers)
        arguments = source.reader, self.state, self.key.checks_side_tables

        async def work() -> None:
            try:
                for share in shares if self.is_wanted else ():
                    await self._pool.run(_load, *arguments, share)
                    if not self.is_wanted:
                        return
            except Exception:
                list(shares)  # This leaves the other helpers nothing more to do.
                raise

        outcomes = await asyncio.gather(*(work() for _ in range(helpers)), return_exceptions=True)
        for error in filter(None, outcomes):
            # A worker will meet the same error, and report it to the trainer.
            log.debug("a window could not be loaded ahead: %r", error)
        return not any(outcomes)


class BlockKeeper:
    """The windows that the server's streams hold."""

    def __init__(self, helpers: int) -> None:
        """With no `helpers`, blocks are loaded in threads of this process."""
        self._pool = BackgroundPool(helpers)
        self._windows: dict[WindowKey, HeldWindow] = {}
        self._removals: set[asyncio.Task[None]] = set()

    def hold(self, source: BlockSource, key: WindowKey) -> HeldWindow:
        """Return a window, and keep it until `release`. Call `load` to have its blocks loaded."""
        window = self._windows.get(key) or HeldWindow(source, key, self._pool)
        self._windows[key] = window
        window.users += 1
        return window

    def load(self, window: HeldWindow) -> None:
        """Load a window in the background, as soon as released ones have made room for it."""
        window.start(list(self._removals))

    def release(self, window: HeldWindow, is_read: bool) -> None:
        """Give a window up. If it `is_read`, and no one else needs it, its blocks may be removed.

        Otherwise they stay until their room is needed, because the trainer may come back for them.
        """
        window.users -= 1
        if not window.users:
            del self._windows[window.key]
            removal = asyncio.create_task(_remove(window, is_read))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    def stop(self) -> None:
        """End the helper processes."""
        for window in self._windows.values():
            window.is_wanted = False
        self._pool.stop()


async def _remove(window: HeldWindow, is_read: bool) -> None:
    def release() -> None:
        removes = is_read and not window.source.is_kept_whole
        window.state.release(lambda kind: removes and kind != FOOTER_KIND)

    await window.abandon()
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        await in_thread(release)
