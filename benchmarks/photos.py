"""Augmented photos a second: batchwire through gRPC beside a local PyTorch DataLoader."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import rig
from batchwire import Loader
from batchwire.transforms import CenterCrop

# batchwire's server makes this change to glibc's allocator for itself, so the peer may too.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="JPEG photos in a folder per class")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=8)
    arguments = parser.parse_args()
    torch = rig.frameworks_python()
    rig.pin(arguments.cores)

    with tempfile.TemporaryDirectory() as folder:
        photos = rig.link_photos(arguments.photos, Path(folder, "photos"), 20_000)
        work = {"batch_size": 64, "warm_up": 1, "seconds": arguments.seconds}

        def pytorch(workers: int, tuned: bool, **changes: Any) -> dict[str, Any]:
            settings = {**work, "path": photos, "workers": workers, **changes}
            return rig.run_trainer(
                torch, "with_pytorch.py", TUNED_MALLOC if tuned else {}, **settings
            )

        counts = (arguments.cores, arguments.cores + 1, 2 * arguments.cores)
        choices = [(workers, tuned) for workers in counts for tuned in (False, True)]
        best = max(choices, key=lambda choice: pytorch(*choice, seconds=3)["rate"])
        print(f"PyTorch's best: {best[0]} workers, {'tuned' if best[1] else 'default'} allocator")

        def batchwire(server: rig.Server, **changes: Any) -> dict[str, Any]:
            settings = {**work, "url": server.url, "dataset": "photos", **changes}
            with rig.sampled(lambda: rig.megabytes(server.process)) as memory:
                result = rig.run_trainer(sys.executable, "with_batchwire.py", **settings)
            return {**result, "memory": max(memory)}

        def first_epoch() -> dict[str, Any]:
            with rig.server(photos) as fresh:
                return batchwire(fresh)

        # A file's first reading goes on below the crop to look for damage; later ones need not.
        with rig.server(photos) as used:
            for _ in Loader(used.url, "photos", batch_size=64, transforms=[CenterCrop(1)]):
                pass
            sides = {
                "first epoch": first_epoch,
                "later epochs": lambda: batchwire(used),
                "PyTorch": lambda: pytorch(*best),
            }
            results = rig.alternate(sides, arguments.runs)

    rates = {name: [run["rate"] for run in runs] for name, runs in results.items()}
    for name, values in rates.items():
        print(f"{name:14} {rig.spread(values)} images a second")
    memory = [run["memory"] for run in results["later epochs"]]
    kinds = {str(run["kind"]) for runs in results.values() for run in runs}
    targets = rig.Targets()
    targets.check(f"one kind of batch: {', '.join(kinds)}", len(kinds) == 1)
    for name in ("first epoch", "later epochs"):
        ratio = statistics.median(rates[name]) / statistics.median(rates["PyTorch"])
        targets.check(f"{name}: {ratio:.2f}× PyTorch; the target is 1.2×", ratio >= 1.2)
    targets.check(f"server and workers peak at {max(memory):.0f} MB, under 500", max(memory) < 500)
    peaks = ", ".join(f"{peak:.0f}" for peak in memory)
    targets.check(f"memory is flat from run to run: {peaks} MB", memory[-1] < 1.1 * memory[0])
    targets.exit()


if __name__ == "__main__":
    main()
