"""Spreading one-off work, such as indexing, over the CPUs, with progress."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from batchwire._core.cgroups import usable_cpus
from batchwire_server.core.interpreter import spawning
from batchwire_server.core.process import die_with_parent
from batchwire_server.core.progress import progress
from batchwire_server.errors import SetupError

Item = TypeVar("Item")
Result = TypeVar("Result")

_ALONE_SECONDS = 0.5  # about what starting processes costs
_function: Callable[[Any], Any]


def _begin(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _call(item: Any) -> Any:
    return _function(item)


def parallel_map(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    what: str,
    unit: str,
    *,
    isolated: bool = False,
) -> Iterator[Result]:
    """The results, in order. `isolated` is for native code that a damaged file might crash."""
    with progress(what, unit, len(items)) as bar:
        done, began, cpus = 0, time.monotonic(), usable_cpus()
        while not isolated and done < len(items):
            if cpus > 1 and len(items) - done > 1 and time.monotonic() - began > _ALONE_SECONDS:
                break
            yield function(items[done])
            done += 1
            bar.update()
        rest = items[done:]
        if not rest:
            return
        pool = ProcessPoolExecutor(min(cpus, len(rest)), spawning(), _begin, (function,))
        try:
            for result in pool.map(_call, rest, chunksize=max(1, len(rest) // (64 * cpus))):
                yield result
                bar.update()
        except BrokenProcessPool:
            raise SetupError(f"a process crashed while {what}") from None
        finally:
            pool.shutdown(cancel_futures=True)


def in_ranges(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def run_isolated(function: Callable[[Item], Result], item: Item, what: str) -> Result:
    """In a process of its own."""
    (result,) = parallel_map(function, [item], what, "steps", isolated=True)
    return result
