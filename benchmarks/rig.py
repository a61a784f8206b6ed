"""Shared code for the benchmarks: environments, servers, trainers, timing and targets."""

import argparse
import contextlib
import ctypes
import functools
import hashlib
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

import batchwire
from batchwire import transforms as T

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = Path(os.environ.get("BENCHMARK_ENVS", HERE.parent / ".envs"))
"""The folder of the peers' environments."""
Result = TypeVar("Result")
_QUIET_PERCENT, _MOST_QUIETING_SECONDS = 30, 5

AUGMENT = "RandomResizedCrop(224), RandomHorizontalFlip()"
# batchwire's server makes this change to glibc's allocator for itself, so the peers get it too.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
PEER_VARIABLES = {
    **TUNED_MALLOC,
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "NO_GCE_CHECK": "true",
    "PYTHONDONTWRITEBYTECODE": "",  # uv compiles nothing, and each start would take seconds more
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
TORCH = "torch==2.14.1"


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser that keeps the line breaks of its description."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def add_photos(parser: argparse.ArgumentParser) -> None:
    """Add the argument that names the folder of photos."""
    parser.add_argument(
        "photos", type=Path, help="a folder with a subfolder of JPEGs for each class"
    )


def add_runs(parser: argparse.ArgumentParser, runs: int, seconds: float) -> None:
    """Add the options --runs and --seconds, with these defaults."""
    parser.add_argument("--runs", type=int, default=runs, help="how many times each side is timed")
    parser.add_argument("--seconds", type=float, default=seconds, help="how long each run lasts")


def add_python(parser: argparse.ArgumentParser) -> None:
    """Add the option that names a Python to use instead of `frameworks_python`."""
    parser.add_argument(
        "--python",
        type=Path,
        help="a Python that has the dependency group `frameworks` (default: install it in .envs)",
    )


def pin(cores: int) -> None:
    """Pin this process and all its future children to the first `cores` cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else 'an unknown CPU'}")


def environment(name: str, *requirements: str) -> Path:
    """Return the Python of a peer's own environment, which is created on first use.

    uv links packages from its cache, so environments that need PyTorch share one copy of it.
    """
    folder, uv = ENVIRONMENTS / name, [sys.executable, "-m", "uv", "--quiet"]
    stamp = folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text() != "\n".join(requirements):
        print(f"installing {', '.join(requirements)}", flush=True)
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder, *requirements], check=True)
        stamp.write_text("\n".join(requirements))
    return folder / "bin/python"


def ffmpeg_variables() -> dict[str, str]:
    """Return environment variables that let a peer load FFmpeg's libraries.

    They are conda-forge's if micromamba is installed. Otherwise the system must have them.
    """
    folder = ENVIRONMENTS / "ffmpeg"
    if not folder.exists() and shutil.which("micromamba"):
        create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", str(folder)]
        subprocess.run([*create, "ffmpeg=8"], check=True)
    return {"LD_LIBRARY_PATH": str(folder / "lib")} if folder.exists() else {}


@functools.cache
def frameworks_python() -> Path:
    """Return the Python of the environment with PyTorch and the server. Build it if needed."""
    subprocess.run(["make", "--silent", ".envs/torch/.installed"], cwd=HERE.parent, check=True)
    return HERE.parent / ".envs/torch/bin/python"


def link_files(folder: Path, target: Path, names: int, distinct: bool = False) -> Path:
    """Link the files of a folder per class under `names` names, so that epochs are long.

    With `distinct`, make copies that end in different bytes instead, because identical files would
    share a JPEG seek index.
    """
    files = sorted(path.resolve() for path in folder.glob("*/*") if path.is_file())
    if not files:
        sys.exit(f"{folder} must hold its files in a folder per class")
    for number in range(names):
        file = files[number % len(files)]
        (target / file.parent.name).mkdir(parents=True, exist_ok=True)
        name = target / file.parent.name / f"{number}{file.suffix}"
        if distinct:
            name.write_bytes(file.read_bytes() + b"%d" % number)
        else:
            name.symlink_to(file)
    return target


@dataclass(frozen=True)
class Server:
    """A running server's URL and main process, and the instruction set that its kernel uses."""

    url: str
    process: psutil.Process
    instruction_set: str

    def workers(self) -> list[psutil.Process]:
        """Return the server's worker processes."""
        return self._children("batchwire_server.engine.worker")

    def serving_processes(self) -> list[psutil.Process]:
        """Return the server's serving processes."""
        return self._children("batchwire_server.service.serving_processes")

    def block_helpers(self) -> list[psutil.Process]:
        """Return the processes that load blocks for the server."""
        return self._children("--multiprocessing-fork")

    def _children(self, module: str) -> list[psutil.Process]:
        found = []
        for child in self.process.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] if module in child.cmdline() else []
        return found


