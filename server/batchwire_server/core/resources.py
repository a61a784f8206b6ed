"""How much CPU and memory this process may really use. Python's own counts ignore cgroups."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_WORKER_BYTES = 128 << 20


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and those above it, any of which may set a limit."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(*paths: Path) -> list[int]:
    """The files' numbers, or none if a file is missing or says that there is no limit."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for path in paths for word in path.read_text().split()]
        if min(numbers) > 0:
            return numbers
    return []


def usable_cpus(root: Path = Path("/"), cores: int | None = None) -> int:
    if cores is None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for group in _groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def default_workers() -> int:
    """One per CPU, as far as a third of the memory has room for them."""
    return max(1, min(usable_cpus(), usable_memory() // 3 // _WORKER_BYTES))
