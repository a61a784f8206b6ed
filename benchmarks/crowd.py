"""Many trainers with different seeds on one server: total rate and fairness, beside four."""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import batchwire
import rig
from batchwire import transforms as T

BATCH_SIZE, PROCESSES = 8, 4


def train(url: str, start: float, end: float, seed: int) -> int:
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    samples = 0
    with batchwire.Loader(
        url, "photos", batch_size=BATCH_SIZE, transforms=steps, seed=seed
    ) as loader:
        for batch in loader.forever():
            if time.time() > end:
                break
            samples += len(batch["label"]) * (time.time() > start)
    return samples


def train_several(url: str, start: float, end: float, seeds: range) -> list[int]:
    with ThreadPoolExecutor(len(seeds)) as threads:
        return list(threads.map(partial(train, url, start, end), seeds))


def rates(url: str, trainers: int, seconds: float) -> list[float]:
    start = time.time() + 3 + trainers / 40
    shares = [range(first, trainers, PROCESSES) for first in range(PROCESSES)]
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as processes:
        counts = processes.map(partial(train_several, url, start, start + seconds), shares)
        return [count / seconds for share in counts for count in share]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="JPEG photos in a folder per class")
    parser.add_argument("--trainers", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    rig.pin(2)
    with tempfile.TemporaryDirectory() as folder:
        photos = rig.link_files(arguments.photos, Path(folder, "photos"), 2000)
        with rig.uncached_server(photos) as server:
            before = sum(rates(server.url, 4, arguments.seconds / 6))
            many = rates(server.url, arguments.trainers, arguments.seconds)
            few = (before + sum(rates(server.url, 4, arguments.seconds / 6))) / 2
    targets = rig.Targets()
    targets.check(
        f"{len(many)} trainers get {sum(many):,.0f} images a second with no error, and 4 get "
        f"{few:,.0f}: {sum(many) / few:.0%}, at least 80%",
        sum(many) >= 0.8 * few,
    )
    unfairness = max(many) / max(min(many), 1e-9)
    targets.check(f"the fastest gets {unfairness:.2f}× the slowest, at most 2×", unfairness <= 2)
    targets.exit()


if __name__ == "__main__":
    main()