def start_server(
    *arguments: object,
    listen: str = "127.0.0.1:0",
    python: Path | str = sys.executable,
    variables: Mapping[str, str] | None = None,
    prefix: Sequence[str] = (),
) -> Server:
    """Run `batchwire-server serve`, and wait until it is ready."""
    command = [*prefix, python, "-m", "batchwire_server", "serve", "--listen", listen]
    process = psutil.Popen(
        [*command, *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, **(variables or {})},
    )
    found = (
        re.search(r"ready on (\S+) with \d+ workers \((.*?)\)", line) for line in process.stdout
    )
    ready = next(filter(None, found), None)
    if ready is None:
        sys.exit("the server did not start")
    threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()
    return Server(ready[1], process, ready[2])


def stop(process: psutil.Process) -> None:
    """Terminate a process, even a suspended one, and wait for it to exit."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
        process.terminate()
        process.wait()


@contextlib.contextmanager
def server(*arguments: object, **options: Any) -> Iterator[Server]:
    """Run a server for the duration of a `with` block."""
    started = start_server(*arguments, **options)
    try:
        yield started
    finally:
        stop(started.process)


uncached_server = functools.partial(server, "--cache", 0)


def _slowing() -> dict[str, str]:
    folders = filter(None, [str(HERE / "slowing"), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(folders)}


def slow_storage(seconds: float) -> dict[str, str]:
    """Return environment variables that make a server delay each read by `seconds`."""
    return _slowing() | {"READ_DELAY": str(seconds)}


def held_rate(bytes_a_second: float) -> dict[str, str]:
    """Return environment variables that limit each serving process to this send rate."""
    return _slowing() | {"SEND_RATE": str(bytes_a_second)}


def held_instruction_set(name: str) -> dict[str, str]:
    """Return environment variables that make a server's kernel use this instruction set."""
    return _slowing() | {"INSTRUCTION_SET": name}


def command(*arguments: object) -> str:
    """Run `batchwire-server` with these arguments, and return its output."""
    words = [sys.executable, "-m", "batchwire_server", *map(str, arguments)]
    return subprocess.check_output(words, text=True).strip()


def read_first_epoch(url: str, dataset: str) -> None:
    """Read one epoch, so that the server decodes each file whole and saves its JPEG seek index."""
    steps = [T.RandomResizedCrop(1)]
    with batchwire.Loader(url, dataset, batch_size=64, transforms=steps) as loader:
        for _ in loader:
            pass


def digest(batch: Mapping[str, Any]) -> str:
    """Return a hash of the bytes of a batch's arrays."""
    return hashlib.sha256(b"".join(array.tobytes() for array in batch.values())).hexdigest()


def family(*parents: psutil.Process) -> list[psutil.Process]:
    """Return the processes and all their descendants."""
    everyone = list(parents)
    for parent in parents:
        with contextlib.suppress(psutil.NoSuchProcess):
            everyone += parent.children(recursive=True)
    return everyone


def megabytes(process: psutil.Process, part: str = "Pss") -> float:
    """Return the proportional set size (PSS) of a process and its children.

    `part` may instead name a part of it, such as `Pss_File` or `Pss_Shmem`.
    """
    total = 0.0
    for each in family(process):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            total += _proc_megabytes(each, "smaps_rollup", part)
    return total


def private_megabytes(process: psutil.Process) -> float:
    """Return a process's anonymous memory, which leaves out mapped files and shared indexes."""
    return _proc_megabytes(process, "status", "RssAnon")


def peak_megabytes(process: psutil.Process) -> float:
    """Return a process's peak resident memory."""
    return _proc_megabytes(process, "status", "VmHWM")


def _proc_megabytes(process: psutil.Process, file: str, name: str) -> float:
    found = re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/{file}").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def batches_a_second(batches: Iterator[Any], seconds: float, warm_up: float = 0.5) -> float:
    """Return the rate at which an iterator yields batches, after a warm-up."""
    next(batches)
    for duration in (warm_up, seconds):
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < duration:
            next(batches)
            count += 1
    return count / elapsed


@contextlib.contextmanager
def sampled(measure: Callable[[], Result], seconds: float = 1) -> Iterator[list[Result]]:
    """Call `measure` at intervals in a thread, and yield the list that collects the results."""
    values: list[Result] = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(seconds):
            values.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield values
    finally:
        done.set()
        thread.join()


