"""What the examples share. Each finds its server through BATCHWIRE_URL."""

import argparse
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import batchwire
from batchwire import transforms as T

PIPELINE = [
    T.RandomResizedCrop(16, scale=(0.5, 1)),
    T.RandomHorizontalFlip(),
    T.Normalize(0.5, 0.25),
    T.ChannelsFirst(),
]
INPUTS, EPOCHS, BATCH_SIZE = 3 * 16 * 16, 3, 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoints", type=Path, help="a folder; a run resumes from what is there")
    parser.add_argument("--stop-at", type=int, help="save and stop after this step")
    return parser.parse_args()


def train_and_validation(dataset: str) -> list[batchwire.Loader]:
    settings: dict[str, Any] = {"transforms": PIPELINE, "fields": ["image", "label", "index"]}
    return [
        batchwire.Loader(dataset=dataset, split=split, batch_size=BATCH_SIZE, **settings)
        for split in ("train", "val")
    ]


def say(*words: object) -> None:
    """In one write, so that ranks do not break into each other's lines."""
    os.write(1, ("\n" + " ".join(map(str, words)) + "\n").encode())


def say_samples(rank: int, batch: dict[str, Any]) -> None:
    say("rank", rank, "samples", *batch["index"].tolist())


def say_weights(weights: Iterable[Any]) -> None:
    say("weights", hashlib.sha256(repr([each.tolist() for each in weights]).encode()).hexdigest())
