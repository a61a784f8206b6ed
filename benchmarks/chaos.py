"""Injects seeded random faults into eight ranks and two replicas, and checks every batch.

Each batch must equal that of an undisturbed run. The script runs in its own mount namespace, where
the state folder is a small disk that it can fill.
"""

import contextlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import batchwire
import rig
from batchwire import transforms as T

RANKS, REPLICAS, PREFETCH, STEP_SECONDS = 8, 2, 2, 0.02
# A rank has recovered once it has a batch that it asked for after the fault.
STEPS_TO_RECOVER = PREFETCH * REPLICAS + 1
IMAGES, OUTAGE_SECONDS, MOST_MEDIAN_SECONDS = 999, 0.2, 0.5
PER_SHARD, FULL_DISK_SECONDS, MOST_FROZEN_SECONDS = 50, 0.5, 6
_IN_NAMESPACE = "BATCHWIRE_CHAOS_HAS_MOUNTS"


def loader(url: str, rank: int, prefetch: int = PREFETCH) -> batchwire.Loader:
    """Return the Loader for one rank. It mixes image files with shards that are read by blocks."""
    steps = [T.RandomResizedCrop(48), T.RandomHorizontalFlip()]
    place = {"rank": rank, "world_size": RANKS, "prefetch": prefetch, "batch_size": 4}
    job = {"transforms": steps, "shuffle": "blocks", "shuffle_window": 4 * PER_SHARD, **place}
    return batchwire.Loader(url, {"images": 1, "shards": 1}, timeout=8, transport="grpc", **job)  # type: ignore[arg-type]