class Trainer:
    """One side of a comparison: a script from trainers/, which idles between its timed runs.

    With `suspends`, it is suspended between its runs instead, and so it cannot prefetch.
    """

    def __init__(
        self,
        python: Path | str,
        script: str,
        variables: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
        suspends: bool = False,
        **settings: Any,
    ) -> None:
        self._suspends = suspends
        self.process = psutil.Popen(
            [*prefix, python, HERE / "trainers" / script, json.dumps(settings, default=str)],
            env={**os.environ, **(variables or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.facts = self._answer()
        """The first batch's latency (`first_batch`), and the shapes and dtypes of its arrays.

        `layout` describes every array exactly. `kind` describes the first, in any order of axes.
        """

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *exception: object) -> None:
        self._signal(signal.SIGKILL)
        self.process.communicate()

    def _signal(self, number: int) -> None:
        """Send a signal to the trainer and to its workers."""
        for each in family(self.process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    def begin(self, seconds: float) -> None:
        """Start a timed run without waiting for it."""
        if self._suspends:
            self._signal(signal.SIGCONT)
        print(seconds, file=self.process.stdin, flush=True)

    def finish(self) -> dict[str, Any]:
        """Wait for the run to end, and return its `rate` and `samples`."""
        return self._answer()

    def run(self, seconds: float) -> dict[str, Any]:
        """Do one timed run, and return its `rate` and `samples`."""
        self.begin(seconds)
        return self.finish()

    def rate(self, seconds: float) -> float:
        """Do one timed run, and return its samples per second."""
        return float(self.run(seconds)["rate"])

    def _answer(self) -> dict[str, Any]:
        for line in self.process.stdout:
            if line.startswith("{"):
                if self._suspends:
                    self._signal(signal.SIGSTOP)
                return dict(json.loads(line))
        raise RuntimeError("a trainer ended early; its own message is above")


def _cpu_clock(process: psutil.Process) -> int:
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return clock.value


def cpu_seconds(*processes: psutil.Process) -> float:
    """Return the total CPU time of the processes, including threads that have ended.

    It is exact to the nanosecond, unlike the clock tick counts in /proc.
    """
    return sum(time.clock_gettime(_cpu_clock(process)) for process in processes)


def _cpu_seconds_by_process(*parents: psutil.Process) -> dict[psutil.Process, float]:
    """Return the CPU time of the parents and each of their descendants that is still running."""
    times = {}
    for process in family(*parents):
        with contextlib.suppress(ProcessLookupError):
            times[process] = cpu_seconds(process)
    return times


def wait_for_quiet() -> None:
    """Wait a few seconds at most for the cores to become idle.

    A slow side keeps prefetching for seconds after its run, which would slow down the next side.
    """
    cores, deadline = os.sched_getaffinity(0), time.monotonic() + _MOST_QUIETING_SECONDS
    while time.monotonic() < deadline:
        busy = psutil.cpu_percent(0.1, percpu=True)
        if sum(busy[core] for core in cores) <= _QUIET_PERCENT:
            return


def rate_and_cost(trainer: Trainer, seconds: float, *others: psutil.Process) -> tuple[float, float]:
    """Time one run. Return samples per second, and all processes' microseconds of CPU for each."""
    before = _cpu_seconds_by_process(trainer.process, *others)
    result = trainer.run(seconds)
    wait_for_quiet()  # Once prefetching ends, as many samples were produced as consumed.
    after = _cpu_seconds_by_process(trainer.process, *others)
    used = sum(total - before.get(process, 0.0) for process, total in after.items())
    return result["rate"], 1e6 * used / result["samples"]


def alternate(sides: Mapping[str, Callable[[], Result]], runs: int) -> dict[str, list[Result]]:
    """Run the sides in turns, so that a noisy period on the machine affects all of them."""
    results: dict[str, list[Result]] = {name: [] for name in sides}
    for _ in range(runs):
        for name, side in sides.items():
            wait_for_quiet()
            results[name].append(side())
    return results


def spread(values: Sequence[float]) -> str:
    """Format values as "median (minimum to maximum)"."""
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Return the ratio of two sides' medians."""
    return statistics.median(ours) / statistics.median(theirs)


class Targets:
    """Reports which targets were met, and sets the exit status."""

    def __init__(self) -> None:
        self._missed = 0

    def check(self, what: str, met: bool) -> None:
        """Print a target, and whether it was met."""
        print(f"{'met   ' if met else 'MISSED'} {what}", flush=True)
        if not met:
            self._missed += 1

    def exit(self) -> None:
        """Exit with status 1 if any target was missed, and otherwise with 0."""
        sys.exit(1 if self._missed else 0)
