"""Uncached photos on all the cores of a large machine, by the number of serving processes.

The trainers run on the same cores, and so does a DataLoader with a worker for each.
"""

import contextlib
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import rig

NAMES, BATCH_SIZE, TRAINERS = 12_000, 256, 8


class Run(NamedTuple):
    rate: float
    microseconds: float
    """Of the watched process's CPU time, for a photo."""


def run(trainers: Sequence[rig.Trainer], watched: psutil.Process, seconds: float) -> Run:
    before = rig.exact_cpu_seconds(watched)
    for trainer in trainers:
        trainer.begin(seconds)
    results = [trainer.finish() for trainer in trainers]
    spent = rig.exact_cpu_seconds(watched) - before
    return Run(
        sum(result["rate"] for result in results),
        1e6 * spent / sum(result["samples"] for result in results),
    )


def our_sides(
    started: contextlib.ExitStack, photos: Path, count: int, is_secure: bool
) -> dict[str, Callable[[float], Run]]:
    state = ["--state", photos.with_name("state")]
    options = [*state, "--serving-processes", count, *(["--secure"] if is_secure else [])]
    server = started.enter_context(rig.uncached_server(photos, *options))
    url = rig.command("url", "--host", server.url, *state) if is_secure else server.url
    rig.read_first_epoch(url, "photos")
    job: dict[str, Any] = {"url": url, "dataset": "photos", "batch_size": BATCH_SIZE}
    start = partial(rig.Trainer, sys.executable, "with_batchwire.py", **job)
    with ThreadPoolExecutor() as threads:
        starting = [threads.submit(start, seed=seed) for seed in range(1 + TRAINERS)]
        trainers = [started.enter_context(each.result()) for each in starting]
    return {
        f"{count} serving, {TRAINERS} trainers": partial(run, trainers[1:], server.process),
        f"{count} serving, one trainer": partial(run, trainers[:1], server.process),
    }


def main() -> None:
    parser = rig.parser(__doc__)
    rig.add_photos(parser)
    rig.add_runs(parser, 3, seconds=3)
    parser.add_argument("--serving-processes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--secure", action="store_true")
    arguments, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    rig.pin(cores)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as started:
        photos = rig.link_files(arguments.photos, Path(folder, "photos"), NAMES, distinct=True)
        sides: dict[str, Callable[[float], Run]] = {}
        for count in arguments.serving_processes:
            sides |= our_sides(started, photos, count, arguments.secure)
        # Smaller batches than ours, which come evenly and suit its cores' caches.
        settings: dict[str, Any] = {
            "path": photos,
            "batch_size": 64,
            "workers": cores,
            "burst": cores,
        }
        peer = started.enter_context(
            rig.Trainer(rig.frameworks_python(), "with_pytorch.py", rig.PEER_VARIABLES, **settings)
        )
        sides["DataLoader"] = partial(run, [peer], peer.process)
        timed = {name: partial(side, arguments.seconds) for name, side in sides.items()}
        results = rig.alternate(timed, arguments.runs)
    for name, runs in results.items():
        rates, costs = zip(*runs, strict=True)
        cost = f"its main process takes {statistics.median(costs):.1f} µs a photo"
        print(f"{name:24} {rig.spread(rates)} photos a second; {cost}")


if __name__ == "__main__":
    main()