def write_data(folder: Path) -> None:
    """Write the image files, and compressed shards of the same images."""
    (images := folder / "images").mkdir(parents=True)
    (shards := folder / "shards").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (IMAGES, 64, 64, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(images / f"{number}.jpg")
    for start in range(0, IMAGES, PER_SHARD):
        with tarfile.open(shards / f"{start:04}.tar.gz", "w:gz") as archive:
            for number in range(start, min(start + PER_SHARD, IMAGES)):
                archive.add(images / f"{number}.jpg", f"{number}.jpg")


def train(url: str, rank: int, step: int, state: str | None, reports: Connection) -> None:
    """Run one rank, and report each batch's digest. Every seventh report has a checkpoint too."""
    logging.disable(logging.WARNING)
    batches = loader(url, rank)
    if state:
        batches.load_state_dict(json.loads(state))
    for number, batch in enumerate(batches.forever(), step):
        saved = json.dumps(batches.state_dict()) if number % 7 == 0 else None
        reports.send((number, rig.digest(batch), saved))
        time.sleep(STEP_SECONDS)


class Rank:
    """A trainer process that can be killed and restarted from its last checkpoint."""

    def __init__(self, url: str, number: int) -> None:
        self._url, self.number = url, number
        self.received: list[tuple[int, str]] = []
        self._checkpoint: tuple[int, str | None] = (0, None)
        self.start()

    def start(self) -> None:
        """Start the process from the last checkpoint."""
        ours, theirs = multiprocessing.Pipe()
        arguments = (self._url, self.number, *self._checkpoint, theirs)
        self.process = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
        self.process.start()
        theirs.close()
        self._listener = threading.Thread(target=self._listen, args=[ours])
        self._listener.start()

    def _listen(self, reports: Connection) -> None:
        with reports, contextlib.suppress(EOFError):
            while True:
                step, digest, state = reports.recv()
                self.received.append((step, digest))
                if state:
                    self._checkpoint = (step + 1, state)

    def kill(self) -> None:
        """Kill the process, and collect its remaining reports."""
        self.process.kill()
        self.process.join()
        self._listener.join()


class Job:
    """The running servers and ranks, with a context manager that injects each kind of fault."""

    def __init__(self, data: Path, state: Path, seed: int) -> None:
        self._chance, self._data, self._state = random.Random(seed), data, state
        self._images, self._shards = data / "images", data / "shards"
        self._added = itertools.count()
        self._arguments: tuple[object, ...] = (self._images, self._shards, "--state", state)
        self._arguments += ("--workers", 2, "--no-keep-fetched")
        self._arguments += ("--serving-processes", 2, "--peer-timeout", 1, "--sample-timeout", 3)
        self.servers = [rig.start_server(*self._arguments) for _ in range(REPLICAS)]
        url = ",".join(server.url for server in self.servers)
        self.ranks = [Rank(url, number) for number in range(RANKS)]

    def seconds_to_recover(self, fault: str = "the start") -> float:
        """Wait until every rank has recovered, and return how long that took."""
        began, before = time.monotonic(), [len(rank.received) for rank in self.ranks]
        for rank, count in zip(self.ranks, before, strict=True):
            while len(rank.received) < count + STEPS_TO_RECOVER:
                if not rank.process.is_alive() or time.monotonic() - began > 60:
                    sys.exit(f"rank {rank.number} did not recover from: {fault}")
                time.sleep(0.005)
        return time.monotonic() - began

    def _worker(self) -> psutil.Process:
        return self._one_of(self._chance.choice(self.servers).workers)

    def _one_of(self, processes: Callable[[], list[psutil.Process]]) -> psutil.Process:
        while not (found := processes()):  # all of them have just been killed
            time.sleep(0.01)
        return self._chance.choice(found)

    def _add_file_and_reload(self) -> None:
        """Add an image, and make one server reload.

        The new name sorts among the others, so a job that saw the file would get different samples.
        """
        name = f"{self._chance.randrange(IMAGES)}-{next(self._added)}.jpg"
        shutil.copy(self._images / "0.jpg", self._images / name)
        self._chance.choice(self.servers).process.send_signal(signal.SIGHUP)

    @contextlib.contextmanager
    def no_fault(self) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def worker_killed(self) -> Iterator[None]:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._worker().kill()
        yield

    @contextlib.contextmanager
    def serving_process_killed(self) -> Iterator[None]:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._one_of(self._chance.choice(self.servers).serving_processes).kill()
        yield

    @contextlib.contextmanager
    def block_helper_killed(self) -> Iterator[None]:
        for helper in self._chance.choice(self.servers).block_helpers()[:1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                helper.kill()
        yield

    @contextlib.contextmanager
    def blocks_deleted(self) -> Iterator[None]:
        for path in self._state.glob("cache/copy.*.bin"):
            path.unlink(missing_ok=True)
        yield

    @contextlib.contextmanager
    def reload_with_added_file(self) -> Iterator[None]:
        self._add_file_and_reload()
        yield

    @contextlib.contextmanager
    def storage_outage(self) -> Iterator[None]:
        away = self._data.rename(self._data.with_name("away"))
        time.sleep(OUTAGE_SECONDS)
        away.rename(self._data)
        yield

    @contextlib.contextmanager
    def state_disk_full(self) -> Iterator[None]:
        """Fill the state disk, then trigger a reload, which must write an index and a snapshot.

        Blocks cannot be unpacked meanwhile, so the ranks recover only once there is room again.
        """
        with (
            open(self._state / "filler", "wb", buffering=0) as filler,
            contextlib.suppress(OSError),
        ):
            while True:
                filler.write(bytes(1 << 20))
        self._add_file_and_reload()
        time.sleep(FULL_DISK_SECONDS)
        (self._state / "filler").unlink()
        yield

    @contextlib.contextmanager
    def server_killed(self) -> Iterator[None]:
        number = self._chance.randrange(REPLICAS)
        self.servers[number].process.kill()
        yield
        self.servers[number].process.wait()
        self.servers[number] = rig.start_server(*self._arguments, listen=self.servers[number].url)
        time.sleep(0.5)  # lets the ranks reconnect to it

    @contextlib.contextmanager
    def _frozen(self, process: psutil.Process) -> Iterator[None]:
        """Freeze a process until the block ends, or for MOST_FROZEN_SECONDS.

        If it holds a lock of the shared state folder, no replica can load blocks meanwhile.
        """

        def resume() -> None:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
        (timer := threading.Timer(MOST_FROZEN_SECONDS, resume)).start()
        try:
            yield
        finally:
            timer.cancel()
            resume()

    def server_frozen(self) -> contextlib.AbstractContextManager[None]:
        return self._frozen(self._chance.choice(self.servers).process)

    def worker_frozen(self) -> contextlib.AbstractContextManager[None]:
        return self._frozen(self._worker())

    @contextlib.contextmanager
    def trainer_frozen(self) -> Iterator[None]:
        with self._frozen(psutil.Process(self._chance.choice(self.ranks).process.pid)):
            time.sleep(1.5)  # longer than the servers' --peer-timeout
        yield

    @contextlib.contextmanager
    def trainer_restarted(self) -> Iterator[None]:
        rank = self._chance.choice(self.ranks)
        rank.kill()
        rank.start()
        yield

    def stop(self) -> None:
        """Stop all ranks and servers."""
        for rank in self.ranks:
            rank.kill()
        for server in self.servers:
            rig.stop(server.process)


def inexact_batches(data: Path, ranks: list[Rank]) -> int:
    """Count the received batches that differ from those of an undisturbed server."""
    wrong = 0
    with rig.server(data / "images", data / "shards", "--state", data / "state") as undisturbed:
        for rank in ranks:
            count = max(step for step, _ in rank.received) + 1
            with loader(undisturbed.url, rank.number, prefetch=32) as reference:
                expected = list(map(rig.digest, itertools.islice(reference.forever(), count)))
            wrong += sum(digest != expected[step] for step, digest in rank.received)
    return wrong


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--faults", type=int, default=2000, help="how many faults to inject")
    parser.add_argument("--seed", type=int, default=0, help="the seed that chooses the faults")
    parser.add_argument(
        "--no-timing", action="store_true", help="check the batches, but not the recovery times"
    )
    parser.add_argument("--json", type=Path, help="also write the counts of batches to this file")
    arguments = parser.parse_args()
    if not os.environ.get(_IN_NAMESPACE):
        os.environ[_IN_NAMESPACE] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv])
    os.environ["GRPC_VERBOSITY"] = "ERROR"  # gRPC would log every dropped connection
    recoveries = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        write_data(data := Path(folder, "data"))
        undisturbed = shutil.copytree(data, Path(folder, "undisturbed"))
        (state := Path(folder, "state")).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", state], check=True)
        job = Job(data, state, arguments.seed)
        try:
            quick: list[Callable[[], contextlib.AbstractContextManager[None]]] = [
                *(job.worker_killed, job.serving_process_killed, job.reload_with_added_file),
                *(job.storage_outage, job.state_disk_full, job.worker_frozen, job.server_frozen),
                *(job.block_helper_killed, job.blocks_deleted),
            ]
            # The first three faults take seconds to inject, so each occurs a fifth as often.
            kinds = [job.server_killed, job.trainer_frozen, job.trainer_restarted, *5 * quick]
            faults = list(itertools.islice(itertools.cycle(kinds), arguments.faults))
            random.Random(arguments.seed).shuffle(faults)
            job.seconds_to_recover()
            for fault in [job.no_fault] * 9 + faults:
                with fault():
                    kind = fault.__name__.replace("_", " ")
                    recoveries[kind].append(job.seconds_to_recover(kind))
        finally:
            job.stop()
            subprocess.run(["umount", "--lazy", state], check=True)
        wrong = inexact_batches(undisturbed, job.ranks)

    medians = {kind: statistics.median(seconds) for kind, seconds in recoveries.items()}
    for kind, seconds in sorted(recoveries.items()):
        print(
            f"{kind:24} {len(seconds):3}×: median {medians[kind]:.2f} s, most {max(seconds):.2f} s"
        )
    targets = rig.Targets()
    total = sum(len(rank.received) for rank in job.ranks)
    if arguments.json:
        arguments.json.write_text(json.dumps({"batches": total, "wrong_batches": wrong}))
    targets.check(f"{wrong} of {total:,} batches differ from an undisturbed run", wrong == 0)
    if not arguments.no_timing:
        del recoveries["no fault"]
        median = statistics.median(itertools.chain(*recoveries.values()))
        what = f"the median recovery is {median:.2f} s, under {MOST_MEDIAN_SECONDS}"
        targets.check(what, median < MOST_MEDIAN_SECONDS)
        for kind in ("worker killed", "serving process killed", "server killed"):
            targets.check(f"{kind}: the median is under 1 s", medians[kind] < 1)
    targets.exit()


if __name__ == "__main__":
    main()
