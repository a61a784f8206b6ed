"""Times the first and later starts of a server on 1.3 million image files.

The files are laid out in three ways: in 1,000 class folders as ImageNet's are, in one flat folder,
and in the class folders with a manifest that names them. Each server is started with a path and no
configuration, and is timed from its launch until it is ready, and until a new job has its first
batch. A new job waits for the server to check every file, so that comes later.
"""

import argparse
import compileall
import io
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import batchwire
import rig

CLASSES, TARGET_SECONDS = 1000, 3.0
LINKS_TO_A_FILE = 20_000


def names(count: int) -> Iterator[tuple[str, str]]:
    """Yield each file's class and name, in ImageNet's style."""
    for number in range(count):
        label = f"n{number * CLASSES // count:08}"
        yield label, f"{label}_{number}.JPEG"


def write(folder: Path, count: int) -> None:
    """Write the three layouts. The files are hard links to a few JPEGs, which saves disk space."""
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
    (folder / "flat").mkdir(parents=True)
    with open(folder / "manifest.part", "w") as manifest:
        manifest.write("image,label\n")
        for number, (label, name) in enumerate(names(count)):
            path = f"classes/train/{label}/{name}"
            os.makedirs(f"{folder}/classes/train/{label}", exist_ok=True)
            if number % LINKS_TO_A_FILE == 0:
                (original := folder / path).write_bytes(jpeg.getvalue())
            else:
                os.link(original, f"{folder}/{path}")
            os.link(original, f"{folder}/flat/{name}")
            manifest.write(f"{path},{label}\n")
    (folder / "manifest.part").rename(folder / "manifest.csv")


def start(path: Path, state: Path) -> tuple[float, float, float]:
    """Return a new server's seconds and CPU seconds until ready, and seconds to a first batch."""
    rig.wait_for_quiet()
    began = time.perf_counter()
    with rig.server(path, "--state", state) as server:
        ready = time.perf_counter() - began
        cpu = sum(sum(each.cpu_times()[:4]) for each in rig.family(server.process))
        with batchwire.Loader(server.url, batch_size=8) as loader:
            loader.batch(0)
            return ready, cpu, time.perf_counter() - began


def measure(path: Path, runs: int) -> float:
    """Print one row of the table, and return the median seconds until a later start is ready."""
    with tempfile.TemporaryDirectory() as state:
        first, _, _ = start(path, Path(state))
        columns = list(zip(*(start(path, Path(state)) for _ in range(runs)), strict=True))
    cells = [f"{statistics.median(c):.2f} s ({min(c):.2f} to {max(c):.2f})" for c in columns]
    print(f"| {path.name} | {first:.1f} s | {' | '.join(cells)} |", flush=True)
    return float(statistics.median(columns[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files are written, or already are")
    parser.add_argument("--files", type=int, default=1_300_000)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    folder, targets = arguments.folder / f"{arguments.files}-files", rig.Targets()
    if not (folder / "manifest.csv").exists():
        shutil.rmtree(folder, ignore_errors=True)
        write(folder, arguments.files)
    rig.pin(2)
    for package in ("client", "server"):  # An installed package has its bytecode.
        compileall.compile_dir(rig.HERE.parent / package, quiet=2)
    print("| Layout | First start | Later starts | Their CPU time | Their first batch |")
    print("|---|---|---|---|---|")
    layouts = ("classes", "flat", "manifest.csv")
    seconds = {name: measure(folder / name, arguments.runs) for name in layouts}
    for name, taken in seconds.items():
        what = f"{name}: a second start takes under {TARGET_SECONDS:g} s"
        targets.check(what, taken < TARGET_SECONDS)
    targets.exit()


if __name__ == "__main__":
    main()
