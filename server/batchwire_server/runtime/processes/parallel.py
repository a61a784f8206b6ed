"""Spreads one-off work, such as indexing, over the CPUs, and shows its progress.

The main function is `parallel_map`. It begins in the calling process, and starts a pool of helper
processes only if the work turns out to be slow. Work that waits on the network uses threads
instead.
"""

import contextlib
import contextvars
import os
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar, cast

from batchwire_server.errors import SetupError
from batchwire_server.runtime import setup_tasks
from batchwire_server.runtime.processes import helper_slots, version_guard
from batchwire_server.runtime.processes.interpreter import spawning
from batchwire_server.runtime.processes.process_settings import die_with_parent
from batchwire_server.runtime.progress_bar import progress
from batchwire_server.runtime.user_code import inline_mode

Item = TypeVar("Item")
Result = TypeVar("Result")

_ALONE_SECONDS = 0.5
"""How long work runs in the calling process first. Starting helpers takes about as long."""
_GROWING_SECONDS = 5
"""A pool that has run for this long is worth replacing by a larger one, if CPUs become free."""
_THREADS = 32
_SETUP_NICENESS = 5
_function: Callable[[Any], Any]
_is_waiting_on_network = contextvars.ContextVar("is_waiting_on_network", default=False)


class NeedsOwnProcess(Exception):
    """Raised by work that could crash the main process. `parallel_map` then runs it in helpers."""


@contextlib.contextmanager
def waiting_on_network(is_so: bool) -> Iterator[None]:
    """If `is_so`, make `parallel_map` use many threads in the block, and not a process per CPU."""
    token = _is_waiting_on_network.set(is_so)
    try:
        yield
    finally:
        _is_waiting_on_network.reset(token)


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], at_once: int = _THREADS
) -> Iterator[Result]:
    """Map a function over items in threads, and yield the results in order.

    At most `at_once` results are computed ahead of the caller.
    """
    if isinstance(items, Sized) and len(items) < 2:
        yield from map(function, items)
        return
    jobs: queue.SimpleQueue[tuple[Future[Result], Item] | None] = queue.SimpleQueue()

    def work() -> None:
        while job := jobs.get():
            if job[0].set_running_or_notify_cancel():
                try:
                    job[0].set_result(function(job[1]))
                except BaseException as error:
                    job[0].set_exception(error)

    count, started = 0, deque[Future[Result]]()
    try:
        for item in items:
            if len(started) == at_once:
                yield started.popleft().result()
            else:
                # Unlike an executor's threads, these are daemons, so that a read from dead storage
                # cannot keep the server from exiting.
                in_context = contextvars.copy_context().run
                threading.Thread(target=in_context, args=[work], daemon=True).start()
                count += 1
            started.append(Future())
            jobs.put((started[-1], item))
        while started:
            yield started.popleft().result()
    finally:
        for future in started:
            future.cancel()
        for _ in range(count):
            jobs.put(None)


def _initialise_helper(function: Callable[[Any], Any], is_setup_task: bool, cpus: int) -> None:
    """Initialise a helper process."""
    global _function
    _function = function
    die_with_parent()
    version_guard.follow()
    helper_slots.limit_cpus(cpus)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if is_setup_task:  # One job's scan must not take the CPUs from jobs that are running.
        os.nice(_SETUP_NICENESS)


def _awaited(future: Future[Result]) -> Result:
    """Wait for a result, but raise Abandoned if the current setup task is abandoned meanwhile."""
    while not wait([future], setup_tasks.TICK_SECONDS).done:
        setup_tasks.raise_if_abandoned()
    return future.result()


def _call(items: Sequence[Any]) -> list[Any]:
    return list(map(_function, items))


