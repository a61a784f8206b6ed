"""Trains a small model on shards that are sorted by class, with a full shuffle and with blocks.

The samples are points around each class's centres, with so much noise that the classes overlap. The
model has one hidden layer, and is trained by SGD with momentum and a cosine schedule.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

import batchwire
import rig

FEATURES, HIDDEN, CENTRES, NOISE = 24, 64, 2, 1.1
BATCH_SIZE, RATE, MOMENTUM = 256, 0.02, 0.9
DATASETS = {"ten": (10, 1000, 1_000), "hundred": (100, 1000, 1_000), "coarse": (100, 100, 10_000)}
"""The classes, shards and samples in each shard."""


def _points(labels: Any, classes: int, seed: int) -> Any:
    centres = np.random.default_rng(classes).normal(size=(classes, CENTRES, FEATURES))
    random = np.random.default_rng([classes, seed])
    chosen = centres[labels, random.integers(0, CENTRES, len(labels))]
    return (chosen + random.normal(0, NOISE, chosen.shape)).astype(np.float32)


def _write(folder: Path, classes: int, shards: int, samples: int) -> None:
    folder.mkdir()
    for shard in range(shards):
        labels = np.arange(shard * samples, (shard + 1) * samples) * classes // (shards * samples)
        x = pyarrow.FixedSizeListArray.from_arrays(
            _points(labels, classes, 1 + shard).ravel(), FEATURES
        )
        pyarrow.parquet.write_table(
            pyarrow.table({"x": x, "label": labels}), folder / f"{shard:05}.parquet"
        )


def accuracy(loader: batchwire.Loader, classes: int, epochs: int, seed: int) -> float:
    """Train a new model, and return its percentage of right answers on new points."""
    random = np.random.default_rng(seed)
    shapes = (FEATURES, HIDDEN), (HIDDEN, classes)
    weights = [random.normal(0, each[0] ** -0.5, each).astype(np.float32) for each in shapes]
    weights += [np.zeros(each[1], np.float32) for each in shapes]
    speeds, steps = [np.zeros_like(each) for each in weights], epochs * len(loader)

    def forward(x: Any) -> tuple[Any, Any]:
        hidden = np.maximum(x @ weights[0] + weights[2], 0)
        return hidden, hidden @ weights[1] + weights[3]

    for step, batch in zip(range(steps), loader.forever(), strict=False):
        hidden, scores = forward(batch["x"])
        errors = np.exp(scores - scores.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        errors[np.arange(len(errors)), batch["label"]] -= 1
        back = errors @ weights[1].T * (hidden > 0)
        gradients = batch["x"].T @ back, hidden.T @ errors, back.sum(0), errors.sum(0)
        rate = float(RATE * (1 + np.cos(np.pi * step / steps)) / 2 / len(errors))
        for weight, speed, gradient in zip(weights, speeds, gradients, strict=True):
            speed[:] = MOMENTUM * speed + gradient
            weight -= rate * speed
    labels = np.arange(20_000) % classes
    return float(100 * (forward(_points(labels, classes, 0))[1].argmax(1) == labels).mean())


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=5)
    arguments, targets = parser.parse_args(), rig.Targets()
    for name, (classes, shards, samples) in DATASETS.items():
        orders: dict[str, dict[str, Any]] = {
            "full": {"shuffle": True},
            "blocks": {"shuffle": "blocks"},
            "32 blocks": {"shuffle": "blocks", "shuffle_window": 32 * samples},
        }
        with tempfile.TemporaryDirectory() as scratch:
            _write(data := Path(scratch, name), classes, shards, samples)
            print(f"{classes} classes in {shards:,} shards of {samples:,} samples", flush=True)
            found: dict[str, list[float]] = {order: [] for order in orders}
            with rig.server(data, "--state", Path(scratch, "state")) as server:
                for order, job in orders.items():
                    for seed in range(arguments.seeds):
                        with batchwire.Loader(
                            server.url, batch_size=BATCH_SIZE, seed=seed, **job
                        ) as loader:
                            found[order].append(accuracy(loader, classes, arguments.epochs, seed))
                    own = found[order]
                    print(
                        f"  {order}: {statistics.mean(own):.2f}% ± {statistics.stdev(own):.2f}",
                        flush=True,
                    )
        gap = statistics.mean(found["full"]) - statistics.mean(found["blocks"])
        targets.check(
            "within twice the spread between seeds", gap <= 2 * statistics.stdev(found["full"])
        )
    targets.exit()


if __name__ == "__main__":
    main()