def _in_pool(
    pool: ProcessPoolExecutor, items: Sequence[Any], size: int, slot: helper_slots.HelperSlot
) -> Iterator[Any]:
    """Yield results in order, and stop early once the slot allows a pool of twice this size.

    Unlike the pool's own `map`, this does not let results pile up ahead of a slower caller.
    """
    started: deque[Future[list[Any]]] = deque()
    grows_at = time.monotonic() + _GROWING_SECONDS
    for part in in_ranges(len(items), max(1, len(items) // (256 * size))):
        if len(started) == 8 * size:
            yield from _awaited(started.popleft())
            if time.monotonic() > grows_at and slot.share >= 2 * size:
                break
        started.append(pool.submit(_call, items[part.start : part.stop]))
    while started:
        yield from _awaited(started.popleft())


def helper_pool(function: Callable[[Any], Any], size: int, cpus: int) -> ProcessPoolExecutor:
    """Return a pool of `size` helpers, each of which may use `cpus` for helpers of its own."""
    version_guard.check()
    return ProcessPoolExecutor(
        size, spawning(), _initialise_helper, (function, setup_tasks.is_setup_task(), cpus)
    )


def submit(pool: ProcessPoolExecutor, items: Sequence[Any]) -> Future[list[Any]]:
    """Have one helper of a `helper_pool` apply the pool's function to these items."""
    return pool.submit(_call, items)


def kill_helpers(pool: ProcessPoolExecutor) -> None:
    """Kill a pool's processes. Before Python 3.14, there is no public way to do that."""
    for process in list(pool._processes.values()):
        process.kill()


@contextlib.contextmanager
def _helpers(function: Callable[[Any], Any], size: int, cpus: int) -> Iterator[ProcessPoolExecutor]:
    pool = helper_pool(function, size, cpus)
    try:
        yield pool
    except setup_tasks.Abandoned:
        kill_helpers(pool)
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _in_this_process(
    function: Callable[[Item], Result], items: Sequence[Item], cpus: int
) -> Iterator[Result]:
    """Yield results in order, and stop early once helper processes are worth starting."""
    if _is_waiting_on_network.get():
        yield from in_threads(function, items, _THREADS // 2)
        return
    began = time.monotonic()
    for done, item in enumerate(items):
        if cpus > 1 and len(items) - done > 1 and time.monotonic() - began > _ALONE_SECONDS:
            return
        yield function(item)


def parallel_map(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    what: str,
    unit: str,
    *,
    isolated: bool = False,
) -> Iterator[Result]:
    """Map a function over items in parallel, and yield the results in order.

    The function, items and results must be picklable. `what` and `unit` label the progress bar.
    With `isolated`, all work runs in helper processes, as is needed for user code, and for native
    code that a damaged file might crash. Raise SetupError if a helper crashes.
    """
    with progress(what, unit, len(items)) as bar:
        if inline_mode.is_on():
            for item in items:
                yield inline_mode.run(function, item) if isolated else function(item)
                bar.update()
            return
        done, cpus = 0, helper_slots.cpus()
        if not isolated:
            with contextlib.suppress(NeedsOwnProcess):
                for result in _in_this_process(function, items, cpus):
                    yield result
                    done += 1
                    bar.update()
        if done == len(items):
            return
        with helper_slots.acquire_slot(is_single=len(items) - done == 1) as slot:
            while done < len(items):
                size = min(share := slot.share, len(items) - done)
                try:
                    with _helpers(function, size, share // size) as pool:
                        for result in _in_pool(pool, items[done:], size, slot):
                            yield result
                            done += 1
                            slot.moved()
                            bar.update()
                except BrokenProcessPool:
                    raise SetupError(f"a process crashed while {what}") from None


@contextlib.contextmanager
def in_helpers(
    function: Callable[[Item], Result], count: int, what: str
) -> Iterator[Callable[[Item], Result]]:
    """Provide a form of the function that runs in one of up to `count` helper processes.

    It waits for its result, so call it from several threads. Unlike `parallel_map`, this needs no
    list of the items. With fewer than two helpers, the function runs in the calling process.
    """
    if min(count, helper_slots.cpus()) < 2 or inline_mode.is_on():
        yield function
        return
    with helper_slots.acquire_slot(is_single=False) as slot:
        size = min(count, slot.share)

        def call(item: Item) -> Result:
            (result,) = _awaited(pool.submit(_call, [item]))
            slot.moved()
            return cast(Result, result)

        try:
            with _helpers(function, size, 1) as pool:
                # A helper dies with the thread that started it, so this thread starts them all.
                for _ in range(size):
                    pool.submit(_call, [])
                yield call
        except BrokenProcessPool:
            raise SetupError(f"a process crashed while {what}") from None


def in_ranges(count: int, size: int) -> list[range]:
    """Divide `range(count)` into consecutive ranges of at most `size` items."""
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def run_where_safe(function: Callable[[Item], Result], item: Item, what: str) -> Result:
    """Call the function in this process, or in a helper if it raises NeedsOwnProcess."""
    try:
        return function(item)
    except NeedsOwnProcess:
        return run_isolated(function, item, what)


def run_isolated(function: Callable[[Item], Result], item: Item, what: str) -> Result:
    """Call the function in a helper process of its own, and return its result."""
    (result,) = parallel_map(function, [item], what, "steps", isolated=True)
    return result
